"""Injects each fault into each model, and counts how often doctor reports it.

    python benchmarks/doctor.py CORPUS [--only yolox]

Each case gets its own random sample of unlabeled images.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import timing  # noqa: F401 - It switches telemetry off.

import boxwright as bw

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import faults

IMAGE_COUNT, STRUCTURAL_IMAGE_COUNT = 16, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    labels = json.loads((options.corpus / "coco50/person_keypoints_val2017.json").read_text())
    face_image_ids = {entry["image_id"] for entry in labels["annotations"] if entry["keypoints"][2]}
    face_image_ids |= {
        int(file.stem)
        for file in options.corpus.glob("coco64/labels/*")
        if any(row.startswith("0 ") and float(row.split()[4]) > 0.3 for row in file.open())
    }
    image_paths = sorted(options.corpus.glob("coco*/images/*.jpg"))
    for model in sorted(
        path for path in options.corpus.glob("models/*") if options.only in path.name
    ):
        # A person or face detector gets images that contain faces.
        is_single_class = bw.describe(model).class_count == 1
        pool = [
            file for file in image_paths if int(file.stem) in face_image_ids or not is_single_class
        ]
        with tempfile.TemporaryDirectory() as directory:
            for case in faults.generate_fault_cases(model, Path(directory)):
                rng = random.Random(
                    f"{options.seed} {model.name} {case.fault} {case.fault_location}"
                )
                is_structural = case.fault in faults.STRUCTURAL_FAULTS
                images = rng.sample(pool, STRUCTURAL_IMAGE_COUNT if is_structural else IMAGE_COUNT)
                findings = bw.doctor(case.model, images, **case.model_overrides).findings
                false_findings = [finding for finding in findings if finding.fault != case.fault]
                is_reported = any(finding.fault == case.fault for finding in findings)
                counts[case.fault, "cases"] += 1
                counts[case.fault, "named"] += is_reported if case.fault else not findings
                counts[case.fault, "also wrong"] += bool(false_findings)
                counts[case.fault, "surely wrong"] += any(
                    finding.certainty == "sure" for finding in false_findings
                )
                summaries = [f"{finding.certainty} {finding.fault}" for finding in findings]
                verdict = (
                    "ok  " if not false_findings and is_reported == bool(case.fault) else "MISS"
                )
                print(verdict, model.name, case.fault, case.fault_location, summaries, flush=True)
    for fault in dict.fromkeys(fault for fault, _ in counts):
        print(
            fault or "healthy",
            {key: count for (name, key), count in counts.items() if name == fault},
        )


if __name__ == "__main__":
    main()
