"""Scores a detector against the expected detections of a model in the corpus's wild directory."""

import json

import numpy as np

import boxwright as bw
from tests.support.reference import compute_iou


def count_matches(detections, entries):
    """Match greedily by score, one to one, at the same class and an IoU of 0.5 or more."""
    is_unmatched = np.ones(len(detections), bool)
    for entry in entries if len(detections) else ():
        is_candidate = is_unmatched & (detections.class_ids == entry["class_id"])
        overlaps = compute_iou(entry["box"], detections.xyxy) * is_candidate
        if overlaps.max() >= 0.5:
            is_unmatched[overlaps.argmax()] = False
    return int((~is_unmatched).sum())


def compute_f1(corpus, name, model=None, load=bw.load, **options):
    """`model` replaces wild/`name`, for instance by a fused or converted copy of it."""
    path = corpus / "wild" / name
    expected = json.loads(path.with_suffix(".json").read_text())
    detector = load(model or path, conf=expected["conf"], iou=expected["iou"], **options)
    match_count = box_count = 0
    for image, entries in expected["images"].items():
        detections = detector(corpus / image)
        match_count += count_matches(detections, entries)
        box_count += len(detections) + len(entries)
    return 2 * match_count / box_count
