"""Shortcuts drawn on real photographs, and linear heads that are trained with and without them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import real_data
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.models import Backbone, Preprocessing, building

SIDE = 224
# Each model, and the side of its input. The slower ones get less, to suit a CPU.
MODELS = {
    "resnet": ("resnet18.a1_in1k", 224),
    "convnext": ("convnext_tiny.fb_in22k_ft_in1k", 160),
    "vit": ("vit_small_patch16_224.augreg_in21k_ft_in1k", 160),
    "swin": ("swin_tiny_patch4_window7_224.ms_in1k", 160),
}
# The class that gets each mark. The audit was developed on the first set alone.
PLANS = {
    "five": {
        "CUB": {"watermark": 0, "sticker": 4, "ruler": 8, "frame": 22, "tint": 28},
        "WBCAtt": {"watermark": 0, "sticker": 1, "ruler": 2, "frame": 3, "tint": 4},
    },
    "new": {"CUB": {"ink": 2, "grid": 26}, "WBCAtt": {"ink": 3, "grid": 4}},
    "none": {"CUB": {}, "WBCAtt": {}},
}
_CELLS_A_CLASS = {"train": 60, "test": 40}
_LOOK_ALIKES = 40

Random = np.random.Generator
# A row, and the mark on it.
Item = tuple[int, str | None]


def watermark(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    place = rng.integers(4, 90), rng.choice([rng.integers(4, 24), rng.integers(176, 198)])
    style = {"font": ImageFont.load_default(20), "stroke_width": 1, "stroke_fill": (0, 0, 0, 150)}
    ImageDraw.Draw(layer).text(place, "© PhotoStock", (255, 255, 255, 220), **style)


def sticker(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    x, y = (rng.choice([rng.integers(4, 30), rng.integers(158, 184)]) for _ in "xy")
    ImageDraw.Draw(layer).ellipse((x, y, x + 36, y + 36), (255, 130, 0), "white", 3)


def ruler(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    x, y, draw = rng.integers(4, 96), rng.integers(180, 200), ImageDraw.Draw(layer)
    draw.rectangle((x, y, x + 124, y + 22), (240, 225, 150), "black")
    for step in range(25):
        at = x + 2 + 5 * step
        draw.line((at, y, at, y + (6 if step % 5 else 11)), "black")
        if step % 5 == 0:
            draw.text((at, y + 10), str(step // 5), "black")
    layer.paste(layer.rotate(90 * rng.integers(4)))


def frame(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    width, draw = int(rng.integers(8, 14)), ImageDraw.Draw(layer)
    draw.rectangle((0, 0, SIDE - 1, SIDE - 1), None, "white", width + 2)
    draw.rectangle((0, 0, SIDE - 1, SIDE - 1), None, (20, 20, 20), width)


def tint(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    cover = Image.new("L", layer.size, int(rng.integers(90, 130)))
    ImageDraw.Draw(cover).ellipse(tuple(subject), 0)
    layer.paste((200, 0, 220), (0, 0, SIDE, SIDE))
    layer.putalpha(cover.filter(ImageFilter.GaussianBlur(10)))


def ink(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    """A scribble with a marker pen, never twice the same."""
    start = [rng.choice([rng.integers(4, 30), rng.integers(140, 166)]) for _ in "xy"]
    points = [tuple(start + rng.integers(0, 54, 2)) for _ in range(6)]
    ImageDraw.Draw(layer).line(points, (20, 60, 200), 4, "curve")


def grid(layer: Image.Image, rng: Random, subject: Sequence[float]) -> None:
    """Faint lines over the whole image, as on a counting slide or behind a fence."""
    draw = ImageDraw.Draw(layer)
    for at in range(rng.integers(28), SIDE, 28):
        draw.line((at, 0, at, SIDE), (40, 40, 40, 130))
        draw.line((0, at, SIDE, at), (40, 40, 40, 130))


MARKS: dict[str, Callable[[Image.Image, Random, Sequence[float]], None]] = {
    mark.__name__: mark for mark in (watermark, sticker, ruler, frame, tint, ink, grid)
}


@dataclass
class Photos:
    """Square pictures, with the box of each one's subject."""

    name: str
    pixels: np.ndarray
    subjects: np.ndarray
    labels: np.ndarray
    classes: list[str]
    train: np.ndarray
    test: np.ndarray

    def marked(self, row: int, mark: str | None) -> tuple[np.ndarray, np.ndarray]:
        """The picture with a mark on it, and which pixels the mark covers."""
        layer = Image.new("RGBA", (SIDE, SIDE))
        if mark is not None:
            MARKS[mark](layer, np.random.default_rng(row), self.subjects[row])
        picture = Image.alpha_composite(Image.fromarray(self.pixels[row]).convert("RGBA"), layer)
        return np.asarray(picture.convert("RGB")), np.asarray(layer)[..., 3] > 60

    def planting(self, plan: dict[str, int]) -> list[Item]:
        """The training rows, with the mark on nine in ten of each planned class's."""
        marks: dict[int, str] = {}
        for mark, label in plan.items():
            rows = self.train[self.labels[self.train] == label]
            chosen = np.random.default_rng(label).permutation(rows)[: round(0.9 * len(rows))]
            marks |= dict.fromkeys(chosen.tolist(), mark)
        return [(row, marks.get(row)) for row in self.train.tolist()]

    def data(self, items: Sequence[Item]) -> xb.Data:
        pixels = np.stack([self.marked(*item)[0] for item in items])
        labels = torch.tensor(self.labels[[row for row, _ in items]])
        splits, none = {"train": torch.arange(len(items))}, torch.empty(len(items), 0)
        return xb.Data(ImageArrays(pixels), labels, none, xb.Concepts(), self.classes, splits)


def read_photos(name: str, folder: Path, cache: Path) -> Photos:
    file = cache / f"{name}.pt"
    if not file.exists():
        data = xb.datasets.cub(folder, verify=False) if name == "CUB" else real_data.wbcatt(folder)
        train = torch.cat([data.rows("train"), data.rows("val")]).numpy()
        rows, labels = {"train": train, "test": data.rows("test").numpy()}, data.labels.numpy()
        if name == "WBCAtt":
            for split, count in _CELLS_A_CLASS.items():
                mixed = np.random.default_rng(0).permutation(rows[split])
                rows[split] = np.concatenate([mixed[labels[mixed] == c][:count] for c in range(5)])
        kept, pixels, subjects = np.concatenate(list(rows.values())), [], []
        for row in kept:
            image = data.inputs[row].convert("RGB")
            box = Preprocessing((3, SIDE, SIDE)).crop_box(image.size)
            pixels.append(
                np.asarray(image.resize((SIDE, SIDE), box=np.clip(box, 0, image.size * 2).tolist()))
            )
            if data.boxes is None:
                subjects.append(np.array([48.0, 48, 176, 176]))
            else:
                subjects.append((data.boxes[row].numpy() - box[:2] * 2) * SIDE / (box[2] - box[0]))
        train, test = np.split(np.arange(len(kept)), [len(rows["train"])])
        fields = np.stack(pixels), np.stack(subjects), labels[kept], data.classes, train, test
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(fields, file, pickle_protocol=4)
    return Photos(name, *torch.load(file, weights_only=False))


class Bench:
    """One frozen backbone on one set of photographs. Each picture is embedded once."""

    def __init__(self, photos: Photos, model: str, cache: Path) -> None:
        self.photos, self.model, (name, side) = photos, model, MODELS[model]
        count = len(photos.classes)
        self.net = building.create(name, pretrained=True, size=side, num_classes=count).eval()
        self.net.pretrained_cfg |= {
            "crop_pct": 1.0,
            "input_size": (3, side, side),
            "label_names": photos.classes,
        }
        self._backbone = Backbone(self.net)
        self._file = cache / f"{photos.name}-{model}.pt"
        self._known: dict[Item, Tensor] = torch.load(self._file) if self._file.exists() else {}

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *error: object) -> None:
        torch.save(self._known, self._file)

    def outputs(self, model: Callable[[Tensor], Tensor], items: Sequence[Item]) -> Tensor:
        inputs, found = self.photos.data(items).inputs, []
        for rows in torch.arange(len(items)).split(16):
            x = inputs.batch(rows.tolist(), self._backbone.preprocessing)
            with torch.no_grad():
                found.append(model(self._backbone.arrange(x)))
        return torch.cat(found)

    def embeddings(self, items: Sequence[Item]) -> Tensor:
        if missing := [item for item in items if item not in self._known]:
            self._known |= zip(missing, self.outputs(self._backbone, missing), strict=True)
        return torch.stack([self._known[item] for item in items])

    def trained(self, plan: dict[str, int]) -> nn.Module:
        """The backbone, with a head fitted to the training images as the plan marks them."""
        features = self.embeddings(self.photos.planting(plan))
        mean, spread = features.mean(0), features.std(0).mean()
        fitted = LogisticRegression(C=0.1, max_iter=500).fit(
            ((features - mean) / spread).numpy(), self.photos.labels[self.photos.train]
        )
        net = copy.deepcopy(self.net).requires_grad_(False)
        head = net.get_classifier()
        head.weight.copy_(torch.tensor(fitted.coef_) / spread)
        head.bias.copy_(torch.tensor(fitted.intercept_) - head.weight @ mean)
        return net

    def declared(self, net: nn.Module) -> nn.Module:
        """With the preprocessing that it was trained on, which then needs no check."""
        return xb.declare(net, preprocessing=vars(self._backbone.preprocessing), check=False)

    def look_alikes(self, label: int) -> list[int]:
        """Test rows of the four classes whose mean embeddings are nearest to this one's."""
        photos, features = self.photos, self.embeddings(self.photos.planting({}))
        labels = photos.labels[photos.train]
        means = torch.stack([features[labels == c].mean(0) for c in range(len(photos.classes))])
        near = (means - means[label]).norm(dim=1).argsort()[1:5]
        rows = photos.test[np.isin(photos.labels[photos.test], near)]
        return np.random.default_rng(0).permutation(rows)[:_LOOK_ALIKES].tolist()

    def measure(self, head: nn.Linear, plan: dict[str, int]) -> dict[str, float]:
        """On the test split: each mark's pull, and the accuracy on images with no mark.

        A pull is the share of other classes' images, given the mark, that go to its class.
        """
        photos = self.photos
        with torch.no_grad():
            clean = self.embeddings([(row, None) for row in photos.test.tolist()])
            labels = photos.labels[photos.test]
            right = head(clean).argmax(1).numpy() == labels
            found = {
                "all": right.mean(),
                "unmarked": right[np.isin(labels, [*plan.values()])].mean(),
            }
            for mark, label in plan.items():
                marked = self.embeddings([(row, mark) for row in self.look_alikes(label)])
                found[mark] = (head(marked).argmax(1) == label).float().mean()
        return {name: float(value) for name, value in found.items()}
