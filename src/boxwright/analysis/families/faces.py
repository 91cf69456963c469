"""YuNet and SCRFD: face detectors with five landmarks."""

from __future__ import annotations

from boxwright.analysis.families.family import Family, HeadTraits, create_normalization
from boxwright.core.head import Keypoints

_LANDMARKS = Keypoints(5, 2)


def _has_landmarks(traits: HeadTraits) -> bool:
    return traits.match.keypoints == _LANDMARKS and not traits.match.candidate.is_single_map


def match_yunet(traits: HeadTraits) -> Family | None:
    candidate = traits.match.candidate
    if _has_landmarks(traits) and candidate.views.objectness and candidate.anchor_count == 1:
        defaults = {"channels": "bgr", "fit": "top_left", "pad": 0.0}
        return Family(
            "YuNet", "offset_exp", defaults, root_scores=True, normalized_defaults=defaults
        )
    return None


def match_scrfd(traits: HeadTraits) -> Family | None:
    """SCRFD has two boxes per cell and no anchors. Only its smallest models have one box."""
    candidate, has_relu = traits.match.candidate, "Sigmoid" not in traits.ops
    has_scrfd_layout = candidate.anchor_count == 2 or (
        candidate.anchor_count == 1 and _has_landmarks(traits) and has_relu
    )
    if (
        traits.has_distances(1)
        and candidate.class_count == 1
        and has_scrfd_layout
        and not candidate.is_single_map
    ):
        defaults = {**create_normalization(127.5, 128), "fit": "top_left", "pad": 0.0}
        return Family("SCRFD", "distances", defaults, cell_centre=0)
    return None
