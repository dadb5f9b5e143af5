"""``inspect``, ``annotate`` and ``label``."""

from pathlib import Path
from typing import Annotated, Any

import typer

import xbottleneck as xb
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options

Words = Annotated[
    Path | None, typer.Option(help="A file with a concept on each line: NAME, or NAME = A, B, C.")
]
Concept = Annotated[
    list[str] | None, typer.Option(help="A concept, as NAME or NAME=VALUE,VALUE; repeat for more.")
]


@options.shared
def inspect(
    folder: options.Folder,
    tables: options.Tables = options.NO_TABLES,
    concept: options.ConceptColumns = None,
    corrections: options.Corrections = None,
    points: options.Points = None,
    plot: options.Plot = None,
    backbone: Annotated[
        str, typer.Option(help="The model whose view --plot draws: a name, or a saved model.")
    ] = "resnet18",
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
    csv: Annotated[
        Path | None, typer.Option(help="Write the confounds and the near-duplicates to this file.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show how a folder and its table are read, what gives the class away, and what is a copy."""
    from xbottleneck.base.changes import together

    columns = options.concept_columns(concept)
    data = tables.load(folder, columns, corrections=corrections, points=points)
    if plot is None:
        setup.refuse("it says how --plot draws the images")
    with together():
        if plot is not None:
            from xbottleneck.display.charts import plot_sample
            from xbottleneck.models import Backbone

            options.check_outside(plot, folder, data)
            seen_by = Backbone(classifiers.features_of(backbone, setup, pretrained=False))
            plot_sample(data, seen_by, plot, overwrite)
        check = xb.check_data(data)
        if csv is not None:
            check.to_csv(csv, overwrite=overwrite)
    for file in filter(None, (plot, csv)):
        options.say(f"Wrote {file}")
    options.emit(f"{data}\n\n{check}", data.to_dict() | {"check": check.to_dict()}, as_json)


def _concepts(words: Path | None, concept: list[str] | None) -> Any:
    if words and concept:
        raise UsageError("Give the concepts once: with --words, or with --concept.")
    return words or options.concept_columns(concept)


@options.shared
def annotate(
    folder: options.Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")] = Path(
        "concepts.csv"
    ),
    words: Words = None,
    concept: Concept = None,
    template: Annotated[
        list[str] | None, typer.Option(help='Such as "a photo of a bird with {}"; repeat for more.')
    ] = None,
    annotator: Annotated[
        str, typer.Option(help="NAME:OPTION=VALUE,…, or an image-text model's name or folder.")
    ] = "siglip",
    tables: options.Tables = options.NO_TABLES,
    corrections: options.Corrections = None,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Label concepts from words with an image-text model, and write a table that you can edit."""
    concepts, data = _concepts(words, concept), tables.load(folder, corrections=corrections)
    how: dict[str, Any] = {"seed": seed, "cache": cache, "device": device, "overwrite": overwrite}
    how |= {"template": template} if template else {}
    chosen = options.choice(annotator) if "=" in annotator else annotator
    data = xb.annotate(data, concepts or data.concepts, annotator=chosen, out=out, **how)
    checks = xb.Checks() if data.model_labels is None else xb.check_words(data)
    options.emit(
        f"{data}\n\n{checks}\nWrote {out}", data.to_dict() | {"checks": checks.to_dict()}, as_json
    )


@options.shared
def label(
    folder: options.Folder,
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write.")] = Path(
        "label.html"
    ),
    words: Words = None,
    concept: Concept = None,
    place: Annotated[
        list[str] | None, typer.Option(help="A place to click; repeat for more.")
    ] = None,
    images: Annotated[int, typer.Option(min=0, help="How many to teach with.")] = 40,
    check: Annotated[int, typer.Option(min=0, help="How many random ones to check with.")] = 20,
    backbone: Annotated[
        str | None, typer.Option(help="The model whose features choose the images, as for fit.")
    ] = None,
    setup: classifiers.ModelOptions = classifiers.NOTHING_SAID,
    tables: options.Tables = options.NO_TABLES,
    corrections: options.Corrections = None,
    seed: options.Seed = 0,
    cache: options.Cache = True,
    device: options.Device = "auto",
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a page on which you confirm concepts and click places, on the most useful images."""
    concepts, data = _concepts(words, concept), tables.load(folder, corrections=corrections)
    if backbone is None:
        setup.refuse("it describes --backbone, which is not given")
    written = xb.label(
        data,
        out,
        concepts=concepts,
        places=place or (),
        images=images,
        check=check,
        file_names=file_names,
        overwrite=overwrite,
        backbone=None if backbone is None else classifiers.features_of(backbone, setup),
        seed=seed,
        cache=cache,
        device=device,
    )
    options.emit(f"Open it in a browser: {written}", {"path": str(written)}, as_json)
