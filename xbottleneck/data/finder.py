"""Find the image file that a table's cell names, and its class and split folders."""

import hashlib
import itertools
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from xbottleneck.base.text import key, legible, quote, quote_all
from xbottleneck.data.images import SUFFIXES, file_digest, such_as, walk
from xbottleneck.data.splits import split_named

_IMAGE_FOLDER = re.compile(r"images?|imgs?|scans?")
_MASK_FOLDER = re.compile(r"(.+ )?(masks?|segmentations?|segs?|ground ?truths?|gt)|labels")
_ALIAS = re.compile(r"image [0-9a-f]{12}")
MASK_ENDING = re.compile(
    r"[ _-](?P<word>mask|seg|segmentation)(?P<number>[ _-]?(\d+|\(\d+\)))?$", re.IGNORECASE
)


def _parts(text: str) -> tuple[str, ...]:
    folded = unicodedata.normalize("NFC", legible(text)).casefold().replace("\\", "/")
    return tuple(part for part in folded.split("/") if part not in ("", ".", ".."))


def _shared_start(trails: Iterable[tuple[str, ...]]) -> list[str]:
    """The leading folders that all trails share, short of any trail's last."""
    levels = zip(*{trail[:-1] for trail in trails}, strict=False)
    return [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]


def alias(file: Path) -> str:
    """An anonymous name that `ImageFinder` can resolve. It does not reveal the file's name."""
    content = file_digest(file) + os.fsencode(file.name)
    return f"image {hashlib.sha256(content).hexdigest()[:12]}"


def relative_names(files: Sequence[Path], folder: Path | None = None) -> list[str]:
    """Paths relative to the deepest folder that holds all the files.

    Args:
        folder: The data's folder. No folder above it is named, even if some files lie outside it.
    """
    parents = {file.parent for file in files if file.is_absolute()}
    root = Path(os.path.commonpath(parents)) if parents else Path()
    root = root if folder is None or root.is_relative_to(folder) else folder
    paths = (Path(os.path.relpath(file, root)) if file.is_absolute() else file for file in files)
    return [legible(path.as_posix()) for path in paths]


def has_image_suffix(text: str) -> bool:
    return "." + text.rpartition(".")[2].lower() in SUFFIXES and "." in text


def _find_masks(files: Sequence[Path], root: Path) -> dict[Path, None]:
    """The masks, such as ``masks/a.png`` beside ``images/``, or ``a_mask.png``.

    A class may be called "mask" too. So a folder counts only if it lies beside one called "images",
    or if its files are named after those in the folder above.
    """
    stems = {(file.parent, file.stem) for file in files}
    folders = {above for parent, _ in stems for above in (parent, *parent.parents)}
    beside_images = {one.parent for one in folders if _IMAGE_FOLDER.fullmatch(key(one.name))}
    inner = {one for one in folders if one != root and one.is_relative_to(root)}
    named = {one for one in inner if _MASK_FOLDER.fullmatch(key(one.name))}

    def is_mask(file: Path) -> bool:
        stem = MASK_ENDING.sub("", file.stem)
        if stem != file.stem and (file.parent, stem) in stems:
            return True
        own = (folder for folder in file.parents if folder in named) if named else ()
        return any(one.parent in beside_images or (one.parent, stem) in stems for one in own)

    return dict.fromkeys(filter(is_mask, files))


class ImageFinder:
    """Finds files under a folder by a path from any system, a bare name, or a name's stem.

    Args:
        folder: Where the images are.
        others: More folders that a path may be relative to.
    """

    def __init__(self, folder: Path, others: Sequence[Path] = ()) -> None:
        self.folder = folder
        self._bases = list(dict.fromkeys([folder, *others]))

    @cached_property
    def _walked(self) -> tuple[list[Path], list[Path], list[Path]]:
        found, unread = walk(self.folder)
        masks = _find_masks(found, self.folder)
        return [file for file in found if file not in masks], list(masks), unread

    @property
    def files(self) -> list[Path]:
        return self._walked[0]

    @property
    def masks(self) -> list[Path]:
        """The files that are masks of other images. They are not among `files`."""
        return self._walked[1]

    @property
    def unread(self) -> list[Path]:
        return self._walked[2]

    @cached_property
    def _by_number(self) -> dict[str, Path]:
        return {file.stem.lstrip("0"): file for file in self.files if file.stem.startswith("0")}

    def padded(self, text: str) -> Path | None:
        """The file that a cell would name, if it had not lost its leading zeros."""
        return self._by_number.get(key(text).lstrip("0")) if key(text).isdigit() else None

    def why_not_found(self, text: str, found: Sequence[Path]) -> str:
        """The end of a message about a cell for which `find` gave none, or several."""
        if not text:
            return "is empty"
        if found:
            return f"has {quote(text)}, which could be {quote_all(found, 3)}; write its folder too"
        if file := self.padded(text):
            return (
                f"has {quote(text)}, but the file is {quote(file.name)}. The leading zeros were "
                "lost: keep that column as text"
            )
        return f"has {quote(text)}, which is not under {self.folder}"

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for file in self.files:
            for name in _parts(file.name)[-1:] + _parts(file.stem)[-1:]:
                index.setdefault(name, []).append(file)
        return index

    @cached_property
    def _by_alias(self) -> dict[str, list[Path]]:
        index: dict[str, list[Path]] = {}
        for file in self.files:
            index.setdefault(alias(file), []).append(file)
        return index

    @cached_property
    def _top_folders(self) -> set[str]:
        tops = {name for file in self.files for name in self.folders_of(file)[:1]}
        return set(_parts("/".join(tops))) - set(_parts(self.folder.name))

    def find(self, text: str, label: str | None = None, split: str | None = None) -> list[Path]:
        """The files that a cell could mean. The label and split choose among equal file names."""
        wanted = _parts(text)
        if not wanted:
            return []
        if exact := self._under(self.folder, text):
            return [exact]
        index = self._by_alias if _ALIAS.fullmatch(text) else self._by_name
        named = index.get(wanted[-1]) or self._by_name.get(key(wanted[-1]), [])
        found = [file for file in named if self._fits(wanted[:-1], file)]
        if len(found) > 1 and len(wanted) > 1:
            inside = [file for file in found if self.folders_of(file)]
            found = inside or found
        if len(found) > 1 and label is not None:
            found = [f for f in found if key(label) in map(key, self.folders_of(f))] or found
        if len(found) > 1 and split is not None:
            found = [f for f in found if self.split_of(f) == split] or found
        elsewhere = (self._under(base, text) for base in self._bases[1:])
        return found or [file for file in elsewhere if file][:1]

    @staticmethod
    def _under(base: Path, text: str) -> Path | None:
        path = base / text.replace("\\", "/")
        # Unlike Path.is_file, this does not raise on text that is too long to be a name.
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def _fits(self, folders: tuple[str, ...], file: Path) -> bool:
        """Whether one list of folders ends the other. A path from another machine is longer.

        A matching name is not enough: "cats/1.jpg" must not find "dogs/1.jpg".
        """
        own = _parts("/".join(self.folders_of(file)))
        if len(folders) > len(own) and folders[0] in self._top_folders:
            return False  # a path from this root, to a file that is not there
        shared = min(len(own), len(folders))
        return own[len(own) - shared :] == folders[len(folders) - shared :]

    def example(self, files: Sequence[Path]) -> str:
        """The first of some files, for the middle of a sentence."""
        return such_as(files[0].relative_to(self.folder))

    def folders_of(self, file: Path) -> tuple[str, ...]:
        """The folders between the root and a file."""
        root = self.folder.parts
        return file.parts[len(root) : -1] if file.parts[: len(root)] == root else ()

    def trail(self, file: Path) -> tuple[str, ...]:
        """The folders above a file, without the wrapper folders that an archive leaves."""
        return self.folders_of(file)[self._outer :]

    @cached_property
    def _outer(self) -> int:
        trails = {self.folders_of(file) for file in self.files}
        shared = _shared_start(trails)
        return next((at for at, name in enumerate(shared) if split_named(name)), len(shared))

    @cached_property
    def has_split_folders(self) -> bool:
        """Whether the top folders are splits. A class folder may be called "train" too."""
        trails = {self.trail(file) for file in self.files} - {()}
        inside = [trail for trail in trails if split_named(trail[0])]
        return len(inside) == len(trails) > 0 or len({t[:2] for t in inside if len(t) > 1}) > 1

    def split_of(self, file: Path) -> str | None:
        trail = self.trail(file)
        return split_named(trail[0]) if trail and self.has_split_folders else None

    def classes_of(self, files: Sequence[Path]) -> list[str | None]:
        """Each file's class: its folder at the first level below the splits where files differ."""
        trails = [self.trail(file)[bool(self.split_of(file)) :] for file in files]
        level = len(_shared_start(trail for trail in trails if trail))
        return [legible(trail[level]) if trail else None for trail in trails]
