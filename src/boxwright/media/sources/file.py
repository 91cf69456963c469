"""Image and video files, named by a path, a directory or a glob."""

from __future__ import annotations

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Any

from boxwright.core.errors import Error, summarize_exception
from boxwright.core.files import PathLike
from boxwright.media.decode_options import DecodeOptions
from boxwright.media.images import IMAGE_SUFFIXES, read_pages, reject_url
from boxwright.media.sources.protocol import ConnectionOptions, SourceInfo, TimedFrame

_log = logging.getLogger("boxwright")
VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .qt .3gp .3g2 .f4v .mj2 .heics .mkv .webm .avi .divx .mpg .mpeg .mpe .m1v .m2v "
    ".m2p .mpv .vob .vro .ts .mts .m2ts .m2t .tod .trp .wmv .asf .wtv .flv .ogv .ogm .gif .h264 "
    ".264 .avc .h265 .265 .hevc .h266 .266 .vvc .h263 .av1 .obu .ivf .mjpeg .mjpg .y4m .mxf .dv "
    ".dav .nut .rm .rmvb".split()
)
# Files that normally accompany media. Any other skipped file may be media, so it is reported.
_SIDECAR_SUFFIXES = frozenset(
    ".txt .json .jsonl .csv .tsv .parquet .xml .yaml .yml .toml .ini .cfg .names .cache .md .log "
    ".html .py .sh .npy .npz .onnx .pt .bin .zip .db .xmp .aae .thm .srt .vtt .ifo .bup .wav .mp3 "
    ".m4a .aac".split()
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def list_media_files(source: str) -> list[Path]:
    """Return the file `source`, or the images and videos of a directory or glob, sorted."""
    reject_url(source)
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            candidates = list(path.iterdir())
        elif path.exists():
            return [path]
        elif glob.has_magic(source):
            candidates = _match_glob(path)
        else:
            raise Error(f"{source} does not exist. Check its path.")
    except OSError as cause:
        raise Error(f"Cannot read {source}: {summarize_exception(cause)}.") from cause
    media_suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    visible = [file for file in candidates if not file.name.startswith(".") and not file.is_dir()]
    files = [file for file in visible if file.suffix.lower() in media_suffixes]
    _report_skipped_files(source, visible, media_suffixes | _SIDECAR_SUFFIXES)
    if not files:
        raise Error(
            f"{source} contains no images or videos. For subdirectories, use 'directory/**/*'."
        )
    return sorted(files, key=_get_natural_sort_key)


def _match_glob(pattern: Path) -> list[Path]:
    """Brackets are literal in a directory that exists, and wherever a set matches no file."""
    directory = next((parent for parent in pattern.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    relative_pattern = str(pattern.relative_to(directory))
    for candidate in dict.fromkeys((relative_pattern, relative_pattern.replace("[", "[[]"))):
        if names := glob.glob(candidate, root_dir=directory, recursive=True):  # noqa: PTH207
            return [directory / name for name in names]
    return []


def _report_skipped_files(source: str, files: list[Path], known_suffixes: frozenset[str]) -> None:
    skipped = sorted(file for file in files if file.suffix.lower() not in known_suffixes)
    counts = Counter(file.suffix.lower() or "no extension" for file in skipped)
    if counts:
        _log.warning(
            "%s: skipped files of unknown type, such as %s (%s). Convert any that are images or "
            "videos to a supported format.",
            source,
            skipped[0].name,
            ", ".join(f"{suffix}: {count}" for suffix, count in counts.most_common()),
        )


def list_image_files(sources: PathLike | Iterable[PathLike], parameter_name: str) -> list[Path]:
    paths = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    images = [
        file for path in paths for file in list_media_files(os.fspath(path)) if not is_video(file)
    ]
    if paths and not images:
        raise Error(
            f"{parameter_name} names only videos; expected an image, a directory of images or a "
            "glob."
        )
    return images


def _get_natural_sort_key(path: Path) -> list[Any]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class FileSource:
    """The frames of one video, or the pages of one image."""

    def __init__(self, path: Path) -> None:
        self.path, self.info = path, SourceInfo(path, is_video(path))

    @staticmethod
    def matches(value: Any) -> bool:
        return isinstance(value, str | os.PathLike)

    @classmethod
    def create_sources(
        cls, value: PathLike, index: int, connection: ConnectionOptions
    ) -> list[FileSource]:
        return [cls(path) for path in list_media_files(os.fspath(value))]

    def read_frames(self, options: DecodeOptions, stop: Event) -> Generator[TimedFrame]:
        try:
            if not self.info.is_video:
                yield from read_pages(self.path, options.bit_depth)
                return
            from boxwright.media.video import VideoReader

            # In a relative path, FFmpeg would parse the text before a colon as a protocol.
            open_arguments = {"file": str(self.path.absolute())}
            with closing(VideoReader(str(self.path), open_arguments, options)) as video:
                self.info = self.info._replace(
                    frame_rate=video.frame_rate, frame_count=video.frame_count
                )
                yield from video
        except Error as error:
            if str(self.path) in str(error):
                raise
            raise Error(f"{self.path}: {error}") from error
