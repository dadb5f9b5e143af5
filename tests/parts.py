"""Images with two parts, each with a colour. In training the two colours always go together."""

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import xbottleneck as xb

PLACES = {"head": ["red head"], "tail": ["red tail"]}


def write_parts(folder, count=180, clicked=5):
    """A head has a green frame and a tail a white one. Only the test split has mixed colours."""
    random, rows, points = np.random.default_rng(0), [], []
    folder.mkdir(exist_ok=True)
    for row in range(count):
        split = ["train", "train", "train", "val", "test", "test"][row % 6]
        red = random.integers(2, size=2)
        red = red if split == "test" else red[[0, 0]]
        pixels, name = random.normal(60, 6, (48, 48, 3)), f"{row}.png"
        cells = random.permutation([(0, 0), (0, 4), (4, 0), (4, 4)])[:2] + random.integers(
            2, size=(2, 2)
        )
        for place, frame, is_red, (y, x) in zip(
            PLACES, (np.eye(3)[1], 1), red, 8 * cells, strict=True
        ):
            pixels[y : y + 8, x : x + 8] = 255 * frame
            pixels[y + 2 : y + 6, x + 2 : x + 6] = 255 * np.eye(3)[0 if is_red else 2]
            if split == "test" or (split == "train" and row < 2 * clicked):
                points.append((name, place, x + 4, y + 4))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name)
        rows.append((name, "ab"[red[0]], split, *red))
    table = pd.DataFrame(rows, columns=["image", "label", "split", "red head", "red tail"])
    return table, pd.DataFrame(points, columns=["image", "place", "x", "y"])


def cell_net():
    """A user's own module, whose cells each see eight pixels."""
    torch.manual_seed(0)
    body = nn.Conv2d(3, 48, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return xb.declare(nn.Sequential(*body), input_size=48)
