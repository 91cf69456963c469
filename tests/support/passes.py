"""Helpers for the tests of graph passes."""

import numpy as np

from boxwright.passes import sparse_branches


def force_sparse_branches(monkeypatch, cache_directory):
    """Disable the cost model, which rejects small models, and isolate the model cache."""
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(cache_directory))
    monkeypatch.setattr(sparse_branches, "_MIN_SAVED_MACS", -np.inf)
    monkeypatch.setattr(sparse_branches, "_MAX_COST_FRACTION", np.inf)


def get_op_types(model):
    return [node.op_type for node in model.graph.node]


def assert_outputs_close(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
