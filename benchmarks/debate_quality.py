"""Whether a model bears out its debates, and whether they catch its mistakes.

    python benchmarks/debate_quality.py --out FOLDER --waterbirds FOLDER --cub200 FOLDER ...

Every layer of each model is fine-tuned by a plain loop. The models and debates are kept in --out.
The weights are checked by swaps that this file makes itself, with other donors and hard masks.
"""

import argparse
import warnings
from pathlib import Path

import debate_models
import numpy as np
import shortcut_models
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.data.masks import object_mask

JUDGES = {"regions": {}, "own": {"subject": False}, "quick": {"surrogate": "patterns"}}
JUDGES["no-pictures"] = {"examples": 0}
IMAGES, DONORS_A_SIDE, LARGE = 40, 4, 0.3
DOUBT = ["accuracy", "doubt_auc", "confidence_auc", "doubt_advantage", "doubt_calibration_error"]


def debate_of(net: nn.Module, data: xb.Data, judge: str, folder: Path) -> xb.Debater:
    if not folder.exists():
        debater = xb.wrap_with_debate(net, **JUDGES[judge])
        xb.fit(debater, data, progress=False)
        xb.save(debater, folder)
    return xb.load(folder)


def inputs(data: xb.Data, rows: Tensor) -> Tensor:
    return data.inputs.batch(rows.tolist(), shortcut_models.VIEW)


def swap_effects(net: nn.Module, data: xb.Data, row: Tensor, debate: xb.Debate) -> list[list]:
    """Each argument's class, its weight for the prediction, and the fall in the margin by swaps."""
    train, sides = data.rows("train"), [debate.prediction, debate.rival]
    rows = [sample(train[data.labels[train] == one], DONORS_A_SIDE, int(row)) for one in sides]
    x, donors, found = inputs(data, row[None]), inputs(data, torch.cat(rows)), []
    for argument in (one for one in debate.arguments if one.weight):
        margins = -net(donors.where(argument.map > 0.5, x))[:, sides].diff()
        weight = argument.weight * (1 if argument.player == "pro" else -1)
        found.append([argument.claim, weight, debate.margin - float(margins.mean())])
    return found


def weights(net: nn.Module, debater: xb.Debater, data: xb.Data, split: str) -> str:
    rows = sample(data.rows(split), IMAGES, 0)
    debates = [debater.explain(x) for x in inputs(data, rows)]
    each = [np.array(swap_effects(net, data, *pair)) for pair in zip(rows, debates, strict=True)]
    classes, own, swapped = np.concatenate(each).T
    is_large, is_right = abs(own) > LARGE, own * swapped > 0
    shares = {int(c): is_right[is_large & (classes == c)] for c in np.unique(classes[is_large])}
    signs = " ".join(f"{one.sum()}/{len(one)}" for one in shares.values())
    within = np.nanmedian([spearmanr(*one.T[1:]).statistic for one in each])
    return (
        f"rank correlation {spearmanr(own, swapped).statistic:.2f} (within an image {within:.2f}); "
        f"right sign {is_right[is_large].mean():.0%}, for the prediction "
        f"{is_right[own > LARGE].mean():.0%} and the rival {is_right[own < -LARGE].mean():.0%}; "
        f"by class {signs}; trusted {np.mean([one.trusted for one in debates]):.0%}"
    )


def mistakes(net: nn.Module, debater: xb.Debater, data: xb.Data, split: str) -> str:
    """Where the winning argument lies, in mistakes with an unusual background or with a mark."""
    rows, is_planted = data.rows(split), not data.columns
    if is_planted:
        rows = rows[data.boxes[rows].isfinite().all(1)]
    else:
        rows = rows[torch.tensor(np.array(data.columns["place"]))[rows] != data.labels[rows]]
    rows = rows[net(inputs(data, rows)).argmax(1) != data.labels[rows]][:IMAGES]
    hits, chances, trusted = [], [], []
    for row, x in zip(rows.tolist(), inputs(data, rows), strict=True):
        debate, box = debater.explain(x), object_mask(data, row, None, debater.backbone, x[None])
        argued = sorted((one for one in debate.arguments if one.weight), key=lambda a: -a.weight)
        masks = torch.stack([one.map > 0.5 for one in argued])
        inside, areas = (masks & box).sum((1, 2)), masks.sum((1, 2))
        # A region is on the mark if it covers most of it, and is at most five times as large.
        is_on_mark = (2 * inside > box.sum()) & (areas <= 5 * box.sum())
        is_hit = is_on_mark if is_planted else 2 * inside < areas
        winners = [at for at, one in enumerate(argued) if one.player == "pro"]
        hits.append(bool(winners and is_hit[winners[0]]))
        chances.append(float(is_hit.float().mean()))
        trusted.append(debate.trusted)
    return (
        f"the winner is {'on the mark' if is_planted else 'off the bird'} in {sum(hits)} of "
        f"{len(hits)} (any argument: {np.mean(chances):.0%}); {sum(trusted)} are trusted"
    )


def doubt(net: nn.Module, debater: xb.Debater, data: xb.Data, split: str) -> str:
    scores = xb.evaluate(debater, data, DOUBT, split=split, progress=False)
    low, high = scores.intervals["doubt_advantage"]
    figures = ", ".join(f"{name} {scores[name]:.3f}" for name in DOUBT)
    return f"{figures}; the advantage is from {low:.3f} to {high:.3f}; {debater.calibration}"


PARTS = {
    "waterbirds": (weights, mistakes, doubt),
    "planted": (mistakes,),
    "cub": (weights, doubt),
    "cells": (weights, doubt),
    "chest": (doubt,),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    for name in ("waterbirds", "cub200", "cub", "wbcatt", "chest"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--models", nargs="+", default=["resnet", "vit-ti"])
    parser.add_argument("--judge", choices=JUDGES, default="regions")
    parser.add_argument("--split", default="test")
    parser.add_argument("--parts", nargs="+", default=["weights", "mistakes", "doubt"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    for name in args.sets:
        data = debate_models.data_set(name, vars(args))
        for model in args.models:
            net = debate_models.classifier(name, model, data, args.out)
            debater = debate_of(net, data, args.judge, args.out / f"{name}-{model}-{args.judge}")
            for part in (part for part in PARTS[name] if part.__name__ in args.parts):
                with torch.no_grad():
                    print(f"{name}, {model}: {part(net, debater, data, args.split)}", flush=True)


if __name__ == "__main__":
    main()
