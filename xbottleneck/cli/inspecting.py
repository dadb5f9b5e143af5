"""``inspect``."""

from typing import Annotated

import typer

from xbottleneck.cli import classifiers, options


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
    setup: classifiers.Setup = classifiers.NOTHING_SAID,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Show how a folder and its table are read, and what is left out."""
    columns = options.concept_columns(concept)
    data = tables.load(folder, columns, corrections=corrections, points=points)
    if plot is None:
        setup.refuse("it says how --plot draws the images")
    else:
        from xbottleneck.backbone import Backbone
        from xbottleneck.display.sample_sheet import plot_sample

        options.check_outside(plot, folder, data)
        seen_by = Backbone(classifiers.features_of(backbone, setup, pretrained=False))
        plot_sample(data, seen_by, plot, overwrite)
        options.say(f"Wrote {plot}")
    options.emit(str(data), data.to_dict(), as_json)
