"""An OpenVINO graph that one of its frontends reads from another framework's files."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.protocols import SerializedModel
from boxwright.graph.ir_graph import IrGraph, serialize_ir
from boxwright.runtime import vendor_imports

_UNSUPPORTED_OPERATORS = re.compile(
    r"(?:No conversion rule found for operations:|No creator found for) ([\w, ]+?)(?: node|\W*$)",
    re.MULTILINE,
)


class ImportedGraph(IrGraph):
    """`frontend` is OpenVINO's name for the reader, which is given the path `source`."""

    def __init__(self, frontend: str, source: Path, files: list[Path], remedy: str) -> None:
        self._openvino = vendor_imports.import_openvino()
        reader = self._openvino.frontend.FrontEndManager().load_by_framework(frontend)
        try:
            self.model = reader.convert(reader.load(str(source)))
        except Exception as cause:  # Its frontends' exceptions share no base class.
            if match := _UNSUPPORTED_OPERATORS.search(str(cause)):
                reason = f"it does not support the operators {match[1]}"
            else:
                reason = f"it is truncated or unsupported ({summarize_exception(cause)})"
            raise Error(f"OpenVINO cannot read {source}: {reason}. {remedy}") from cause
        if not (self.model.inputs and self.model.outputs):
            raise Error(f"{source} is truncated: it has no input or no output. {remedy}")
        for result in self.model.get_results():  # Of a tensor's aliases, keep the output's name.
            if result.get_friendly_name() in result.output(0).get_names():
                result.output(0).set_names({result.get_friendly_name()})
                result.input_value(0).set_names({result.get_friendly_name()})
        self._original_model: Any = self.model.clone()
        self.files, self.metadata = files, {}
        self._build_index()

    def serialize(self) -> SerializedModel:
        return serialize_ir(self._original_model)
