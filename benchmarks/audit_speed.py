"""The audit's time beside a plain forward pass, and beside craft-xai on the same classes.

    python benchmarks/audit_speed.py CUB_FOLDER --out FOLDER

CRAFT has its documented settings: 64 px patches, ten concepts, and Sobol importances. For both, the
top concept's region is cut to the same quarter of the image, and hidden in the same way.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from craft.craft_torch import Craft
from planted_marks import Bench, read_photos
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.patterns.effects import hidden
from xbottleneck.patterns.findings import shares_of
from xbottleneck.patterns.places import Reader


def drop(net: nn.Module, x: Tensor, label: int, maps: Tensor) -> float:
    masks = (maps > maps.flatten(1).quantile(0.75, dim=1)[:, None, None]) & (maps > 0)
    return float((net(x) - net(hidden(x, masks)))[:, label].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cub", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--classes", type=int, default=3)
    args = parser.parse_args()
    photos = read_photos("CUB", args.cub, args.out)
    with Bench(photos, "resnet", args.out) as bench:
        net = bench.trained({})
    items, started = photos.planting({}), time.process_time()
    bench.outputs(net, items)
    forward, data, started = time.process_time() - started, photos.data(items), time.process_time()
    xb.audit(net, data, names=False, effects=False, progress=False)
    print(
        f"Without names and effects: {(time.process_time() - started) / forward:.2f} forward passes"
    )

    chosen = [item for item in items if photos.labels[item[0]] in range(0, 7 * args.classes, 7)]
    data, started = photos.data(chosen), time.process_time()
    labels = data.labels.unique().tolist()
    audit = xb.audit(net, data, classes=labels, names=False, progress=False)
    ours, theirs, drops = time.process_time() - started, 0.0, []
    reader = Reader(audit.classifier, data.inputs, 0, audit.dictionary.mean)
    for label in labels:
        rows = (data.labels == label).nonzero().flatten()
        x, started = reader.load(rows).contiguous(), time.process_time()
        craft = Craft(
            net.forward_features, net.fc, number_of_concepts=10, patch_size=64, device="cpu"
        )
        craft.fit(x)
        top = int(np.argmax(craft.estimate_importance(x, label)))
        theirs += time.process_time() - started
        ids, weights = shares_of(reader.read_all(rows, label), audit.dictionary, label)
        own = weights[..., ids.tolist().index(audit[label][0].id)].unflatten(1, reader.grid)
        drops.append(
            [drop(net, x, label, m) for m in (own, torch.tensor(craft.transform(x)[..., top]))]
        )
    print(
        f"CRAFT takes {theirs / ours:.1f} times as long. "
        f"Hiding the top one, ours and theirs: {np.mean(drops, 0)}"
    )


if __name__ == "__main__":
    with torch.no_grad():
        main()
