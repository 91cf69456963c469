"""Darknet: a .cfg and a .weights file, named by either, which are converted to an ONNX graph."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from boxwright.formats.base import ModelFormat
from boxwright.formats.darknet.companions import (
    find_cfg_and_weights,
    list_names_files,
    read_class_names,
)
from boxwright.formats.darknet.network import read_network
from boxwright.formats.darknet.weights import read_weights, validate_weight_count
from boxwright.graph.base import Graph

_log = logging.getLogger("boxwright")


def _list_companions(path: Path) -> list[Path]:
    pair = find_cfg_and_weights(path)
    return [file for file in (*pair, *list_names_files(*pair)) if file != path]


def _load_graph(path: Path) -> Graph:
    from boxwright.formats.darknet.convert import convert_network  # Slow to import.

    cfg_path, weights_path = find_cfg_and_weights(path)
    network = read_network(cfg_path)
    graph = convert_network(network, read_weights(weights_path, network))
    graph.files = [path, *_list_companions(path)]
    return graph


def _read_spec_fields(path: Path) -> dict[str, Any]:
    cfg_path, weights_path = find_cfg_and_weights(path)
    if cfg_path.with_suffix("") != weights_path.with_suffix(""):
        _log.info("Reading %s with %s.", weights_path, cfg_path)
    network = read_network(cfg_path)
    validate_weight_count(weights_path, network)
    spec, names_files = network.create_spec(), list_names_files(cfg_path, weights_path)
    if labels := read_class_names(names_files, network.heads[0].class_count):
        spec = spec.with_origin("read", "labels", labels=labels)
    return spec.to_dict()


DARKNET = ModelFormat(
    "Darknet",
    lambda path: path.suffix.lower() in (".cfg", ".weights"),
    _load_graph,
    _list_companions,
    converts_to="ONNX",
    read_spec_fields=_read_spec_fields,
)
