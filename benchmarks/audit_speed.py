"""The audit's time beside a plain forward pass, and beside craft-xai on the same classes.

    python benchmarks/audit_speed.py CUB_FOLDER --out FOLDER

CRAFT has its documented settings: 64 px patches, ten concepts, and Sobol importances. Its top
concept covers every place a little, so it is cut to the area of our top pattern, or to a quarter.
"""

import argparse
import importlib
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch
from planted_marks import Bench, read_photos
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.patterns.cells import CellReader, hidden
from xbottleneck.patterns.search import shares_of

# CRAFT imports TensorFlow for a sampler that its torch version never calls.
sys.modules["tensorflow"] = types.ModuleType("tensorflow")
Craft = importlib.import_module("craft.craft_torch").Craft


def drop(net: nn.Module, x: Tensor, label: int, maps: Tensor, counts: Tensor) -> float:
    """The fall in the logit when so many of each map's strongest places are hidden."""
    ranks = maps.flatten(1).argsort(descending=True).argsort().view_as(maps)
    masks = (ranks < counts[:, None, None]) & (maps > 0)
    return float((net(x) - net(hidden(x, masks)))[:, label].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cub", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--classes", type=int, default=2)
    args = parser.parse_args()
    photos = read_photos("CUB", args.cub, args.out)
    with Bench(photos, "resnet", args.out) as bench:
        net = bench.trained({})
    items, started = photos.planting({}), time.process_time()
    bench.outputs(net, items)
    forward, data, started = time.process_time() - started, photos.data(items), time.process_time()
    xb.audit(bench.declared(net), data, names=False, effects=False, progress=False)
    print(
        f"Without names and effects: {(time.process_time() - started) / forward:.2f} forward passes"
    )

    chosen = [item for item in items if photos.labels[item[0]] in range(0, 7 * args.classes, 7)]
    data, started = photos.data(chosen), time.process_time()
    labels = data.labels.unique().tolist()
    audit = xb.audit(bench.declared(net), data, classes=labels, names=False, progress=False)
    ours, theirs, drops = time.process_time() - started, 0.0, []
    reader = CellReader(audit.classifier, data.inputs, 0, audit.dictionary.mean)
    for label in labels:
        rows = (data.labels == label).nonzero().flatten()
        x, started = reader.load(rows).contiguous(), time.process_time()
        craft = Craft(
            net.forward_features,
            net.forward_head,
            number_of_concepts=10,
            patch_size=64,
            device="cpu",
        )
        craft.fit(x)
        top = int(np.argmax(craft.estimate_importance(x, label)))
        theirs += time.process_time() - started
        ids, weights = shares_of(reader.read_all(rows, label), audit.dictionary, label)
        own = weights[..., ids.tolist().index(audit[label][0].id)].unflatten(1, reader.grid)
        peer, area = torch.tensor(craft.transform(x)[..., top]), (own > 0).sum((1, 2))
        quarter = torch.full_like(area, own[0].numel() // 4)
        cases = (own, area), (peer, area), (peer, quarter)
        drops.append([drop(net, x, label, *case) for case in cases])
    print(
        f"CRAFT takes {theirs / ours:.1f} times as long. Hiding our top pattern, as much of "
        f"its top concept, and that at a quarter of the image: {np.mean(drops, 0).round(2)}"
    )


if __name__ == "__main__":
    with torch.no_grad():
        main()
