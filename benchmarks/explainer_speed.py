"""Grad-CAM, ROAD and a whole table, each beside its peers.

    python benchmarks/explainer_speed.py CUB_FOLDER [gradcam] [road] [table]

It needs `pip install -r benchmarks/requirements.txt`.
"""

import argparse
import dataclasses
import itertools
import time
import warnings
from functools import partial
from pathlib import Path

import captum.attr
import numpy as np
import pytorch_grad_cam
import quantus
import timing
import timm
import torch
from pytorch_grad_cam.metrics.road import NoisyLinearImputer
from torch import Tensor, nn
from torch.nn import functional

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.data.filters import interpolated
from xbottleneck.data.masks import object_mask
from xbottleneck.models import Backbone

RESNET, VIT = "resnet18.a1_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k"
SIDE, REMOVED = 224, (0.2, 0.4, 0.6, 0.8)


def pretrained(name: str) -> nn.Module:
    return timm.create_model(name, pretrained=True).eval()


def photos(folder: Path, net: nn.Module, count: int) -> tuple[Tensor, Tensor]:
    """Preprocessed photos, and the masks of their boxes."""
    data, backbone = xb.datasets.cub(folder), Backbone(net)
    rows = sample(data.rows("test"), count, 1).tolist()
    x = data.inputs.batch(rows, backbone.preprocessing)
    return x, torch.stack([object_mask(data, row, None, backbone, x) for row in rows])


def as_grid(tokens: Tensor) -> Tensor:
    return tokens[:, 1:].unflatten(1, (14, 14)).permute(0, 3, 1, 2)


def time_gradcam(name: str, x: Tensor) -> None:
    ours, for_captum, for_cam = (pretrained(name) for _ in range(3))
    layer, reshape = ("layer4", None) if name == RESNET else ("blocks.11.norm1", as_grid)
    target = ours(x).argmax(1)
    cam = pytorch_grad_cam.GradCAM(for_cam, [for_cam.get_submodule(layer)], reshape)
    # Captum has no reshape for tokens, so its ViT map is wrong. Its passes are the right ones.
    method = captum.attr.LayerGradCam(for_captum, for_captum.get_submodule(layer))
    rivals = {
        "ours": lambda: xb.attribute(ours, x, "gradcam", target=target),
        "Captum": lambda: method.attribute(x, target, relu_attributions=True),
        "grad-cam": lambda: cam(x, None),
    }
    timing.show(f"{name}, {len(x)} at once", timing.medians(rivals, 30 if len(x) == 1 else 5, 1))


def gradcam(folder: Path) -> None:
    for name in (RESNET, VIT):
        for count in (1, 16):
            time_gradcam(name, photos(folder, pretrained(name), count)[0])


@torch.no_grad()
def road(folder: Path) -> None:
    """Both fills are without their noise, which alone moves a probability by more than they do."""
    net = pretrained(RESNET)
    x, peer = photos(folder, net, 50)[0], NoisyLinearImputer(noise=0)
    found = xb.attribute(net, x, "gradcam", relu=False)
    ranks = found.maps.flatten(1).argsort(1, descending=True).argsort(1).view_as(found.maps)
    seconds, gaps = {"ours": 0.0, "grad-cam": 0.0}, []
    for share in REMOVED:
        holes, started = ranks < share * SIDE**2, time.perf_counter()
        ours = torch.cat(list(map(interpolated, x.split(10), holes[:, None].split(10))))
        seconds["ours"] += (between := time.perf_counter()) - started
        theirs = torch.stack(list(map(peer, x, (~holes).float())))
        seconds["grad-cam"] += time.perf_counter() - between
        chances = [net(one).softmax(1).gather(1, found.target[:, None]) for one in (ours, theirs)]
        gaps.append((chances[0] - chances[1]).abs())
    print(f"ROAD's largest gap in probability, of {len(x)} photos: {torch.cat(gaps).max():.4f}")
    timing.show("Filling them at four levels", seconds)


def table(folder: Path) -> None:
    """The same five explainers and four metrics, with the same numbers of steps."""
    net = pretrained(RESNET)
    x, masks = photos(folder, net, 10)
    corners = [(one.nonzero().amin(0), one.nonzero().amax(0) + 1) for one in masks]
    boxes = torch.stack([torch.cat([a.flip(0), b.flip(0)]) for a, b in corners]).float()
    data = dataclasses.replace(xb.load_tensors(x, split="test"), boxes=boxes)
    explainers = ["gradcam", "saliency", "input_x_gradient", "guided_backprop"]
    explainers.append(("integrated_gradients", {"steps": 8}))

    quiet = {"disable_warnings": True}
    # Quantus counts values in three channels, and its ROAD then fails on a colour image.
    percentages = [round(300 * share) for share in REMOVED]
    peers = {
        "deletion": quantus.PixelFlipping(
            features_in_step=SIDE**2 // 2, perturb_baseline=0.0, **quiet
        ),
        "road": quantus.ROAD(percentages=percentages, perturb_func=imputed, **quiet),
        "pointing": quantus.PointingGame(**quiet),
        "energy": quantus.RelevanceMassAccuracy(**quiet),
        "sparsity": quantus.Sparseness(**quiet),
    }

    def ours(metrics: list[str]) -> None:
        result = xb.compare(net, data, explainers, metrics, images=len(x), progress=False)
        assert len(result.records()) == 20

    def theirs(metrics: list[str]) -> None:
        target, attr = net(x).argmax(1), captum.attr
        grid = attr.LayerGradCam(net, net.layer4).attribute(x, target, relu_attributions=True)
        maps = [functional.interpolate(grid, SIDE, mode="bilinear")]
        for kind in (attr.Saliency, attr.InputXGradient, attr.GuidedBackprop):
            maps.append(kind(net).attribute(x, target))
        steps = {"n_steps": 8, "internal_batch_size": len(x)}
        maps.append(attr.IntegratedGradients(net).attribute(x, 0, target, **steps))
        given, objects = (x.numpy(), target.numpy()), masks[:, None].float().numpy()
        for own, name in itertools.product(maps, metrics):
            heat = own.detach().sum(1, keepdim=True).float().numpy()
            peers[name](net, *given, heat, objects, device="cpu")

    for other in ("road", "energy"):
        metrics = ["deletion", other, "pointing", "sparsity"]
        rivals = {"ours": partial(ours, metrics), "Quantus": partial(theirs, metrics)}
        timing.show(f"Five explainers by {', '.join(metrics)}", timing.medians(rivals, 1, 0))


def imputed(arr: np.ndarray, indices: np.ndarray, **options: float) -> np.ndarray:
    return quantus.noisy_linear_imputation(arr, np.unique(indices % SIDE**2), **options)


def main() -> None:
    parts = {part.__name__: part for part in (gradcam, road, table)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.parts:
        parts[name](args.folder)


if __name__ == "__main__":
    main()
