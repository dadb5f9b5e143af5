"""Classifiers as users make them: a plain PyTorch loop over an ImageFolder, with no xbottleneck."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

STATISTICS = {
    "ImageNet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "0.5": ((0.5,) * 3, (0.5,) * 3),
    "none": ((0.0,) * 3, (1.0,) * 3),
    "odd": ((0.2, 0.7, 0.4), (0.1, 0.4, 0.8)),
}
RESNET, VIT = "resnet18.a1_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k"


def link_images(classes: dict[str, list[Path]], folder: Path, train: int, held_out: int) -> None:
    """Class folders under ``train`` and ``held-out``, with up to so many links in each."""
    for name, paths in classes.items():
        paths = random.Random(0).sample(sorted(paths), len(paths))
        cut = min(train, len(paths) * 2 // 3)
        for split, own in (("train", paths[:cut]), ("held-out", paths[cut : cut + held_out])):
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for path in own:
                if not (link := folder / split / name / path.name).exists():
                    link.symlink_to(path.resolve())


@dataclass(frozen=True)
class Recipe:
    """How one model is fine-tuned.

    Attributes:
        resize: ``"squash"``, ``"crop"`` (256 to 224, in proportion), ``"fit"`` (the short side, and
            a crop) or ``"timm"`` (the pretrained config's own transform).
        order: ``"folder"`` for ImageFolder's order of the classes, or ``"shuffled"``.
        augment: Train on flips, and on random crops of at least this share of the area.
        hasty: Three epochs at one learning rate, so that batch norm lags behind the weights.
        frozen: Train the last layer alone, and leave batch norm as it was pretrained.
    """

    data: str
    architecture: str
    size: int
    resize: str
    statistics: str
    order: str = "folder"
    augment: float = 0
    hasty: bool = False
    frozen: bool = False
    seed: int = 0

    @property
    def name(self) -> str:
        parts = [self.data, self.architecture.split(".")[0].split("_patch")[0], self.size]
        parts += [self.resize, self.statistics, self.order]
        parts += (
            ["augmented"] * bool(self.augment) + ["hasty"] * self.hasty + ["frozen"] * self.frozen
        )
        return "-".join(map(str, parts))

    def transform(self, training: bool = False) -> Callable[[Image.Image], Tensor]:
        side = self.size
        if training and self.augment:
            steps = [
                transforms.RandomResizedCrop(side, (self.augment, 1)),
                transforms.RandomHorizontalFlip(),
            ]
        elif self.resize == "timm":
            config = timm.get_pretrained_cfg(self.architecture).to_dict()
            return timm.data.create_transform(**timm.data.resolve_data_config(config))
        elif self.resize == "squash":
            steps = [transforms.Resize((side, side))]
        else:
            short = side * 256 // 224 if self.resize == "crop" else side
            steps = [transforms.Resize(short), transforms.CenterCrop(side)]
        normalise = transforms.Normalize(*STATISTICS[self.statistics])
        return transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def build(self, classes: int, pretrained: bool) -> nn.Module:
        if self.architecture != "torchvision":
            size = {"img_size": self.size} if self.architecture == VIT else {}
            return timm.create_model(self.architecture, pretrained, num_classes=classes, **size)
        net = torchvision.models.resnet18(num_classes=classes)
        if pretrained:  # the two libraries name a ResNet's weights alike
            start = timm.create_model(RESNET, pretrained=True, num_classes=classes)
            net.load_state_dict(start.state_dict())
        return net

    def classes(self, folder: Path) -> list[str]:
        names = sorted(path.name for path in (folder / "train").iterdir())
        shuffled = random.Random(self.seed).sample(names[1:], len(names) - 1) + names[:1]
        return shuffled if self.order == "shuffled" else names

    def dataset(self, folder: Path, split: str, training: bool = False) -> ImageFolder:
        images = ImageFolder(folder / split, self.transform(training))
        outputs = [self.classes(folder).index(name) for name in images.classes]
        images.target_transform = outputs.__getitem__
        return images


def fine_tune(recipe: Recipe, folder: Path) -> nn.Module:
    torch.manual_seed(recipe.seed)
    images = recipe.dataset(folder, "train", training=True)
    images.loader = functools.cache(images.loader)
    net = recipe.build(len(images.classes), pretrained=True)
    if recipe.frozen:
        net.requires_grad_(False).get_classifier().requires_grad_()
    rate = 1e-2 if recipe.frozen else 1e-4 if recipe.architecture == VIT else 1e-3
    epochs, batch = (3, 32) if recipe.hasty else (5, 16)
    loader = DataLoader(images, batch, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(net.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(loader))
    if recipe.hasty:
        optimizer = torch.optim.Adam(net.parameters(), rate)
        schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    net.train(not recipe.frozen)
    for _ in range(epochs):
        for x, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()
            schedule.step()
    return net.eval()


def trained(recipe: Recipe, work: Path) -> tuple[Path, Tensor]:
    """The checkpoint, and the user's own logits of the held-out images. Both are kept."""
    folder = work / recipe.data
    checkpoint, answers = (work / f"{recipe.name}-{recipe.seed}.{end}" for end in ("pt", "logits"))
    if not answers.exists():
        net = fine_tune(recipe, folder)
        torch.save(net.state_dict(), checkpoint)
        with torch.no_grad():
            batches = DataLoader(recipe.dataset(folder, "held-out"), 32)
            torch.save(torch.cat([net(x) for x, _ in batches]), answers)
    return checkpoint, torch.load(answers)


def lay_out(work: Path, films: Path, wbcatt: Path, cub: Path) -> None:
    """Films in three classes and in two; blood cells in mixed case; twelve birds, as 0 to 11."""

    def folders(root: Path) -> list[tuple[str, list[Path]]]:
        inside = sorted(path for path in root.iterdir() if path.is_dir())
        return [(path.name, list(path.iterdir())) for path in inside]

    link_images(dict(folders(films)), work / "films", 130, 130)
    link_images(dict(folders(films)[:2]), work / "covid", 330, 170)
    cells = enumerate(folders(wbcatt / "PBC_dataset_normal_DIB"))
    named = {name.title() if at % 2 else name: paths for at, (name, paths) in cells}
    link_images(named, work / "cells", 60, 60)
    birds = enumerate(folders(cub / "CUB_200_2011" / "images")[:12])
    link_images({str(at): paths for at, (_, paths) in birds}, work / "birds", 30, 30)
