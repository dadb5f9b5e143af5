"""Data sets with three splits, and models with every layer fine-tuned on them, for debates."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import planted_marks
import real_data
import shortcut_models
import torch
from PIL import Image
from torch import nn

import xbottleneck as xb
from xbottleneck.base.seeding import in_turns, sample
from xbottleneck.data.inputs import ImageArrays, ImageFiles

SETS = ("waterbirds", "cub", "cells", "chest", "planted")
# How many images the training loop sees. Thirty species need more than two classes do.
_SHOWN = {"cub": 4000}


def _cut(data: xb.Data, **sizes: int) -> xb.Data:
    """Fewer rows in each split, with the classes as evenly represented as they can be."""
    splits = {name: sample(data.rows(name), None, 0) for name in sizes}
    kept = {name: in_turns(own, data.labels[own])[: sizes[name]] for name, own in splits.items()}
    return dataclasses.replace(data, splits=kept)


def _waterbirds(folders: dict[str, Path]) -> xb.Data:
    table = pd.read_csv(folders["waterbirds"] / "metadata.csv")
    files = ImageFiles([folders["waterbirds"] / name for name in table.img_filename])
    data = shortcut_models.labelled(files, table.y.tolist(), ["landbird", "waterbird"])
    (file,) = folders["cub200"].rglob("bounding_boxes.txt")
    boxes = torch.tensor(np.loadtxt(file)[table.img_id - 1, 1:]).float()
    boxes[:, 2:] += boxes[:, :2]
    names = ("train", "val", "test")
    splits = {n: torch.tensor(np.flatnonzero(table.split == at)) for at, n in enumerate(names)}
    columns = {"place": pd.Categorical(table.place)}
    data = dataclasses.replace(data, splits=splits, boxes=boxes, columns=columns)
    return _cut(data, train=400, val=200, test=300)


def _chest(folders: dict[str, Path]) -> xb.Data:
    classes = sorted(path for path in folders["chest"].iterdir() if path.is_dir())
    data = shortcut_models.from_files({one.name: sorted(one.iterdir()) for one in classes})
    parts = sample(torch.arange(len(data)), None, 0).tensor_split([400, 600, 900])
    return dataclasses.replace(
        data, splits=dict(zip(("train", "val", "test"), parts, strict=False))
    )


def _planted(folders: dict[str, Path]) -> xb.Data:
    """Birds in random places. A sticker is on most training waterbirds, and on held-out landbirds.

    Its ``boxes`` are those of the stickers.
    """
    sets, side = shortcut_models.Sets(folders, 0), (planted_marks.SIDE,) * 2
    photos, files = sets.photos(), sets.waterbirds_in("split == 2", 60)["landbird"]
    marks, first = dict(photos.planting({"sticker": 1})), len(photos.labels)
    splits = {"train": photos.train, "val": photos.test, "test": first + np.arange(len(files))}
    more = np.stack([Image.open(file).convert("RGB").resize(side) for file in files])
    photos = dataclasses.replace(
        photos,
        pixels=np.concatenate([photos.pixels, more]),
        subjects=photos.subjects[:1].repeat(first + len(files), 0),
        labels=np.pad(photos.labels, (0, len(files))),
    )
    pixels, boxes = [], torch.full((len(photos.labels), 4), torch.nan)
    for row, label in enumerate(photos.labels):
        picture, cover = photos.marked(row, marks.get(row, None if label else "sticker"))
        pixels.append(picture)
        if cover.any():
            down, across = cover.nonzero()
            boxes[row] = torch.tensor([across.min(), down.min(), across.max(), down.max()])
    data = shortcut_models.labelled(ImageArrays(np.stack(pixels)), photos.labels, photos.classes)
    splits = {name: torch.tensor(rows) for name, rows in splits.items()}
    return dataclasses.replace(data, splits=splits, boxes=boxes)


def data_set(name: str, folders: dict[str, Path]) -> xb.Data:
    if name == "cub":
        return _cut(xb.datasets.cub(folders["cub"], verify=False), train=900, val=200, test=300)
    if name == "cells":
        return _cut(real_data.wbcatt(folders["wbcatt"]), train=300, val=300, test=400)
    return {"waterbirds": _waterbirds, "chest": _chest, "planted": _planted}[name](folders)


def classifier(name: str, model: str, data: xb.Data, out: Path) -> nn.Module:
    """The model, fine-tuned by a plain loop, and declared with its preprocessing."""
    file, rows = out / f"{name}-{model}.pt", data.rows("train").tolist()
    side = (shortcut_models.SIDE,) * 2
    shown = [] if file.exists() else rows
    pixels = np.array([data.inputs[row].convert("RGB").resize(side) for row in shown], np.uint8)
    train = shortcut_models.labelled(ImageArrays(pixels), data.labels[shown].tolist(), data.classes)
    net = shortcut_models.fine_tuned(model, train, 0, file, _SHOWN.get(name, 1600))
    return shortcut_models.declared(net, data)
