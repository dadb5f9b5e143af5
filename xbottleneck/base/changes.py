"""Atomic changes to several files: either all of them change, or none does.

Each new file is first written as a hidden draft beside its target. The folders are then locked, and
all the old files are set aside before any draft is renamed. An old file therefore never lies beside
a new one. If the process is killed during the renames, a journal in each folder lets the next
reader or writer finish them.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError, first_line, parse_json

_LOCK, _JOURNAL = ".xbottleneck.lock", ".xbottleneck.journal"
# The suffixes of the hidden files: a draft, a marker for a file to remove, and an old file.
_DRAFT, _UNWANTED, _OLD = "partial", "unwanted", "old"
_current: ContextVar["Transaction | None"] = ContextVar("change", default=None)


def _token() -> str:
    return uuid.uuid4().hex[:12]


def _flush(file: Path) -> None:
    with file.open("rb+") as handle:
        os.fsync(handle.fileno())


@contextmanager
def replacing_file(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes ``target`` as soon as the block finishes.

    Use it for a single file, such as a cache entry. It is independent of `together`.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:50]}.{_token()}.{_DRAFT}")
    try:
        yield draft
        _flush(draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(target: object) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that names the target."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{target} could not be written: {first_line(error)}.") from error


@contextmanager
def _locked(folders: Iterable[Path]) -> Iterator[None]:
    def tidy(file: Path) -> None:
        # filelock notices when a file that it waits for is deleted. On Windows it deletes its own.
        with suppress(OSError):
            file.unlink()

    with ExitStack() as stack:
        for folder in sorted(folders):  # in one order, so that no two processes wait for each other
            stack.enter_context(FileLock(folder / _LOCK))
            stack.callback(tidy, folder / _LOCK)
        yield


@dataclass
class Transaction:
    """The files that are to be written or removed together.

    Attributes:
        checks: Functions that raise if the change would lose data. They run under the lock.
    """

    token: str = field(default_factory=_token)
    targets: list[Path] = field(default_factory=list)
    checks: list[Callable[[], object]] = field(default_factory=list, compare=False)
    _removed_if_empty: set[Path] = field(default_factory=set, compare=False)

    def draft(self, target: Path) -> Path:
        """Return the path at which to write the new content of ``target``."""
        return self._add(target, _DRAFT)

    def remove(self, target: Path) -> None:
        """Remove ``target`` if it exists when the change is made, and its folder if it is empty."""
        self._add(target, _UNWANTED).touch()
        self._removed_if_empty.add(self.targets[-1].parent)

    def _add(self, target: Path, ending: str) -> Path:
        target = target.parent.resolve() / target.name
        if target in self.targets:
            raise StorageError(f"{target} is named for two outputs. Give each its own file.")
        self._removed_if_empty |= {folder for folder in target.parents if not folder.exists()}
        target.parent.mkdir(parents=True, exist_ok=True)
        self.targets.append(target)
        return self._hidden(len(self.targets) - 1, ending)

    def _hidden(self, at: int, ending: str) -> Path:
        target = self.targets[at]
        return target.with_name(f".{target.name[:50]}.{self.token}-{at}.{ending}")

    @property
    def _folders(self) -> set[Path]:
        return {target.parent for target in self.targets if target.parent.is_dir()}

    def _commit(self) -> None:
        if not self.targets:
            return
        with writing(self.targets[0].parent):
            drafts = [self._hidden(at, _DRAFT) for at in range(len(self.targets))]
            for draft in filter(Path.exists, drafts):
                _flush(draft)
            while True:
                for folder in self._folders:
                    finish_interrupted(folder)
                with _locked(self._folders):
                    if any((folder / _JOURNAL).exists() for folder in self._folders):
                        continue  # another process was killed while this one waited
                    for check in self.checks:
                        check()
                    if len(drafts) == 1 and drafts[0].exists():
                        drafts[0].replace(self.targets[0])
                    else:
                        self._rename_or_undo()
                    return

    def _renames(self) -> list[tuple[Path, Path]]:
        """List the remaining renames. Old files go in reverse order, so a page goes first."""
        aside: list[tuple[Path, Path]] = []
        into_place = []
        for at, target in enumerate(self.targets):
            if has_draft := self._hidden(at, _DRAFT).exists():
                into_place.append((self._hidden(at, _DRAFT), target))
            if (has_draft or self._hidden(at, _UNWANTED).exists()) and os.path.lexists(target):
                aside.insert(0, (target, self._hidden(at, _OLD)))
        return aside + into_place

    def _rename_or_undo(self) -> None:
        renames = self._renames()
        try:
            for folder in self._folders:
                names = [
                    os.path.relpath(one, folder) if one.anchor == folder.anchor else str(one)
                    for one in self.targets
                ]
                with replacing_file(folder / _JOURNAL) as draft:
                    draft.write_text(json.dumps({"token": self.token, "targets": names}), "ascii")
            for source, destination in renames:
                source.rename(destination)
        except BaseException:
            for source, destination in reversed(renames):
                if os.path.lexists(destination) and not os.path.lexists(source):
                    destination.rename(source)
            self._delete(self._journals())
            raise
        self._close()

    def _close(self) -> None:
        """Delete the hidden files, and the journals last, so that a kill can be cleaned up."""
        self._delete([*self._all_hidden(_UNWANTED, _OLD), *self._journals()])

    def _journals(self) -> list[Path]:
        each = ((folder, _interrupted(folder)) for folder in self._folders)
        return [folder / _JOURNAL for folder, found in each if found and found.token == self.token]

    def _all_hidden(self, *endings: str) -> list[Path]:
        return [self._hidden(at, ending) for ending in endings for at in range(len(self.targets))]

    @staticmethod
    def _delete(files: Iterable[Path]) -> None:
        for file in files:
            file.unlink(missing_ok=True)

    def _clear_away(self) -> None:
        with suppress(OSError):
            if not self._journals():  # otherwise the drafts are needed to finish the change
                self._delete(self._all_hidden(_DRAFT, _UNWANTED))
        for folder in sorted(self._removed_if_empty, reverse=True):
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def together() -> Iterator[Transaction]:
    """Commit all the outputs that are written in the block at its end, or none of them.

    A nested block joins the outer one.
    """
    if (change := _current.get()) is not None:
        yield change
        return
    token = _current.set(change := Transaction())
    try:
        yield change
        parallel.from_first(change._commit)
    finally:
        _current.reset(token)
        change._clear_away()


def _interrupted(folder: Path) -> Transaction | None:
    """Read the transaction in a folder's journal. Return None if there is no journal."""
    if not os.path.lexists(file := folder / _JOURNAL):
        return None
    try:
        journal = parse_json(file.read_bytes())
        targets = [Path(os.path.normpath(folder / name)) for name in journal["targets"]]
        return Transaction(bytes.fromhex(journal["token"]).hex(), targets)
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{file} is damaged. Delete it, and write the folder again.") from error


def finish_interrupted(folder: Path) -> None:
    """Wait for a change that is being made in a folder, or finish one whose process was killed."""
    with writing(folder):
        if (change := _interrupted(folder := folder.resolve())) is None:
            return
        with _locked(change._folders | {folder}):
            if _interrupted(folder) == change:
                for source, destination in change._renames():
                    source.rename(destination)
                change._close()
                (folder / _JOURNAL).unlink(missing_ok=True)
