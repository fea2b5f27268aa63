"""`trtyolo verify` and `trtyolo.verify` as people meet them: status, words and files."""

import json
import shutil
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import trtyolo
from tests.parity.faults import plant_in_stock
from tests.simulated import tensorrt_double
from trtyolo import TrtyoloError
from trtyolo.cli import run
from trtyolo.demo import MODEL

MARKUP = '<script>alert("x")</script>[red]{{ 7 * 7 }}\x1b[2J'


def verify(*arguments, stock=MODEL):
    return run(["verify", str(stock), *map(str, arguments)])


@pytest.fixture
def few(dataset):
    return dataset / "images" / "[0-3].png"


def test_a_pass_with_labels(converted, dataset, tmp_path, capsys):
    options = "--images", dataset / "images", "--labels", dataset / "labels", "--json", tmp_path / "out.json"
    assert verify(converted(), converted("fp16"), *options) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["verdict", "PASS", "PASS"]
    record = json.loads((tmp_path / "out.json").read_text())
    assert record["passed"] is True
    for verdict in record["verdicts"]:
        accuracy = verdict["accuracy"]
        low, high = accuracy["interval"]
        assert (verdict["images"], accuracy["conf"]) == (12, 0.001)
        assert accuracy["map50"] > 90
        assert -1 < low <= accuracy["map"] - accuracy["stock_map"] <= high < 1


def test_a_failure_says_why_and_a_flag_moves_the_limit(few, tmp_path, capsys):
    large = plant_in_stock(MODEL, "large boxes", tmp_path / "large.onnx")
    assert verify(large, "--images", few) == 1
    said = capsys.readouterr().out
    assert "large.onnx (fp32, ONNX Runtime) failed:" in said
    assert "The box bias is +3.00%" in said
    assert verify(large, "--images", few, "--box-bias", "0.04", "--box-drift", "0.07") == 0


def test_a_fall_in_map_fails_by_itself(dataset, tmp_path):
    low = plant_in_stock(MODEL, "stride 8", tmp_path / "low.onnx")
    result = trtyolo.verify(MODEL, low, dataset / "images", labels=dataset, faults=1)
    assert "mAP50-95 fell by" in repr(result)


def test_an_assertion_explains_itself(frames, tmp_path):
    with pytest.raises(AssertionError, match="assert") as failure:
        assert trtyolo.verify(MODEL, plant_in_stock(MODEL, "blind", tmp_path / "b.onnx"), frames[:3])
    assert "lost" in str(failure.value)


def test_bad_input_exits_with_2(converted, few, tmp_path, capsys):
    tensorrt_double.engine(converted()).save(tmp_path / "demo.engine")
    stock = shutil.copy(MODEL, tmp_path / "stock.onnx")
    for arguments, cure in [
        ([], "no candidate"),
        ([tmp_path / "gone.onnx"], "Check the path"),
        ([tmp_path / "demo.engine", "--device", "cpu"], "needs an NVIDIA GPU. Verify it on one or, to simulate it"),
        ([converted(), "--json", stock], "overwrite an input"),
        ([converted(), "--report", few.with_name("2.png")], "overwrite an input"),
        ([converted(), "--json", tmp_path / "a", "--report", tmp_path / "a"], "its own name"),
        ([converted(), "--labels", tmp_path / "gone"], "does not exist"),
        ([converted(), "--conf", "25"], "from 0 to 1"),
    ]:
        assert verify(*arguments, "--images", few, stock=stock) == 2
        assert cure in capsys.readouterr().err


def test_labels_need_the_extra_and_file_names(converted, dataset, frames, monkeypatch):
    with pytest.raises(TrtyoloError, match="Give the images as files"):
        trtyolo.verify(MODEL, converted(), frames, labels=dataset)
    monkeypatch.setattr("trtyolo.parity.accuracy.find_spec", lambda name: None)
    with pytest.raises(TrtyoloError, match=r"trtyolo\[eval\]"):
        trtyolo.verify(MODEL, converted(), dataset / "images", labels=dataset)


def test_frames_from_a_generator_are_not_held(converted, frames):
    large = frames[0].repeat(4, axis=0).repeat(4, axis=1)
    candidate = converted()
    assert trtyolo.verify(MODEL, candidate, frames[:3])
    tracemalloc.start()
    result = trtyolo.verify(MODEL, candidate, (np.roll(large, shift, axis=1) for shift in range(30)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.verdicts[0].images == 30
    assert peak < 10 * large.nbytes


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_names_stay_text(dataset, tmp_path, capsys):
    model = onnx.load(MODEL)
    onnx.helper.set_model_props(model, {"names": repr([f"{MARKUP} {index} 猫" for index in range(6)])})
    onnx.save(model, stock := tmp_path / "<b>stock.onnx")
    shifted = plant_in_stock(MODEL, "shifted classes", tmp_path / "<b>shifted.onnx")
    options = "--images", dataset / "images", "--labels", dataset, "--report", tmp_path / "report.html"
    assert verify(shifted, *options, stock=stock) == 1
    said = capsys.readouterr().out
    assert "[red]" in said and "\x1b" not in said

    page = Page(tmp_path / "report.html")
    assert not {"script", "b", "link"} & set(page.tags)
    assert all(link.startswith(("#", "data:image/jpeg")) for link in page.links)
    assert page.tags.count("image") == 4
    for words in f"{MARKUP} 3 猫", str(stock), str(shifted), "FAIL", "Confidence histogram", "Best F1":
        assert words in page.text
