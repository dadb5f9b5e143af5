"""Concepts from words and from a few labelled images, scored against the true test labels.

    python benchmarks/few_labels.py [words] [curve] [check] [mimic] --cub FOLDER --wbcatt FOLDER

CUB has a frozen DINOv2-S. WBCAtt has a ResNet-18, and 500, 100 and 400 of its images.
"""

import argparse
import dataclasses
import statistics
import warnings
from pathlib import Path

import real_data
import torch
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.display import canvas
from xbottleneck.display.charts import Panel, Series, draw_panels
from xbottleneck.labelling.checks import check_concepts
from xbottleneck.labelling.choosing import choose_images

BACKBONES = {"CUB": "DINOv2-S", "WBCAtt": "ResNet-18"}
TEMPLATES = {
    "CUB": "a photo of a bird with {}",
    "WBCAtt": "a micrograph of a white blood cell with {}",
}


def with_labels(data: xb.Data, rows: Tensor) -> xb.Data:
    """The true concepts of these rows alone."""
    values = torch.full_like(data.concept_values, torch.nan)
    values[rows] = data.concept_values[rows]
    return dataclasses.replace(data, concept_values=values)


def annotated(name: str, data: xb.Data, rows: Tensor) -> xb.Data:
    phrases = {}
    if name == "CUB":  # "crown_color::red" reads "red crown"
        words = (
            slot.replace("_color", "").replace("_", " ").split("::") for slot in data.concepts.slots
        )
        phrases = {
            slot: " ".join(own[::-1]) for slot, own in zip(data.concepts.slots, words, strict=True)
        }
    given = with_labels(data, rows)
    return xb.annotate(
        given, data.concepts, template=TEMPLATES[name], phrases=phrases, progress=False
    )


def fitted(net: nn.Module, data: xb.Data, seed: int = 0, mimic: bool = False) -> xb.ConceptModel:
    model = xb.wrap_with_cem(net, data.concepts, mimic=mimic)
    xb.fit(model, data, seed=seed, progress=False)
    return model


def words(name: str, data: xb.Data, net: nn.Module, args: argparse.Namespace) -> None:
    from_words = annotated(name, data, data.rows("test")[:0])
    model = fitted(net, from_words)
    print(name, xb.evaluate(model, from_words, ["word_accuracy", "meaningless_accuracy"]).items())
    print(
        name,
        dict(xb.evaluate(model, data, ["accuracy", "plain_accuracy", "concept_auc", "concept_f1"])),
    )


def curve(name: str, data: xb.Data, net: nn.Module, args: argparse.Namespace) -> Panel:
    train, none = data.rows("train"), data.rows("train")[:0]

    def f1(count: int, seed: int, chosen: bool = True, worded: bool = True) -> float:
        rows = sample(train, count, seed)
        if chosen and 0 < count < len(train):
            rows = choose_images(with_labels(data, none), count, 0, net, seed, "auto", True, False)[
                0
            ]
        given = annotated(name, data, rows) if worded else with_labels(data, rows)
        return xb.evaluate(fitted(net, given, seed), data, "concept_f1", progress=False)[
            "concept_f1"
        ]

    def mean(count: int, **how: bool) -> float:
        values = [round(f1(count, seed, **how), 3) for seed in range(args.seeds)]
        print(
            f"{name}, {count} labelled images {how or ''}: {statistics.mean(values):.3f} {values}",
            flush=True,
        )
        return statistics.mean(values)

    counts = {"0": 0, "20": 20, "40": 40, "100": 100, "all": len(train)}
    series = [
        Series("chosen, with words", list(counts), list(map(mean, counts.values()))),
        Series("at random, with words", ["40"], [mean(40, chosen=False)]),
        Series("chosen, no words", ["40"], [mean(40, worded=False)]),
    ]
    return Panel(name, "labelled images", "macro-F1 of the concepts", series)


def check(name: str, data: xb.Data, net: nn.Module, args: argparse.Namespace) -> None:
    """Ten draws of 40 images from outside the test split, on which the true AUC is measured."""
    said, test = annotated(name, data, data.rows("test")[:0]).concept_values, data.rows("test")
    true = check_concepts(data.concepts, said[test], data.concept_values[test], data.units[test])
    poor, verdicts = [n for n, one in true.items() if one.auc is not None and one.auc < 0.6], []
    for seed in range(10):
        rows = sample(data.rows("train"), 40, seed)
        checks = check_concepts(
            data.concepts, said[rows], data.concept_values[rows], data.units[rows]
        )
        verdicts += [checks[concept].verdict for concept in poor]
    shares = {one: round(verdicts.count(one) / len(verdicts), 3) for one in set(verdicts)}
    print(
        f"{name}: {len(poor)} of {len(true)} concepts have an AUC under .6. "
        f"Their verdicts: {shares}"
    )


def mimic(name: str, data: xb.Data, net: nn.Module, args: argparse.Namespace) -> None:
    """The user's classifier is the backbone with a linear head, as a plain timm model."""
    head = xb.wrap_classifier(net)
    xb.fit(head, data, progress=False)
    own, layer = head.backbone.net, head.head.predictor
    own.reset_classifier(len(data.classes))
    own.get_classifier().weight.data = layer.weight.data / head.scaler.spread
    own.get_classifier().bias.data = (
        layer.bias.data - own.get_classifier().weight.data @ head.scaler.mean
    )
    bare = dataclasses.replace(data, labels=torch.full_like(data.labels, -1))
    model = fitted(xb.declare(own, classes=data.classes), bare, mimic=True)
    names = ["agreement", "steerability", "steerability_ceiling", "unexplained", "effect_agreement"]
    print(name, dict(xb.evaluate(model, bare, names, progress=False)), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (words, curve, check, mimic)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--plot", type=Path, default=Path("few-labels.png"))
    real_data.add_folders(parser)
    args, panels = parser.parse_args(), []
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    for name, data in real_data.photographs(args).items():
        small = (
            real_data.part(real_data.wbcatt(args.wbcatt), train=500, val=100, test=400)
            if name == "WBCAtt"
            else data
        )
        for part in args.parts:
            given = data if part == "mimic" else small
            panels.append(parts[part](name, given, real_data.backbone(BACKBONES[name]), args))
    if panels := list(filter(None, panels)):
        canvas.plot(lambda figure: draw_panels(figure, panels), args.plot)


if __name__ == "__main__":
    main()
