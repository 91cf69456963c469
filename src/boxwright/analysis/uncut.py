"""Infers the Spec of a model that cannot be cut, from its outputs alone."""

from __future__ import annotations

from boxwright.analysis import families
from boxwright.analysis.hints import Hints
from boxwright.analysis.probe_result import ProbeResult, create_input_port
from boxwright.analysis.refusal import create_refusal
from boxwright.analysis.tail import Tail, create_random_maps
from boxwright.backends.probe import Probe
from boxwright.core.spec import Spec
from boxwright.graph import structure
from boxwright.graph.base import Subgraph


def analyze_uncut_model(probe_result: ProbeResult, hints: Hints) -> Spec:
    graph, input_spec = probe_result.graph, probe_result.input_spec
    names = [port.name for port in graph.outputs]
    if probe_result.feature_maps:  # Random maps cover each column's range; no image does.
        outputs = Tail(probe_result, names)(create_random_maps(probe_result, 1))
    else:
        probe = Probe(graph.extract(Subgraph([create_input_port(input_spec)], names)))
        outputs = probe({input_spec.name: probe_result.input_tensor})
    for matcher in families.UNCUT_MATCHERS:
        if spec := matcher(probe_result, outputs, hints):
            if not structure.has_data_dependent_shapes(graph):
                probe_result.output_shapes |= {name: value.shape for name, value in outputs.items()}
            return spec
    raise create_refusal(probe_result, outputs)
