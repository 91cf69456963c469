"""Label files in text, YAML and JSON."""

import pytest

from boxwright.core.labels import COCO, COCO_CATEGORY_IDS, read_labels

NAMES = ("person", "tea cup", "7 up")


def read_label_text(directory, text):
    (directory / "labels.txt").write_text(text)
    return read_labels(directory / "labels.txt")


@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("name_count", [1, 3])
@pytest.mark.parametrize(
    "template", ["{0} {1}", "{0}: {1}", "{0},{1}", "{0}\t{1}", "{0}. {1}", "{0}) {1}", '{0},"{1}"']
)
def test_ids_are_removed(tmp_path, template, first_id, name_count):
    lines = [template.format(*item) for item in enumerate(NAMES[:name_count], first_id)]
    assert read_label_text(tmp_path, "\n".join(lines)) == NAMES[:name_count]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 dog\n1 cat", ("cat", "dog")),
        ("# Classes\nid,name\n1.0,cat\n2.0,dog\n,", ("cat", "dog")),
        ("cat,1\ndog,2", ("cat", "dog")),
        ("1 cat, 2 dog", ("cat", "dog")),
        ("0 cat\n2 dog", ("cat", "N/A", "dog")),
        ("".join(f"{i} {name}\n" for i, name in zip(COCO_CATEGORY_IDS, COCO, strict=True)), COCO),
    ],
    ids=["unordered", "header", "trailing", "single_line", "class_id_gap", "category_id_gap"],
)
def test_id_layouts(tmp_path, text, expected):
    assert read_label_text(tmp_path, text) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("1 euro", "2 euro"),
        ("2 wheeler", "4 wheeler"),
        ("class 1", "class 2"),
        ("1", "2"),
        ("0.5 l", "1.5 l"),
        ("1 cent", "coin"),
    ],
)
def test_numbers_in_names_are_kept(tmp_path, names):
    assert read_label_text(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "no\ntea cup\n\u00e9\n"),
        ("a.NAMES", "\ufeffno\r\n\r\n tea cup \r\n\u00e9"),
        ("a.txt", "0 no\n1 tea cup\n2 \u00e9\n"),
        ("a.txt", "no;tea cup;\u00e9"),
        ("a.yaml", "nc: 3\nnames: [no, tea cup, \u00e9]"),
        ("a.YML", "names:\n  2: \u00e9\n  0: no\n  1: tea cup"),
        ("a.json", '["no", "tea cup", "\u00e9"]'),
        ("a.json", '{"id2label": {"0": "no", "1": "tea cup", "2": "\u00e9"}}'),
    ],
)
def test_label_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_labels(tmp_path / name) == ("no", "tea cup", "\u00e9")
