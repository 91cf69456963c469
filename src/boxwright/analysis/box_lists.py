"""Infers the layout of a detection list from its values: corners, fractions and integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from boxwright.backends.probe import Tensors
from boxwright.core.head import BoxForm, Head, LevelViews, View
from boxwright.core.input_spec import InputSpec

# Row width to the start columns of (box, score, class id, frame index), most common first.
_ROW_LAYOUTS: dict[int, list[tuple[int | None, ...]]] = {
    6: [(0, 4, 5, None), (2, 1, 0, None), (0, 5, 4, None)],
    7: [(1, 6, 5, 0), (3, 2, 1, 0)],
}
_MAX_NORMALIZED_COORDINATE = 3.0  # A box may extend beyond the image.


def are_fractions(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def are_corners(rows: np.ndarray, min_fraction: float = 0.9) -> bool:
    return not len(rows) or bool((rows[:, 2:4] >= rows[:, :2]).all(1).mean() >= min_fraction)


def _generate_layouts(outputs: Tensors) -> Iterator[LevelViews]:
    def is_integral(name: str) -> bool:
        return outputs[name].dtype.kind in "iu" or bool(
            outputs[name].size and not (outputs[name] % 1).any()
        )

    for name, value in outputs.items():
        width = value.shape[-1] if value.ndim > 1 else 0
        for box, score, class_id, frame_index in _ROW_LAYOUTS.get(width, ()):
            views = [
                None if start is None else View(name, "rows", width, start)
                for start in (box, score, class_id, frame_index)
            ]
            if frame_index is None or value.ndim != 3:
                yield LevelViews(views[0], views[1], None, views[2], views[3])  # type: ignore[arg-type]
        if width in (4, 5):
            per_row_names = [
                key for key, tensor in outputs.items() if tensor.shape == value.shape[:-1]
            ]
            # A list may also hold prior indices, whose maximum exceeds that of the class ids.
            id_names = sorted(
                filter(is_integral, per_row_names), key=lambda key: outputs[key].max(initial=0)
            )
            scores = [View(key, "rows", 1) for key in per_row_names if key not in id_names]
            for view in [View(name, "rows", 5, 4)] if width == 5 else scores:
                if id_names:
                    yield LevelViews(
                        View(name, "rows", width), view, None, View(id_names[0], "rows", 1)
                    )


def infer_list_head(outputs: Tensors, input_spec: InputSpec) -> Head | None:
    def get_columns(view: View, width: int = 1) -> np.ndarray:
        rows = outputs[view.tensor].reshape(-1, view.columns).astype(np.float32)
        return rows[:, view.start : view.start + width]

    for views in _generate_layouts(outputs):
        assert views.class_id is not None
        scores = get_columns(views.scores)
        boxes = get_columns(views.box, 4)[scores[:, 0] > 0]
        if (get_columns(views.class_id) % 1).any() or not are_fractions(scores[scores != -1]):
            continue
        is_normalized = bool(
            boxes.size and np.quantile(np.abs(boxes), 0.9) < _MAX_NORMALIZED_COORDINATE
        )
        # TensorFlow models, which take NHWC input, put y first.
        form: BoxForm = "corners_yx" if is_normalized and input_spec.layout == "nhwc" else "corners"
        if not are_corners(boxes):
            if not (is_normalized and are_fractions(boxes)):
                continue
            form = "centre_size"
        used_names, batch_size = {view.tensor for view in views}, input_spec.batch or 1
        count_names = (
            key
            for key, tensor in outputs.items()
            if key not in used_names and tensor.size == batch_size and not tensor.flat[0] % 1
        )
        views = replace(views, scores=replace(views.scores, activated=True))
        return Head(
            (views,), form, is_normalized, False, selected=True, count=next(count_names, None)
        )
    return None
