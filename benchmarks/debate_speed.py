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
        net.get_classifier().weight.data *= 1000  # so that no argument is too light to be tested
        debater = xb.wrap_with_debate(net, subject=False)
        xb.fit(debater, data, epochs=1, cache=False)
        for batch in (8, 1):
            x = torch.randn(batch, 3, 224, 224)
            ratios = [seconds(debater.predict, x) / seconds(net, x) for _ in range(7)]
            print(f"{name}, {classes} classes, batch of {batch}: {statistics.median(ratios):.2f}")
        x = data.inputs.batch([0], debater.backbone.preprocessing)
        ratios = [seconds(debater.explain, x) / seconds(net, x) for _ in range(5)]
        tested = sum(one.effect != 0 for one in debater.explain(x).arguments)
        print(f"  explain, with {tested} arguments: {statistics.median(ratios):.1f}")


if __name__ == "__main__":
    main()
