"""The real data sets that several benchmarks read."""

import argparse
from pathlib import Path

import xbottleneck as xb


def wbcatt(folder: Path) -> xb.Data:
    """From the authors' three CSV files and PBC_dataset_normal_DIB."""
    tables = {split: folder / f"pbc_attr_v1_{split}.csv" for split in ("train", "val", "test")}
    return xb.load_images(folder, table=tables)


def add_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wbcatt", type=Path, metavar="FOLDER")
    parser.add_argument("--cub", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=3)


def photographs(args: argparse.Namespace) -> dict[str, xb.Data]:
    readers = {"WBCAtt": (wbcatt, args.wbcatt), "CUB": (xb.datasets.cub, args.cub)}
    return {name: read(folder) for name, (read, folder) in readers.items() if folder}
