"""The cost of debating a batch, as a ratio to the model's own forward pass at 224 px.

    python benchmarks/debate_speed.py

The weights are random, which does not change the time. The two are timed in turn.
"""

import statistics
import time
import warnings
from collections.abc import Callable

import timm
import torch

import xbottleneck as xb


def seconds(call: Callable[[torch.Tensor], object], x: torch.Tensor) -> float:
    started = time.perf_counter()
    with torch.no_grad():
        call(x)
    return time.perf_counter() - started


def main() -> None:
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    data = xb.datasets.shapes(24)
    for name, classes in (("resnet18", 30), ("resnet18", 1000), ("vit_small_patch16_224", 30)):
        net = timm.create_model(name, num_classes=classes).eval()
        debater = xb.wrap_with_debate(net, names=False)
        xb.fit(debater, data, epochs=1, cache=False)
        for batch in (8, 1):
            x = torch.randn(batch, 3, 224, 224)
            ratios = [seconds(debater.predict, x) / seconds(net, x) for _ in range(7)]
            print(f"{name}, {classes} classes, batch of {batch}: {statistics.median(ratios):.2f}")
        ratios = [seconds(debater.explain, x) / seconds(net, x) for _ in range(5)]
        print(f"  explain: {statistics.median(ratios):.1f}")


if __name__ == "__main__":
    main()
