"""Runs the CPU kernels' NMS on plain arrays, for comparison with other libraries."""

import numpy as np

from boxwright.kernels.cpu.suppress import sort_keys, suppress_overlaps
from boxwright.kernels.decode import encode_key
from boxwright.kernels.jit import cpu_kernel


@cpu_kernel
def run_nms(boxes, scores, iou_threshold):
    """Return the indices of the kept float32 corner `boxes`, by descending positive score."""
    keys = np.empty(len(scores), np.int64)
    for index in range(len(scores)):
        keys[index] = encode_key(scores[index], index)
    keys = sort_keys(keys)
    kept_count = suppress_overlaps(
        keys, boxes, np.int64(1), np.bool_(True), np.float32(iou_threshold), len(keys)
    )
    for index in range(kept_count):
        keys[index] &= 0xFFFFFFFF
    return keys[:kept_count]
