"""The commands ``inspect``, ``annotate`` and ``label``."""

from pathlib import Path
from typing import Annotated, Any

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.base.errors import UsageError
from xbottleneck.cli import classifiers, options
from xbottleneck.cli.options import MAIN, MODEL, OUT

Words = Annotated[Path | None, MAIN("A file of concepts, one per line: NAME, or NAME = A, B, C.")]
Concept = Annotated[list[str] | None, MAIN("A concept, as NAME or NAME=VALUE,VALUE. Repeatable.")]


@options.grouped("table")
def inspect(
    folder: options.Folder,
    *,
    tables: options.Tables,
    concept: options.ConceptColumns = None,
    corrections: options.Corrections = None,
    points: options.Points = None,
    plot: Annotated[Path | None, MAIN("Draw a sample of preprocessed images to this file.")] = None,
    csv: Annotated[Path | None, MAIN("Write confounds and near-duplicates to this file.")] = None,
    backbone: Annotated[str, MODEL("The model whose preprocessing --plot shows.")] = "resnet18",
    setup: classifiers.ModelOptions,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Summarise a data set, with its confounds and duplicates."""
    from xbottleneck.cli.summaries import inspection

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
    options.say_written(plot, csv)
    text = f"{data}\n\n{check}" if options.wants_details() else inspection(data, check)
    options.emit(options.text_of(text), as_json, data.to_dict(), check=check.to_dict())


def _concepts(words: Path | None, concept: list[str] | None) -> Any:
    if words and concept:
        raise UsageError("Give the concepts once: with --words, or with --concept.")
    return words or options.concept_columns(concept)


@options.grouped("table")
def annotate(
    folder: options.Folder,
    *,
    out: Annotated[Path, MAIN("The CSV file to write.", *OUT)] = Path("concepts.csv"),
    words: Words = None,
    concept: Concept = None,
    template: Annotated[
        list[str] | None, MAIN('A prompt, such as "a photo of a bird with {}". Repeatable.')
    ] = None,
    annotator: Annotated[
        str,
        MAIN("An annotator, as NAME[:OPTION=VALUE,…], or an image-text model's name or folder."),
    ] = "siglip",
    tables: options.Tables,
    corrections: options.Corrections = None,
    run: options.RunOptions,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Label concepts zero-shot, with an image-text model. The result is an editable table."""
    concepts, data = _concepts(words, concept), tables.load(folder, corrections=corrections)
    how = run._asdict() | options.without_none(template=template, overwrite=overwrite)
    chosen = options.choice(annotator) if "=" in annotator else annotator
    data = xb.annotate(data, concepts or data.concepts, annotator=chosen, out=out, **how)
    checks = xb.Checks() if data.model_labels is None else xb.check_words(data)
    text = f"Wrote {len(data.concepts):,} concepts for {len(data):,} images to {out}\n"
    text += f"\n{data}\n\n" * options.wants_details() + options.text_of(checks)
    options.emit(text, as_json, data.to_dict(), checks=checks.to_dict())


@options.grouped("table")
def label(
    folder: options.Folder,
    *,
    out: Annotated[Path, MAIN("The HTML file to write.", *OUT)] = Path("label.html"),
    words: Words = None,
    concept: Concept = None,
    place: Annotated[list[str] | None, MAIN("A keypoint to click, by name. Repeatable.")] = None,
    images: Annotated[int, MAIN("How many training images to label.", min=0)] = 40,
    check: Annotated[int, MAIN("How many random validation images to label.", min=0)] = 20,
    tables: options.Tables,
    corrections: options.Corrections = None,
    backbone: Annotated[str | None, MODEL("The model whose features select the images.")] = None,
    setup: classifiers.ModelOptions,
    run: options.RunOptions,
    file_names: options.FileNames = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write a page for labelling the most useful images by hand."""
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
        **run._asdict(),
    )
    options.emit(f"To label the images, open {written}", as_json, {"path": str(written)})
