"""What every `explain` shares: its inputs, and its results for a folder or a list."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from xbottleneck.base import parallel
from xbottleneck.base.changes import together
from xbottleneck.base.devices import moved
from xbottleneck.base.errors import DataError, UsageError, check_count, itemize
from xbottleneck.base.files import Output
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.registry import ChoiceLike
from xbottleneck.base.text import key, percent, printable, quote, suggest, table_text
from xbottleneck.data.finder import relative_names
from xbottleneck.data.images import SUFFIXES, check_images, list_images
from xbottleneck.data.inputs import as_batch, as_item, as_tensor, crop_box, one_input
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.workers import RowList, read_batches
from xbottleneck.display.canvas import picture_output
from xbottleneck.display.markdown import records_csv
from xbottleneck.features.runner import run
from xbottleneck.models import Backbone
from xbottleneck.models.preprocessing import Box
from xbottleneck.models.probing import same_output

T = TypeVar("T")

_MOST_IN_REPR = 20


class _Later(NamedTuple):
    make: Callable[[], Any]


def later(make: Callable[[], T]) -> T:
    """A placeholder for a `deferring` field. ``make()`` is called when the field is first read."""
    return _Later(make)  # type: ignore[return-value]


def deferring(name: str) -> Callable[[type[T]], type[T]]:
    """Let one field of a dataclass take a value from `later`. It goes above ``@dataclass``."""

    def read(result: object) -> Any:
        if isinstance(value := vars(result)[name], _Later):
            value = vars(result)[name] = value.make()
        return value

    def write(result: object, value: Any) -> None:
        vars(result)[name] = value

    def decorate(cls: type[T]) -> type[T]:
        setattr(cls, name, property(read, write))
        return cls

    return decorate


@dataclass(frozen=True)
class ExplainOptions:
    """The options of the ``explain`` command. A method refuses those that it does not use.

    Attributes:
        corrections: The interventions, each typed as ``CONCEPT=VALUE``.
        maps: Whether the result will be drawn.
        label: The output of a multi-label model to explain.
    """

    corrections: Sequence[str]
    policy: ChoiceLike
    maps: bool
    label: str | None
    rival: str | None
    batch_size: int
    device: str


@dataclass(frozen=True, eq=False)
class Input:
    """One input to explain. It keeps the caller's ``source``, and no decoded copy."""

    source: Any
    backbone: Backbone
    crop_box: Box | None

    @classmethod
    def open(cls, source: Any, backbone: Backbone) -> tuple[Self, Tensor]:
        """The input, and its tensor as a batch of one."""
        x, box = _read(source, backbone)
        return cls(source, backbone, box), _for_model(x, backbone)

    @property
    def name(self) -> str:
        """What messages call this input."""
        return printable(self.source) if _is_path(self.source) else "this input"

    def reopen(self) -> Tensor:
        return self.open(self.source, self.backbone)[1]

    def picture(self, x: Tensor | None = None) -> Image.Image | None:
        x = self.reopen() if x is None else x
        return as_picture(self.backbone, x[0], from_pixels=not isinstance(self.source, Tensor))

    def close_up(self, box: Box) -> Image.Image:
        """Crop the original image, which may be sharper. ``box`` is in shares of the input."""
        whole = None if isinstance(self.source, Tensor) else self.crop_box
        picture = as_item(self.source, self.backbone) if whole else self.picture()
        assert isinstance(picture, Image.Image)
        seen = np.reshape(whole or (0, 0, *picture.size), (2, 2))
        corners = np.sort(seen[0] + np.reshape(box, (2, 2)) * (seen[1] - seen[0]), axis=0)
        return picture.crop((*np.floor(corners[0]), *np.ceil(corners[1]))).convert("RGB")

    def class_among(self, classes: Sequence[str]) -> int | None:
        """The index of the class that the file's folder is named after, or None."""
        folder = key(Path(self.source).absolute().parent.name) if _is_path(self.source) else None
        return next((at for at, name in enumerate(classes) if key(name) == folder), None)


def require_unchanged(now: Tensor, before: Tensor) -> None:
    """Refuse to make a deferred map if the prediction has changed since `explain`."""
    # Loose enough for the rounding of another batch size, in half precision.
    if not same_output(now.float().cpu(), before.float().cpu(), 0.05):
        raise UsageError(
            "The model or the image has changed since explain was called, so this map would not "
            "match the prediction. Call explain again."
        )


def is_many(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        # Unlike Path.is_dir, this is false for "", and does not raise on a long name.
        return os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112
    return isinstance(source, Sequence | Iterator) and not isinstance(source, bytes)


def listed(source: Any, progress: bool) -> tuple[list[str], list[Any]]:
    """The name and the source of each input. Broken files are refused now, not hours later."""
    named: list[tuple[str, Any]] = []
    for at, one in enumerate([source] if _is_path(source) else source):
        if not _is_path(one):
            named.append((f"input {at}", one))
        elif is_many(one):
            within = Path() if one is source else Path(one)
            named += [((within / name).as_posix(), path) for name, path in _images_in(one)]
        else:
            named.append((str(one), Path(one).expanduser().absolute()))
    if not named:
        raise DataError("The list to explain is empty.")
    names, sources = [name for name, _ in named], [one for _, one in named]
    if broken := check_images(list(filter(_is_path, sources)), progress).broken:
        raise DataError(f"Some images are missing or broken. Fix or remove them:{itemize(broken)}")
    return names, sources


def _images_in(given: str | os.PathLike[str]) -> list[tuple[Path, Path]]:
    folder = Path(given).expanduser().absolute()
    if not (files := list_images(folder)):
        suffixes = " ".join(sorted(SUFFIXES))
        raise DataError(f"There are no images under {folder}. These suffixes count: {suffixes}")
    return [(path.relative_to(folder), path) for path in files]


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _read(source: Any, backbone: Backbone) -> tuple[Tensor, Box | None]:
    item = as_item(source, backbone)
    x = one_input(as_tensor(item, backbone.preprocessing), backbone.input_shape)
    return x, crop_box(backbone, item, x)


def _for_model(x: Tensor, backbone: Backbone) -> Tensor:
    with torch.inference_mode(False):
        return backbone.accept(moved(x, backbone.device)).detach().clone()


def each_batch(
    work: Callable[[Tensor, list[Input], Tensor], list[T]],
    sources: Sequence[Any],
    backbone: Backbone,
    size: int,
    progress: bool,
) -> list[T]:
    """``work(positions, inputs, x)`` gives a result for each input of a batch."""

    def on_device(rows: Tensor, batch: list[tuple[Tensor, Box | None]]) -> list[T]:
        inputs = [
            Input(sources[at], backbone, box) for at, (_, box) in zip(rows, batch, strict=True)
        ]
        return work(
            rows, inputs, _for_model(as_batch([x[0] for x, _ in batch], backbone), backbone)
        )

    def load(batches: Sequence[RowList]) -> Iterator[Any]:
        workers = None if all(map(_is_path, sources)) else 0
        return read_batches(
            lambda at: _read(sources[at], backbone), lambda _, items: list(items), batches, workers
        )

    size = check_count("batch_size", size)
    title = "Explaining images" if progress and parallel.rank() == 0 else None
    with parallel.alone():  # the results hold this process's own model
        batches = run(on_device, load, torch.arange(len(sources)), size, title)
        return [result for batch in batches for result in batch]


class SummaryRow(NamedTuple):
    """One result in the table. ``brief`` is printed, with its floats as percentages."""

    brief: dict[str, Any]
    rest: dict[str, Any]


class Explanations(Sequence[T]):
    """A result for each image, by position or by name. It prints as one table.

    Only a few numbers are kept for each image. A result's picture and maps are made when they are
    first read, from the image and the model, which must not have changed meanwhile.

    Attributes:
        names: Each image's path in the folder or as it was given, or else ``"input 3"``.
        notes: Caveats that apply to all the results.
    """

    def __init__(
        self,
        names: list[str],
        makers: list[Callable[[], T]],
        row: Callable[[T], SummaryRow],
        notes: list[str],
    ) -> None:
        self.names, self.notes, self._makers, self._row = names, notes, makers, row

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice):
            return Explanations(self.names[which], self._makers[which], self._row, self.notes)
        if isinstance(which, str | os.PathLike):
            if (name := str(which)) not in self.names:
                raise UsageError(f"There is no image {quote(name)}.{suggest(name, self.names)}")
            which = self.names.index(name)
        return self._makers[which]()

    def _records(self, brief: bool = False) -> Iterator[dict[str, Any]]:
        for name, row in zip(self.names, map(self._row, self), strict=True):
            yield {"image": name} | row.brief | ({} if brief else row.rest)

    def to_frame(self) -> pd.DataFrame:
        """The table, with more columns than are printed."""
        return pd.DataFrame(self._records())

    def to_csv(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `to_frame`, with absolute paths made relative to the folder that holds them all.

        Text that a spreadsheet would take for a formula gets an apostrophe.
        """
        output = table_output(path, overwrite)
        pairs = zip(self._records(), relative_names(list(map(Path, self.names))), strict=True)
        text = records_csv([record | {"image": name} for record, name in pairs])
        return output.write_text(text, "utf-8-sig")  # the byte-order mark is for Excel

    def plot(
        self, folder: str | os.PathLike[str], *, overwrite: bool = False, progress: bool = True
    ) -> list[Path]:
        """Write each result's picture to a folder, named by its row in the table and its image."""
        folder, digits = check_folder(folder), len(str(len(self)))
        files = [
            picture_output(folder / f"{at:0{digits}}-{Path(name).stem[:60]}.png", overwrite).path
            for at, name in enumerate(self.names, 1)
        ]
        with together(), progress_bar("Drawing", len(self), progress) as bar:
            for at, file in enumerate(files):
                self[at].plot(file, overwrite=overwrite)
                bar.advance()
        return files

    def to_dict(self) -> dict[str, Any]:
        """Each result's own ``to_dict``, with its ``image``, ready for JSON."""
        each: Iterator[tuple[str, Any]] = zip(self.names, self, strict=True)
        return {"results": [{"image": n} | one.to_dict() for n, one in each], "notes": self.notes}

    def __str__(self) -> str:
        return self._text(len(self))

    def __repr__(self) -> str:
        return self._text(_MOST_IN_REPR)

    def _text(self, most: int) -> str:
        if not (records := list(self[:most]._records(brief=True))):
            return "No images."
        rows = [list(records[0]), *([_cell(v) for v in record.values()] for record in records)]
        rates = {at for at, value in enumerate(records[0].values()) if isinstance(value, float)}
        more = [f"  ... and {len(self) - most:,} more"] if len(self) > most else []
        return "\n".join([table_text(rows, rates), *more, "", *self.notes]).rstrip()


def table_output(path: str | os.PathLike[str], overwrite: bool) -> Output:
    target = Path(path).expanduser()
    if target.suffix.lower() != ".csv" or target.is_dir():
        raise UsageError(f"The table is written as CSV, so name a .csv file; got {target}.")
    return Output(target, "table of explanations", overwrite)


def check_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if folder.is_file() or folder.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise UsageError(f"Each image gets a picture of its own, so name a folder; got {folder}.")
    return folder


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return percent(value) if isinstance(value, float) or value is None else printable(value)
