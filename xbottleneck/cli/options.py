"""Options and output that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from xbottleneck.errors import UsageError

Folder = Annotated[Path, typer.Argument(help="The folder of images.")]
SavedModel = Annotated[Path, typer.Argument(help="The folder that `--out` wrote.")]
Table = Annotated[
    Path | None, typer.Option(help="CSV, xlsx or Parquet: a row for each image or each class.")
]
Train = Annotated[
    Path | None, typer.Option(help="The training split's table, in place of --table.")
]
Val = Annotated[Path | None, typer.Option(help="The validation split's table.")]
Test = Annotated[Path | None, typer.Option(help="The test split's table.")]
ImageColumn = Annotated[str | None, typer.Option(help="The column of images, if it is ambiguous.")]
LabelColumn = Annotated[str | None, typer.Option(help="The column of classes, if it is ambiguous.")]
InputSize = Annotated[int | None, typer.Option(min=1, help="The input's side in pixels.")]
CropPct = Annotated[float | None, typer.Option(help="The share of each side to keep.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds whatever is random.")]
Plot = Annotated[Path | None, typer.Option(help="Write a picture to this file.")]
Checkpoint = Annotated[Path | None, typer.Option(help="Your own weights for the timm model.")]
Cache = Annotated[bool, typer.Option(help="Keep the backbone's features on disk.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def tables(
    table: Path | None, train: Path | None, val: Path | None, test: Path | None
) -> Path | dict[str, Path] | None:
    by_split = {n: path for n, path in (("train", train), ("val", val), ("test", test)) if path}
    if table and by_split:
        raise UsageError("Give either --table, or --train, --val and --test, but not both.")
    return table or by_split or None


def emit(text: str, record: Any, as_json: bool) -> None:
    typer.echo(json.dumps(record, indent=2) if as_json else text)


def show(explanation: Any, plot: Path | None, as_json: bool) -> None:
    if plot is not None:
        explanation.plot(plot)
        say(f"Wrote {plot}")
    emit(str(explanation), explanation.to_dict(), as_json)


def say(message: str) -> None:
    """Progress, which stays out of the result on standard output."""
    typer.echo(message, err=True)


def classifier(model: str, checkpoint: Path | None, size: int | None) -> Any:
    """A saved model, or a timm model with its pretrained weights or the user's own."""
    from xbottleneck.backbone.blueprint import create
    from xbottleneck.backbone.checkpoints import from_checkpoint
    from xbottleneck.storage import load

    path = Path(model).expanduser()
    if checkpoint is not None:
        return from_checkpoint(model, checkpoint.expanduser(), size)
    if path.is_file():
        raise UsageError(
            f"{model} is a file. For your own weights, name their architecture: "
            "resnet18 --checkpoint FILE, for instance."
        )
    if path.exists() or (len(path.parts) > 1 and ":" not in model):
        return load(path)
    return create(model, pretrained=True, size=size)
