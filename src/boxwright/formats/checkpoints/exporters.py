"""The ONNX export command for each kind of checkpoint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple


class Exporter(NamedTuple):
    """`command` has `{file}` and `{directory}` fields, and upper-case words for the user to fill.

    Attributes:
        patterns: Each must match the start of a name in the checkpoint.
        setup: Where `command` runs.
    """

    name: str
    patterns: tuple[str, ...]
    setup: str
    command: str


TRANSFORMERS = Exporter(
    "Transformers",
    (r"class_labels_classifier\.|bbox_predictor\.|model\.(enc_score_head|decoder\.layers)\.",),
    'after pip install "optimum-onnx[onnxruntime]" timm',
    "optimum-cli export onnx --model {directory} --task object-detection exported",
)
KERAS = Exporter(
    "Keras",
    (),
    "after pip install tensorflow tf2onnx",
    'python -c "import sys, keras; keras.saving.load_model(sys.argv[1], compile=False)'
    ".export('model.onnx', format='onnx')\" {file}",
)
PADDLE = Exporter(
    "PaddleDetection",
    (),
    "in a checkout of PaddlePaddle/PaddleDetection, with its training CONFIG",
    "python tools/export_model.py -c CONFIG.yml -o weights={file} --output_dir exported",
)
PYTORCH = Exporter(
    "PyTorch",
    (),
    "with its repository's export script, or in Python with the MODEL that it was trained as",
    "torch.onnx.export(MODEL.eval(), (torch.zeros(1, 3, 640, 640),), 'model.onnx')",
)
_YOLO_MODULE = r"models\.yolo$"
# The first that matches applies. YOLOv7 and v9 are forks of YOLOv5, and keep its module names.
EXPORTERS = (
    Exporter(
        "TorchScript",
        (r"[^/]*/constants\.pkl$",),
        "after pip install torch onnx, with its input size in place of 640",
        # PyTorch 2.16 has no torch.jit.load.
        'python -c "import sys, torch; from torch.jit._serialization import load; '
        "torch.onnx.export("
        "load(sys.argv[1], 'cpu').eval(), (torch.zeros(1, 3, 640, 640),), 'model.onnx', "
        'dynamo=False)" {file}',
    ),
    Exporter(
        "Ultralytics",
        (r"ultralytics\.(nn|yolo)\.",),
        "after pip install ultralytics",
        "yolo export model={file} format=onnx",
    ),
    Exporter(
        "YOLOv6",
        (r"yolov6\.",),
        "in a checkout of meituan/YOLOv6",
        "python deploy/ONNX/export_onnx.py --weights {file}",
    ),
    Exporter(
        "YOLOv9",
        (_YOLO_MODULE, r"(RepNCSPELAN4|(Dual|Triple)?DDetect)$"),
        "in a checkout of WongKinYiu/yolov9",
        "python export.py --weights {file} --include onnx",
    ),
    Exporter(
        "YOLOv7",
        (_YOLO_MODULE, r"(IDetect|IAuxDetect|IKeypoint|SPPCSPC|MP|ReOrg)$"),
        "in a checkout of WongKinYiu/yolov7",
        "python export.py --weights {file} --grid",
    ),
    Exporter(
        "YOLOv5",
        (_YOLO_MODULE,),
        "in a checkout of ultralytics/yolov5",
        "python export.py --weights {file} --include onnx",
    ),
    Exporter(
        "YOLOX",
        (r"backbone\.backbone\.dark", r"head\.obj_preds\."),
        "in a checkout of Megvii-BaseDetection/YOLOX, with its experiment file EXP",
        "python tools/export_onnx.py -f EXP.py -c {file} --output-name model.onnx",
    ),
    Exporter(
        "MMDetection",
        (r"(bbox_head|roi_head|rpn_head)\.",),
        "in a checkout of open-mmlab/mmdeploy, with its training CONFIG and any IMAGE",
        "python tools/deploy.py configs/mmdet/detection/detection_onnxruntime_static.py "
        "CONFIG.py {file} IMAGE.jpg --work-dir exported",
    ),
    Exporter(
        "NanoDet",
        (r"(model\.|avg_model\.)?head\.gfl_cls\.",),
        "in a checkout of RangiLyu/nanodet, with its training CONFIG",
        "python tools/export_onnx.py --cfg_path CONFIG.yml --model_path {file}",
    ),
    Exporter(
        "RF-DETR",
        (r"(model\.)?backbone\.0\.projector\.",),
        'after pip install "rfdetr[onnx]"',
        'python -c "import sys, rfdetr; rfdetr.from_checkpoint(sys.argv[1]).export()" {file}',
    ),
    Exporter(
        "D-FINE",
        (r"decoder\.pre_bbox_head\.",),
        "in a checkout of Peterande/D-FINE, with its training CONFIG",
        "python tools/deployment/export_onnx.py -c CONFIG.yml -r {file}",
    ),
    Exporter(
        "RT-DETR",
        (r"decoder\.dec_score_head\.",),
        "in rtdetrv2_pytorch/ of a checkout of lyuwenyu/RT-DETR, with its training CONFIG",
        "python tools/export_onnx.py -c CONFIG.yml -r {file}",
    ),
    Exporter(
        "torchvision",
        (r"(model\.|module\.)?(rpn\.head|head\.classification_head)\.",),
        "after pip install torchvision onnx, with its BUILDER, such as fasterrcnn_resnet50_fpn, "
        "and its CLASS_COUNT, which includes the background",
        'python -c "import sys, torch, torchvision; '
        "m = torchvision.models.get_model(sys.argv[2], num_classes=int(sys.argv[3]), "
        "weights_backbone=None); s = torch.load(sys.argv[1], 'cpu'); "
        "m.load_state_dict(s.get('model', s)); "
        "torch.onnx.export(m.eval(), (torch.rand(1, 3, 640, 640),), 'model.onnx', dynamo=False)\" "
        "{file} BUILDER CLASS_COUNT",
    ),
    TRANSFORMERS,
)


def select_exporter(names: Sequence[str]) -> Exporter:
    def matches(exporter: Exporter) -> bool:
        return all(any(map(re.compile(pattern).match, names)) for pattern in exporter.patterns)

    return next(filter(matches, EXPORTERS), PYTORCH)
