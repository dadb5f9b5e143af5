"""The audit command's CPU time and memory: on 350 birds, and on 3,500.

    python benchmarks/audit_speed.py CUB_FOLDER --out FOLDER

The model is a ResNet-18 at 224 px, fine-tuned throughout on six species. Every cache is empty.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

_SPECIES, _MODEL = 6, "resnet18.a1_in1k"
# timm's own set-up. Without it, the command would search for it.
_SETUP = ["--input-size", "224", "--resize", "center", "--crop-pct", "0.95"]
_SETUP += [
    "--interpolation",
    "bicubic",
    "--mean",
    "0.485,0.456,0.406",
    "--std",
    "0.229,0.224,0.225",
]


def prepare(cub: Path, out: Path) -> float:
    """Write the images and the checkpoint. Returns a plain pass's CPU seconds for one image."""
    for species in sorted((cub / "CUB_200_2011" / "images").iterdir())[8::4][:_SPECIES]:
        shutil.copytree(species, out / "birds" / species.name, dirs_exist_ok=True)
        (folder := out / "more" / species.name).mkdir(parents=True, exist_ok=True)
        for file in species.iterdir():
            image = Image.open(file)
            for turn in range(10):
                image.rotate(3 * turn - 15).save(folder / f"{turn}-{file.name}", quality=90)
    torch.manual_seed(0)
    net = timm.create_model(_MODEL, pretrained=True, num_classes=_SPECIES)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    loader = DataLoader(ImageFolder(out / "birds", transform), 16, shuffle=True)
    if not (out / "birds.pt").exists():
        optimizer = torch.optim.AdamW(net.parameters(), 5e-4)
        for x, labels in list(loader) * 2:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x), labels).backward()
            optimizer.step()
        torch.save(net.state_dict(), out / "birds.pt")
    started = time.process_time()
    with torch.no_grad():
        count = sum(len(net.eval()(x)) for x, _ in loader)
    return (time.process_time() - started) / count


def command(title: str, out: Path, folder: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        words = (
            "audit",
            _MODEL,
            out / folder,
            "--checkpoint",
            out / "birds.pt",
            "-o",
            f"{scratch}/a",
        )
        given = os.environ | {"XBOTTLENECK_CACHE": scratch}
        with (out / f"{title}.txt").open("w") as log:
            line = [sys.executable, "-m", "xbottleneck", *words, *_SETUP]
            process = subprocess.Popen(line, env=given, cwd=scratch, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"It failed: see {out / title}.txt")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{title}: {seconds:.0f} s of CPU, {usage.ru_maxrss / 1000:,.0f} MB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cub", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    out = args.out.resolve()
    one_pass, count = prepare(args.cub, out), len(list(out.glob("birds/*/*")))
    ours = command(f"{count} birds", out, "birds")
    print(f"  That is {ours / count / one_pass:.1f} plain forward passes for each image")
    added = command("Ten times the images", out, "more") - ours
    print(f"  Each further image adds {added / (9 * count) / one_pass:.2f} plain forward passes")


if __name__ == "__main__":
    main()
