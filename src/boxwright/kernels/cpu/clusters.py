"""Clusters similar windows with union-find, and marks clusters nested in others."""

from __future__ import annotations

from typing import Any

from boxwright.kernels.jit import cpu_kernel, device_function

_GROUP_EPSILON = 0.2


@device_function
def _find_root(parents: Any, index: Any) -> Any:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@cpu_kernel
def label_clusters(boxes: Any, parents: Any) -> None:
    """Set each entry of `parents`, initially its own index, to the root of its cluster.

    `boxes` is [N, 4]: x, y, width and height, sorted by x.
    """
    for index in range(len(boxes)):
        x, y, width, height = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
        for other in range(index + 1, len(boxes)):
            dx, dy = boxes[other, 0] - x, boxes[other, 1] - y
            if dx > _GROUP_EPSILON * (width + height) * 0.5:
                break
            tolerance = (
                _GROUP_EPSILON * (min(width, boxes[other, 2]) + min(height, boxes[other, 3])) * 0.5
            )
            right, bottom = dx + boxes[other, 2] - width, dy + boxes[other, 3] - height
            if max(max(dx, abs(dy)), max(abs(right), abs(bottom))) <= tolerance:
                parents[_find_root(parents, other)] = _find_root(parents, index)
    for index in range(len(boxes)):
        parents[index] = _find_root(parents, index)


@cpu_kernel
def mark_nested(boxes: Any, member_counts: Any, is_nested: Any) -> None:
    for outer in range(len(boxes)):
        dx, dy = round(boxes[outer, 2] * _GROUP_EPSILON), round(boxes[outer, 3] * _GROUP_EPSILON)
        left, top = boxes[outer, 0] - dx, boxes[outer, 1] - dy
        right, bottom = left + boxes[outer, 2] + 2 * dx, top + boxes[outer, 3] + 2 * dy
        for inner in range(len(boxes)):
            x, y = boxes[inner, 0], boxes[inner, 1]
            if inner == outer or x < left or y < top:
                continue
            is_weaker = member_counts[inner] < 3 or member_counts[outer] > max(
                member_counts[inner], 3
            )
            if is_weaker and x + boxes[inner, 2] <= right and y + boxes[inner, 3] <= bottom:
                is_nested[inner] = True
