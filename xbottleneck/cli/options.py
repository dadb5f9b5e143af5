"""Options and output that several commands share."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote

Folder = Annotated[Path, typer.Argument(help="The folder of images.")]
Train = Annotated[
    Path | None, typer.Option(help="The training split's table, in place of --table.")
]
Val = Annotated[Path | None, typer.Option(help="The validation split's table.")]
Test = Annotated[Path | None, typer.Option(help="The test split's table.")]
ImageColumn = Annotated[str | None, typer.Option(help="The column of images, if it is ambiguous.")]
ConceptColumns = Annotated[
    list[str] | None,
    typer.Option(
        help="A concept column, as NAME or NAME=VALUE,VALUE; repeat for more. "
        "By default, all that look like one."
    ),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds whatever is random.")]
Plot = Annotated[Path | None, typer.Option(help="Write a picture to this file.")]
Cache = Annotated[bool, typer.Option(help="Keep the backbone's features on disk.")]
Metrics = Annotated[
    list[str] | None, typer.Option(help="NAME or NAME:OPTION=VALUE,…; repeat for more.")
]
Pro = Annotated[str | None, typer.Option(help="A debate's proponent: NAME or NAME:OPTION=VALUE,…")]
Con = Annotated[str | None, typer.Option(help="Its opponent, likewise.")]
LogDir = Annotated[Path | None, typer.Option(help="Write TensorBoard logs to this folder.")]
Resume = Annotated[bool, typer.Option(help="Keep checkpoints, and go on from them after a kill.")]
Corrections = Annotated[
    list[Path] | None,
    typer.Option(help="A table from the report or the labelling page; repeat for more."),
]
Points = Annotated[Path | None, typer.Option(help="A table of image, place, x and y.")]
Rival = Annotated[str | None, typer.Option(help="In a debate, the class to argue against.")]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda, or the like of cuda:1.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace even what was edited, or is of another kind.")
]
FileNames = Annotated[
    bool, typer.Option(help="Show the files' names on the page, and not checksums.")
]
Examples = Annotated[
    int | None, typer.Option(min=0, help="The most crops of your images to save for each pattern.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def shared(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of options as one parameter. Each field becomes a flag."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)
    }
    fields = {name: inspect.signature(kind).parameters for name, kind in groups.items()}
    flat = [one for p in own for one in fields.get(p.name, {p.name: p}).values()]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        made = {n: kind(**{f: given.pop(f) for f in fields[n]}) for n, kind in groups.items()}
        command(**given, **made)

    keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    vars(run)["__signature__"] = inspect.Signature(keywords)
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


@dataclasses.dataclass(frozen=True)
class Tables:
    """Where a folder's labels are, and how to read them."""

    table: Annotated[
        Path | None,
        typer.Option(help="CSV, xlsx, Parquet or JSON: a row for each image or each class."),
    ] = None
    train: Train = None
    val: Val = None
    test: Test = None
    image: ImageColumn = None
    label: Annotated[
        list[str] | None,
        typer.Option(help='The column of classes, or "" for none. Repeat it for 0/1 columns.'),
    ] = None
    many_labels: Annotated[
        bool | None,
        typer.Option("--many-labels/--one-label", help="An image can have several labels."),
    ] = None
    class_list: Annotated[
        Path | None, typer.Option(help="A file with the data's classes, one on each line.")
    ] = None
    attribute: Annotated[
        str | None, typer.Option(help="In a long table, the column that names each concept.")
    ] = None
    value: Annotated[
        str | None, typer.Option(help='In a long table, the column of answers; "" for none.')
    ] = None
    group: Annotated[
        str | None,
        typer.Option(help='A column, such as the patient, to keep in one split; "" for none.'),
    ] = None
    blank: Annotated[
        list[str] | None,
        typer.Option(help="What an empty yes/no cell means: no or unknown. Or COLUMN=MEANING."),
    ] = None
    minus_one: Annotated[
        list[str] | None,
        typer.Option(help="What -1 means: no, yes, unknown or value. Or COLUMN=MEANING."),
    ] = None
    zeros: Annotated[
        str | None,
        typer.Option(help="The class of a row with 0 in every class's column, or unknown."),
    ] = None
    unknown: Annotated[
        list[str] | None,
        typer.Option(help="A word that means unknown, in place of NA, ? and the like; repeat it."),
    ] = None
    mask_values: Annotated[
        str | None, typer.Option(help="The values that mark the object in a mask, as 1,3 or 1-20.")
    ] = None
    decoding: Annotated[
        str | None,
        typer.Option(help="viewer follows EXIF turns and transparency; pillow ignores them."),
    ] = None
    bit_depth: Annotated[
        int | None, typer.Option(help="How many bits of 16-bit files are in use, such as 12.")
    ] = None

    def __post_init__(self) -> None:
        if self.table and (self.train or self.val or self.test):
            raise UsageError("Give either --table, or --train, --val and --test, but not both.")

    @property
    def files(self) -> Path | dict[str, Path] | None:
        by_split = {"train": self.train, "val": self.val, "test": self.test}
        return self.table or {name: path for name, path in by_split.items() if path} or None

    def load(self, folder: Path, concepts: Any = None, **more: Any) -> Any:
        """The folder's images, with every concept unless some are named."""
        import xbottleneck as xb

        names = [name for name in self.label or () if name]
        label = names[0] if len(names) == 1 else names if self.label else None
        given = {
            "image": self.image,
            "label": label,
            "many_labels": self.many_labels,
            "classes": lines(self.class_list),
            "attribute": self.attribute,
            "value": self.value,
            "zeros": self.zeros,
            "group": self.group,
            "blank": _meanings("--blank", self.blank),
            "minus_one": _meanings("--minus-one", self.minus_one),
            "unknown": self.unknown or None,
            "mask_values": _mask_values(self.mask_values),
            "decoding": self.decoding,
            "bit_depth": self.bit_depth,
        }
        more |= {name: value for name, value in given.items() if value is not None}
        return xb.load_images(folder, self.files, concepts=concepts, **more)

    def images(self, folder: Path, concepts: Any = ()) -> Any:
        """CUB's own layout, or a folder with its tables, of which only these concepts are read."""
        import xbottleneck as xb

        places = (folder.expanduser() / place for place in (".", "CUB_200_2011"))
        if self == NO_TABLES and any((p / "image_class_labels.txt").exists() for p in places):
            return xb.datasets.cub(folder)
        return self.load(folder, concepts if self.files else None)


NO_TABLES = Tables()


def _meanings(flag: str, texts: list[str] | None) -> str | dict[str, str] | None:
    if not texts or (len(texts) == 1 and "=" not in texts[0]):
        return texts[0] if texts else None
    if not all("=" in text for text in texts):
        raise UsageError(f"Give {flag} once for all columns, or as COLUMN=MEANING for each.")
    return dict(text.rpartition("=")[::2] for text in texts)


def _mask_values(text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranges = [re.fullmatch(r" *(\d{1,5})(?:-(\d{1,5}))? *", part) for part in text.split(",")]
    if not all(ranges):
        raise UsageError(f"--mask-values takes whole numbers, as 1,3 or 1-20; got {quote(text)}.")
    return [n for one in ranges if one for n in range(int(one[1]), int(one[2] or one[1]) + 1)]


def concept_columns(texts: list[str] | None) -> list[Any] | None:
    import xbottleneck as xb

    parts = [(text, *text.partition("=")[::2]) for text in texts or ()]
    named = [
        xb.Concept(n, tuple(values.split(","))) if "," in values else t for t, n, values in parts
    ]
    return named or None


def lines(file: Path | None) -> list[str] | None:
    from xbottleneck.data.tables.formats import read_text

    every = None if file is None else read_text(file.expanduser()).splitlines()
    return every and [line.strip() for line in every if line.strip()]


def choice(text: str) -> tuple[str, dict[str, Any]]:
    """``NAME:OPTION=VALUE,…``. A value is read as JSON if it can be, and otherwise as text."""
    name, _, listed = text.partition(":")
    given: dict[str, Any] = {}
    while listed:
        option, equals, listed = listed.partition("=")
        if not equals or "," in option:
            raise UsageError(f"An option is written OPTION=VALUE; got {quote(option)}.")
        value, rest = listed.partition(",")[::2]
        parsed = {"True": True, "False": False, "None": None}.get(value, value)
        with suppress(ValueError, RecursionError):
            read, end = json.JSONDecoder().raw_decode(listed)
            if listed[end : end + 1] in ("", ","):
                parsed, rest = read, listed[end + 1 :]
        given[option.strip()], listed = parsed, rest
    return name, given


def choices(texts: list[str] | None) -> list[tuple[str, dict[str, Any]]] | None:
    return list(map(choice, texts)) if texts else None


def seat(text: str | None) -> Any:
    """A bare name stays one, so that it can mean a saved debate's own player."""
    return choice(text) if text and ":" in text else text


def check_outside(out: Path | None, folder: Path, data: Any = None) -> None:
    """Refuse to put pictures where they would be read as images, by us or by the user's loader."""
    is_listed = data is not None and "image" in data.roles.values()
    if (
        out
        and not is_listed
        and out.expanduser().resolve().is_relative_to(folder.expanduser().resolve())
    ):
        raise UsageError(
            f"{out} is inside {folder}, so its pictures would be taken for your images, and a "
            "folder for a class. Write it outside."
        )


def check_plot(plot: Path | None, overwrite: bool) -> None:
    from xbottleneck.display.canvas import picture_output

    if plot is not None:
        picture_output(plot, overwrite)


def save_even_if_interrupted(model: Any, out: Path, train: Callable[[], Any], **saving: Any) -> Any:
    """Ctrl-C keeps the best model so far, but never in the place of an earlier one."""
    from xbottleneck.api.storage import save

    try:
        history = train()
    except KeyboardInterrupt:
        # Several processes may each have stopped elsewhere, and cannot meet to save.
        if model.is_trained and parallel.count() == 1:
            is_taken = (out.expanduser() / "config.json").exists()
            place = Path(f"{out.expanduser().resolve()}-interrupted") if is_taken else out
            say(f"Interrupted. The best model so far is in {save(model, place, **saving)}")
        raise typer.Exit(130) from None
    save(model, out, **saving)
    return history


def emit(text: str, record: Any, as_json: bool) -> None:
    if parallel.rank() == 0:
        typer.echo(json.dumps(record, indent=2) if as_json else text)


def show(explanation: Any, setup: Any, plot: Path | None, overwrite: bool, as_json: bool) -> None:
    if plot is not None:
        explanation.plot(plot, overwrite=overwrite)
        say(f"Wrote {plot}")
    say(str(setup))
    emit(str(explanation), explanation.to_dict(), as_json)


def say(message: str) -> None:
    """Progress, which stays out of the result on standard output."""
    if parallel.rank() == 0:
        typer.echo(message, err=True)
