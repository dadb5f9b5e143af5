"""The options that several commands share, the panels of `--help`, and printing results."""

import copy
import functools
import inspect
import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import typer

import xbottleneck as xb
from xbottleneck.base import parallel
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import quote

_Function = Callable[..., None]


class HelpPanel(NamedTuple):
    """A section of a command's `--help`. Calling it declares an option in that section."""

    title: str

    def __call__(self, text: str, *flags: str, **settings: Any) -> Any:
        return typer.Option(*flags, help=text, rich_help_panel=self.title, **settings)


MAIN = HelpPanel("Main options")
LABELS = HelpPanel("Label tables")
FILES = HelpPanel("Reading image files")
MODEL = HelpPanel("Model and preprocessing")
TRAINING = HelpPanel("Training")
RUNNING = HelpPanel("Running")
OUTPUT = HelpPanel("Output")
OUT = ("--out", "-o")

Folder = Annotated[Path, typer.Argument(help="The folder of images.")]
ConceptColumns = Annotated[
    list[str] | None,
    MAIN(
        "A concept's column, as NAME or NAME=VALUE,VALUE. Repeatable. "
        "By default, every column that looks like a concept is used."
    ),
]
Corrections = Annotated[
    list[Path] | None, LABELS("A CSV file from a report or a labelling page. Repeatable.")
]
Points = Annotated[Path | None, LABELS("A table of keypoints: image, place, x and y.")]
Split = Annotated[str, MAIN("The split to use: train, val, test or all.")]
Metrics = Annotated[list[str] | None, MAIN("A metric, as NAME[:OPTION=VALUE,…]. Repeatable.")]
Pro = Annotated[str | None, MAIN("A debate's proponent, as NAME[:OPTION=VALUE,…].")]
Con = Annotated[str | None, MAIN("A debate's opponent, as NAME[:OPTION=VALUE,…].")]
Rival = Annotated[str | None, MAIN("The class to compare the prediction with.")]
Epochs = Annotated[int | None, TRAINING("The maximum number of epochs in each stage.", min=1)]
Resume = Annotated[bool, TRAINING("Keep checkpoints, and resume an interrupted run from them.")]
LogDir = Annotated[Path | None, TRAINING("Write TensorBoard logs to this folder.")]
Seed = Annotated[int, RUNNING("The random seed.", min=0, max=2**32 - 1)]
Cache = Annotated[bool, RUNNING("Cache the backbone's features on disk.")]
Device = Annotated[str, RUNNING("auto, cpu, mps, cuda, or one GPU such as cuda:1.")]
Examples = Annotated[int | None, OUTPUT("Save at most this many image crops per pattern.", min=0)]
FileNames = Annotated[bool, OUTPUT("Show file names on the page, instead of checksums.")]
Overwrite = Annotated[
    bool, OUTPUT("Replace an output even if it was edited, or is of another kind.", "--overwrite")
]
Json = Annotated[bool, OUTPUT("Print the result as JSON.", "--json")]
Details = Annotated[bool, OUTPUT("Print the full result, not only a summary.", "--details")]


def grouped(*promoted: str) -> Callable[[_Function], _Function]:
    """Let a command take a dataclass or a named tuple as a parameter. Each field becomes an option.

    Args:
        promoted: The shared options that `--help` lists among this command's main ones.
    """

    def as_option(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.name in promoted:
            kind, option = get_args(parameter.annotation)
            option = copy.copy(option)
            option.rich_help_panel = MAIN.title
            parameter = parameter.replace(annotation=Annotated[kind, option])
        return parameter.replace(kind=parameter.KEYWORD_ONLY)

    def decorate(command: _Function) -> _Function:
        own = inspect.signature(command).parameters.values()
        groups = {p.name: p.annotation for p in own if isinstance(p.annotation, type)}
        groups.pop("context", None)  # typer passes that one itself
        fields = {name: inspect.signature(kind).parameters for name, kind in groups.items()}
        flat = [as_option(one) for p in own for one in fields.get(p.name, {p.name: p}).values()]

        @functools.wraps(command)
        def run(**given: Any) -> None:
            made = {n: kind(**{f: given.pop(f) for f in fields[n]}) for n, kind in groups.items()}
            command(**given, **made)

        vars(run)["__signature__"] = inspect.Signature(flat)
        run.__annotations__ = {p.name: p.annotation for p in flat}
        return run

    return decorate


class RunOptions(NamedTuple):
    """The keywords that every call which runs a model over data takes."""

    seed: Seed = 0
    cache: Cache = True
    device: Device = "auto"


@dataclass(frozen=True)
class Tables:
    """Where a folder's labels are, and how to read them. Most fields go to `load_images`."""

    table: Annotated[
        Path | None, LABELS("The labels: CSV, xlsx, Parquet or JSON, a row per image or class.")
    ] = None
    train: Annotated[Path | None, LABELS("The training split's table, instead of --table.")] = None
    val: Annotated[Path | None, LABELS("The validation split's table.")] = None
    test: Annotated[Path | None, LABELS("The test split's table.")] = None
    image: Annotated[str | None, LABELS("The column of image paths.")] = None
    label: Annotated[
        list[str] | None, LABELS('The class column, or "" for none. Repeat it for 0/1 columns.')
    ] = None
    many_labels: Annotated[
        bool | None, LABELS("Whether the task is multi-label.", "--many-labels/--one-label")
    ] = None
    class_list: Annotated[Path | None, LABELS("A file of the data's classes, one per line.")] = None
    attribute: Annotated[str | None, LABELS("A long table's column of concept names.")] = None
    value: Annotated[str | None, LABELS('A long table\'s column of values, or "" for none.')] = None
    group: Annotated[
        str | None, LABELS('A column, such as the patient, to keep in one split. "" for none.')
    ] = None
    blank: Annotated[
        list[str] | None,
        LABELS("What an empty yes/no cell means: no or unknown. Or COLUMN=MEANING."),
    ] = None
    minus_one: Annotated[
        list[str] | None, LABELS("What -1 means: no, yes, unknown or value. Or COLUMN=MEANING.")
    ] = None
    zeros: Annotated[
        str | None, LABELS("The class of a row with 0 in every class column, or unknown.")
    ] = None
    unknown: Annotated[
        list[str] | None, LABELS("A word for a missing value, instead of NA and ?. Repeatable.")
    ] = None
    mask_values: Annotated[str | None, FILES("The object's values in a mask: 1,3 or 1-20.")] = None
    decoding: Annotated[
        str | None, FILES("viewer applies EXIF rotation and transparency; pillow ignores them.")
    ] = None
    bit_depth: Annotated[int | None, FILES("The bits in use in 16-bit files, such as 12.")] = None

    def __post_init__(self) -> None:
        if self.table and (self.train or self.val or self.test):
            raise UsageError("Give either --table, or --train, --val and --test, but not both.")

    @property
    def files(self) -> Any:
        return self.table or without_none(train=self.train, val=self.val, test=self.test) or None

    def load(self, folder: Path, concepts: Any = None, **more: Any) -> Any:
        """Load the folder's images, with every concept unless some are named."""
        names = [name for name in self.label or () if name]
        files = ("table", "train", "val", "test", "class_list")
        more |= {name: value for name, value in vars(self).items() if name not in files} | {
            "label": names[0] if len(names) == 1 else names if self.label else None,
            "classes": lines(self.class_list),
            "blank": _meanings("--blank", self.blank),
            "minus_one": _meanings("--minus-one", self.minus_one),
            "mask_values": _mask_values(self.mask_values),
        }
        return xb.load_images(folder, self.files, concepts=concepts, **more)

    def images(self, folder: Path, concepts: Any = ()) -> Any:
        """Like `load`, but read only the given concepts, and recognise CUB's own layout."""
        places = (folder.expanduser() / place for place in (".", "CUB_200_2011"))
        if self == Tables() and any((p / "image_class_labels.txt").exists() for p in places):
            return xb.datasets.cub(folder)
        return self.load(folder, concepts if self.files else None)


def without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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
    """Parse ``NAME:OPTION=VALUE,…``. A value is read as JSON if possible, and otherwise as text."""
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
    """Like `choice`, but a bare name stays a string, which can mean a saved debate's own player."""
    return choice(text) if text and ":" in text else text


def check_outside(out: Path | None, folder: Path, data: Any = None) -> None:
    """Refuse to put pictures where they would be read as images, by us or by the user's loader."""
    is_listed = data is not None and "image" in data.roles.values()
    is_inside = out and out.expanduser().resolve().is_relative_to(folder.expanduser().resolve())
    if is_inside and not is_listed:
        raise UsageError(
            f"{out} is inside {folder}, so its pictures would later be loaded as your images, or "
            "as another class. Write it outside that folder."
        )


def check_plot(plot: Path | None, overwrite: bool) -> None:
    from xbottleneck.display.canvas import picture_output

    if plot is not None:
        picture_output(plot, overwrite)


def fit_and_save(model: Any, data: Any, out: Path, saving: dict[str, Any], **settings: Any) -> Any:
    """Return the `History`. Ctrl-C saves the best model so far, but never over an earlier one."""
    settings["resume"] = settings["resume"] and settings["cache"]  # checkpoints go in the cache
    try:
        history = xb.fit(model, data, **settings)
    except KeyboardInterrupt:
        # Several processes may each have stopped at another step, and cannot synchronise to save.
        if model.is_trained and parallel.count() == 1:
            is_taken = (out.expanduser() / "config.json").exists()
            place = Path(f"{out.expanduser().resolve()}-interrupted") if is_taken else out
            say(f"Interrupted. The best model so far is in {xb.save(model, place, **saving)}")
        raise typer.Exit(130) from None
    with afterwards():
        xb.save(model, out, **saving)
    return history


@dataclass
class _Printing:
    """Whether the running command has ``--details``, and the messages that follow its answer."""

    details: bool
    held: io.StringIO = field(default_factory=io.StringIO)


_PRINTING = ContextVar[_Printing | None]("printing", default=None)


def summarised(command: _Function) -> _Function:
    """Make a command print a summary of its result, and give it ``--details`` for all of it."""

    @functools.wraps(command)
    def run(details: bool, **given: Any) -> None:
        token = _PRINTING.set(printing := _Printing(details))
        try:
            command(**given)
        finally:
            _PRINTING.reset(token)
            # The library's message names both the Python keyword and the option.
            held = printing.held.getvalue().replace(
                "examples=0, or --examples 0 to a command", "--examples 0"
            )
            typer.echo(held, err=True, nl=False)

    flag = inspect.Parameter(
        "details", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Details
    )
    parameters = [*inspect.signature(command).parameters.values(), flag]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def wants_details() -> bool:
    return (printing := _PRINTING.get()) is None or printing.details


@contextmanager
def afterwards() -> Iterator[None]:
    """Hold back what is said on standard error until the answer has been printed."""
    printing = _PRINTING.get()
    with redirect_stderr(printing.held if printing else sys.stderr):
        yield


def text_of(result: object) -> str:
    """A result's summary, or its full text with ``--details``."""
    from xbottleneck.cli.summaries import summary, wrapped

    if wants_details():
        return str(result)
    # In a log or a pipe, each sentence stays on one line, so that it can be searched for.
    return wrapped(summary(result)) if sys.stdout.isatty() else summary(result)


def emit(result: Any, as_json: bool, record: Any = None, **more: Any) -> None:
    """Print a result. Its JSON is ``record`` (by default ``result.to_dict()``) plus ``more``."""
    if parallel.rank() == 0:
        if as_json:
            result = json.dumps((result.to_dict() if record is None else record) | more, indent=2)
        typer.echo(result if isinstance(result, str | Path) else text_of(result))


def say(message: object) -> None:
    """Print progress to standard error, which keeps it out of the result."""
    if parallel.rank() == 0:
        typer.echo(str(message), err=True)


def say_after(message: object) -> None:
    """Like `say`, but after the answer. A result, such as a `Setup`, is summarised."""
    if text := message if isinstance(message, str) else text_of(message):
        with afterwards():
            say(text)


def say_data(data: "xb.Data") -> None:
    if wants_details():
        say(repr(data))


def say_written(*files: Path | None) -> None:
    for file in filter(None, files):
        say_after(f"Wrote {file}")
