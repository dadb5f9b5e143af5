"""The real data sets and the pretrained backbones that several benchmarks use."""

import argparse
import dataclasses
from pathlib import Path

import timm
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.data.inputs import ImageFiles

BACKBONES = {
    "ResNet-18": ("resnet18.a1_in1k", {}),
    "ConvNeXt-T": ("convnext_tiny.fb_in22k_ft_in1k", {}),
    "DINOv2-S": ("vit_small_patch14_dinov2.lvd142m", {"img_size": 224}),
    "ViT-S": ("vit_small_patch16_224.augreg_in21k_ft_in1k", {}),
}


def backbone(name: str) -> nn.Module:
    architecture, arguments = BACKBONES[name]
    return timm.create_model(architecture, pretrained=True, **arguments).eval()


def wbcatt(folder: Path) -> xb.Data:
    """From the authors' three CSV files and PBC_dataset_normal_DIB."""
    tables = {split: folder / f"pbc_attr_v1_{split}.csv" for split in ("train", "val", "test")}
    return xb.load_images(folder, table=tables, verify=False)


def part(data: xb.Data, **sizes: int) -> xb.Data:
    """So many random images of each split. A smaller part lies within a larger one."""
    chosen = {split: sample(data.rows(split), size, 0) for split, size in sizes.items()}
    rows = torch.cat(list(chosen.values()))
    new_rows = torch.arange(len(rows)).split([len(own) for own in chosen.values()])
    return dataclasses.replace(
        data,
        inputs=ImageFiles([data.paths[row] for row in rows]),
        labels=data.labels[rows],
        concept_values=data.concept_values[rows],
        splits=dict(zip(chosen, new_rows, strict=True)),
    )


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wbcatt", type=Path, metavar="FOLDER")
    parser.add_argument("--cub", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=3)


def photographs(args: argparse.Namespace) -> dict[str, xb.Data]:
    """All of CUB, and a quarter of WBCAtt, which suits a CPU."""
    found = {"CUB": xb.datasets.cub(args.cub, verify=False)} if args.cub else {}
    if args.wbcatt:
        found["WBCAtt"] = part(wbcatt(args.wbcatt), train=1500, val=300, test=700)
    return found


def as_features(data: xb.Data, name: str) -> xb.Data:
    """The same data with a frozen backbone's features as inputs, so that timings leave it out."""
    model = xb.wrap_with_cem(backbone(name), data.concepts, input_size=224)
    features = model.extract(data, data.rows("all"), True, False)
    return dataclasses.replace(data, inputs=xb.load_tensors(features).inputs)
