"""`label`: a page on which a person labels the few images that are most worth it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn

from xbottleneck.base.devices import DeviceLike
from xbottleneck.base.errors import UsageError, check_count, check_seed
from xbottleneck.base.text import tidy
from xbottleneck.data.alignment import align
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.schema import SlotLayout
from xbottleneck.data.tables.corrections import corrections_layout
from xbottleneck.evaluation.section import describe, picture_uri
from xbottleneck.features.cache import CacheLike
from xbottleneck.labelling.choosing import choose_images
from xbottleneck.labelling.wording import WordsLike, as_words
from xbottleneck.reporting.rendering import page_output, render, storage_id
from xbottleneck.reporting.report import truths

_SIDE = 720


def label(
    data: DataLike,
    path: str | os.PathLike[str] = "label.html",
    *,
    concepts: WordsLike | None = None,
    places: Iterable[str] = (),
    images: int = 40,
    check: int = 20,
    backbone: nn.Module | None = None,
    file_names: bool = True,
    overwrite: bool = False,
    seed: int = 0,
    device: DeviceLike = "auto",
    cache: CacheLike = True,
    progress: bool = True,
) -> Path:
    """Write an offline page for confirming concepts and clicking places. It needs no trained model.

    Its download goes to ``load_images(..., corrections=)``. Labelled images are not asked again.

    Args:
        data: Image files. If it comes from `annotate`, the page suggests those values.
        path: The file to write.
        concepts: As for `annotate`. By default the data's own.
        places: The names of places to click, such as ``["beak", "wing"]``.
        images: How many to teach with: the most typical of as many kinds of training image.
        check: How many validation images to draw at random, to check the concepts with.
        backbone: Whose features tell the kinds apart: best the one that you will fit on. By default
            the model-labelled concepts do, or else the colours.
        file_names: False calls each image by a checksum, in case its file's name is private.
            `load_images` finds the images of a download by those too.
        overwrite: Replace whatever is there, and not only an unedited output of this kind.
        seed: For both choices.
        device, cache, progress: As for `fit`.
    """
    output = page_output(path, "labelling page", overwrite)
    data = as_data(data, progress=progress)
    if concepts is not None:
        data = align(data, as_words(concepts, data.concepts).concepts, data.classes)
    named = list(dict.fromkeys(map(tidy, [places] if isinstance(places, str) else places)))
    if data.paths is None or not (data.concepts or named):
        raise UsageError("Labelling needs image files, and some concepts= or places= to ask about.")
    counts = check_count("images", images, 0), check_count("check", check, 0) * bool(data.concepts)
    taught, checked = choose_images(
        data, *counts, backbone, check_seed(seed), device, cache, progress
    )
    rows, names, many = torch.cat([taught, checked]), data.inputs.names(), data.task.many_labels
    if not len(rows):
        raise UsageError("There is no image left to label. Raise images= or check=.")
    suggested = SlotLayout(data.concepts).indices(data.concept_values[rows])
    truth = truths(data, data.classes, many)
    # A suggestion would sway the very answers that are to check it.
    suggested[len(taught) :] = -1

    def case(at: int, row: int) -> dict[str, Any]:
        image = data.inputs[row]
        assert isinstance(image, Image.Image)
        name = names[row] if file_names else data.inputs.alias(row)
        about = {"name": name, "size": image.size, "picture": picture_uri(image, _SIDE)}
        return (
            about | truth(row) | {"suggested": suggested[at].tolist(), "isCheck": at >= len(taught)}
        )

    def page() -> bytes:
        payload = {
            "id": storage_id(data, data.concepts.slots, data.classes, named),
            "classes": data.classes,
            "manyLabels": many,
            "concepts": list(map(describe, data.concepts)),
            "places": named,
            "table": corrections_layout(data.concepts, data.classes if many else None, named),
            "cases": [case(at, row) for at, row in enumerate(rows.tolist())],
        }
        variables = {
            "title": "Label images",
            "payload": payload,
            "places": named,
            "concepts": data.concepts,
        }
        return render("label.html", "parts corrections groups labelling", variables)

    return output.write(page)
