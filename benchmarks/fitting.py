"""Runs doctor with the published priors and anchors withheld, and scores the Spec that it fits.

    python benchmarks/fitting.py CORPUS [--only retinaface] [--seed 1]

Each model gets the same random sample of unlabeled images of people.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import timing  # noqa: F401 - It switches telemetry off.

import boxwright as bw
from boxwright.analysis.families import anchored, prior_tables

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import wild

IMAGE_COUNT = 16
MODELS = (
    "wild/ultraface_slim_raw.onnx",
    "wild/retinaface_mnet025.onnx",
    "wild/blazeface_front_128.onnx",
    "models/yolov5n_raw5d.onnx",
    "wild/yolo_fastest_voc.tflite",
    "wild/rtmdet_nano.onnx",
)


def withhold_tables() -> None:
    prior_tables.PUBLISHED_PRIORS = ()
    for table in anchored.PUBLISHED_ANCHORS:
        table |= {stride: ((stride, stride),) * len(sizes) for stride, sizes in table.items()}


def list_person_images(corpus: Path) -> list[Path]:
    labels = json.loads((corpus / "coco50/person_keypoints_val2017.json").read_text())
    image_ids = {entry["image_id"] for entry in labels["annotations"] if entry["keypoints"][2]}
    image_ids |= {
        int(file.stem)
        for file in corpus.glob("coco64/labels/*")
        if any(row.startswith("0 ") and float(row.split()[4]) > 0.3 for row in file.open())
    }
    return [path for path in sorted(corpus.glob("coco*/images/*")) if int(path.stem) in image_ids]


def compute_f1(corpus: Path, model: Path, spec: bw.Spec) -> float:
    if model.parent.name == "wild":
        return wild.compute_f1(corpus, model.name, spec=spec)
    detector, match_count, box_count = bw.load(model, spec=spec, shape="model"), 0, 0
    for image, entries in json.loads((corpus / f"expected/{model.stem}.json").read_text()).items():
        detections = detector(corpus / image)
        match_count += wild.count_matches(detections, entries)
        box_count += len(detections) + len(entries)
    return 2 * match_count / box_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    images = random.Random(options.seed).sample(list_person_images(options.corpus), IMAGE_COUNT)
    withhold_tables()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["BOXWRIGHT_CACHE"] = directory  # A cached Spec would hold the tables' values.
        for model in (options.corpus / name for name in MODELS if options.only in name):
            start = time.process_time()
            diagnosis = bw.doctor(model, images)
            seconds = time.process_time() - start
            f1 = compute_f1(options.corpus, model, diagnosis.spec) if diagnosis.spec else 0
            findings = [f"{finding.certainty} {finding.fault}" for finding in diagnosis.findings]
            print(
                model.name, f"F1 {f1:.3f}, CPU {seconds:.0f} s", findings, diagnosis.fit, flush=True
            )


if __name__ == "__main__":
    main()
