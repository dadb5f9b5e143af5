"""Writing files: a write either finishes or leaves what was there, and loses no one's work.

Each output is sealed with its kind and a checksum, so any edit shows.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError, first_line

# The readers of these pass over a comment at the end. Any other's seal is a hidden file beside it.
_SEALED_WITHIN = frozenset({".html", ".htm", ".md", ".svg", ".png", ".jpg", ".jpeg"})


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


def refusal(target: object, reason: str) -> StorageError:
    return StorageError(
        f"{target} {reason}, so it is not replaced. Choose another place, or pass overwrite=True."
    )


class Output:
    """A file that is to be written. Make it before the work, since that is when it is refused.

    Args:
        kind: What it holds, such as ``"report"``.
        overwrite: Replace whatever is there.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str, overwrite: bool = False) -> None:
        self.path, self.kind, self.overwrite = Path(path).expanduser(), kind, overwrite
        parallel.from_first(self._check)

    def _check(self) -> None:
        if os.path.isdir(self.path):  # noqa: PTH112 - unlike Path's, it never raises
            raise StorageError(f"{self.path} is a folder. Name a file for the {self.kind}.")
        has_content = os.path.exists(self.path) and self.path.stat().st_size  # noqa: PTH110
        if has_content and not self.overwrite and (reason := self.loss()):
            raise refusal(self.path, reason)

    def loss(self) -> str | None:
        """Why the file that is there must be kept, if it must."""
        if self.is_unedited():
            return None
        return f"is no {self.kind} that xbottleneck wrote, or has been edited since"

    def is_unedited(self) -> bool:
        with suppress(OSError):
            seal = b"" if self._seal_file is None else self._seal_file.read_bytes()
            content = self.path.read_bytes() + seal
            return content.endswith(self._seal(content[: -len(self._seal(b""))]))
        return False

    def _seal(self, content: bytes) -> bytes:
        checksum = hashlib.sha256(content).hexdigest()[:32]
        return f"\n<!-- xbottleneck {self.kind} {checksum} -->\n".encode()

    @property
    def _seal_file(self) -> Path | None:
        if self.path.suffix.lower() in _SEALED_WITHIN:
            return None
        return self.path.with_name(f".{self.path.name[:200]}.xbottleneck")

    def write(self, make: Callable[[], bytes]) -> Path:
        """Of several processes, only the first makes the content and writes it."""

        def write() -> None:
            content = make()
            self._check()  # a person may have edited it during the work
            seal, beside = self._seal(content), self._seal_file
            write_file(self.path, content if beside else content + seal)
            if beside:
                write_file(beside, seal)

        parallel.from_first(write)
        return self.path

    def write_text(self, text: str, encoding: str = "utf-8") -> Path:
        return self.write(lambda: text.encode(encoding, "backslashreplace"))
