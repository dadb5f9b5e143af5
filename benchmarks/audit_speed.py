"""The CPU time and memory of the commands `audit` and `remove`, in plain passes over the photos.

    OMP_NUM_THREADS=1 python benchmarks/audit_speed.py WATERBIRDS_FOLDER --out FOLDER

The model is a ResNet-18 at 128 px, fine-tuned on 600 photos whose background follows their class.
A plain pass reads each file and runs the model on it. Every cache is empty.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import shortcut_models as models
import torch

import xbottleneck as xb

_FEW, _MANY = 600, 2400
# Without these, the command would search for the preprocessing.
_SETUP = ["--input-size", "128", "--resize", "squash", "--interpolation", "bicubic"]
_SETUP += ["--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]


def photos(waterbirds: Path, out: Path, count: int) -> Path:
    """Copy some of Waterbirds' photos into class folders."""
    sets = models.Sets({"waterbirds": waterbirds}, 2)
    for name, files in sets.waterbirds_in("place == y", count // 2).items():
        (folder := out / str(count) / name).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copy(file, folder)
    return out / str(count)


def plain_pass(net: torch.nn.Module, data: xb.Data) -> float:
    """The CPU seconds for each image."""
    started = time.process_time()
    with torch.no_grad():
        for rows in torch.arange(len(data)).split(32):
            net(data.inputs.batch(rows.tolist(), models.VIEW))
    return (time.process_time() - started) / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("waterbirds", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    out = args.out.resolve()
    few, many = (photos(args.waterbirds, out, count) for count in (_FEW, _MANY))
    data = xb.load_images(few)
    one = plain_pass(models.fine_tuned("resnet", data, 0, out / "net.pt"), data)

    def command(title: str, *words: object) -> float:
        with tempfile.TemporaryDirectory() as cache, (out / f"{title}.txt").open("w") as log:
            line = [sys.executable, "-m", "xbottleneck", *map(str, words), "--overwrite"]
            given = os.environ | {"XBOTTLENECK_CACHE": cache}
            process = subprocess.Popen(line, env=given, cwd=out, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"It failed: see {out / title}.txt")
        passes = (usage.ru_utime + usage.ru_stime) / one
        print(f"{title}: {passes * one:.0f} s, {usage.ru_maxrss / 1000:,.0f} MB", end=", ")
        print(f"{passes / _FEW:.1f} passes over {_FEW} photos", flush=True)
        return passes

    audit = "audit", "resnet18", "--checkpoint", out / "net.pt", *_SETUP
    first = command("The default audit", *audit, few, "-o", "audit")
    command("The repair", "remove", "audit", few, "-o", "repaired")
    second = command(f"The audit of {_MANY}", *audit, many, "-o", "many")
    print(f"Each further photo adds {(second - first) / (_MANY - _FEW):.2f} passes")


if __name__ == "__main__":
    main()
