"""The time of fine-tuning a CEM with `fit`, beside a plain loop with autocast and workers.

    python benchmarks/finetune_speed.py WBCATT_FOLDER

Both train a ResNet-18 with the same augmentation, and validate after each epoch.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import real_data
import timm
import torch
from own_loop import BATCH, Cells
from torch.utils.data import DataLoader
from torchvision import transforms

import xbottleneck as xb
from xbottleneck.base.devices import has_bfloat16
from xbottleneck.base.seeding import sample
from xbottleneck.training.batches import flip_and_shift

_SIZES, _EPOCHS, _SIDE = {"train": 900, "val": 150}, 4, 96
_VIEW = transforms.Compose(
    [
        transforms.Resize((_SIDE, _SIDE)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def with_fit(model: xb.ConceptModel, data: xb.Data) -> None:
    xb.fit(model, data, epochs=_EPOCHS, batch_size=BATCH, cache=False, progress=False, device="cpu")


def plain_loop(model: xb.ConceptModel, data: xb.Data) -> None:
    loss, optimizer = xb.ConceptLoss(model), torch.optim.AdamW(model.parameters(), fused=True)
    workers = {"num_workers": 1, "persistent_workers": True}
    augmented = transforms.Compose([flip_and_shift, _VIEW])
    train = DataLoader(Cells(data, "train", augmented), BATCH, shuffle=True, **workers)
    val = DataLoader(Cells(data, "val", _VIEW), BATCH, **workers)
    precision = torch.autocast("cpu", enabled=has_bfloat16(torch.device("cpu")))
    for _ in range(_EPOCHS):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            with precision:
                value = loss(*batch)
            value.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad(), precision:
            for batch in val:
                loss(*batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    data = real_data.wbcatt(parser.parse_args().folder)
    splits = {name: sample(data.rows(name), size, 0) for name, size in _SIZES.items()}
    data, seconds = dataclasses.replace(data, splits=splits), []
    for train in (with_fit, plain_loop):
        net = timm.create_model("resnet18.a1_in1k", pretrained=True)
        model = xb.wrap_with_cem(
            net, data.concepts, classes=data.classes, preprocessing=_VIEW, finetune=True
        )
        started = time.perf_counter()
        train(model, data)
        seconds.append(time.perf_counter() - started)
        print(f"{train.__name__}: {seconds[-1]:.0f} s", flush=True)
    print(f"fit takes {seconds[0] / seconds[1]:.2f} times as long")


if __name__ == "__main__":
    main()
