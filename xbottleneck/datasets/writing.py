"""A generated data set as files, so that every command can be tried on it."""

import dataclasses
import functools
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from PIL import Image

from xbottleneck.base.outputs import Output
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.pictures import encode_picture
from xbottleneck.data.slots import SlotLayout


def write_images(data: Data, folder: Path, table: Path, overwrite: bool = False) -> Data:
    """The same fully labelled data, over the files."""
    paths = [folder.absolute() / f"shape-{row:04}.png" for row in range(len(data))]
    splits = np.empty(len(data), dtype=object)
    for name, rows in data.splits.items():
        splits[rows.numpy()] = name
    columns = {"image": [path.name for path in paths], "split": splits}
    columns["label"] = [data.classes[label] for label in data.labels]
    indices = SlotLayout(data.concepts).indices(data.concept_values)
    for concept, values in zip(data.concepts, indices.T, strict=True):
        columns[concept.name] = [concept.choices[value] for value in values]
    listing = Output(table, "table of generated images", overwrite)
    for row, output in enumerate([Output(path, "picture", overwrite) for path in paths]):
        output.write(functools.partial(encode_picture, cast(Image.Image, data.inputs[row]), None))
    listing.write_text(pd.DataFrame(columns).to_csv(index=False))
    return dataclasses.replace(data, inputs=ImageFiles(paths))
