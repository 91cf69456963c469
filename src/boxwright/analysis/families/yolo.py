"""YOLO models with one box per cell: YOLOX, v6, NAS, DAMO, and v8 with its successors."""

from __future__ import annotations

from boxwright.analysis.families.family import IMAGENET, Family, HeadTraits

YOLOX = Family(
    "YOLOX",
    "offset_exp",
    {"channels": "bgr", "fit": "top_left"},
    normalized_defaults={**IMAGENET, "fit": "top_left"},  # Weights from before release 0.1.1.
)


def match_yolox(traits: HeadTraits) -> Family | None:
    candidate, coding = traits.match.candidate, traits.match.box_fit.coding
    is_raw = coding is None and candidate.views.objectness and candidate.bin_count == 1
    if coding != "offset_exp" and not is_raw:
        return None
    # The first YOLOv6 has YOLOX's head, but takes RGB from 0 to 1 and upsamples by convolution.
    is_v6 = "ConvTranspose" in traits.ops and traits.probe_result.input_spec.divisor != 1
    return Family("YOLOv6", "offset_exp") if is_v6 else YOLOX


def match_damo(traits: HeadTraits) -> Family | None:
    is_raw = traits.probed_cell_center is None and "ConvTranspose" not in traits.ops
    if (traits.has_distances(8, 17) and traits.probed_cell_center == 0) or (
        traits.has_distances(17) and is_raw
    ):
        # PP-YOLOE and GFL have 17 bins too, and measure them from the cell's center.
        return Family(
            "DAMO-YOLO", "distances", {"fit": "stretch"}, cell_centre=0, is_uncertain=is_raw
        )
    return None


def match_rep_vgg(traits: HeadTraits) -> Family | None:
    """YOLOv6 and YOLO-NAS both use ReLU, and upsample with transposed convolutions."""
    if traits.has_distances(17) or (
        traits.has_distances(1) and {"ConvTranspose", "Relu"} <= traits.ops
    ):
        return Family("YOLOv6" if "Sigmoid" in traits.ops else "YOLO-NAS", "distances")
    return None


def match_ultralytics(traits: HeadTraits) -> Family | None:
    """Also matches any other head of distances, as uncertain unless the tail decodes them."""
    bin_count, is_raw = traits.match.candidate.bin_count, traits.probed_cell_center is None
    if bin_count == 1:
        is_uncertain = is_raw and not traits.match.candidate.is_conventional
        return Family("YOLO26", "distances", keypoints={"offset": 0.5}, is_uncertain=is_uncertain)
    name = "YOLOv10" if traits.is_end_to_end else "YOLOv8, v9, 11 or 12"
    has_picodet_head = bool(traits.head_ops & {"HardSigmoid", "HardSwish", "Clip"})
    is_uncertain = is_raw and (bin_count != 16 or has_picodet_head)
    return Family(
        name, "distances", keypoints={"gain": 2.0}, angle_is_logit=True, is_uncertain=is_uncertain
    )
