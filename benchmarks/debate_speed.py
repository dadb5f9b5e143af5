"""The cost of debating a batch, as a ratio to ResNet-18's own forward pass at 224 px.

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
    data = xb.datasets.shapes(60)
    for classes in (30, 1000):
        net = timm.create_model("resnet18", num_classes=classes).eval()
        debater = xb.wrap_with_debate(net)
        xb.fit(debater, data, epochs=1, cache=False)
        for batch in (1, 8, 32):
            x = torch.randn(batch, 3, 224, 224)
            ratios = [seconds(debater.predict, x) / seconds(net, x) for _ in range(11)]
            print(f"{classes:5} classes, batch of {batch:2}: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
