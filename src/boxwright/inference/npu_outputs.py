"""Converts and postprocesses an NPU's outputs for a split model's body."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright.backends.probe import Probe, Tensors
from boxwright.core.errors import Error, validate_choice
from boxwright.core.head import Head, View
from boxwright.core.options import PostprocessOptions
from boxwright.core.protocols import SerializedModel
from boxwright.core.spec import Spec
from boxwright.core.split import BODY_FILENAME, TAIL_FILENAME, Split
from boxwright.core.tensor_view import as_tensor_view
from boxwright.formats.registry import load_graph
from boxwright.inference import hailo_nms
from boxwright.inference.npu_matching import index_by_name, match_output_keys
from boxwright.inference.postprocessor import (
    Postprocessor,
    Quantization,
    create_missing_scale_error,
    to_channels_last_head,
    validate_quantization,
)


class NpuOutputFormat(NamedTuple):
    """How the NPU's outputs differ from body.onnx's. `chip_sigmoid=True` means all scores."""

    layout: str = "nchw"
    quantization: Quantization | None = None
    mapping: Mapping[Any, str] | None = None
    chip_sigmoid: bool | Collection[str] = False


class NpuOutputAdapter:
    """Maps an NPU's outputs to the body's tensor names and, on request, its dtype and layout."""

    def __init__(self, split: Split, directory: Path, output_format: NpuOutputFormat) -> None:
        self.split, self._directory = split, directory
        self._mapping = dict(output_format.mapping or {})
        self.layout = validate_choice("layout", str(output_format.layout).lower(), ("nchw", "nhwc"))
        self._quantization = {
            key: validate_quantization(key, parameters)
            for key, parameters in (output_format.quantization or {}).items()
        }
        self._ranks = {tensor.name: len(tensor.shape) for tensor in split.tensors}
        self._get_output_keys = functools.lru_cache(maxsize=64)(self._compute_output_keys)
        self._lock = threading.Lock()
        tensor_by_name = index_by_name(split.tensors)
        names = output_format.chip_sigmoid
        if isinstance(names, bool):
            sigmoid_tensors = [tensor for tensor in split.tensors if names and tensor.has_scores]
        else:
            name_list = [names] if isinstance(names, str) else names
            sigmoid_tensors = [
                tensor_by_name[
                    validate_choice(
                        "A name in chip_sigmoid", self._mapping.get(name, name), tensor_by_name
                    )
                ]
                for name in name_list
            ]
        # A tensor that the body already activates gets no second sigmoid.
        self.sigmoid_tensors = frozenset(
            tensor.name for tensor in sigmoid_tensors if not tensor.activated
        )

    def _compute_output_keys(self, shapes: tuple[Any, ...]) -> tuple[dict[str, Any], Quantization]:
        keys = match_output_keys(self.split.tensors, dict(shapes), self.layout, self._mapping)
        aliases = {
            tensor.name: (keys[tensor.name], tensor.name, tensor.node)
            for tensor in self.split.tensors
        }
        quantization = {
            name: self._quantization[key]
            for name, names in aliases.items()
            for key in names[::-1]
            if key in self._quantization
        }
        return keys, quantization

    def map_outputs(self, outputs: Any) -> tuple[dict[str, Any], Quantization]:
        """Return batched views and their (scale, zero_point), both by body tensor name."""
        if not isinstance(outputs, Mapping):
            outputs = dict(enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]))
        views = {key: as_tensor_view(value) for key, value in outputs.items()}
        keys, quantization = self._get_output_keys(
            tuple([(key, view.shape) for key, view in views.items()])
        )
        view_by_name = {name: views[key] for name, key in keys.items()}
        for name, view in view_by_name.items():
            if len(view.shape) < self._ranks[name]:
                view_by_name[name] = view._replace(
                    shape=(1, *view.shape), strides=(0, *view.strides)
                )
            if view.dtype.kind != "f" and name not in quantization:
                raise create_missing_scale_error(keys[name], view.dtype)
        return view_by_name, quantization

    def dequantize_outputs(self, outputs: Any) -> Tensors:
        """Return float32 arrays that approximate body.onnx's outputs, in its layout."""
        view_by_name, quantization = self.map_outputs(outputs)
        arrays = {}
        for tensor in self.split.tensors:
            view = view_by_name[tensor.name]
            if view.on_gpu:
                raise Error(
                    f"{tensor.name} is on a GPU, but the tail runs on the host. Copy it there."
                )
            values = view.to_numpy().astype(np.float32)
            if view.dtype.kind != "f":
                scale, zero_point = map(np.float32, quantization[tensor.name])
                values = (values - zero_point) * scale
            if tensor.name in self.sigmoid_tensors:
                values = values.clip(1e-7, 1 - 1e-7)
                values = np.log(values / (1 - values))
            is_transposed = self.layout == "nhwc" and tensor.layout == "nchw"
            arrays[tensor.name] = np.ascontiguousarray(
                values.transpose(0, 3, 1, 2) if is_transposed else values
            )
        return arrays

    def run_tail(self, outputs: Any) -> Tensors:
        """Return the original model's outputs."""
        feeds = self.dequantize_outputs(outputs)
        with self._lock:
            return {name: np.array(value) for name, value in self._tail(feeds).items()}

    def run_body(self, tensor: np.ndarray) -> Tensors:
        """Return the float body's outputs for the first frame of the preprocessed `tensor`."""
        outputs = Probe(load_serialized_model(self._directory / BODY_FILENAME))(
            {self.split.input.name: tensor}
        )
        return {output.name: outputs[output.name][:1] for output in self.split.tensors}

    @functools.cached_property
    def _tail(self) -> Probe:
        return Probe(load_serialized_model(self._directory / TAIL_FILENAME))


def load_serialized_model(path: Path) -> SerializedModel:
    return load_graph(path).serialize()


class SplitPostprocessor(Postprocessor):
    """Runs the kernels on the NPU's tensors or, with `tail`, on the tail's outputs."""

    def __init__(
        self, spec: Spec, options: PostprocessOptions, adapter: NpuOutputAdapter, tail: bool
    ) -> None:
        self._adapter = adapter
        self._uses_tail = tail or spec.cut is None or spec.is_custom_nms_applicable(options)
        head = spec.outputs if self._uses_tail else spec.cut
        if head is None:
            raise Error("tail=True requires the Spec's outputs, which are unknown. Omit tail.")
        if not self._uses_tail:
            head = _mark_activated_views(spec, head, adapter.sigmoid_tensors)
            head = to_channels_last_head(head) if adapter.layout == "nhwc" else head
        super().__init__(spec, options, head)
        self._heads.append(hailo_nms.HEAD)

    def _select_head(self, outputs: Any) -> tuple[int, Mapping[str, Any], Quantization]:
        table = hailo_nms.parse_nms_output(outputs, self.spec.class_count or 1)
        if table is not None:
            return 1, {hailo_nms.TENSOR_NAME: table}, {}
        if self._uses_tail:
            return 0, self._adapter.run_tail(outputs), {}
        return 0, *self._adapter.map_outputs(outputs)


def _mark_activated_views(spec: Spec, head: Head, tensor_names: frozenset[str]) -> Head:
    if spec.coding != "sigmoid_square" and any(
        view and view.tensor in tensor_names
        for views in head.views
        for view in (views.box, views.size)
    ):
        raise Error(
            f"{spec.family} takes no sigmoid of its box sizes, so one on the NPU corrupts them. "
            "Compile without it on the box tensors."
        )

    if any(
        view.tensor in tensor_names for views in head.views for view in views.extra_views.values()
    ):
        raise Error(
            "A sigmoid on the NPU corrupts this model's masks, keypoints or angles. Compile "
            "without it on those tensors."
        )

    if any(views.background and views.background.tensor in tensor_names for views in head.views):
        raise Error(
            "This model's scores are a softmax, which a sigmoid on the NPU corrupts. Compile "
            "without it, and omit chip_sigmoid."
        )

    def mark_activated(view: View) -> View:
        return replace(view, activated=view.activated or view.tensor in tensor_names)

    return head.map_views(mark_activated)
