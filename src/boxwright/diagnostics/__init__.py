"""Detects silent faults in a model, its preprocessing and its decoding."""
