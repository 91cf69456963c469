"""Explicit Specs, for tests that create their own output tensors."""

import json

import numpy as np

from boxwright.core.head import Head, Level, LevelViews, View
from boxwright.core.input_spec import InputSpec
from boxwright.core.spec import Spec, TensorSpec


def create_row_spec(class_count=1, size=(640, 640), **input_fields):
    """Describes one output of rows: corners, then a probability for each class."""
    box = View("rows", "rows", 4 + class_count)
    views = LevelViews(box, View("rows", "rows", 4 + class_count, 4, activated=True))
    head = Head((views,), "corners", gridded=False)
    return Spec(InputSpec("images", size, **input_fields), class_count, outputs=head)


def create_row_tensor(entries, class_count=1, dtype=np.float32):
    """Returns a batch of one, from (box, score, class id) entries."""
    table = np.zeros((1, len(entries), 4 + class_count), dtype)
    for row, (box, score, class_id) in zip(table[0], entries, strict=True):
        row[:4], row[4 + class_id] = box, score
    return table


def create_grid_spec(kind, class_count, size, strides, anchors=None):
    """Describes one raw map per level, in the layout of `reference.decode_level`."""
    box_columns = {"v8": 64, "v26": 4}.get(kind, 5)
    columns, names = box_columns + class_count, [f"map_{stride}" for stride in strides]
    views = tuple(
        LevelViews(
            View(name, "planes", columns),
            View(name, "planes", columns, box_columns),
            View(name, "planes", columns, 4) if box_columns == 5 else None,
        )
        for name in names
    )
    levels = tuple(
        Level(stride, 3, tuple(anchors[stride]), 2.0 if kind == "v5" else 1.0)
        if anchors
        else Level(stride)
        for stride in strides
    )
    codings = {"yolox": "offset_exp", "v5": "sigmoid_square", "darknet": "sigmoid_exp"}
    channels = columns * (3 if anchors else 1)
    shapes = [(1, channels, size[1] // stride, size[0] // stride) for stride in strides]
    return Spec(
        InputSpec("images", size),
        class_count,
        levels,
        codings.get(kind, "distances"),
        16 if kind == "v8" else 1,
        outputs=Head(views),
        output_tensors=tuple(map(TensorSpec, names, shapes)),
    )


def write_partial_spec(directory, content):
    (directory / "spec.json").write_text(json.dumps(content))
    return directory / "spec.json"
