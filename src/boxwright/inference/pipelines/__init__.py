"""Preprocessing, inference and postprocessing, for each kind of memory and model."""
