"""Reads text and XML files, and writes files atomically."""

from __future__ import annotations

import errno
import itertools
import logging
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from boxwright.core.errors import Error, summarize_exception

PathLike = str | os.PathLike[str]
# OpenCV's own files hold comments that are not valid XML: runs of dashes, and Latin-1 names.
_XML_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
# Path() reduces "://" to ":/". A scheme has two or more characters, unlike a Windows drive.
_URL_SCHEME = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):(?:[/\\]|$)")
_PREFIX_BYTES = 65_536
_log = logging.getLogger("boxwright")


def reject_url(path: PathLike | None, parameter: str = "The output path") -> None:
    """Raise if `path` is a URL. The message has only its scheme, as the rest may be a password."""
    if path is not None and (match := _URL_SCHEME.match(os.fspath(path))):
        raise Error(
            f"{parameter} is a URL ({match[1]}://...); expected a local path. "
            "Write to a local file, then upload or stream that file."
        )


def has_content(path: Path) -> bool:
    """Whether `path` is a regular file that is not empty."""
    return os.path.isfile(path) and path.stat().st_size > 0  # noqa: PTH113


def is_special_file(path: Path) -> bool:
    """Whether `path` is a named pipe or a device, which is written to and never replaced."""
    try:
        return stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError:
        return False


def read_prefix(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_PREFIX_BYTES)


def find_unused_path(path: Path) -> Path:
    """Return `path`, or else the first of name.1.ext, name.2.ext, ... that does not exist."""
    candidates = (
        path.with_name(f"{path.stem}.{index}{path.suffix}") for index in itertools.count(1)
    )
    return next(itertools.filterfalse(os.path.lexists, itertools.chain([path], candidates)))


def create_partial_file(path: Path) -> Path:
    """Create and return an empty name.partial.ext, for results that must not replace `path`."""
    create_with_permissions(
        partial := find_unused_path(path.with_suffix(f".partial{path.suffix}")), path
    )
    return partial


def rotate_file(path: Path) -> Path:
    """Rename `path` to the name.N.ext that is returned, and create an empty file at `path`."""
    target = _resolve_symlink(path)
    backup = target.rename(find_unused_path(target))
    create_with_permissions(target, backup)
    _log.info("Renamed the earlier %s to %s.", path, backup)
    return backup


def copy_permissions(source: Path, target: Path, extra_mode: int = 0) -> None:
    """Give `target` the owner, group, ACL and mode of `source`, as far as is permitted."""
    try:
        status = source.stat()
    except OSError:
        return
    if sys.platform != "win32":
        for owner_and_group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, *owner_and_group)
    if sys.platform == "linux":
        with suppress(OSError):
            acl = "system.posix_acl_access"
            os.setxattr(target, acl, os.getxattr(source, acl))
    with suppress(OSError):  # FAT and some network file systems have no modes.
        target.chmod(status.st_mode & 0o777 | extra_mode)


def create_with_permissions(path: Path, template: Path) -> None:
    """Create the empty file `path`, readable only by those who can read `template`."""
    path.unlink(missing_ok=True)
    is_restricted = os.path.isfile(template)  # noqa: PTH113
    path.touch(0o600 if is_restricted else 0o666, exist_ok=False)
    if is_restricted:
        copy_permissions(template, path, stat.S_IRUSR | stat.S_IWUSR)


def create_temporary_file(path: Path, temporary_path: Path | None = None) -> Path:
    """Create and return a hidden file for `replace_atomically`, with the extension of `path`."""
    reject_url(path)
    if os.path.isfile(path) and not os.access(path, os.W_OK):  # noqa: PTH113
        raise PermissionError(errno.EACCES, "it is write-protected")
    path.parent.mkdir(parents=True, exist_ok=True)
    name = f".{uuid.uuid4().hex[:12]}.partial{path.suffix}"
    create_with_permissions(
        temporary_path := temporary_path or _resolve_symlink(path).with_name(name), path
    )
    return temporary_path


def replace_atomically(temporary_path: Path, path: Path) -> None:
    """Replace the content of `path` atomically. Its permissions and a link to it are kept."""
    copy_permissions(path, temporary_path)
    try:
        if not is_special_file(path):
            temporary_path.replace(_resolve_symlink(path))
            return
    except OSError as cause:
        if cause.errno != errno.EXDEV:
            raise
    with atomic_write(path) as copy, temporary_path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    temporary_path.unlink()


def _resolve_symlink(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise Error(f"Cannot write {path}: {summarize_exception(cause)}.") from cause


@contextmanager
def atomic_write(path: Path, temporary_path: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, with the same extension, that replaces `path` on success.

    A fixed `temporary_path` lets the next run remove the file that a killed process leaves.
    """
    with report_write_errors(path):
        if is_special_file(path):
            yield path
            return
        temporary_path = create_temporary_file(path, temporary_path)
        try:
            yield temporary_path
            replace_atomically(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")


def write_files_atomically(
    contents: Mapping[Path, bytes | Iterable[bytes]],
    before_replace: Callable[[], None] | None = None,
) -> None:
    """Write all files before replacing any. On failure, remove the directories created."""
    # Unlike pathlib, os.path does not raise for an overlong name or an inaccessible directory.
    if conflicts := [path for path in contents if os.path.isdir(path)]:  # noqa: PTH112
        raise Error(
            f"Cannot write {conflicts[0]}: it is a directory. Remove it, or choose another path."
        )
    directories = {directory for path in contents for directory in path.parents}
    new_directories = [directory for directory in directories if not os.path.lexists(directory)]
    try:
        with ExitStack() as stack:
            for path, content in contents.items():
                with stack.enter_context(atomic_write(path)).open("wb") as stream:
                    stream.writelines([content] if isinstance(content, bytes) else content)
            if before_replace:
                before_replace()
    except BaseException:
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):
                directory.rmdir()
        raise


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries, or [] on an OSError, which the subsequent write reports."""
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


def reject_input_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output is an input. Inodes are compared, so links and aliases are detected."""

    def get_file_id(path: Path) -> tuple[int, int] | None:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return None
        return status.st_dev, status.st_ino

    input_ids = {get_file_id(path) for path in inputs} - {None}
    for path in outputs:
        reject_url(path)
        if get_file_id(path) in input_ids:
            raise Error(f"{path} is an input, and would be overwritten. Choose another output.")


def back_up_file(path: Path) -> Path:
    """Copy `path` to an unused NAME.bak, and return the path of the copy."""
    with report_write_errors(backup := find_unused_path(path.with_name(f"{path.name}.bak"))):
        create_with_permissions(backup, path)
        try:
            shutil.copyfile(path, backup)
        except OSError:
            backup.unlink()
            raise
    return backup


def read_text(path: Path, description: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise Error(
            f"Cannot read the {description} {path}: {summarize_exception(cause)}."
        ) from cause
    except UnicodeError as cause:
        raise Error(f"The {description} {path} is not UTF-8 text. Save it as UTF-8.") from cause


class _DoctypeRejectingBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ElementTree.ParseError("it has a DOCTYPE, which could declare entities")


def read_xml(path: Path) -> ElementTree.Element:
    try:
        text = _XML_COMMENT.sub(b"", path.read_bytes()).removeprefix(b"\xef\xbb\xbf").lstrip()
        return ElementTree.fromstring(
            text, ElementTree.XMLParser(target=_DoctypeRejectingBuilder())
        )
    except OSError as cause:
        raise Error(f"Cannot read {path}: {summarize_exception(cause)}.") from cause
    except (ElementTree.ParseError, LookupError, ValueError) as cause:
        raise Error(
            f"{path} is not valid XML, or is truncated: {str(cause).partition(': line')[0]}. "
            "Download or save it again."
        ) from cause
