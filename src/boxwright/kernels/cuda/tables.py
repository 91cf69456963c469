"""Argument records and launch dimensions of the CUDA kernels.

A kernel's only argument is a table's address, so its launch is constant and can be captured in a
CUDA graph.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from boxwright.kernels.head_plan import ANCHOR_SLICE, DECODE_PARAMS
from boxwright.kernels.jit import device_function, get_record
from boxwright.kernels.letterbox_job import LETTERBOX_JOB
from boxwright.kernels.pyramid import BAND, HIT, IMAGE

# One per frame. Steps are in elements. If `rows_per_sample` is 1 or 2, the frame holds only that
# many source rows per resized row.
PREPROCESS_TASK = np.dtype(
    [("job", LETTERBOX_JOB)]
    + [(name, "i8") for name in ("out", "width", "height", "planes", "plane_step", "pixel_step")]
    + [("element_bytes", "i8"), ("rows_per_sample", "i8")],
    align=True,
)
# One per frame. Uploading it zeroes `counter`. The fields after `slice_count` are addresses.
POSTPROCESS_TASK = np.dtype(
    [
        ("rules", DECODE_PARAMS),
        ("inverse_transform", "f4", (3, 2)),
        ("counter", "u4", 2),
        ("slice_count", "i8"),
    ]
    + [(name, "i8") for name in ("anchor_slices", "allowed", "keys", "boxes", "kept", "slots")]
    + [
        (name, "i8")
        for name in ("out_count", "out_boxes", "out_scores", "out_classes", "out_extras")
    ],
    align=True,
)
BOX_BYTES, KEPT_BYTES = 20, 28  # Corners and an angle; corners, an NMS group, a cosine and a sine.
MASK_TASK = np.dtype(
    [("prototypes", ANCHOR_SLICE)]
    + [(name, "i8") for name in ("count", "weight_count", "windows", "weights", "logits")],
    align=True,
)
EXTRAS_THREADS, MASK_BLOCKS = 128, 64

LETTERBOX_BLOCK = (32, 8, 1)
SELECT_CELLS, SELECT_LANES = 32, 8  # Cells per block, and threads per cell.
# Candidates per tile, and threads per candidate.
NMS_TILE_SIZE, SUPPRESS_LANES = 32, 16

# One per pass over a range of bands. `counter` keeps counting past `capacity`.
SCAN_TASK = np.dtype(
    [("image", IMAGE), ("counter", "u4", 2)]
    + [(name, "i8") for name in ("params", "bands", "first_band", "scratch", "hits", "capacity")],
    align=True,
)
SCAN_THREADS, SCAN_BLOCKS = 256, 128
SCAN_STEPS = {
    "cascade": ("shrink", "integrate", "scan"),
    "hog": ("shrink", "gradients", "votes", "blocks", "scan"),
}


@device_function
def compute_hog_layout(start: Any, band: Any, hog: Any) -> Any:
    """Return the offsets of a band's pixels, gradients, votes and blocks, and their end."""
    row_bytes, block_rows = 4 * band.phases * band.phase_length, band.rows // hog.grid[1]
    gradients = start + 3 * (band.rows + 2) * row_bytes
    votes = gradients + 2 * band.rows * row_bytes
    blocks = votes + block_rows * (hog.cells[1] + 1) * hog.bins * row_bytes
    return (
        start,
        gradients,
        votes,
        blocks,
        blocks + 4 * block_rows * hog.features * band.phase_length,
    )


@device_function
def get_band(task: Any, index: Any) -> Any:
    return get_record(task.bands, task.first_band + index, BAND)


@device_function
def write_hit(task: Any, hit_index: Any, band: Any, window: Any, score: Any) -> None:
    if hit_index < task.capacity:
        hit, index = get_record(task.hits, np.int64(hit_index), HIT), task.first_band + band
        window_columns = get_band(task, band).window_columns
        hit.band, hit.x, hit.y, hit.score = (
            index,
            window % window_columns,
            window // window_columns,
            score,
        )
