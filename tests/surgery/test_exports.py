"""Whatever shape the export has, the converted model gives what the golden decoder reads from the stock one."""

import numpy as np
import onnx
import pytest

import trtyolo
from tests import exports
from tests.support import assert_same, run_stock
from trtyolo import Detector, TrtyoloError
from trtyolo.demo import MODEL
from trtyolo.demo.scenes import CLASS_NAMES, scene
from trtyolo.golden import decode_yolo_output
from trtyolo.model.head import Decoded
from trtyolo.surgery import rewrites
from trtyolo.surgery.image_input import replace_input

IMAGE = scene(3, (150, 220)).image


def check(stock, reference=None, golden=(), **options):
    wanted = decode_yolo_output(
        run_stock(reference or stock, IMAGE), IMAGE.shape, input_shape=exports.SIZE, **dict(golden)
    )
    assert len(wanted) > 3
    converted = stock.with_name("converted.onnx")
    trtyolo.convert(stock, converted, **options)
    found = Detector(converted, "cpu")(IMAGE)
    assert not found.host_finished
    assert_same(found, wanted)
    finished = Detector(stock, "cpu", top_k=2, **options)(IMAGE)
    assert finished.host_finished
    assert_same(finished, wanted)


@pytest.mark.parametrize("reg_max", [16, 1])
@pytest.mark.parametrize("classes", [1, 4, 16, 64, 600])
def test_class_counts_that_collide_with_other_dimensions(tmp_path, classes, reg_max):
    check(exports.anchor_free(tmp_path / "m.onnx", classes, reg_max))


@pytest.mark.parametrize("ending", ["transposed", "normalized", "apart", "logits", "branches"])
def test_every_ending_gives_the_decoded_exports_boxes(tmp_path, ending):
    check(exports.anchor_free(tmp_path / "m.onnx", ending=ending), exports.anchor_free(tmp_path / "decoded.onnx"))


def test_dfl_weights_are_read_from_the_graph(tmp_path):
    check(exports.anchor_free(tmp_path / "m.onnx", reg_max=8, bins=np.linspace(0, 3, 8) ** 2))


@pytest.mark.parametrize(("classes", "masks"), [(1, 0), (3, 0), (3, 8)])
def test_anchor_boxes_are_read_from_the_graph(tmp_path, classes, masks):
    check(exports.anchor_based(tmp_path / "m.onnx", classes, masks=masks))


@pytest.mark.parametrize("ending", ["grids", "permuted"])
def test_raw_grids_need_their_anchors(tmp_path, ending):
    stock, decoded = exports.anchor_based(tmp_path / "m.onnx", ending=ending), exports.anchor_based(tmp_path / "d.onnx")
    with pytest.raises(TrtyoloError, match="--anchors"):
        Detector(stock, "cpu")
    with pytest.raises(TrtyoloError, match="same number of boxes"):
        Detector(stock, "cpu", anchors=[10, 13, 16])
    check(stock, decoded, anchors=exports.ANCHORS)
    check(decoded, stock, golden={"anchors": exports.ANCHORS})


def test_two_readings_are_never_guessed_between(tmp_path):
    stock = exports.anchor_free(tmp_path / "m.onnx", classes=64, ending="branches")
    with pytest.raises(TrtyoloError, match=r"either could be the boxes.*--outputs"):
        Detector(stock, "cpu")
    boxes_first = [f"output{index}" for index in (1, 0, 3, 2, 5, 4)]
    check(stock, exports.anchor_free(tmp_path / "decoded.onnx", classes=64), outputs=boxes_first)


def test_of_two_heads_the_user_chooses(tmp_path):
    stock = exports.anchor_free(tmp_path / "m.onnx", heads=2)
    with pytest.raises(TrtyoloError, match=r"more than one head.*--outputs: output0, output1"):
        Detector(stock, "cpu")
    check(stock, exports.anchor_free(tmp_path / "first.onnx"), outputs=["output0"])


def test_a_head_with_another_formula_keeps_its_own_decoding(tmp_path):
    check(exports.anchor_free(tmp_path / "m.onnx", shift=0.0))
    assert isinstance(Detector(tmp_path / "converted.onnx", "cpu").description.head.boxes, Decoded)


def test_the_probe_refuses_a_conversion_that_differs(tmp_path, monkeypatch):
    def unswap(job):
        next(node for node in job.graph.nodes[::-1] if node.op == "Gather").inputs[1].values = np.int32([0, 1, 2])

    after = rewrites.REWRITES.index(replace_input) + 1
    monkeypatch.setattr(rewrites, "REWRITES", [*rewrites.REWRITES[:after], unswap, *rewrites.REWRITES[after:]])
    with pytest.raises(TrtyoloError, match="probe image"):
        Detector(MODEL, "cpu")
    with pytest.raises(TrtyoloError, match="probe image"):
        trtyolo.convert(MODEL, tmp_path / "out.onnx")


def anonymous(model, path):
    """No metadata, no node names, and tensors that are numbered or take the converted model's own names."""
    taken = iter(["conf", "images", "classes", "raw_boxes", "num_dets", "protos"])
    names = {"": ""}
    for index, node in enumerate(model.graph.node):
        node.name = ""
        for name in node.output:
            names[name] = next(taken, str(len(names))) if index % 7 == 3 else str(len(names))
    for tensor in *model.graph.initializer, *model.graph.input, *model.graph.output:
        tensor.name = names.setdefault(tensor.name, str(len(names)))
    for node in model.graph.node:
        node.input[:], node.output[:] = [names[n] for n in node.input], [names[n] for n in node.output]
    del model.metadata_props[:], model.graph.value_info[:]
    onnx.save(model, path)


def external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")


def weights_as_inputs(model, path):
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, path)


def at_opset(version):
    return lambda model, path: onnx.save(onnx.version_converter.convert_version(model, version), path)


@pytest.mark.parametrize("save", [anonymous, external, weights_as_inputs, at_opset(18), at_opset(20), at_opset(22)])
def test_how_the_file_was_saved_makes_no_difference(tmp_path, save):
    save(onnx.load(MODEL), tmp_path / "m.onnx")
    trtyolo.convert(tmp_path / "m.onnx", tmp_path / "out.onnx")
    detector, image = Detector(tmp_path / "out.onnx", "cpu"), scene(0).image
    assert_same(detector(image), decode_yolo_output(run_stock(MODEL, image), image.shape))
    assert detector.class_names == (tuple("012345") if save is anonymous else CLASS_NAMES)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("{0: 'a', 1: \"b's\", 2: '猫'}", ("a", "b's", "猫")),
        ('{"1": "b", "0": "a", "2": "c"}', ("a", "b", "c")),
        ("['a', 'b', 3]", ("a", "b", "3")),
        ("['a', 'b']", ("0", "1", "2")),
        ("[print('run'), 'b', 'c']", ("0", "1", "2")),
        ("[" * 10**5, ("0", "1", "2")),
    ],
    ids=range(6),
)
def test_class_names_are_data_and_never_code(tmp_path, names, wanted):
    model = onnx.load(exports.anchor_free(tmp_path / "m.onnx"))
    onnx.helper.set_model_props(model, {"names": names})
    onnx.save(model, tmp_path / "m.onnx")
    assert trtyolo.convert(tmp_path / "m.onnx", tmp_path / "out.onnx").class_names == wanted
