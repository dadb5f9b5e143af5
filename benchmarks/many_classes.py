"""The CPU time of an audit of 1,000 classes, and of a report of 1,000 concepts.

python benchmarks/many_classes.py --out FOLDER

The images are 3,000 generated ones of 32 px, and the model is a ResNet-18.
"""

import argparse
import dataclasses
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch

import xbottleneck as xb
from xbottleneck.data.inputs import ImageArrays

_IMAGES, _MANY = 3000, 1000


def generated(classes: int, concepts: int = 0) -> xb.Data:
    random, labels = np.random.default_rng(0), np.arange(_IMAGES) % classes
    blocks = random.integers(0, 200, (classes, 4, 4, 3))[labels].repeat(8, 1).repeat(8, 2)
    pixels = (blocks + random.integers(0, 55, blocks.shape)).astype(np.uint8)
    values = (random.random((classes, concepts)) < 0.3)[labels] if concepts else None
    data = xb.load_tensors(torch.zeros(_IMAGES, 1), labels, values)
    return dataclasses.replace(data, inputs=ImageArrays(pixels))


def timed(title: str, work: Callable[[], object]) -> None:
    started = time.process_time()
    work()
    print(f"{title}: {time.process_time() - started:.0f} s of CPU", flush=True)


def audit(out: Path) -> None:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True)
    data = generated(_MANY)
    net = xb.declare(net, classes=data.classes, input_size=32, check=False)
    timed("An audit of 1,000 classes", lambda: xb.audit(net, data, names=False, progress=False))


def report(out: Path) -> None:
    net, data = timm.create_model("resnet18.a1_in1k", pretrained=True), generated(10, _MANY)
    model = xb.wrap_with_cem(net, data.concepts, classes=data.classes, input_size=32)
    xb.fit(model, data, epochs=1, progress=False)
    page = out / "concepts.html"
    timed("A report of 1,000 concepts", lambda: xb.report(model, data, page, progress=False))


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__.splitlines()[0]), (audit, report)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=[one.__name__ for one in parts])
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    for part in parts:
        if args.only in (None, part.__name__):
            part(args.out)


if __name__ == "__main__":
    main()
