"""Enumerates the ways to divide a level's feature maps into boxes, scores and extra fields."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from boxwright.core.head import LevelViews, View

COMMON_BIN_COUNTS = (16, 1)
_MAX_ANCHOR_COUNT = 9
_MAX_BIN_COUNT = 64
# In a single map with keypoints, a larger class count is tried only if the labels give it.
_MAX_UNLABELED_CLASS_COUNT = 8


@dataclass(frozen=True)
class LayoutCandidate:
    """`extra_width` is the column count of the angle, keypoints or mask weights.

    A single map is conventional if it starts with its box, and has a common bin count.
    """

    views: LevelViews
    anchor_count: int
    class_count: int
    bin_count: int = 1
    extra_width: int = 0
    is_conventional: bool = True

    @property
    def key(self) -> tuple[Any, ...]:
        """The layout without its tensor names, which is the same on every level."""
        starts = tuple((field, view.start) for field, view in self.views.to_dict().items())
        return starts, self.anchor_count, self.class_count, self.bin_count, self.extra_width

    @property
    def extra_view(self) -> View | None:
        return next(iter(self.views.extra_views.values()), None)

    @property
    def is_single_map(self) -> bool:
        return len({view.tensor for view in self.views}) == 1


def generate_candidates(
    channel_counts: dict[str, int], prototype_count: int, label_count: int | None
) -> Iterator[LayoutCandidate]:
    """If `prototype_count` is positive, every candidate has that many mask weights."""
    for names in itertools.permutations(channel_counts) if len(channel_counts) <= 4 else ():
        for anchor_count in range(1, _MAX_ANCHOR_COUNT + 1):
            if any(count % anchor_count for count in channel_counts.values()):
                continue
            map_views = [
                View(name, "planes", channel_counts[name] // anchor_count) for name in names
            ]
            if len(map_views) == 1:
                yield from _generate_single_map(
                    map_views[0], anchor_count, prototype_count, label_count
                )
                continue
            if not prototype_count:
                yield from _generate_multi_map(map_views, anchor_count)
            for candidate in _generate_multi_map(map_views[:-1], anchor_count):
                yield from _generate_with_extra(
                    candidate, map_views[-1], map_views[-1].columns, prototype_count
                )


def _generate_multi_map(map_views: list[View], anchor_count: int) -> Iterator[LayoutCandidate]:
    """Yields the candidate with one feature map each for boxes, scores and any objectness."""
    bin_count, remainder = divmod(map_views[0].columns, 4)
    has_valid_maps = len(map_views) == 2 or (len(map_views) == 3 and map_views[2].columns == 1)
    if has_valid_maps and not remainder and 1 in (anchor_count, bin_count):
        yield LayoutCandidate(LevelViews(*map_views), anchor_count, map_views[1].columns, bin_count)


def _generate_with_extra(
    candidate: LayoutCandidate, view: View, width: int, prototype_count: int
) -> Iterator[LayoutCandidate]:
    field = "mask_weights" if prototype_count else "angle" if width == 1 else "keypoints"
    if width == prototype_count or not (prototype_count or (width > 1 and width % 2 and width % 3)):
        yield replace(candidate, views=replace(candidate.views, **{field: view}), extra_width=width)


def _generate_single_map(
    box: View, anchor_count: int, prototype_count: int, label_count: int | None
) -> Iterator[LayoutCandidate]:
    def create_view(start: int) -> View:
        return replace(box, start=start)

    layouts = [(LevelViews(box, create_view(5), create_view(4)), 1)]
    bin_counts = COMMON_BIN_COUNTS if anchor_count == 1 else (1,) * (box.columns == 5)
    for views, bin_count in layouts + [
        (LevelViews(box, create_view(4 * bin_count)), bin_count) for bin_count in bin_counts
    ]:
        score_start, free_columns = views.scores.start, box.columns - views.scores.start
        if free_columns > 0 and not prototype_count:
            yield LayoutCandidate(views, anchor_count, free_columns, bin_count)
        class_counts = {
            *range(1, _MAX_UNLABELED_CLASS_COUNT + 1),
            label_count or 1,
            free_columns - 1,
        }
        for class_count in sorted(
            count
            for count in ({free_columns - prototype_count} if prototype_count else class_counts)
            if 0 < count < free_columns
        ):
            candidate, width = (
                LayoutCandidate(views, anchor_count, class_count, bin_count),
                free_columns - class_count,
            )
            yield from _generate_with_extra(
                candidate, create_view(score_start + class_count), width, prototype_count
            )
            # YOLOv5-face puts its class score last.
            if views.objectness and width > 1 and not prototype_count:
                candidate = replace(
                    candidate, views=replace(views, scores=create_view(score_start + width))
                )
                yield from _generate_with_extra(
                    candidate, create_view(score_start), width, prototype_count
                )
    if not prototype_count:
        yield from _generate_unconventional(box, anchor_count)


def _generate_unconventional(map_view: View, anchor_count: int) -> Iterator[LayoutCandidate]:
    """Yields a single map's other column orders and bin counts."""

    def generate_orders(widths: dict[str, int], bin_count: int) -> Iterator[LayoutCandidate]:
        for order in itertools.permutations(widths) if widths["scores"] > 0 else ():
            if order == tuple(widths) and bin_count in COMMON_BIN_COUNTS:
                continue
            starts = itertools.accumulate((widths[field] for field in order[:-1]), initial=0)
            views = {
                field: replace(map_view, start=start)
                for field, start in zip(order, starts, strict=True)
            }
            yield LayoutCandidate(
                LevelViews(**views),
                anchor_count,
                widths["scores"],
                bin_count,
                is_conventional=False,
            )

    yield from generate_orders({"box": 4, "objectness": 1, "scores": map_view.columns - 5}, 1)
    for bin_count in range(1, _MAX_BIN_COUNT + 1) if anchor_count == 1 else ():
        widths = {"box": 4 * bin_count, "scores": map_view.columns - 4 * bin_count}
        yield from generate_orders(widths, bin_count)
