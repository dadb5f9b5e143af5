"""How well corrections steer, on a frozen, pretrained ResNet-18 with default settings.

    python benchmarks/steering.py [--wbcatt FOLDER] [--cub FOLDER] [--dot] [--plots FOLDER]

Figures are percentages on the test split, and means over seeds. With WBCAtt's
pbc_attr_reannotations.csv in its folder, that is used as a second opinion.
"""

import argparse
import statistics
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import real_data
import timm
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck.papers.concept_study import small_network, some_groups

METRICS = ["accuracy", "intervened_accuracy", "steerability", "steerability_ceiling", "concept_f1"]
POLICIES = ["random", "uncertain", "expected_change", "oracle"]
FEW_GROUPS = {"WBCAtt": 2 / 11, "CUB": 1 / 4}


class Tally(defaultdict):
    def __init__(self) -> None:
        super().__init__(list)

    def show(self, title: str) -> None:
        print(title)
        for name, values in self.items():
            if isinstance(values[0], list):
                print(f"  {name:44}", *(f"{100 * v:.1f}" for v in np.mean(values, 0)))
            else:
                each = " ".join(f"{100 * value:.1f}" for value in values)
                print(f"  {name:44} {100 * statistics.mean(values):5.1f}   ({each})", flush=True)


def fitted(
    net: nn.Module, data: xb.Data, kind: str, concepts: object, seed: int, **settings: object
) -> xb.ConceptModel:
    plain = kind == "plain"
    model = xb.wrap_classifier(net) if plain else xb.wrap_with_bottleneck(net, concepts, kind)
    xb.fit(model, data, seed=seed, **settings)
    return model


def photographs(name: str, data: xb.Data, args: argparse.Namespace) -> None:
    net, tally = timm.create_model("resnet18", pretrained=True), Tally()
    table = args.wbcatt / "pbc_attr_reannotations.csv" if name == "WBCAtt" else None
    second = xb.load_images(args.wbcatt, table) if table and table.exists() else None
    for seed in range(args.seeds):
        models = {kind: fitted(net, data, kind, data.concepts, seed) for kind in ("cem", "fuzzy")}
        models["cem, no swap"] = fitted(net, data, "cem", data.concepts, seed, swap=0, randint=0.25)
        for kind, model in models.items():
            for metric, value in xb.evaluate(model, data, METRICS, seed=seed).items():
                tally[f"{kind}: {metric}"].append(value)
        plain = xb.evaluate(fitted(net, data, "plain", None, seed), data)
        tally["plain head"].append(plain["accuracy"])
        if seed == 0:
            control = xb.evaluate(models["cem"], data, "plain_accuracy")
            tally["logistic regression"].append(control["plain_accuracy"])
        few = some_groups(data, FEW_GROUPS[name], seed)
        for kind in ("cem", "fuzzy"):
            result = xb.evaluate(fitted(net, data, kind, few, seed), data, "accuracy")
            tally[f"{kind}, few concepts: accuracy"].append(result["accuracy"])

        found = {
            "heads": xb.intervention_curves(models, data, repeats=3, seed=10 * seed),
            "policies": xb.intervention_curves(models["cem"], data, policies=POLICIES, seed=seed),
        }
        if second is not None:
            found["second opinion"] = xb.intervention_curves(
                models["cem"], data, policies=POLICIES[::2], answers=["true", second], seed=seed
            )
        for title, curves in found.items():
            for curve in curves.curves:
                about = f"{curve.model}, {curve.policy}, {curve.answers}"
                tally[f"{title} on {curves.size}: {about}"].append(curve.accuracy)
            if args.plots and seed == 0:
                curves.plot(args.plots / f"{name} {title}.png")
    tally.show(name)


def dot(seeds: int) -> None:
    data, tally = xb.datasets.dot(), Tally()
    for seed in range(seeds):
        torch.manual_seed(seed)
        net = small_network(4)
        for kind in ("cem", "fuzzy", "plain"):
            model = fitted(net, data, kind, data.concepts, seed, finetune=True)
            tally[kind].append(xb.evaluate(model, data, "accuracy")["accuracy"])
    tally.show("Dot")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    real_data.add_folders(parser)
    parser.add_argument("--dot", action="store_true")
    parser.add_argument("--plots", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Steerability is low")
    if args.dot:
        dot(args.seeds)
    for name, data in real_data.photographs(args).items():
        photographs(name, data, args)


if __name__ == "__main__":
    main()
