"""Feature extraction by a pretrained ResNet-18, against a plain timm loop and the bare model."""

import argparse
import functools
import os
import tempfile
from collections.abc import Callable
from unittest import mock

import timm
import torch
from PIL import Image
from real_data import photographs
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import medians, show
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.devices import has_bfloat16
from xbottleneck.features.extraction import extract_features

TIMED, MOST_TRAINING, BATCH = 256, 1000, 32


class Files(torch.utils.data.Dataset):
    def __init__(self, net: nn.Module, data: xb.Data, rows: Tensor) -> None:
        self.paths = [data.paths[row] for row in rows]
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.inference_mode()
def plain(net: nn.Module, data: xb.Data, rows: Tensor, workers: int = 0) -> Tensor:
    loader = torch.utils.data.DataLoader(Files(net, data, rows), BATCH, num_workers=workers)
    return torch.cat([net(x) for x in loader])


def ours(model: xb.Classifier, data: xb.Data, rows: Tensor, precision: str = "auto") -> Tensor:
    """Into an empty cache, with every cost of starting."""
    with (
        mock.patch.dict(os.environ, XBOTTLENECK_PRECISION=precision),
        tempfile.TemporaryDirectory() as cache,
    ):
        return extract_features(model.backbone, data, rows, cache=cache, progress=False)


def drawn(data: xb.Data, split: str, most: int) -> Tensor:
    rows = data.rows(split)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:most]]


def speed(name: str, data: xb.Data) -> None:
    net, rows = (
        timm.create_model("resnet18", pretrained=True, num_classes=0).eval(),
        drawn(data, "train", TIMED),
    )
    model, x = xb.wrap_classifier(net), torch.randn(TIMED, 3, 224, 224)
    rivals = {
        "ours": functools.partial(ours, model, data, rows),
        "the bare forward pass": torch.inference_mode()(lambda: list(map(net, x.split(BATCH)))),
    }
    if has_bfloat16(torch.device("cpu")):
        rivals["ours, in float32"] = functools.partial(ours, model, data, rows, "full")
    for workers in range(min(os.cpu_count(), 8) + 1):
        rivals[f"timm's loop, {workers} workers"] = functools.partial(
            plain, net, data, rows, workers
        )
    show(f"{name}, {TIMED} images", medians(rivals, 6, warm=0))


def accuracy(name: str, data: xb.Data) -> None:
    net = timm.create_model("resnet18", pretrained=True, num_classes=0).eval()
    train, test = drawn(data, "train", MOST_TRAINING), drawn(data, "test", MOST_TRAINING)
    ways = {
        "ours": functools.partial(ours, xb.wrap_classifier(net)),
        "timm's loop": functools.partial(plain, net),
    }
    for way, extract in ways.items():
        fitted = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
        fitted.fit(extract(data, train).numpy(), data.labels[train].numpy())
        score = fitted.score(extract(data, test).numpy(), data.labels[test].numpy())
        print(f"{name}, logistic regression on {way}: {score:.1%} of {len(test):,}", flush=True)


def main(args: argparse.Namespace, measure: Callable[[str, xb.Data], None]) -> None:
    for name, data in photographs(args).items():
        measure(name, data)
