"""Writes that either finish or leave what was there."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xbottleneck.base.errors import StorageError, first_line


def _beside(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:12]}.partial")


def _set_aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.previous")


def _flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes ``target`` if the block finishes."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _beside(target)
    try:
        yield draft
        _flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_file(target: Path, content: bytes) -> None:
    """Whatever is there is replaced, so a path that the user chose goes through an `Output`."""
    try:
        with replacing_file(target) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise StorageError(f"{target} could not be written: {first_line(error)}.") from error


def surviving_folder(target: Path) -> Path:
    """``target``, or its old contents if a process died in the middle of replacing it."""
    resolved = target.resolve()
    if resolved.name and not resolved.exists() and _set_aside(resolved).is_dir():
        return _set_aside(resolved)
    return target


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder, which becomes ``target`` if the block finishes.

    Whatever ``target`` holds under names that the block did not write is kept. A folder cannot be
    renamed over another, so the old one is first set aside, where `surviving_folder` finds it.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, previous = _beside(target), _set_aside(target)
    _recover(previous, target)
    was_inside = Path.cwd() if Path.cwd().is_relative_to(target) else None
    draft.mkdir()
    try:
        yield draft
        for file in draft.iterdir():
            _flush(file)
        if target.exists():
            target.rename(previous)
        draft.rename(target)
    finally:
        _recover(previous, target)
        shutil.rmtree(draft, ignore_errors=True)
    if was_inside is not None:
        os.chdir(was_inside)


def _recover(previous: Path, target: Path) -> None:
    """Move back what was set aside. Never a copy, since the user may have a file there open."""
    if not previous.is_dir():
        return
    if not target.exists():
        previous.rename(target)
        return
    for entry in list(previous.iterdir()):
        if not os.path.lexists(target / entry.name):
            entry.rename(target / entry.name)
    shutil.rmtree(previous, ignore_errors=True)
