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
    input_size: options.InputSize = None,
    crop_pct: options.CropPct = None,
    as_json: options.Json = False,
) -> None:
    """Show how a folder and its table are read, and what is left out."""
    columns = options.concept_columns(concept)
    data = tables.load(folder, columns, corrections=corrections, points=points)
    if plot is not None:
        from xbottleneck.backbone import Backbone
        from xbottleneck.display.sample_sheet import plot_sample

        if classifiers.is_saved(backbone):
            seen_by = classifiers.saved(backbone).backbone
        else:
            net = classifiers.network(backbone, size=input_size, pretrained=False)
            seen_by = Backbone(net, input_size, {} if crop_pct is None else {"crop_pct": crop_pct})
        plot_sample(data, seen_by, plot)
        options.say(f"Wrote {plot}")
    options.emit(str(data), data.to_dict(), as_json)
