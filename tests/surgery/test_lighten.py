"""The rewrites of a network, on random networks made of YOLO's blocks. The export itself gives the right answers."""

from collections import Counter
from functools import partial

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import trtyolo
from tests import exports
from tests.support import assert_same, corpus_model, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.conversion import prepare
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import scene
from trtyolo.golden import decode_yolo_output
from trtyolo.model.onnx_file import cpu_session
from trtyolo.model.options import Options
from trtyolo.precision.network import Simulation
from trtyolo.surgery import split_convolution
from trtyolo.surgery.graph import OPSET, to_model
from trtyolo.surgery.grouped_top_k import top_in_groups
from trtyolo.surgery.ops import Ops

IMAGE = scene(3, (150, 220)).image


class Blocks:
    """Every tensor between blocks has 8 channels."""

    def __init__(self, g, seed):
        self.g, self.random = g, np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def conv(self, x, channels_in, channels, size=1):
        g, weights = self.g, self.random.normal(0, 1.3 / size / channels_in**0.5, (channels, channels_in, size, size))
        y = g("Conv", x, weights, *self.pick([], [self.random.normal(0, 0.3, channels)]), pads=[size // 2] * 4)
        return self.pick(lambda: g("Mul", y, g("Sigmoid", y)), lambda: g("LeakyRelu", y, alpha=0.2), lambda: y)()

    def halves(self, x):
        if self.pick(True, False):
            return [self.g.columns(x, 0, 4), self.g.columns(x, 4, self.pick(8, 10**9))]
        inputs = [x, np.array([4, 4], np.int64)]
        return self.g.graph.layer(op="Split", inputs=inputs, outputs=["a", "b"], attrs={"axis": self.pick(1, -3)})

    def c2f(self, x, channels_in=8, depth=None, shortcut=None):
        parts = list(self.halves(self.conv(x, channels_in, 8, self.pick(1, 1, 3))))
        shortcut = self.pick(True, False) if shortcut is None else shortcut
        for _ in range(depth or self.pick(1, 2, 3)):
            branch = self.conv(self.conv(parts[-1], 4, 4, 3), 4, 4, 3)
            parts.append(self.g("Add", *[parts[-1], branch][:: self.pick(1, -1)]) if shortcut else branch)
        parts = parts if depth else parts[:: self.pick(1, 1, -1)]
        return self.conv(self.g("Concat", *parts, axis=1), 4 * len(parts), 8, self.pick(1, 3))

    def gated(self, x):
        """An Add that broadcasts, which is no residual."""
        mean = self.conv(self.g("GlobalAveragePool", x), 8, 8)
        return self.conv(self.g("Concat", x, self.g("Add", x, mean), axis=1), 16, 8)

    def sppf(self, x):
        parts = [x]
        for _ in range(3):
            parts.append(self.g("MaxPool", parts[-1], kernel_shape=[3, 3], pads=[1] * 4))
        return self.conv(self.g("Concat", *parts, axis=1), 32, 8, self.pick(1, 1, 3))

    def merge(self, coarse, fine, stride):
        empty, sizes = np.zeros(0), [1, 8, *(side // stride for side in exports.SIZE)]
        target = self.pick([np.array([1.0, 1, 2, 2])], [empty, sizes])
        up = self.g("Resize", coarse, empty, *target, mode=self.pick("nearest", "nearest", "linear"))
        return self.c2f(self.g("Concat", *[up, fine][:: self.pick(1, -1)], axis=1), 16)


def random_body(g, seed):
    blocks = Blocks(g, seed)
    fine, middle, coarse = (blocks.pick(blocks.c2f, blocks.c2f, blocks.gated)(x) for x in g.features())
    middle = blocks.merge(coarse := blocks.sppf(coarse), middle, 16)
    return [g("Tanh", x) for x in (blocks.merge(middle, fine, 8), middle, coarse)]


def convert(stock, folder, **options):
    description = trtyolo.convert(stock, folder / "out.onnx", **options)
    return onnx.load(folder / "out.onnx"), description


def test_random_networks_keep_their_answers_and_meet_every_rewrite(tmp_path, caplog):
    met = Counter()
    for seed in range(16):
        stock = exports.anchor_free(tmp_path / f"{seed}.onnx", body=partial(random_body, seed=seed))
        options = Options(batch=[1, "1:2:2"][seed % 2], fit=[None, None, ["4:3", "1:1"]][seed % 3])
        model, description = prepare(onnx.load(stock), "m", "fp32", options, check=False)  # Which could undo them.
        onnx.save(model, tmp_path / "out.onnx")
        met.update(description.lightened)
        wanted = decode_yolo_output(run_stock(stock, IMAGE), IMAGE.shape, input_shape=exports.SIZE)
        assert len(wanted) > 5
        assert_same(Detector(tmp_path / "out.onnx", "cpu")(IMAGE), wanted)
    assert not caplog.text and len(met) == 4 and min(met.values()) >= 3, met


@pytest.mark.parametrize(
    ("depth", "shortcut", "adds", "splits"),
    [(1, False, 0, 0), (3, False, 0, 0), (1, True, 0, 0), (2, True, 1, 0), (3, True, 2, 1)],
)
def test_a_block_loses_its_split_and_its_last_add_unless_a_skip_would_lie_in_its_concat(
    tmp_path, depth, shortcut, adds, splits
):
    def body(g):
        first, *others = g.features()
        return [Blocks(g, 0).c2f(first, depth=depth, shortcut=shortcut), *others]

    model, _ = convert(exports.anchor_free(tmp_path / "m.onnx", body=body), tmp_path)
    nodes = [node for node in model.graph.node if not node.name.startswith("trtyolo/")]
    found = Counter(node.op_type for node in nodes)
    assert (found["Add"], int(bool(found["Split"] + found["Slice"]))) == (adds, splits)
    joined = {name for node in model.graph.node if node.op_type == "Concat" for name in node.input}
    assert splits or not joined & {name for node in nodes if node.op_type == "Add" for name in node.input}


def test_a_rewrite_that_changes_a_tensor_is_caught_and_the_export_keeps_its_own_layers(tmp_path, monkeypatch, caplog):
    rows = split_convolution._rows
    monkeypatch.setattr(split_convolution, "_rows", lambda ops, stored, part: rows(ops, stored, range(len(part))))
    stock = exports.anchor_free(
        tmp_path / "m.onnx", body=lambda g: [Blocks(g, 0).c2f(x, depth=1) for x in g.features()]
    )
    plain, _ = convert(stock, tmp_path, lighten=False)
    assert not caplog.text and convert(stock, tmp_path)[0] == plain and "A rewrite changed the tensor" in caplog.text


def test_a_network_that_magnifies_rounding_past_the_check_keeps_its_own_layers(corpus, tmp_path, monkeypatch):
    from trtyolo.families import check_model

    def strict(export, model, description):
        if description.lightened:
            raise TrtyoloError("differs")
        check_model.check_model(export, model, description)

    monkeypatch.setattr("trtyolo.conversion.check_model", strict)
    model, description = convert(corpus_model(corpus, "v8_dynamic"), tmp_path, precision="fp16")
    assert not description.lightened and not any("light" in node.name for node in model.graph.node)


def test_a_lightened_model_cannot_be_given_its_layers_back(tmp_path):
    assert convert(MODEL, tmp_path)[1].lightened
    with pytest.raises(TrtyoloError, match="its lighten is fixed"):
        Detector(tmp_path / "out.onnx", "cpu", lighten=False)


def test_int8_is_lightened_after_calibration_and_so_keeps_its_numbers(tmp_path):
    options = {"precision": "int8", "calibrate": [scene(seed).image for seed in range(3)], "classic": True}
    (light, description), (plain, _) = (convert(MODEL, tmp_path, lighten=one, **options) for one in (True, False))
    assert "split_convolution" in description.lightened
    feed = {"images": description.images_input([IMAGE])}
    found, wanted = (Simulation(model, "m", round_fp16=True).run(feed)["raw_scores"] for model in (light, plain))
    np.testing.assert_allclose(found, wanted, atol=0.01)


def test_a_lightened_model_can_still_be_calibrated(tmp_path):
    convert(MODEL, tmp_path)
    photos = [scene(seed).image for seed in range(3)]
    with Detector(tmp_path / "out.onnx", "cpu", precision="int8", calibrate=photos) as detect:
        assert sorted(detect(photos[0], conf=0.5).class_id) == sorted(scene(0).class_id)


@pytest.mark.parametrize(("name", "most"), [("yolov8n", 83), ("yolo11n", 116), ("yolo26n", 135)])
def test_the_plan_is_no_longer_than_the_bare_networks_and_has_no_strided_skip(rtx, corpus, tmp_path, name, most):
    from scripts.count_kernels import count_work

    work = count_work(convert(corpus_model(corpus, name), tmp_path, precision="fp16")[0])
    assert work["strided"] == 0 and 50 < work["chain"] <= most


@pytest.mark.parametrize("seed", range(12))
def test_top_k_in_groups_is_top_k(seed):
    random = np.random.default_rng(seed)
    k, is_open = int(random.integers(1, 40)), bool(seed % 2)
    longest = k * int(random.choice([1, 3, 16, 70])) + int(random.integers(0, 9))
    length = int(random.integers(1, longest + 1)) if is_open else longest
    ops = Ops(gs.Graph(opset=OPSET))
    given = ops.input("scores", np.float32, [1, longest])
    for name, value in zip("ab", top_in_groups(given, k, longest if is_open else None), strict=True):
        ops.output(name, value)
        value.tensor.shape = None
    given.tensor.shape = ["batch", "length"]
    scores = random.random((3, length), np.float32) + 0.1
    scores[1, : length // 3] += 1  # All of the best in one group.
    found, places = cpu_session(to_model(ops.graph)).run(None, {"scores": scores})
    wanted = np.argsort(-scores, axis=1)[:, :k]
    np.testing.assert_array_equal(places[:, :length], wanted)
    np.testing.assert_array_equal(found[:, :length], np.take_along_axis(scores, wanted, 1))
    assert not found[:, length:].any()
