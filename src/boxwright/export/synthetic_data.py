"""Synthetic inputs for verifying an export: images, and head tensors with known detections."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from boxwright.core.frame import Frame
from boxwright.core.geometry import Size
from boxwright.inference.postprocessor import Postprocessor
from boxwright.kernels.head_plan import BACKGROUND, OBJECTNESS, SCORES

_ZERO_SCORE_LOGIT = -1000.0
_CLUSTER_SIZE = 3  # Adjacent cells, whose overlapping boxes exercise NMS.


def generate_image(size: Size, seed: int) -> Frame:
    """Return random color tiles, whose edges expose a misaligned resize."""
    (width, height), tile_side = size, max(min(size) // 23, 1)
    tiles = np.random.default_rng(seed).integers(
        0, 256, (height // tile_side + 1, width // tile_side + 1, 3), np.uint8
    )
    return Frame(tiles.repeat(tile_side, 0).repeat(tile_side, 1)[:height, :width], "rgb")


def synthesize_head_tensors(
    postprocessor: Postprocessor,
    feature_maps: Mapping[str, np.ndarray],
    input_size: Size,
    detection_count: int,
) -> dict[str, np.ndarray]:
    """Return copies in which about `detection_count` cells per frame pass, across all levels."""
    head = postprocessor.match_outputs(feature_maps, input_size).head
    sizes = [feature_maps[name].size for name in head.tensor_names]
    values = np.concatenate(
        [feature_maps[name].ravel() for name in head.tensor_names], dtype=np.float32
    )
    starts = np.cumsum([0, *sizes[:-1]])
    copies = {
        name: values[start : start + size].reshape(feature_maps[name].shape)
        for name, start, size in zip(head.tensor_names, starts, sizes, strict=True)
    }
    if view := head.views[0].frame_index:  # Any row may be written, so none may end the list.
        copies[view.tensor][..., view.start] = 0
    plan, options, rng = (
        postprocessor.match_outputs(copies, input_size).plan,
        postprocessor.options,
        np.random.default_rng(0),
    )
    column_count = int(plan.params[0]["score_columns"])
    classes = (
        sorted(options.classes) if options.classes and column_count > 1 else range(column_count)
    )

    def write_score(
        anchor_slice: Any, field: int, cells: Any, column: Any, probability: float
    ) -> None:
        raw_value = (
            probability
            if anchor_slice["activated"][field]
            else math.log(probability / (1 - probability))
            if probability
            else _ZERO_SCORE_LOGIT
        )
        offsets = (
            cells * anchor_slice["cell_step"][field] + column * anchor_slice["column_step"][field]
        )
        values[anchor_slice["address"][field] // 4 - 1 + offsets] = raw_value

    # Addresses start at the second float, since address zero marks an absent field.
    for anchor_slices in plan.get_anchor_slices((4 * starts + 4).tolist()):
        probabilities = rng.permutation(
            np.linspace(options.conf, 1, detection_count + 4)[2:-2]
        ).clip(1e-4, 1 - 1e-4)
        for anchor_slice in anchor_slices:
            write_score(
                anchor_slice,
                SCORES,
                np.arange(anchor_slice["cells"])[:, None],
                np.arange(column_count),
                0,
            )
            if anchor_slice["address"][OBJECTNESS]:
                write_score(anchor_slice, OBJECTNESS, np.arange(anchor_slice["cells"]), 0, 0.9999)
            if anchor_slice["address"][BACKGROUND]:
                write_score(anchor_slice, BACKGROUND, np.arange(anchor_slice["cells"]), 0, 0.5)
        for index, cluster_start in enumerate(range(0, detection_count, _CLUSTER_SIZE)):
            anchor_slice, class_id = anchor_slices[index % len(anchor_slices)], rng.choice(classes)
            cell = rng.integers(anchor_slice["cells"])
            for offset, probability in enumerate(
                probabilities[cluster_start : cluster_start + _CLUSTER_SIZE]
            ):
                write_score(
                    anchor_slice,
                    SCORES,
                    (cell + offset) % anchor_slice["cells"],
                    class_id,
                    probability,
                )
    return {
        name: value.astype(feature_maps[name].dtype, copy=False) for name, value in copies.items()
    }
