"""Runs a network in three stages: preprocess, infer and postprocess."""
