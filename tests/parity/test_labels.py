import json
import random
import time

import numpy as np
import pytest

from trtyolo import TrtyoloError
from trtyolo.parity.labels import read_labels
from trtyolo.parity.labels.categories import map_categories

NAMES = ("cat", "dog", "traffic light")
LINES = "0 0.5 0.5 0.2 0.4\n2 0.25 0.25 0.5 0.5\n"
EXPECTED = [[80, 30, 120, 70, 0], [0, 0, 100, 50, 2]]
COCO = {
    "images": [{"id": 7, "file_name": "a.jpg", "height": 100, "width": 200}, {"id": 8, "file_name": "b.jpg"}],
    "annotations": [
        {"image_id": 7, "category_id": 17, "bbox": [80, 30, 40, 40], "iscrowd": 0},
        {"image_id": 7, "category_id": 10, "bbox": [0, 0, 100, 50], "iscrowd": 1.0},
    ],
    "categories": [{"id": 10, "name": "Traffic_light"}, {"id": 17, "name": "cat"}, {"id": 18, "name": "dog"}],
}


def read(root, name, text, source=None, **options):
    """The rows of a.jpg, which is 200 wide and 100 high. b.jpg has no labels."""
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(text.encode())
    images = [root / "images" / "val" / "a.jpg", root / "images" / "val" / "b.jpg"]
    first, second = read_labels(root / (source or name), images, NAMES, **options)
    assert not len(second.xyxy)
    return np.column_stack([first.in_pixels((100, 200), "a.jpg").xyxy, first.class_id])


def read_yolo(root, text, source="labels", **options):
    return read(root, "labels/val/a.txt", text, source, **options)


@pytest.mark.parametrize("seed", range(30))
def test_spelling_and_spacing_do_not_change_a_label_file(seed, tmp_path):
    pick = random.Random(seed).choice
    end = pick(["\n", "\r\n", "\r"])
    lines = [
        pick(["", " "])
        + pick([" ", "\t", "   "]).join(pick(["{:g}", "{:.6f}", "{:e}"]).format(float(x)) for x in words)
        for words in map(str.split, LINES.splitlines())
    ]
    text = pick(["", "\ufeff"]) + pick(["", end]) + pick([end, " " + end * 2]).join(lines) + pick(["", end, end * 3])
    np.testing.assert_allclose(read_yolo(tmp_path, text), EXPECTED)


@pytest.mark.parametrize(
    "first",
    [
        "0 0.5 0.5 0.2 0.4 0.93",
        "0 0.4 0.3 0.6 0.5 0.5 0.7",
        "0 0.5 0.3 0.6 0.5 0.5 0.7 0.4 0.5",
        "0 0.5 0.5 0.2 0.4\n0 0.5 0.5 0.2 0.4",
    ],
    ids=["score", "outline", "rotated", "repeated"],
)
def test_other_forms_of_a_line_give_its_upright_box(first, tmp_path):
    np.testing.assert_allclose(read_yolo(tmp_path, first), EXPECTED[:1])


def test_keypoints_are_not_taken_for_an_outline(tmp_path):
    rows = read_yolo(tmp_path, "0 0.5 0.5 0.2 0.4 0.1 0.1 2 0.9 0.9 1", keypoint_shape=(2, 3))
    np.testing.assert_allclose(rows, EXPECTED[:1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 0.5 0.5 0.2 0.4", "not a row of numbers"),
        ("0 0,5 0,5 0,2 0,4", "decimal points"),
        ("3 0.5 0.5 0.2 0.4", "from 0 to 2"),
        ("-1 0.5 0.5 0.2 0.4", "from 0 to 2"),
        ("0.5 0.5 0.2 0.4 1", "the class is 0.5"),
        ("0 0.5 0.5 0.2", "4 numbers"),
        ("0 100 50 40 40", "fractions"),
        ("0 0.5 0.5 -0.2 0.4", "inside out"),
        ("0 nan 0.5 0.2 0.4", "not finite"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    with pytest.raises(TrtyoloError, match=rf"a\.txt, line 4: .*{cause}"):
        read_yolo(tmp_path, f"{LINES}\n{line}")


@pytest.mark.parametrize("source", ["labels", "labels/val", "."])
def test_any_folder_above_the_label_files_will_do(source, tmp_path):
    np.testing.assert_allclose(read_yolo(tmp_path, LINES, source), EXPECTED)


def test_a_dataset_s_names_decide_the_classes(tmp_path):
    (tmp_path / "data.yaml").write_text("names:\n  0: dog\n  1: traffic light\n  2: cat\n")
    assert read_yolo(tmp_path, LINES, "data.yaml")[:, 4].tolist() == [1, 0]


def test_labels_for_none_of_the_images_are_refused(tmp_path):
    with pytest.raises(TrtyoloError, match="no label for any of the 2 images"):
        read_yolo(tmp_path, "")


def test_coco_categories_are_matched_by_name(tmp_path):
    text = "\ufeff" + json.dumps(COCO, indent=1).replace("\n", "\r\n").replace('"a.jpg"', r'"val\\a.jpg"')
    np.testing.assert_allclose(read(tmp_path, "coco.json", text), EXPECTED)
    assert read_labels(tmp_path / "coco.json", [tmp_path / "a.jpg"], NAMES)[0].crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"annotations": [', '"annotations": [,', "line 14, is not valid JSON"),
        ("80,", "NaN,", "line 19, is not valid JSON"),
        ('"category_id": 17', '"category_id": 5', r"annotations\[0\] has category_id 5"),
        ('"bbox"', '"box"', r"bbox.*annotations\[0\]"),
        ('"b.jpg"', '"c.jpg"', "lists b.jpg 0 times"),
        ('"width": 200', '"width": 400', "a.jpg is 200x100, but .* 400x100"),
        ('"cat"', '"fox"', "none called 'fox'"),
        ('"id": 8', '"id": "7"', "images 'a.jpg' and 'b.jpg' share the id 7"),
        ('"id": 18', '"id": 17', "categories 'cat' and 'dog' share the id 17"),
        ("80,", "1e308,", r"annotations\[0\] has the impossible bbox"),
        ('100,\n   "width": 200', '1,\n   "width": 1', "a.jpg is 200x100, but .* 1x1"),
    ],
)
def test_a_bad_coco_file_is_explained(old, new, cause, tmp_path):
    with pytest.raises(TrtyoloError, match=cause):
        read(tmp_path, "coco.json", json.dumps(COCO, indent=1).replace(old, new))


def test_coco_s_91_ids_reach_a_model_with_no_names(corpus):
    listed = json.loads((corpus / "coco" / "val.json").read_text())["categories"]
    labelled, numbered = {one["id"]: one["name"] for one in listed}, [str(index) for index in range(80)]
    expected = {key: index for index, key in enumerate(sorted(labelled))}
    assert map_categories(labelled, labelled, numbered, "") == expected
    assert map_categories(dict.fromkeys(range(92), "N/A") | labelled, labelled, numbered, "") == expected


@pytest.mark.parametrize(
    ("categories", "names", "expected"),
    [
        ({0: "pets", 1: "a", 2: "b"}, ["0", "1"], {1: 0, 2: 1}),
        ({1: "cat", 2: "hound"}, ["cat", "dog"], {1: 0, 2: 1}),
        ({1: "person", 2: "bicycle"}, ["person"], {1: 0}),
        ({1: "stop-sign", 2: "traffic-light"}, ["traffic light", "stop sign"], {1: 1, 2: 0}),
        ({1: "a", 2: "A"}, ["A", "a"], {1: 1, 2: 0}),
        ({1: "b-", 2: "b"}, ["B", "B-"], {1: 1, 2: 0}),
    ],
    ids=["an unused first category", "another word in its place", "fewer classes", "hyphens", "letters", "grades"],
)
def test_categories_that_differ_from_the_classes(categories, names, expected):
    assert map_categories(categories, {1, 2}, names, "") == expected


@pytest.mark.parametrize(
    ("names", "cause"), [(["0", "1", "2"], "no names"), (["cat", "cat", "dog"], "two of one name")]
)
def test_categories_that_names_cannot_place_are_explained(names, cause):
    with pytest.raises(TrtyoloError, match=cause):
        map_categories({1: "cat", 2: "dog"}, {1, 2}, names, "")


@pytest.mark.parametrize("source", ["labels", "labels/val", "."])
@pytest.mark.parametrize(
    ("legend", "text"),
    [
        ("labels/val/classes.txt", "\ufeffdog \r\ntraffic light\r\ncat\r\n\r\n"),
        ("classes.txt", "dog\ntraffic light\ncat\n"),
        ("labels/obj.names", "dog\ntraffic light\ncat"),
        ("data.yaml", "names: [dog, traffic light, cat]"),
    ],
    ids=["LabelImg", "Label Studio", "CVAT", "Roboflow"],
)
def test_the_names_exported_with_a_folder_decide_the_classes(legend, text, source, tmp_path):
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / legend).write_bytes(text.encode())
    assert read_yolo(tmp_path, LINES, source)[:, 4].tolist() == [1, 0]


def test_names_further_up_belong_to_something_else(tmp_path):
    (tmp_path / "classes.txt").write_text("dog\ntraffic light\ncat")
    np.testing.assert_allclose(read_yolo(tmp_path / "pets", LINES), EXPECTED)


@pytest.mark.parametrize(
    ("legend", "text", "cause"),
    [
        ("classes.txt", "cat\n\ndog\ntraffic light", r"classes\.txt, line 2, is blank"),
        ("classes.txt", "cat\ndog", r"a\.txt, line 2: the class is 2.*classes\.txt"),
        ("data.yaml", "names: {1: dog, 2: traffic light}", r"a\.txt, line 1: the class is 0.*data\.yaml"),
    ],
)
def test_names_that_leave_a_class_in_doubt_are_refused(legend, text, cause, tmp_path):
    (tmp_path / legend).write_text(text)
    with pytest.raises(TrtyoloError, match=cause):
        read_yolo(tmp_path, LINES)


def test_a_dataset_s_keypoints_are_known_to_a_model_with_none(tmp_path):
    (tmp_path / "data.yaml").write_text("kpt_shape: [2, 2]")
    np.testing.assert_allclose(read_yolo(tmp_path, "0 0.5 0.5 0.2 0.4 0.1 0.1 0.9 0.9", "data.yaml"), EXPECTED[:1])


def test_a_label_file_s_extension_may_be_in_capitals(tmp_path):
    np.testing.assert_allclose(read(tmp_path, "labels/val/a.TXT", LINES, "labels"), EXPECTED)


def test_a_broken_link_is_not_an_empty_image(tmp_path):
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "labels/val/b.txt").symlink_to("gone.txt")
    with pytest.raises(TrtyoloError, match=r"Cannot read the label file .*b\.txt"):
        read_yolo(tmp_path, LINES)


@pytest.mark.parametrize(("name", "text", "source"), [("a.txt", LINES, "."), ("c.json", json.dumps(COCO), "c.json")])
def test_namesakes_in_two_folders_do_not_share_labels(name, text, source, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(TrtyoloError, match=r"Both .*day.a\.jpg and .*night.a\.jpg"):
        read_labels(tmp_path / source, [tmp_path / "day/a.jpg", tmp_path / "night/a.jpg"], NAMES)


def with_boxes(*boxes, **more):
    return json.dumps(COCO | {"annotations": [{"image_id": "7", "category_id": "17", "bbox": b} | more for b in boxes]})


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [([[0.4, 0.3, 0.2, 0.4]], "in fractions"), ([[0, 0, 100, 50], [120, 30, 180, 70]], "by two corners")],
)
def test_coco_boxes_in_another_convention_are_refused(boxes, cause, tmp_path):
    with pytest.raises(TrtyoloError, match=cause):
        read(tmp_path, "coco.json", with_boxes(*boxes))


@pytest.mark.parametrize(
    ("boxes", "right"), [([[10, 5, 200, 100]], [210]), ([[120, 30, 180, 70], [80, 30, 40, 40]], [300, 120])]
)
def test_a_coco_box_may_run_off_the_picture(boxes, right, tmp_path):
    assert read(tmp_path, "coco.json", with_boxes(*boxes))[:, 2].tolist() == right


@pytest.mark.parametrize(
    ("attributes", "xyxy"),
    [
        ({"occluded": False, "rotation": 0.0}, [75, 45, 125, 55]),
        ({"rotation": 270}, [95, 25, 105, 75]),
        ({"rotation": 36.86989765}, [77, 31, 123, 69]),  # A 3-4-5 triangle's angle.
        (["rotation"], [75, 45, 125, 55]),
    ],
)
def test_cvat_s_rotated_box_gives_its_upright_box(attributes, xyxy, tmp_path):
    rows = read(tmp_path, "coco.json", with_boxes([75, 45, 50, 10], attributes=attributes))
    np.testing.assert_allclose(rows, [[*xyxy, 0]])


def test_thousands_of_namesakes_are_told_apart_by_their_folders_at_once(tmp_path):
    files = ["a.jpg", *(f"clip{index}/a.jpg" for index in range(3000))]
    images = [{"id": index, "file_name": ".\\" + file} for index, file in enumerate(files)]
    annotations = [{"image_id": index, "category_id": 17, "bbox": [index, 0, 9, 9]} for index in range(len(files))]
    (tmp_path / "coco.json").write_text(json.dumps(COCO | {"images": images, "annotations": annotations}))
    start = time.process_time()
    truths = read_labels(tmp_path / "coco.json", [tmp_path / file for file in files], NAMES)
    assert time.process_time() - start < 5  # Comparing every pair takes over a minute.
    assert [truth.xyxy[0, 0] for truth in truths] == list(range(len(files)))
