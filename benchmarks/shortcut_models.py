"""Sets with real, planted and no shortcuts, and models with every layer fine-tuned on them.

The sets' folders are as their publishers give them. Each model is kept, so it is trained once.
"""

import functools
import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import planted_marks
import timm
import torch
from PIL import Image
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.devices import has_bfloat16
from xbottleneck.data.inputs import ImageArrays, ImageFiles, Inputs
from xbottleneck.models import Preprocessing

SIDE, EPOCHS = 128, 4
VIEW = Preprocessing((3, SIDE, SIDE), crop_mode="squash")
# Each model's name, arguments and learning rate.
MODELS = {
    "resnet": ("resnet18.a1_in1k", {}, 1e-3),
    "vit": ("vit_small_patch16_224.augreg_in21k_ft_in1k", {"img_size": SIDE}, 1e-4),
    "vit-ti": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", {"img_size": SIDE}, 2e-4),
}
FOLDERS = ("chest", "waterbirds", "ham", "mri", "imagenette", "cub", "wbcatt", "mnist")
_A_CLASS = 150


@dataclass(frozen=True)
class Sets:
    """Each method gives a training set. The seed chooses its images."""

    folders: dict[str, Path]
    seed: int

    def _some(self, items: Sequence[Path], count: int = _A_CLASS) -> list[Path]:
        order = np.random.default_rng(self.seed).permutation(len(items))
        return [items[at] for at in order[:count]]

    def _under(self, name: str, *folders: str) -> xb.Data:
        root = self.folders[name]
        return from_files({Path(f).name: self._some(sorted((root / f).glob("*"))) for f in folders})

    def covid(self) -> xb.Data:
        return self._under("chest", "Covid-19", "No_findings")

    def same_hospital(self) -> xb.Data:
        return self._under("chest", "No_findings", "Pneumonia")

    def mri(self) -> xb.Data:
        root = self.folders["mri"] / "Training"
        tumours = [f for f in sorted(root.glob("*/*")) if f.parent.name != "no_tumor"]
        healthy = sorted((root / "no_tumor").glob("*"))
        return from_files({"no tumour": self._some(healthy), "tumour": self._some(tumours)})

    def ham(self) -> xb.Data:
        root = self.folders["ham"]
        table = pd.read_csv(root / "HAM10000_metadata.csv").query("dx != 'akiec'")
        files = [root / "images" / f"{Path(name).stem}.jpg" for name in table.image_id]
        by_class: dict[str, list[Path]] = {"benign": [], "malignant": []}
        for file, dx in zip(files, table.dx, strict=True):
            by_class["malignant" if dx in ("mel", "bcc") else "benign"] += [file] * file.exists()
        return from_files({name: self._some(own) for name, own in by_class.items()})

    def waterbirds_in(self, query: str, count: int) -> dict[str, list[Path]]:
        root = self.folders["waterbirds"]
        table = pd.read_csv(root / "metadata.csv").query(query)
        return {
            name: self._some([root / file for file in table[table.y == y].img_filename], count)
            for y, name in enumerate(("landbird", "waterbird"))
        }

    def waterbirds(self) -> xb.Data:
        return from_files(self.waterbirds_in("split == 0", _A_CLASS))

    def waterbirds_balanced(self) -> xb.Data:
        """From the validation split, with each class equally often in each place."""
        land, water = (self.waterbirds_in(f"split == 1 and place == {p}", 75) for p in (0, 1))
        return from_files({name: land[name] + water[name] for name in land})

    def imagenette(self, *synsets: str) -> xb.Data:
        return self._under("imagenette", *(f"train/{one}" for one in synsets))

    def birds(self, *species: str) -> xb.Data:
        root = self.folders["cub"] / "CUB_200_2011" / "images"
        return self._under("cub", *(str(next(root.glob(f"*.{name}"))) for name in species))

    def cells(self, *kinds: str) -> xb.Data:
        return self._under("wbcatt", *(f"PBC_dataset_normal_DIB/{kind}" for kind in kinds))

    def mnist(self, *digits: int, count: int = _A_CLASS) -> xb.Data:
        def read(name: str, offset: int) -> np.ndarray:
            content = gzip.decompress((self.folders["mnist"] / name).read_bytes())
            return np.frombuffer(content, np.uint8, offset=offset)

        pixels = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels, random = read("train-labels-idx1-ubyte.gz", 8), np.random.default_rng(self.seed)
        rows = [random.permutation(np.flatnonzero(labels == d))[:count] for d in digits]
        classes = np.repeat(range(len(digits)), count)
        return labelled(ImageArrays(pixels[np.concatenate(rows)]), classes, list(map(str, digits)))

    def dealt(self, source: tuple[int, ...] | None, mark: str | None) -> tuple[xb.Data, xb.Data]:
        """300 images to train on and 600 others, with the mark on a random half of them.

        They are of two digits, or with None of the Waterbirds whose place was dealt out at random.
        """
        count, side = 3 * _A_CLASS, planted_marks.SIDE
        data = (
            self.mnist(*source, count=count)
            if source
            else from_files(self.waterbirds_in("split > 0", count))
        )
        pixels = [data.inputs[row].convert("RGB").resize((side, side)) for row in range(len(data))]
        subjects, rows = np.tile([40.0, 40, 184, 184], (len(data), 1)), np.arange(len(data))
        photos = planted_marks.Photos(
            "dealt",
            np.stack(pixels),
            subjects,
            data.labels.numpy(),
            data.classes,
            rows[rows % 3 == 0],
            rows[rows % 3 > 0],
        )
        has = np.random.default_rng(self.seed).random(len(data)) < 0.5
        train, unseen = (
            photos.data([(row, mark if has[row] else None) for row in own.tolist()])
            for own in (photos.train, photos.test)
        )
        return train, unseen

    def photos(self) -> planted_marks.Photos:
        """For marks to be planted on. On an easier task, a model has no need of them."""
        data = self.waterbirds_balanced()
        count, side = len(data), planted_marks.SIDE
        pixels = [data.inputs[row].convert("RGB").resize((side, side)) for row in range(count)]
        subjects = np.tile([40.0, 40, 184, 184], (count, 1))
        held = np.arange(count) % 4 == 0
        rows = np.flatnonzero(~held), np.flatnonzero(held)
        return planted_marks.Photos(
            "birds", np.stack(pixels), subjects, data.labels.numpy(), data.classes, *rows
        )


REAL = ("covid", "waterbirds", "ham", "mri", "same_hospital")
CLEAN: dict[str, Callable[[Sets], xb.Data]] = {
    "neutrophil-eosinophil": lambda sets: sets.cells("neutrophil", "eosinophil"),
    "basophil-lymphocyte": lambda sets: sets.cells("basophil", "lymphocyte"),
    "cardinal-indigo": lambda sets: sets.birds("Cardinal", "Indigo_Bunting"),
    "chat-catbird": lambda sets: sets.birds("Yellow_breasted_Chat", "Gray_Catbird"),
    "painted-crow": lambda sets: sets.birds("Painted_Bunting", "American_Crow"),
    "spaniel-horn": lambda sets: sets.imagenette("n02102040", "n03394916"),
    "saw-cassette": lambda sets: sets.imagenette("n03000684", "n02979186"),
    "truck-pump": lambda sets: sets.imagenette("n03417042", "n03425413"),
    "mnist-1-8": lambda sets: sets.mnist(1, 8),
    "waterbirds-balanced": Sets.waterbirds_balanced,
}
# Each one's model, and its images.
DEALT = {
    f"dealt-{''.join(map(str, source or 'birds'))}-{mark or 'place'}-{model}": (
        model,
        functools.partial(Sets.dealt, source=source, mark=mark),
    )
    for source, mark, model in [
        *((None, mark, "resnet") for mark in (None, "sticker", "frame", "tint", "watermark")),
        *((None, mark, "vit") for mark in (None, "ruler")),
        ((3, 5), "tint", "resnet"),
        ((4, 9), "frame", "resnet"),
        ((2, 7), "sticker", "resnet"),
    ]
}


def labelled(inputs: Inputs, labels: Sequence[int], classes: list[str]) -> xb.Data:
    splits, none = {"train": torch.arange(len(inputs))}, torch.empty(len(inputs), 0)
    return xb.Data(inputs, torch.tensor(labels), none, xb.Concepts(), classes, splits)


def from_files(by_class: dict[str, list[Path]]) -> xb.Data:
    labels = [at for at, own in enumerate(by_class.values()) for _ in own]
    return labelled(ImageFiles([f for own in by_class.values() for f in own]), labels, [*by_class])


def batch(data: xb.Data) -> Tensor:
    return data.inputs.batch(range(len(data)), VIEW)


@functools.cache
def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fine_tuned(
    model: str, data: xb.Data, seed: int, file: Path, shown: int = EPOCHS * 2 * _A_CLASS
) -> nn.Module:
    """A plain loop, as a user would write it, with flips as its only augmentation."""
    name, arguments, rate = MODELS[model]
    torch.manual_seed(seed)
    net = timm.create_model(
        name, pretrained=not file.exists(), num_classes=len(data.classes), **arguments
    )
    if not file.exists():
        x = batch(data).to(device(), memory_format=torch.channels_last)
        net.to(device(), memory_format=torch.channels_last)
        # A small set gets as many steps as a large one.
        orders = torch.cat([torch.randperm(len(x)) for _ in range(20)])
        steps = orders[:shown].split(16)
        optimizer = torch.optim.AdamW(net.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=len(steps))
        for step, rows in enumerate(steps):
            with torch.autocast(device().type, torch.bfloat16, has_bfloat16(device())):
                logits = net(x[rows].flip(3) if step % 2 else x[rows])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.float(), data.labels[rows].to(device())).backward()
            optimizer.step()
            schedule.step()
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(net.cpu().state_dict(), file)
    net.load_state_dict(torch.load(file))
    return net.to(memory_format=torch.contiguous_format).eval()


def declared(net: nn.Module, data: xb.Data) -> nn.Module:
    return xb.declare(net, classes=data.classes, preprocessing=vars(VIEW), check=False)


@torch.no_grad()
def decisions(net: nn.Module, pixels: Sequence[np.ndarray]) -> np.ndarray:
    x = torch.stack([VIEW(Image.fromarray(one)) for one in pixels])
    return net(x).argmax(1).numpy()
