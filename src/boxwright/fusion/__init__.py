"""Builds a single graph from a raw frame to final detections."""
