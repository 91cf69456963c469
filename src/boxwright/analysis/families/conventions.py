"""Conventions that prior and heatmap families share: the frame-sized input, and COCO's labels."""

from __future__ import annotations

import math
from dataclasses import replace

from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult
from boxwright.core.labels import COCO_BY_ID
from boxwright.core.spec import Spec

# Larger frames are downscaled, which bounds the time and memory for one frame.
MAX_NATIVE_SIZE = (1280, 1280)


def adopt_frame_size(spec: Spec, probe_result: ProbeResult, hints: Hints) -> Spec:
    """Selects the `native` fit, unless the model is static or its size has been chosen."""
    if not spec.input.resizable or hints.input_size or "imgsz" in probe_result.graph.metadata:
        return spec
    # The probed size is a multiple of every stride, so the outputs' shapes scale with it.
    size, shapes = spec.input.size, probe_result.output_shapes
    scale = MAX_NATIVE_SIZE[0] // size[0]
    grid_sides = {side for level in spec.levels for side in level.get_grid_size(size)}
    min_row_count = min(math.prod(level.get_grid_size(size)) for level in spec.levels)
    for name, shape in shapes.items():
        if len(shape) == 4 and shape[1] == shape[2] in grid_sides and shape[2] != shape[3]:
            factors = [1, scale, scale, 1]
        elif len(shape) == 4 and shape[2] == shape[3] in grid_sides:
            factors = [1, 1, scale, scale]
        else:
            factors = [scale**2 if length == max(shape) >= min_row_count else 1 for length in shape]
        shapes[name] = tuple(map(math.prod, zip(shape, factors, strict=True)))
    return replace(spec, input=replace(spec.input, size=MAX_NATIVE_SIZE, fit="native", pad=0.0))


def assume_coco_labels(spec: Spec) -> Spec:
    """90 classes are COCO's category ids, without the background at id 0."""
    if spec.class_count != len(COCO_BY_ID) - 1:
        return spec
    return spec.with_origin("assumed", "labels", labels=COCO_BY_ID[1:])
