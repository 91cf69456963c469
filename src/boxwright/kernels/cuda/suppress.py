"""Sorting and greedy NMS on CUDA: one block per frame."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from boxwright.core.formulas import ONE, ZERO, cos, is_iou_above, is_rotated_iou_above, minimum, sin
from boxwright.kernels import decode
from boxwright.kernels.cuda.tables import BOX_BYTES, KEPT_BYTES, NMS_TILE_SIZE, POSTPROCESS_TASK
from boxwright.kernels.jit import as_pointer, device_function, get_record

_SHARED_KEYS = 4096
_OUTPUT_INDEX_COUNT = NMS_TILE_SIZE + 1


@device_function
def _sort_keys(keys: Any, count: Any, thread: Any, thread_count: Any) -> None:
    """A bitonic sort in which every exchange is ascending, so `count` needs no padding."""
    run_length = 1
    while run_length < count:
        gap = run_length
        while gap:
            for pair in range(thread, (count + gap) >> 1, thread_count):
                low = 2 * pair - (pair & (gap - 1))
                high = low ^ (2 * gap - 1) if gap == run_length else low + gap
                if high < count and keys[high] < keys[low]:
                    keys[low], keys[high] = keys[high], keys[low]
            cuda.syncthreads()
            gap >>= 1
        run_length <<= 1


@device_function
def _is_suppressed_by(other: Any, box: Any, group: Any, rotation: Any, params: Any) -> Any:
    """`other` holds four corner coordinates, an NMS group, a cosine and a sine."""
    if other[4] != group:
        return False
    other_box = (other[0], other[1], other[2], other[3])
    if params.is_rotated:
        return is_rotated_iou_above(other_box, (other[5], other[6]), box, rotation, params.iou)
    return is_iou_above(box, other_box, params.iou)


def suppress(table: Any) -> None:
    """Test sorted candidates one tile at a time: against kept boxes, then within the tile."""
    shared_keys = cuda.shared.array(_SHARED_KEYS, np.int64)
    tile = cuda.shared.array((NMS_TILE_SIZE, 7), np.float32)
    overlap_masks = cuda.shared.array(
        NMS_TILE_SIZE, np.uint32
    )  # Bit j is set if the tile's earlier box j suppresses this one.
    output_indices = cuda.shared.array(
        _OUTPUT_INDEX_COUNT, np.int32
    )  # Each box's output index, or -1. The last entry is the kept count.

    task = get_record(table, cuda.blockIdx.x, POSTPROCESS_TASK)
    params, keys, count = task.rules, as_pointer(task.keys, np.int64), np.int64(task.counter[0])
    x, lane, lane_count = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockDim.y
    thread, thread_count = lane * NMS_TILE_SIZE + x, lane_count * NMS_TILE_SIZE
    fits_shared_memory = count <= _SHARED_KEYS
    if fits_shared_memory:
        for index in range(thread, count, thread_count):
            shared_keys[index] = keys[index]
        cuda.syncthreads()
        _sort_keys(shared_keys, count, thread, thread_count)
    else:
        _sort_keys(keys, count, thread, thread_count)

    kept_count: Any = 0
    first = 0
    while first < count and kept_count < params.max_det:
        tile_size = minimum(count - first, NMS_TILE_SIZE)
        index = first + minimum(x, tile_size - 1)
        key = shared_keys[index] if fits_shared_memory else keys[index]
        cell, class_id = decode.decode_key_position(key, params.class_span)
        corners = as_pointer(task.boxes + BOX_BYTES * cell, np.float32)
        box = (corners[0], corners[1], corners[2], corners[3])
        group = ZERO if params.agnostic else np.float32(class_id)
        rotation = (cos(corners[4]), sin(corners[4])) if params.is_rotated else (ONE, ZERO)
        if lane == 0:
            tile[x, 5], tile[x, 6] = rotation
            tile[x, 0], tile[x, 1], tile[x, 2], tile[x, 3] = box
            tile[x, 4], overlap_masks[x], output_indices[x] = group, 0, 0
        cuda.syncthreads()

        if params.suppress:
            for earlier in range(lane, kept_count, lane_count):
                other = as_pointer(task.kept + KEPT_BYTES * earlier, np.float32)
                if _is_suppressed_by(other, box, group, rotation, params):
                    output_indices[x] = -1
            for earlier in range(lane, x, lane_count):
                if _is_suppressed_by(tile[earlier], box, group, rotation, params):
                    cuda.atomic.or_(overlap_masks, x, np.uint32(1 << earlier))
        cuda.syncthreads()

        if thread == 0:
            kept_mask, total = np.int64(0), kept_count
            for member in range(tile_size):
                is_kept = (output_indices[member] == 0) & (
                    np.int64(overlap_masks[member]) & kept_mask == 0
                )
                is_kept &= total < params.max_det
                output_indices[member] = total if is_kept else -1
                kept_mask |= np.int64(is_kept) << member
                total += is_kept
            output_indices[NMS_TILE_SIZE] = total
        cuda.syncthreads()

        output_index, kept_count = (
            np.int64(output_indices[x]),
            np.int64(output_indices[NMS_TILE_SIZE]),
        )
        if x < tile_size and output_index >= 0:
            for side in range(lane, 7, lane_count):
                as_pointer(task.kept + KEPT_BYTES * output_index, np.float32)[side] = tile[x, side]
                if side < 4:
                    coordinate = decode.map_coordinate_to_frame(
                        tile[x, side], side, task.inverse_transform
                    )
                    as_pointer(task.out_boxes, np.float32)[4 * output_index + side] = coordinate
                elif side == 4:
                    as_pointer(task.slots, np.int32)[output_index] = cell
                    as_pointer(task.out_scores, np.float32)[output_index] = decode.decode_key_score(
                        key
                    )
                    as_pointer(task.out_classes, np.int32)[output_index] = class_id
        cuda.syncthreads()
        first += NMS_TILE_SIZE
    if thread == 0:
        as_pointer(task.out_count, np.int32)[0] = kept_count
