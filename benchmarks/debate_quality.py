"""Default debates on the test splits, beside random and learned players.

    python benchmarks/debate_quality.py --mnist FOLDER --wbcatt FOLDER --cub FOLDER --out FOLDER

Digits get the plain CNN of `xbottleneck reproduce debates`. Photographs get a linear head on a
frozen, pretrained backbone. The checks that need more passes use 60 test images, and hiding 200.
"""

import argparse
import copy
import dataclasses
from pathlib import Path

import real_data
import torch
from planted_marks import MODELS, Bench, read_photos
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.debate.fit import hiding_rates
from xbottleneck.evaluation.runs import subset
from xbottleneck.papers.debate_study import trained_classifier
from xbottleneck.patterns.cells import pooled
from xbottleneck.patterns.dictionary import directions

SHOWN = ("surrogate_agreement", "faithfulness", "contested", "mistakes_flagged")
SHOWN += ("mistakes_flagged_by_softmax",)


def twins(debates: list[xb.Debate]) -> float:
    """The share of arguments whose map, at 28×28, correlates over .7 with another in the debate."""
    found = []
    for debate in debates:
        maps = pooled(torch.stack([a.map for a in debate.arguments if a.map.any()]), (28, 28))
        likeness = torch.atleast_2d(maps.flatten(1).corrcoef()).fill_diagonal_(0)
        found += (likeness > 0.7).any(1).tolist()
    return sum(found) / len(found)


def likeness(debater: xb.Debater, true: xb.Debater, x: Tensor) -> float:
    """The mean cosine between an argument's places and the true centre of the pattern it names."""
    games, dictionary = debater.predict(x), true.surrogate.dictionary
    features = pooled(debater.classifier.logits_and_map(x)[1], games.grids.shape[2:])
    centres = dictionary.centres[games.codes]
    cosines = centres @ directions(features, dictionary.mean).mT
    return round(float((cosines * games.grids.flatten(2)).sum() / games.grids.sum()), 3)


def among_all_classes(debater: xb.Debater, x: Tensor, games: xb.Debates) -> float:
    """Faithfulness if the argued places bring their evidence to every class, and not just two."""
    features = debater.classifier.logits_and_map(x)[1].flatten(2)
    argued = (games.grids.flatten(2) > 0).any(1).float()
    mean = (features * argued[:, None]).sum(2) / argued.sum(1, keepdim=True)
    return float((debater.backbone.last_layer(mean).argmax(1) == games.prediction).float().mean())


def report(name: str, data: xb.Data, classifier: nn.Module, args: argparse.Namespace) -> None:
    audit = xb.audit(classifier, data, split="train", names=False, effects=False, progress=False)
    debater = xb.wrap_with_debate(classifier, audit=audit)
    xb.fit(debater, data, progress=False)
    xb.save(debater, args.out / name)
    scores = xb.evaluate(debater, data, [*SHOWN], progress=False)
    print(f"\n{name}: {len(audit.patterns)} patterns\n{scores}")
    rows = data.rows("test")[
        torch.randperm(len(data.rows("test")), generator=torch.Generator().manual_seed(0))
    ]
    with torch.no_grad():
        x = data.inputs.batch(rows[:60].tolist(), debater.backbone.preprocessing)
        games = debater.predict(x)
        print(
            f"  Unexplained: at most {games.unexplained.abs().max():.1e}, "
            f"on average {games.unexplained.abs().mean():.1e}, "
            f"of a mean margin of {games.margin.mean():.2f}"
        )
        parts = (
            data.inputs.batch(own.tolist(), debater.backbone.preprocessing)
            for own in rows[:200].split(20)
        )
        print(f"  Hiding a side's first argument costs it margin: {hiding_rates(debater, parts)}")
        print(f"  Twins: {twins([debater.explain(one) for one in x[:12]]):.3f}", flush=True)
        if "resnet" not in name:
            return
        rates = hiding_rates(debater, data, rows[:200])
        print(f"  Hiding a side's first argument costs it margin: {rates}")
        print(f"  Twins: {twins([debater.explain(one) for one in x[:12]]):.3f}", flush=True)
        if "resnet" not in name:
            return
        parts = (
            data.inputs.batch(own.tolist(), debater.backbone.preprocessing)
            for own in rows.split(20)
        )
        rates = [(among_all_classes(debater, one, debater.predict(one)), len(one)) for one in parts]
        print(f"  Faithfulness among all classes: {sum(r * n for r, n in rates) / len(rows):.3f}")
    shuffled, small = (
        copy.deepcopy(debater),
        xb.wrap_with_debate(classifier, features=1, names=False),
    )
    centres = shuffled.surrogate.dictionary.centres
    centres.copy_(centres[torch.randperm(len(centres), generator=torch.Generator().manual_seed(0))])
    xb.fit(small, data, progress=False)
    with torch.no_grad():
        changed = (shuffled.predict(x).codes[:, 0] != games.codes[:, 0]).float().mean()
        figures = (
            likeness(debater, debater, x),
            likeness(shuffled, debater, x),
            likeness(small, small, x),
        )
    print(
        f"  Likeness as fitted, shuffled and with one entry: {figures}; "
        f"shuffling changes {changed:.0%} of first arguments"
    )
    learned = xb.wrap_with_debate(classifier, audit=audit, players=("learned", "learned"))
    xb.fit(learned, data, progress=False)
    same = (learned.predict(x).features == games.features)[games.weights > 0].float().mean()
    faithful = xb.evaluate(learned, data, "faithfulness", progress=False)["faithfulness"]
    print(
        f"  Learned players: faithfulness {faithful:.3f}; {same:.0%} of moves are the greedy ones"
    )
    print(
        xb.compare(debater, data, ["debate", "gradcam"], ["deletion"], images=20, progress=False),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for folder in ("mnist", "wbcatt", "cub", "out"):
        parser.add_argument(f"--{folder}", type=Path, required=folder == "out")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    if args.mnist:
        data = subset(xb.datasets.mnist(args.mnist), {"train": 6000, "val": 1000, "test": 2000})
        report(
            "MNIST", data, trained_classifier(data, "plain", 3, args.out / "digits", False), args
        )
    if args.wbcatt:
        data = real_data.part(real_data.wbcatt(args.wbcatt), train=1500, val=300, test=700)
        head = xb.wrap_classifier(real_data.backbone("ResNet-18"))
        xb.fit(head, data, progress=False)
        report("WBCAtt", subset(data, {"train": 500, "val": 100, "test": 700}), head, args)
    for model in args.models if args.cub else ():
        photos = read_photos("CUB", args.cub, args.out)
        rows = [*photos.train.tolist(), *photos.test.tolist()]
        train, test = torch.arange(len(rows)).tensor_split([len(photos.train)])
        data = dataclasses.replace(
            photos.data([(row, None) for row in rows]), splits={"train": train, "test": test}
        )
        with Bench(photos, model, args.out) as bench:
            report(f"CUB-{model}", data, bench.trained({}), args)


if __name__ == "__main__":
    main()
