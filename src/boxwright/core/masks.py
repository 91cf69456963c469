"""Instance masks, stored as low-resolution logits per box and upsampled on demand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from boxwright.core.geometry import Size


class MaskPatch(NamedTuple):
    """One mask: the pixels of `box` (integer xyxy) where the interpolated `logits` are positive.

    In logit coordinates (x, y), the box's first pixel is at `origin`, and pixels are `step` apart.
    """

    logits: np.ndarray
    box: Sequence[int]
    origin: Sequence[float] = (0, 0)
    step: Sequence[float] = (1, 1)

    def to_mask(self) -> np.ndarray:
        """Return bool [box height, box width], by bilinear interpolation."""
        values = self.logits
        if not values.size:
            return np.zeros((self.box[3] - self.box[1], self.box[2] - self.box[0]), bool)
        for axis in (1, 0):  # The larger pass is last, where it copies contiguous rows.
            xy_index, last_index = 1 - axis, values.shape[axis] - 1
            coordinates = np.arange(self.box[xy_index + 2] - self.box[xy_index], dtype=np.float32)
            coordinates = (coordinates * self.step[xy_index] + self.origin[xy_index]).clip(
                0, last_index
            )
            lower = coordinates.astype(np.intp)
            interpolated = np.diff(values, axis=axis, append=np.float32(0)).take(lower, axis)
            interpolated *= np.expand_dims((coordinates - lower).astype(np.float32), xy_index)
            interpolated += values.take(lower, axis)
            values = interpolated
        return values > 0

    def translate_box(self, x: int, y: int) -> MaskPatch:
        left, top, right, bottom = self.box
        return self._replace(box=(left + x, top + y, right + x, bottom + y))


def merge_patches(patches: Sequence[MaskPatch]) -> MaskPatch:
    """Return the union of the masks."""
    boxes = np.array([patch.box for patch in patches])
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    logits = np.full((bottom - top, right - left), -1, np.float32)
    for patch in patches:
        x1, y1, x2, y2 = patch.translate_box(-left, -top).box
        logits[y1:y2, x1:x2][patch.to_mask()] = 1
    return MaskPatch(logits, (left, top, right, bottom))


class Masks:
    """`masks[i]` is bool [height, width], and `np.asarray(masks)` is bool [N, height, width]."""

    def __init__(self, patches: Sequence[MaskPatch], frame_size: Size) -> None:
        self.patches, self.frame_size = list(patches), frame_size

    def __len__(self) -> int:
        return len(self.patches)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), self.frame_size[1], self.frame_size[0]

    def __getitem__(self, index: Any) -> Any:
        rows = np.arange(len(self))[index]
        selected = Masks([self.patches[row] for row in np.atleast_1d(rows)], self.frame_size)
        return selected if rows.ndim else np.asarray(selected)[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        masks = np.zeros(self.shape, dtype or bool)
        for mask, patch in zip(masks, self.patches, strict=True):
            left, top, right, bottom = patch.box
            mask[top:bottom, left:right] = patch.to_mask()
        return masks

    def __repr__(self) -> str:
        return f"Masks({len(self)} in {self.frame_size[0]}x{self.frame_size[1]})"

    def crop(self, index: int) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the mask cropped to its box, and the box's (left, top)."""
        patch = self.patches[index]
        return patch.to_mask(), (patch.box[0], patch.box[1])

    @property
    def areas(self) -> np.ndarray:
        return np.array([np.count_nonzero(patch.to_mask()) for patch in self.patches], np.int64)

    def compute_run_lengths(self, index: int) -> np.ndarray:
        """Return alternating background and foreground run lengths, column-major as in COCO."""
        (pixels, (left, top)), (width, height) = self.crop(index), self.frame_size
        changes = np.diff(pixels, axis=0, prepend=False, append=False)
        y, x = np.divmod(np.flatnonzero(changes), max(pixels.shape[1], 1))
        # A run that continues into the next column gives two transitions at one index. Drop both.
        edges, edge_counts = np.unique((x + left) * height + y + top, return_counts=True)
        edges = edges[(edge_counts == 1) & (edges < width * height)]
        return np.diff(edges, prepend=0, append=width * height)

    def rle(self, index: int) -> dict[str, Any]:
        """Return the mask in COCO's compressed run-length encoding."""
        return encode_rle(self.compute_run_lengths(index), self.frame_size)

    def polygons(self, index: int) -> list[np.ndarray]:
        """Return (x, y) contours along pixel edges, which give the mask by the even-odd rule."""
        pixels, offset = self.crop(index)
        is_vertex = np.diff(np.diff(np.pad(pixels, 1), axis=0), axis=1)
        y, x = np.divmod(np.flatnonzero(is_vertex), is_vertex.shape[1])
        # In each row and each column, consecutive vertex pairs are the polygons' edges.
        vertical_neighbors, by_column = np.empty(len(x), np.intp), np.lexsort([y, x])
        vertical_neighbors[by_column] = by_column.reshape(-1, 2)[:, ::-1].ravel()
        points, neighbors, visited, polygons = (
            np.column_stack([x, y]) + offset,
            vertical_neighbors.tolist(),
            set(),
            [],
        )
        for point in range(0, len(x), 2):
            polygon = []
            while point not in visited:
                polygon += [point, point ^ 1]
                visited.update(polygon[-2:])
                point = neighbors[point ^ 1]
            polygons += [points[polygon]] if polygon else []
        return polygons


def encode_rle(run_lengths: np.ndarray, frame_size: Size) -> dict[str, Any]:
    """Encode as COCO does: each run minus the one two before, as a signed 5-bit varint."""
    values = run_lengths.astype(np.int64)
    values[3:] -= run_lengths[1:-2]
    shifted = values[:, None] >> np.arange(0, 35, 5)
    has_more = (shifted >> 4 != 0) & (shifted >> 4 != -1)
    is_needed = np.column_stack([np.ones(len(values), bool), has_more[:, :-1]])
    characters = ((shifted & 31 | has_more << 5) + 48)[is_needed].astype(np.uint8)
    return {"size": [frame_size[1], frame_size[0]], "counts": characters.tobytes().decode()}
