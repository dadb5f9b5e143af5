"""Writing output files atomically, without overwriting anyone's work.

Each output gets a seal, which holds its kind and a checksum, so that a later edit is detected.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from xbottleneck.base import parallel
from xbottleneck.base.changes import finish_interrupted, replacing_file, together, writing
from xbottleneck.base.errors import StorageError

# These formats tolerate a trailing comment. Any other file gets its seal in a hidden file.
_SEALED_WITHIN = frozenset({".html", ".htm", ".md", ".svg", ".png", ".jpg", ".jpeg"})
_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())


def write_file(target: Path, content: bytes) -> None:
    """Replace a file unconditionally. For a path that the user chose, use `Output` instead."""
    with writing(target), replacing_file(target) as draft:
        draft.write_bytes(content)


def surviving_folder(target: Path) -> Path:
    """Return the folder to read for ``target``, even if a process was killed while writing it.

    Up to format 5, a save moved the whole folder aside, and a kill could leave it there.
    """
    finish_interrupted(target)
    resolved = target.resolve()
    aside = resolved.parent / f".{resolved.name}.previous"
    return aside if not resolved.exists() and aside.is_dir() else target


@contextmanager
def protecting(inputs: Iterable[Path]) -> Iterator[None]:
    """Within the block, no output may replace one of these files, not even with ``overwrite``."""
    token = _inputs.set(tuple(filter(os.path.isfile, inputs)))
    try:
        yield
    finally:
        _inputs.reset(token)


def refuse_input(target: Path) -> None:
    if os.path.exists(target) and target.resolve() in map(Path.resolve, _inputs.get()):  # noqa: PTH110
        raise StorageError(
            f"{target} is an input of this command, so it is not replaced. Write somewhere else."
        )


def refusal(target: object, reason: str) -> StorageError:
    return StorageError(
        f"{target} {reason}, so it is not replaced. Choose another place, or pass overwrite=True."
    )


class Output:
    """A file to be written. Create it before the work, so that a bad path is refused early.

    Args:
        kind: What the file holds, such as ``"report"``.
        overwrite: Replace an existing file, even one that was edited.
    """

    def __init__(self, path: str | os.PathLike[str], kind: str, overwrite: bool = False) -> None:
        self.path, self.kind, self.overwrite = Path(path).expanduser(), kind, overwrite
        parallel.from_first(self._check)

    def _check(self) -> None:
        if os.path.isdir(self.path):  # noqa: PTH112 - unlike Path's, it never raises
            raise StorageError(f"{self.path} is a folder. Name a file for the {self.kind}.")
        finish_interrupted(self.path.parent)
        refuse_input(self.path)
        has_content = os.path.exists(self.path) and self.path.stat().st_size  # noqa: PTH110
        if has_content and not self.overwrite and (reason := self.loss()):
            raise refusal(self.path, reason)

    def loss(self) -> str | None:
        """Return the reason that the existing file must be kept, or None."""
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
        """Write what ``make`` returns. With several processes, only the first one calls it."""

        def write() -> None:
            content = make()
            self._check()  # a person may have edited it during the work
            seal, beside = self._seal(content), self._seal_file
            with together() as change, writing(self.path):
                change.checks.append(self._check)
                change.draft(self.path.resolve()).write_bytes(content if beside else content + seal)
                if beside:
                    change.draft(beside).write_bytes(seal)

        parallel.from_first(write)
        return self.path

    def discard(self) -> None:
        """Remove an earlier output that would be stale beside the new ones."""

        def discard() -> None:
            with together() as change, writing(self.path):
                change.checks.append(self._check)
                for file in filter(None, (self.path, self._seal_file)):
                    change.remove(file)

        parallel.from_first(discard)

    def write_text(self, text: str, encoding: str = "utf-8") -> Path:
        return self.write(lambda: text.encode(encoding, "backslashreplace"))


def discard_unedited(paths: Iterable[Path], kind: str) -> None:
    """Remove each of these files that is an unedited output of this kind."""
    for path in parallel.from_first(lambda: [one for one in paths if one.is_file()]):
        if parallel.from_first(Output(path, kind, overwrite=True).is_unedited):
            Output(path, kind).discard()
