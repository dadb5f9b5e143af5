"""How fast a torch Dataset with a transform is read, on one core and on all.

    python benchmarks/dataset_speed.py FOLDER

FOLDER holds a folder for each class. The model takes next to no time.
"""

import argparse
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from timing import medians, show
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import xbottleneck as xb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize(0.5, 0.25))
    images = ImageFolder(parser.parse_args().folder, transforms.Compose(steps))
    net = nn.Sequential(nn.Conv2d(3, len(images.classes), 1, 16), nn.AdaptiveAvgPool2d(1))
    model, cores = xb.declare(net, classes=images.classes, check=False), os.sched_getaffinity(0)

    def ours() -> None:
        """It reads the set twice: for its labels, and for the model."""
        xb.evaluate(model, images, "accuracy", cache=False, progress=False, device="cpu")

    def plain() -> None:
        count = len(os.sched_getaffinity(0))
        for _ in range(2):
            sum(len(x) for x, _ in DataLoader(images, 32, num_workers=count if count > 1 else 0))

    def on(some: set[int], call: Callable[[], None]) -> Callable[[], None]:
        def confined() -> None:
            os.sched_setaffinity(0, some)
            torch.set_num_threads(len(some))
            call()

        return confined

    rivals = {"ours": on(cores, ours), "ours, on one core": on({min(cores)}, ours)}
    rivals["DataLoader alone"] = on(cores, plain)
    rivals["DataLoader alone, on one core"] = on({min(cores)}, plain)
    show(f"{len(images):,} images on {len(cores)} cores", medians(rivals, 3, 0))


if __name__ == "__main__":
    main()
