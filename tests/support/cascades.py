"""Generates random cascades in OpenCV's format, and test images, without trained files."""

import os

import cv2
import numpy as np
import pytest

# (feature type, maximum nodes per tree)
CASCADE_KINDS = [("haar", 1), ("haar", 3), ("tilted", 1), ("tilted", 2), ("lbp", 1), ("lbp", 3)]


def require_opencv_4():
    cv2.setNumThreads(1)  # With more, its HOG may pair boxes with the wrong weights.
    if not hasattr(cv2, "CascadeClassifier"):
        assert "BOXWRIGHT_CORPUS" not in os.environ, "the reference is OpenCV 4"
        pytest.skip("the reference is OpenCV 4", allow_module_level=True)


def create_texture(width, height, seed=0, depth=3):
    """Return blobs at several scales, with a flat patch that the contrast test rejects."""
    rng, size = np.random.default_rng(seed), (width, height)
    layers = [rng.random((height // s + 2, width // s + 2, depth)) for s in (2, 7, 19)]
    image = sum(cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)
    image[: height // 3, : width // 3] = 1.5
    return np.clip(image * 170 - 128, 0, 255).astype(np.uint8)


def _generate_haar_feature(rng, window, allow_tilted):
    (width, height), tilted, rects = window, allow_tilted and rng.random() < 0.5, []
    for _ in range(rng.integers(2, 4)):
        if tilted:
            w, h = rng.integers(1, min(window) // 2 + 1, 2)
            rects.append((rng.integers(h, width - w + 1), rng.integers(height - w - h + 1), w, h))
        else:
            w, h = rng.integers(1, width + 1), rng.integers(1, height + 1)
            rects.append((rng.integers(width - w + 1), rng.integers(height - h + 1), w, h))
    areas = [w * h for *_, w, h in rects]
    weights = [-1, *(areas[0] / area / (len(rects) - 1) for area in areas[1:])]
    x, y, w, h = rects[0]
    if rng.random() < 0.6 and w > 1:  # Like trained features, which take the int16 path.
        parts = 2 if w < 3 else rng.integers(2, 4)
        part = w // parts
        rects = [(x, y, part * parts, h), (x + part, y + part * tilted, part, h)]
        weights = [-1, parts]
    rects_xml = "".join(
        f"<_>{' '.join(map(str, rect))} {weight:.4f}</_>"
        for rect, weight in zip(rects, weights, strict=True)
    )
    return f"<_><rects>{rects_xml}</rects><tilted>{int(tilted)}</tilted></_>"


def _generate_lbp_feature(rng, window):
    w, h = (rng.integers(1, side // 3 + 1) for side in window)
    x, y = rng.integers(window[0] - 3 * w + 1), rng.integers(window[1] - 3 * h + 1)
    return f"<_><rect>{x} {y} {w} {h}</rect></_>"


def generate_cascade_xml(kind="haar", window=(12, 10), nodes=1, seed=0, stages=4):
    """`kind` is haar, tilted or lbp. About half of the windows pass each stage."""
    rng, is_lbp, features, stage_elements = np.random.default_rng(seed), kind == "lbp", [], []
    for stage_index in range(stages):
        trees = []
        for _ in range(3 + 2 * stage_index):
            count, node_values = rng.integers(1, nodes + 1), []
            for node in range(count):
                sides = [-node, node + 1 if node + 1 < count else -count]
                test = rng.integers(-(2**31), 2**31, 8) if is_lbp else [rng.normal(0, 0.003)]
                node_values += [
                    *sides[:: rng.choice([1, -1]) if nodes > 1 else 1],
                    len(features),
                    *test,
                ]
                features.append(
                    _generate_lbp_feature(rng, window)
                    if is_lbp
                    else _generate_haar_feature(rng, window, kind == "tilted")
                )
            leaves = rng.uniform(0.2, 1, count + 1) * (-1) ** np.arange(count + 1)
            trees.append(
                f"<_><internalNodes>{' '.join(map(str, node_values))}</internalNodes>\n"
                f"<leafValues>{' '.join(map(str, leaves))}</leafValues></_>\n"
            )
        classifiers_xml = f"<weakClassifiers>{''.join(trees)}</weakClassifiers>"
        stage_elements.append(f"<_><stageThreshold>-0.1</stageThreshold>{classifiers_xml}</_>")
    return (
        '<?xml version="1.0"?>\n<opencv_storage><cascade><stageType>BOOST</stageType>\n'
        f"<featureType>{'LBP' if is_lbp else 'HAAR'}</featureType>\n"
        f"<height>{window[1]}</height><width>{window[0]}</width>\n"
        f"<featureParams><maxCatCount>{256 * is_lbp}</maxCatCount></featureParams>\n"
        f"<stages>{''.join(stage_elements)}</stages>\n<features>{''.join(features)}</features>"
        "</cascade></opencv_storage>\n"
    )


def write_cascade(directory, text, name="cascade.xml"):
    (directory / name).write_text(text)
    return str(directory / name)


def to_sorted_rows(boxes, *columns):
    """Return the rows sorted, because OpenCV's order varies."""
    return sorted(map(tuple, np.column_stack([np.reshape(boxes, (-1, 4)), *columns]).tolist()))


def to_xywh(detections):
    return np.hstack([detections.xyxy[:, :2], detections.xyxy[:, 2:] - detections.xyxy[:, :2]])
