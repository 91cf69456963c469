"""Parsing and validation of cascade files."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boxwright as bw
from tests.support.cascades import (
    CASCADE_KINDS,
    create_texture,
    generate_cascade_xml,
    write_cascade,
)


def replace_first(pattern, replacement):
    return lambda text: re.sub(pattern, replacement, text, count=1)


ENTITY_EXPANSION_XML = (
    '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;">]><opencv_storage>&b;</opencv_storage>'
)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: ENTITY_EXPANSION_XML, "DOCTYPE"),
        (lambda text: "<html></html>", "web page"),
        (lambda text: f"<opencv_storage>{'<a>' * 9000}{'</a>' * 9000}</opencv_storage>", "nested"),
        (replace_first(r'version="1.0"', 'version="1.0" encoding="x"'), "not valid XML"),
        (replace_first("HAAR", "HOG"), "only HAAR and LBP"),
        (replace_first("<width>12", "<width>9999"), "side of the window"),
        (replace_first("<width>12", "<width>4"), "outside the 4x10 window"),
        (replace_first(r"<internalNodes>0 -1 0", "<internalNodes>0 -1 9999"), "feature is 9999"),
        (replace_first(r"<internalNodes>0 -1 0", "<internalNodes>0 -1 -1"), "feature is -1"),
        (replace_first(r"<internalNodes>0 -1", "<internalNodes>0 -2"), "child is -2"),
        (replace_first(r"<internalNodes>0 -1", "<internalNodes>1 -1"), "child is 1"),
        (replace_first(r"<internalNodes>0", "<internalNodes>1 0 0 0 1"), "expected a later node"),
        (replace_first(r"<internalNodes>0", "<internalNodes>"), "expected 4 per node"),
        (replace_first(r"<leafValues>\S+", "<leafValues>nan"), "finite"),
        (replace_first(r"<rects><_>\d+", "<rects><_>-3"), "side of a rectangle"),
        (replace_first(r"<rects>", "<rects>" + "<_>0 0 1 1 1</_>" * 2), "expected at most 3"),
        (replace_first(r"<stages>", "<stages><_>1</_>"), "missing"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, corrupt, message):
    with pytest.raises(bw.Error, match=message):
        bw.load(write_cascade(tmp_path, corrupt(generate_cascade_xml())))


@settings(max_examples=150)
@given(st.sampled_from(CASCADE_KINDS), st.randoms(use_true_random=False))
def test_corrupt_file_runs_or_is_rejected(tmp_path_factory, kind, random):
    tokens = re.split(r"(<[^>]*>|\s+)", generate_cascade_xml(kind[0], nodes=kind[1], stages=1))
    for _ in range(random.randint(1, 2)):
        index = random.choice(
            [i for i, token in enumerate(tokens) if token.strip() and "<" not in token]
        )
        tokens[index] = random.choice(["", "-1", "0", "2", "1e9", "0.5", "x", "<_>1</_>", "<a/>"])
    try:
        actual = bw.load(write_cascade(tmp_path_factory.mktemp("c"), "".join(tokens)))(
            create_texture(40, 30)
        )
    except bw.Error as error:
        assert "cascade.xml" in str(error)
    else:
        assert ((actual.xyxy >= 0) & (actual.xyxy <= 40)).all()


def test_encodings_comments_and_line_endings(tmp_path):
    text, image = generate_cascade_xml(), create_texture(90, 70)
    expected = bw.load(write_cascade(tmp_path, text))(image).xyxy
    commented = text.replace("<stages>", "<!--- Jos\xe9 ----><stages>").replace("\n", "\r\n")
    for content in (
        commented.encode("latin-1"),
        f"\n{text}".encode("utf-8-sig"),
        text.encode("utf-16"),
    ):
        (tmp_path / "A.XML").write_bytes(content)
        assert np.array_equal(bw.load(tmp_path / "A.XML")(image).xyxy, expected)
