"""A generated data set as files, so that every command can be tried on it."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError, first_line
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.data.slots import SlotLayout


def write_images(data: Data, folder: Path, table: Path) -> Data:
    """The same fully labelled data, over the files. Nothing that is not its own is overwritten."""
    paths = [folder.absolute() / f"shape-{row:04}.png" for row in range(len(data))]
    splits = np.empty(len(data), dtype=object)
    for name, rows in data.splits.items():
        splits[rows.numpy()] = name
    columns = {"image": [path.name for path in paths], "split": splits}
    columns["label"] = [data.classes[label] for label in data.labels]
    indices = SlotLayout(data.concepts).indices(data.concept_values)
    for concept, values in zip(data.concepts, indices.T, strict=True):
        columns[concept.name] = [concept.choices[value] for value in values]
    content = pd.DataFrame(columns).to_csv(index=False).encode()

    def write() -> None:
        if table.exists() and not table.read_bytes().startswith(b"image,split,label,shape,"):
            raise StorageError(f"{table} is there already. Choose another folder.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for row, path in enumerate(paths):
                image = data.inputs[row]
                assert isinstance(image, Image.Image)
                image.save(path, compress_level=1)
            table.write_bytes(content)
        except OSError as error:
            raise StorageError(f"{folder} could not be written: {first_line(error)}.") from error

    parallel.from_first(write)
    return dataclasses.replace(data, inputs=ImageFiles(paths))
