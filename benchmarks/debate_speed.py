"""The cost of a debate, as a ratio to the model's own forward pass at 224 px.

    python benchmarks/debate_speed.py CUB_FOLDER

The rivals are timed in turn. The forward pass is on a batch of eight, for each of its images.
"""

import argparse
import warnings
from pathlib import Path

import timing
import timm
import torch

import xbottleneck as xb
from xbottleneck.evaluation.runs import subset

MODELS = ("resnet18.a1_in1k", "vit_small_patch16_224.augreg_in21k_ft_in1k")


def measure(name: str, judge: str, data: xb.Data) -> None:
    net = timm.create_model(name, pretrained=True).eval()
    debater = xb.wrap_with_debate(xb.declare(net, check=False), surrogate=judge)
    xb.fit(debater, data, progress=False)
    x = data.inputs.batch(data.rows("test").tolist(), debater.backbone.preprocessing)
    counts = {"forward": len(x), "predict": 2, "explain": 1}
    rivals = {
        "forward": torch.no_grad()(lambda: net(x)),
        "predict": lambda: debater.predict(x[:2]),
        "explain": lambda: debater.explain(x[0]),
    }
    seconds = {call: own / counts[call] for call, own in timing.medians(rivals, 3, 1).items()}
    timing.show(f"{name}, {judge}", seconds, "forward")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    data = subset(xb.datasets.cub(parser.parse_args().folder), {"train": 32, "val": 8, "test": 8})
    for name in MODELS:
        for judge in ("regions", "patterns"):
            measure(name, judge, data)


if __name__ == "__main__":
    main()
