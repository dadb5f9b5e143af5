"""Each plugin beside the built-ins, on the models that comparisons.py keeps in OUT.

pip install plugins/posthoc plugins/rise plugins/quantus
python benchmarks/plugin_results.py OUT --cub FOLDER [--only heads]
"""

import argparse
from pathlib import Path

import timm
from comparisons import models

import xbottleneck as xb

HEADS = [("cem", {}), ("fuzzy", {}), ("posthoc", {}), ("posthoc", {"residual": True})]
SCORES = ["accuracy", "intervened_accuracy", "steerability", "concept_f1"]


def heads(data: xb.Data, out: Path) -> None:
    net = timm.create_model("resnet18", pretrained=True)
    for kind, options in HEADS:
        model = xb.wrap_with_bottleneck(net, data.concepts, kind, **options)
        xb.fit(model, data)
        scores = xb.evaluate(model, data, SCORES)
        weights = model.head.predictor.weight[:, : len(data.concepts.slots) * model.head.slot_width]
        shown = " ".join(f"{name} {value:.3f}" for name, value in scores.items())
        print(kind, options, shown, f"zero weights {(weights == 0).float().mean():.2f}", flush=True)


def maps(data: xb.Data, out: Path) -> None:
    debater = models(data, out)[0]
    explainers = ["gradcam", "deeplift", ("rise", {"masks": 1000}), "random"]
    theirs = ["faithfulness_correlation", "pixel_flipping", "sparseness", "relevance_rank_accuracy"]
    metrics = ["deletion", "insertion", "pointing", "sparsity", *(f"quantus_{n}" for n in theirs)]
    print(xb.compare(debater, data, explainers, metrics, images=20, out=out / "plugins"))


def main() -> None:
    parts = {"heads": heads, "maps": maps}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--cub", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    data = xb.datasets.cub(args.cub)
    for name in args.only:
        parts[name](data, args.out)


if __name__ == "__main__":
    main()
