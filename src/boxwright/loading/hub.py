"""Downloads a model and its companion files from a Hugging Face repository."""

from __future__ import annotations

import mmap
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from boxwright.core.errors import Error, format_install_hint, import_optional, summarize_exception
from boxwright.formats.checkpoints import exporters, refusal
from boxwright.formats.file_selection import format_choices, list_model_candidates
from boxwright.formats.hub_config import MODEL_CONFIG, PREPROCESSOR_CONFIG, read_model_config

_COMPANION_SUFFIXES = {
    ".xml": (".bin",),
    ".cfg": (".weights", ".names"),
    ".weights": (".cfg", ".names"),
    ".pdmodel": (".pdiparams",),
    ".json": (".pdiparams",),
}
_COMPANION_NAMES = {".xml": ("metadata.yaml",), ".pdmodel": ("infer_cfg.yml", "inference.yml")}
_RANGE_REQUEST_BYTES = 1 << 18
# A serialized StringStringEntryProto with the key "location", up to its value's length.
_LOCATION_ENTRY = b"\x0a\x08location\x12"


class _Repository:
    """`files` is None if the listing failed. Offline, cached files can still be opened by name.

    The hub's errors and its HTTP client's share no base class, so `Exception` is caught.
    """

    def __init__(self, name: str) -> None:
        self._hub: Any = import_optional("huggingface_hub", format_install_hint("hf"))
        self.name, (self.id, _, revision) = name, name.partition("@")
        self.revision = revision or None
        self.files: list[str] | None = None
        self._listing_error = ""
        try:
            self.files = self._hub.list_repo_files(self.id, revision=self.revision)
        except Exception as cause:
            self._listing_error = summarize_exception(cause)

    def list_available_files(self) -> list[str]:
        if self.files is not None:
            return self.files
        with suppress(Exception):
            root = Path(
                self._hub.snapshot_download(self.id, revision=self.revision, local_files_only=True)
            )
            names = [file.relative_to(root).as_posix() for file in root.rglob("*")]
            if list_model_candidates(names):
                return names
        raise Error(
            f"Cannot list {self.id} on Hugging Face: {self._listing_error}. Check the name and the "
            f"connection, or name a file, as in hf:{self.name}/model.onnx."
        )

    def download(self, file: str) -> Path:
        try:
            return Path(self._hub.hf_hub_download(self.id, file, revision=self.revision))
        except Exception as cause:
            models = format_choices(list_model_candidates(self.files or ()))
            is_misnamed = models and file not in (self.files or ())
            remedy = f"Its models are: {models}" if is_misnamed else "Check the name and connection"
            raise Error(
                f"Cannot fetch {file} from {self.id} on Hugging Face: "
                f"{summarize_exception(cause)}. {remedy}."
            ) from cause

    def download_optional(self, file: str) -> Path | None:
        if self.files is not None:
            return self.download(file) if file in self.files else None
        with suppress(Error):
            return self.download(file)
        return None

    def scan_checkpoint(self, file: str) -> list[str]:
        from boxwright.formats.checkpoints.scan import scan_names

        with suppress(Exception):
            options = {"revision": self.revision, "block_size": _RANGE_REQUEST_BYTES}
            with self._hub.HfFileSystem().open(f"{self.id}/{file}", "rb", **options) as stream:
                return scan_names(stream)
        return []


def download_model(name: str) -> Path:
    """`name` is hf:owner/repo, then optionally @revision, and /file or /directory."""
    parts = name.removeprefix("hf:").strip("/").split("/", 2)
    if len(parts) < 2:
        raise Error(f"{name} has no repository; expected hf:owner/repo or hf:owner/repo/file.")
    repository = _Repository("/".join(parts[:2]))
    file = _select_file(repository, "".join(parts[2:]))
    if refusal.is_checkpoint_name(file):
        raise _create_checkpoint_error(repository, file)
    path = repository.download(file)
    for companion in dict.fromkeys(_iterate_companions(repository, PurePosixPath(file), path)):
        repository.download_optional(companion)
    return path


def _select_file(repository: _Repository, subpath: str) -> str:
    prefix = f"{subpath}/" * bool(subpath)
    if subpath and not any(file.startswith(prefix) for file in repository.files or ()):
        return subpath
    files = [file for file in repository.list_available_files() if file.startswith(prefix)]
    # An IR needs its weights, and a repository may hold other XML, such as annotations.
    files = [file for file in files if not file.endswith(".xml") or f"{file[:-4]}.bin" in files]
    candidates = list_model_candidates(files)
    candidates = [file for file in candidates if file.lower().endswith(".onnx")] or candidates
    if not candidates:
        raise Error(
            f"hf:{repository.name}/{prefix} has no model file. Its files are: "
            f"{format_choices(files) or 'none'}."
        )
    if len(candidates) > 1 and not refusal.is_checkpoint_name(candidates[0]):
        raise Error(
            f"hf:{repository.name} has {len(candidates)} models: {format_choices(candidates)}. "
            f"Name one, as in hf:{repository.name}/{candidates[0]}."
        )
    return candidates[0]


def _iterate_companions(repository: _Repository, file: PurePosixPath, path: Path) -> Iterator[str]:
    suffix = file.suffix.lower()
    for config in (MODEL_CONFIG, PREPROCESSOR_CONFIG):
        yield from (str(directory / config) for directory in file.parents[:2])
    yield from (str(file.with_suffix(other)) for other in _COMPANION_SUFFIXES.get(suffix, ()))
    yield from (str(file.with_name(name)) for name in _COMPANION_NAMES.get(suffix, ()))
    if suffix == ".onnx":
        for location in _list_external_data(path):
            yield posixpath.normpath(file.parent / location)
    for other in map(PurePosixPath, repository.files or ()):
        is_darknet_text = other.parent == file.parent and other.suffix in (".cfg", ".names")
        is_variable = file.name == "saved_model.pb" and other.parent == file.parent / "variables"
        if is_variable or (is_darknet_text and suffix in (".cfg", ".weights")):
            yield str(other)


def _list_external_data(path: Path) -> set[str]:
    """Search the bytes, because parsing the model would slow every start."""
    locations = set()
    with (
        suppress(OSError, ValueError, IndexError),  # The loader reports an empty or damaged file.
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        offset = 0
        while (offset := content.find(_LOCATION_ENTRY, offset)) >= 0:
            offset += len(_LOCATION_ENTRY) + 1
            length = content[offset - 1]
            if length >= 128:  # A varint has seven bits per byte.
                length, offset = length - 128 + 128 * content[offset], offset + 1
            locations.add(content[offset : offset + length].decode(errors="replace"))
    return {name for name in locations if not name.startswith("/") and ".." not in name.split("/")}


def _create_checkpoint_error(repository: _Repository, file: str) -> Error:
    if repository.files is not None and file not in repository.files:
        models = format_choices(list_model_candidates(repository.files)) or "none"
        return Error(f"hf:{repository.name} has no file {file}. Its models are: {models}.")
    config_path = repository.download_optional(str(PurePosixPath(file).with_name(MODEL_CONFIG)))
    config = read_model_config(config_path.parent) if config_path else {}
    name = f"hf:{repository.name}/{file}"
    exporter = refusal.identify_checkpoint(name, config, lambda: repository.scan_checkpoint(file))
    directory = Path(repository.id.rpartition("/")[2]).absolute()
    options = ["--revision", repository.revision] if repository.revision else []
    options += ["--local-dir", str(directory)]
    files = [file]
    if exporter is exporters.TRANSFORMERS:  # It reads the configuration files too.
        parent = PurePosixPath(file).parent
        names = {file, str(parent / MODEL_CONFIG), str(parent / PREPROCESSOR_CONFIG)}
        files = sorted(names.intersection(repository.files or names))
    # With no file names, all are fetched: for shards, and for a name that would be an option.
    if "-of-" in file or file.startswith("-"):
        files = []
    arguments = map(refusal.quote_argument, (repository.id, *files, *options))
    return refusal.create_export_error(
        name, exporter, directory / file, f"hf download {' '.join(arguments)}"
    )
