"""The main calls on an accelerator and on the CPU: their times, and whether they agree.

    python benchmarks/device_speed.py FOLDER --model resnet18 --model vit_tiny_patch16_224

FOLDER holds a folder for each class. Each model is first fine-tuned on it, in a plain loop.
"""

import argparse
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from timing import medians, show
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder

import xbottleneck as xb

WORKERS = len(os.sched_getaffinity(0))
QUIET: dict[str, Any] = {"cache": False, "progress": False}


def images_for(net: nn.Module, folder: Path) -> ImageFolder:
    return ImageFolder(
        folder, timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    )


def fine_tuned(name: str, folder: Path, data: xb.Data, device: str) -> nn.Module:
    torch.manual_seed(0)
    net = timm.create_model(name, pretrained=True, num_classes=len(data.classes)).to(device)
    images, paths = images_for(net, folder), data.paths or []
    position = {Path(path): at for at, (path, _) in enumerate(images.samples)}
    rows = [position[paths[row]] for row in data.rows("train").tolist()]
    batches = list(DataLoader(Subset(images, rows), 32, shuffle=True, num_workers=WORKERS))
    optimizer = torch.optim.AdamW(net.parameters(), 1e-4 if hasattr(net, "blocks") else 5e-4)
    for x, labels in batches * 8:
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.to(device)), labels.to(device)).backward()
        optimizer.step()
    return net.eval().cpu()


def main_calls(net: Any, data: xb.Data, device: str) -> dict[str, tuple[float, Tensor]]:
    """Each call's seconds, and some numbers of its result."""
    found, how = {}, {"device": device, **QUIET}
    some = [data.inputs[row] for row in data.rows("test")[:16].tolist()]

    def timed(name: str, call: Callable[[], Any], numbers: Callable[[Any], Any]) -> Any:
        started = time.perf_counter()
        result = call()
        found[name] = time.perf_counter() - started, torch.as_tensor(numbers(result)).float().cpu()
        return result

    timed("evaluate: accuracy", lambda: xb.evaluate(net, data, **how), lambda r: r["accuracy"])
    audit = timed(
        "audit: each class's largest share",
        lambda: xb.audit(net, data, names=False, **how),
        lambda found: [found[name][0].share for name in data.classes],
    )
    for name, more in (("last layer", {}), ("fine-tuned", {"finetune": True, "epochs": 2})):
        timed(
            f"repair, {name}: decisions kept",
            lambda more=more: audit.remove(audit.shortcuts, device=device, progress=False, **more),
            lambda repaired: repaired.changes[-1].after,
        )
    debater = xb.wrap_with_debate(audit)
    timed(
        "fit a debate: verdicts",
        lambda: xb.fit(debater, data, **how),
        lambda _: debater.predict(some).verdict,
    )
    for method in ("gradcam", "integrated_gradients"):
        timed(
            f"{method}, 16 images: maps",
            lambda method=method: xb.attribute(net, some, method, device=device),
            lambda result: result.maps,
        )
    tuned = xb.wrap_classifier(net)
    timed(
        "fine-tune, 2 epochs: accuracy",
        lambda: xb.fit(tuned, data, finetune=True, epochs=2, **how),
        lambda _: xb.evaluate(tuned, data, "accuracy", **how)["accuracy"],
    )
    return found


def against_a_plain_loop(net: nn.Module, declared: Any, folder: Path, device: str) -> None:
    """On ten copies of the images, so that starting up counts for little."""
    with tempfile.TemporaryDirectory() as copies:
        for number in range(10):
            for own in folder.iterdir():
                shutil.copytree(own, Path(copies, "test", own.name, str(number)))
        data = xb.load_images(copies, verify=False, progress=False)
        loader = DataLoader(
            images_for(net, Path(copies, "test")), 128, num_workers=WORKERS, pin_memory=True
        )

        @torch.no_grad()
        def plain() -> None:
            torch.cat([net(x.to(device, non_blocking=True)) for x, _ in loader]).cpu()

        net.to(device)
        rivals = {"ours": lambda: xb.evaluate(declared, data, "accuracy", device=device, **QUIET)}
        show(f"Scoring {len(data):,} images", medians(rivals | {"a plain loop": plain}, 3, 1))
        net.cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", required=True, help="A name in timm.")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    folder = args.folder.resolve()
    data = xb.load_images(folder, progress=False)
    print(f"torch {torch.__version__}, {WORKERS} cores. {data!r}")
    for name in args.model:
        net = fine_tuned(name, folder, data, args.device)
        declared = xb.declare(net, classes=data.classes, check=False)
        print(name)
        there, here = (main_calls(declared, data, device) for device in (args.device, "cpu"))
        for call, (seconds, numbers) in there.items():
            on_cpu, expected = here[call]
            gap = float((numbers - expected).norm() / expected.norm())
            print(
                f"  {call:40} {seconds:6.1f} s; the CPU takes {on_cpu / seconds:5.1f} times as "
                f"long. Mean {numbers.mean():.3g}; they differ by {gap:.2%}",
                flush=True,
            )
        against_a_plain_loop(net, declared, folder, args.device)


if __name__ == "__main__":
    main()
