"""Writing files: a write either finishes or leaves what was there, and loses no one's work.

Each output is sealed with its kind and a checksum, so any edit shows.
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

# The readers of these pass over a comment at the end. Any other's seal is a hidden file beside it.
_SEALED_WITHIN = frozenset({".html", ".htm", ".md", ".svg", ".png", ".jpg", ".jpeg"})
_inputs: ContextVar[tuple[Path, ...]] = ContextVar("inputs", default=())


def write_file(target: Path, content: bytes) -> None:
    """Whatever is there is replaced, so a path that the user chose goes through an `Output`."""
    with writing(target), replacing_file(target) as draft:
        draft.write_bytes(content)


def surviving_folder(target: Path) -> Path:
    """The folder to read for ``target``, even if a process was killed while it wrote there.

    Up to format 5, a save set the whole folder aside, and a kill could leave it so.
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
        finish_interrupted(self.path.parent)
        refuse_input(self.path)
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
            with together() as change, writing(self.path):
                change.checks.append(self._check)
                change.draft(self.path.resolve()).write_bytes(content if beside else content + seal)
                if beside:
                    change.draft(beside).write_bytes(seal)

        parallel.from_first(write)
        return self.path

    def discard(self) -> None:
        """Remove an earlier output that would not match those that are written with it."""

        def discard() -> None:
            with together() as change, writing(self.path):
                change.checks.append(self._check)
                for file in filter(None, (self.path, self._seal_file)):
                    change.remove(file)

        parallel.from_first(discard)

    def write_text(self, text: str, encoding: str = "utf-8") -> Path:
        return self.write(lambda: text.encode(encoding, "backslashreplace"))


def discard_unedited(paths: Iterable[Path], kind: str) -> None:
    """Remove those of some files that are our own outputs of a kind, as we wrote them."""
    for path in parallel.from_first(lambda: [one for one in paths if one.is_file()]):
        if parallel.from_first(Output(path, kind, overwrite=True).is_unedited):
            Output(path, kind).discard()
