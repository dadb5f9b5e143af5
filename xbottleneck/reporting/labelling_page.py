"""`label`: a page on which a person labels a few well-chosen images."""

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
from xbottleneck.concepts.places import places_by_name
from xbottleneck.data.alignment import align
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.schema import SlotLayout
from xbottleneck.evaluation.section import describe, picture_uri
from xbottleneck.features.cache import CacheLike
from xbottleneck.labelling.choosing import choose_images
from xbottleneck.labelling.wording import WordsLike, as_words
from xbottleneck.reporting.rendering import labelling_payload, page_output, render, truths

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
    """Write an offline page for labelling concepts and clicking places. It needs no trained model.

    Pass its download to ``load_images(..., corrections=)``. Images already labelled are skipped.

    Args:
        data: Image files. If they come from `annotate`, the page suggests the annotator's values.
        path: The file to write.
        concepts: The concepts to label, as for `annotate`. By default they are the data's own.
        places: The names of keypoints to click, such as ``["beak", "wing"]``.
        images: How many training images to label. Each is the most typical of one cluster.
        check: How many validation images to draw at random, to check the concepts with.
        backbone: The model whose features are clustered, ideally the one that you will fit on. By
            default the model-labelled concepts are clustered, or else the colours.
        file_names: False identifies each image by a checksum, in case its file name is private.
            `load_images` accepts those checksums in a downloaded table.
        overwrite: Replace the file even if it was edited, or is of another kind.
        seed: The seed for choosing the images.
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
    rows, names = torch.cat([taught, checked]), data.inputs.names()
    if not len(rows):
        raise UsageError("There is no image left to label. Raise images= or check=.")
    suggested = SlotLayout(data.concepts).indices(data.concept_values[rows])
    truth = truths(data, data.classes, data.task)
    # A suggestion would bias the answers that are meant to check the suggestions.
    suggested[len(taught) :] = -1

    def case(at: int, row: int) -> dict[str, Any]:
        image = data.inputs[row]
        assert isinstance(image, Image.Image)
        name = names[row] if file_names else data.inputs.alias(row)
        about = {"name": name, "size": image.size, "picture": picture_uri(image, _SIDE)}
        asked = {"suggested": suggested[at].tolist(), "isCheck": at >= len(taught)}
        return about | truth(row) | asked

    def page() -> bytes:
        payload = labelling_payload(data, data.concepts, data.classes, data.task, named, named)
        payload["concepts"] = list(map(describe, data.concepts))
        payload["cases"] = [case(at, row) for at, row in enumerate(rows.tolist())]
        variables = {
            "title": "Label images",
            "places": named,
            "concepts": data.concepts,
            "ties": places_by_name(named, data.concepts),
            "payload": payload,
        }
        return render("label.html", "parts corrections groups labelling", variables)

    return output.write(page)
