"""The Spec: a model's preprocessing and output encoding, as immutable data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from boxwright.core import records
from boxwright.core.errors import Error
from boxwright.core.files import PathLike, write_text
from boxwright.core.fused import Fusion
from boxwright.core.geometry import FRAME_SIZED_FITS
from boxwright.core.head import Coding, Head, Keypoints, Level
from boxwright.core.input_spec import InputSpec
from boxwright.core.selection import Selection

if TYPE_CHECKING:
    from boxwright.core.options import PostprocessOptions

FORMAT_VERSION = 3  # Each version only adds fields, with defaults.
MAX_CLASSES = 65_536

Origin = Literal["given", "read", "probed", "assumed"]


@dataclass(frozen=True)
class TensorSpec:
    """A model output, with its shape at the Spec's input size. None is a data-dependent axis."""

    name: str
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Spec:
    """How to preprocess a model's input and decode its outputs, and each setting's origin.

    `outputs` describes the model's own outputs, and `cut` the tensors at its last convolutions.
    At least one is present. `coding`, `bins` and `angle_coding` apply to coded boxes.
    `fusion` is present in a fused model, whose `input` is then that of the network inside it.
    """

    input: InputSpec
    class_count: int | None
    levels: tuple[Level, ...] = ()
    coding: Coding | None = None
    bins: int = 1
    cut: Head | None = None
    outputs: Head | None = None
    output_tensors: tuple[TensorSpec, ...] = ()
    selection: Selection = field(default_factory=Selection)
    labels: tuple[str, ...] = ()
    family: str = "custom"
    fusion: Fusion | None = None
    origins: dict[str, Origin] = field(default_factory=dict, hash=False)
    keypoints: Keypoints | None = None
    angle_coding: Literal["radians", "sigmoid"] = "radians"

    def __post_init__(self) -> None:
        if self.class_count is not None and not 1 <= self.class_count <= MAX_CLASSES:
            raise Error(f"class_count is {self.class_count}; expected 1 to {MAX_CLASSES:,}.")
        if self.labels and self.class_count not in (None, len(self.labels)):
            raise Error(
                f"The model has {self.class_count} classes, but {len(self.labels)} labels were "
                "given. Give one label for each class, in the order used in training."
            )
        if self.cut is None and self.outputs is None:
            raise Error("The Spec has neither outputs nor cut; expected at least one.")
        if self.bins < 1 or (self.bins > 1 and self.coding != "distances"):
            raise Error(
                f"bins is {self.bins} with coding {self.coding!r}; expected 1, or more with "
                "coding 'distances'."
            )
        for head in filter(None, (self.cut, self.outputs)):
            self._validate_head(head)

    def _validate_head(self, head: Head) -> None:
        """The kernels do not check bounds, so every view is checked here."""
        level_count = len(self.levels) if head.gridded else 1
        if len(head.views) != level_count or not level_count:
            raise Error(
                f"A head has views for {len(head.views)} levels; expected {level_count or 1}."
            )
        if head.box_form == "coded":
            if self.coding is None or not head.gridded:
                raise Error("box_form is 'coded', which requires a coding and gridded=true.")
            if self.coding.startswith("sigmoid") and not all(
                level.anchors for level in self.levels
            ):
                raise Error(f"The coding {self.coding} needs anchors. Give them with --anchors.")
        if len({tuple(views.to_dict()) for views in head.views}) > 1:
            raise Error("A head's levels have different view fields; expected the same in each.")
        first_level = head.views[0]
        if first_level.class_id is None and self.class_count is None:
            raise Error("class_count is required for a head without a class_id view.")
        if bool(first_level.keypoints) > bool(self.keypoints):
            raise Error("A head has a keypoints view, but the Spec has no keypoints field.")
        if bool(first_level.mask_weights) != bool(head.prototypes):
            raise Error("A head has only one of mask_weights and prototypes; expected both.")
        if first_level.background and (first_level.scores.activated or first_level.class_id):
            raise Error("A background view requires per-class logits, without class_id. Remove it.")
        self._validate_grid_properties(head)
        if first_level.angle and self.input.fit == "stretch":
            raise Error("fit is 'stretch', which would shear rotated boxes. Choose another fit.")
        for views in head.views:
            for view_name, view in views.to_dict().items():
                end = view.start + self.get_column_count(view_name, head)
                if view.start < 0 or end > view.columns:
                    raise Error(
                        f"The {view_name} view reads columns {view.start} to {end - 1} of "
                        f"{view.tensor}, which has {view.columns}. "
                        "Check class_count, bins and start."
                    )

    def _validate_grid_properties(self, head: Head) -> None:
        views = head.views[0]
        if (head.y_first or views.size) and (head.box_form != "coded" or self.bins > 1):
            raise Error(
                f"A head has y_first or a size view, with box_form {head.box_form!r} and bins "
                f"{self.bins}; expected 'coded' and 1."
            )
        if head.peaks_only and (
            not head.gridded or head.count or views.class_id or views.background or views.objectness
        ):
            raise Error(
                "peaks_only requires a gridded head without count, class_id, background or "
                "objectness."
            )
        has_priors = self.coding in ("prior_exp", "prior_linear")
        if any(level.centres for level in self.levels) and not has_priors:
            raise Error(
                f"A level has centres, with coding {self.coding!r}; expected 'prior_exp' or "
                "'prior_linear'."
            )
        if any(level.spans_input for level in self.levels) and self.input.fit in FRAME_SIZED_FITS:
            raise Error(
                f"A level has spans_input, but fit is {self.input.fit!r}; expected a fit with a "
                "fixed input size."
            )

    @property
    def head(self) -> Head:
        """The head that the body outputs: `cut` if present, or else `outputs`."""
        head = self.cut or self.outputs
        assert head is not None
        return head

    def without_graph_resize(self) -> Spec:
        """Return the Spec of the graph from which `input.graph_resize` has been removed."""
        resize = self.input.graph_resize
        if resize is None:
            return self
        # The tail of a static model still scales boxes to the size of the removed input.
        has_stale_outputs = resize.restores_boxes and resize.input_size and self.cut
        return dataclasses.replace(
            self,
            input=dataclasses.replace(self.input, graph_resize=None),
            outputs=None if has_stale_outputs else self.outputs,
        )

    def is_custom_nms_applicable(self, options: PostprocessOptions) -> bool:
        """Whether `options` are compatible with the NMS that is built into the model.

        Its overlap measure and order may differ from greedy NMS, so only it reproduces its boxes.
        """
        custom_nms = self.outputs and self.outputs.custom_nms
        return bool(
            custom_nms
            and options.conf >= custom_nms.conf
            and options.max_det <= custom_nms.max_det
            and (options.iou, options.agnostic) == (custom_nms.iou, custom_nms.agnostic)
            and options.multi_label == custom_nms.multi_label
        )

    def get_bin_count(self, head: Head) -> int:
        """Return the number of columns per box coordinate in `head`."""
        return self.bins if head.box_form == "coded" and not head.reduced_bins else 1

    def get_column_count(self, view_name: str, head: Head) -> int:
        """Return the number of columns in the `LevelViews` field `view_name`."""
        side_count = 2 if head.views[0].size else 4
        column_counts = {
            "size": 2,
            "box": side_count * self.get_bin_count(head),
            "scores": 1 if head.views[0].class_id else self.class_count,
            "keypoints": self.keypoints and self.keypoints.count * self.keypoints.columns,
            "mask_weights": head.prototypes and head.prototypes.columns,
        }
        return column_counts.get(view_name) or 1

    def with_origin(self, origin: Origin, *setting_names: str, **changes: Any) -> Spec:
        """Return a copy with `changes`, in which `setting_names` have the origin `origin`."""
        origins = {**self.origins, **dict.fromkeys(setting_names, origin)}
        return dataclasses.replace(self, origins=origins, **changes)

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return records.format_json(self.to_dict())

    def save(self, path: PathLike) -> None:
        write_text(Path(path), self.to_json())

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Spec:
        fields = dict(content)
        version = fields.pop("version", FORMAT_VERSION)
        records.validate_version(version, FORMAT_VERSION, "This Spec")
        if "todo" in fields:
            raise Error(
                "This Spec is still a draft. Complete the steps in its todo field, then delete it."
            )
        spec: Spec = records.deserialize_value(cls, fields, "spec")
        return spec

    @classmethod
    def load(cls, path: PathLike) -> Spec:
        return cls.from_dict(records.read_json_object(Path(path), "Spec file"))
