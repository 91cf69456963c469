"""Maps a model's class ids to a dataset's."""

from __future__ import annotations

import logging
import re
from collections import Counter

import numpy as np

from boxwright.core.errors import Error
from boxwright.core.labels import COCO, COCO_BY_ID
from boxwright.core.protocols import ModelInfo
from boxwright.core.spec import MAX_CLASSES
from boxwright.evaluation.datasets.dataset import Dataset

_log = logging.getLogger("boxwright")
_VOC_AS_COCO = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


def _normalize_name(name: str) -> str:
    normalized = re.sub(r"[\s_-]", "", name.casefold())
    return _VOC_AS_COCO.get(normalized, normalized)


def map_class_ids(model: ModelInfo, dataset: Dataset) -> np.ndarray:
    """Return the dataset's class id, or -1, for each model class. Match by name, then by order."""
    labels, class_count = model.labels, model.class_count or len(model.labels)
    names = dataset.names or (COCO if labels == COCO_BY_ID else ())
    label_counts = Counter(label.class_id for image in dataset.images for label in image.labels)
    # Roboflow lists a parent category first, which may have the name of a real one.
    id_by_name = {
        _normalize_name(names[i]): i
        for i in sorted(range(len(names)), key=label_counts.__getitem__)
    }
    mapped_ids = np.array([id_by_name.get(_normalize_name(label), -1) for label in labels], int)
    is_in_order = class_count == len(names) and all(
        mapped_id in (-1, i) for i, mapped_id in enumerate(mapped_ids)
    )
    if (mapped_ids >= 0).any() and not is_in_order:
        if missing_names := [names[i] for i in sorted(label_counts) if i not in mapped_ids]:
            summary = ", ".join(missing_names[:5]) + ", ..." * (len(missing_names) > 5)
            _log.warning(
                "The model lacks %d of the dataset's classes (%s). They score 0.",
                len(missing_names),
                summary,
            )
        return mapped_ids
    has_parent = len(names) == class_count + 1 and not label_counts[0]
    if (
        has_parent
        or is_in_order
        or (not names and dataset.class_count <= (class_count or MAX_CLASSES))
    ):
        if names and labels and not (mapped_ids >= 0).any():
            _log.warning("The model and the dataset share no class name, so are matched by order.")
        return np.arange(class_count or MAX_CLASSES) + has_parent
    raise Error(
        f"The model has {class_count or 'an unknown number of'} classes and the dataset has "
        f"{dataset.class_count}, with no name in common. Pass the model's as --labels."
    )
