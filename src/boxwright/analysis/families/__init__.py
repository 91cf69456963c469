"""One matcher per family, supplying the conventions that a model file omits. First match wins."""

from boxwright.analysis.families import (
    anchored,
    decoded,
    detr,
    faces,
    heatmaps,
    mobile,
    operators,
    priors,
    ssd,
    yolo,
)

# For heads that only their own shapes identify, tried first: from a ProbeResult to a Spec.
RAW_MATCHERS = (operators.match_tflite_postprocess, priors.match_priors, heatmaps.match_heatmaps)
# For heads that are cut at their last convolutions: from HeadTraits to a Family.
GRID_MATCHERS = (
    *(faces.match_yunet, faces.match_scrfd, anchored.match_anchored, yolo.match_yolox),
    *(
        mobile.match_picodet,
        mobile.match_nanodet,
        yolo.match_damo,
        mobile.match_rtmdet,
        yolo.match_rep_vgg,
        yolo.match_ultralytics,
    ),
)
# For models that run uncut: from their outputs to a Spec.
UNCUT_MATCHERS = (
    detr.match_detr,
    ssd.match_detection_list,
    ssd.match_ssd,
    decoded.match_decoded_yolo,
)
