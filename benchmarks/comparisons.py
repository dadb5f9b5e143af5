"""Every explainer on a fine-tuned ResNet-18 and a fine-tuned ViT, with concepts and a debate.

    python benchmarks/comparisons.py OUT --cub FOLDER [--known]

The models and the finished work are kept in OUT, so the same command resumes. It measures every
installed explainer, so install plugins/cam and plugins/rise first.
"""

import argparse
from pathlib import Path
from typing import Any

import timm

import xbottleneck as xb

SIDE, EPOCHS = 128, 8
MODELS = {
    "ResNet-18": ("resnet18.a1_in1k", {}),
    "ViT-Ti": (
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        {"img_size": SIDE, "dynamic_img_size": True},
    ),
}
# At their defaults, these two would take longer than all the others together.
OPTIONS = {"integrated_gradients": {"steps": 32}, "rise": {"masks": 500}}
METRICS = ["deletion", "insertion", "road", "pointing", "seconds"]
KNOWN_ANSWERS = ["mosaic", "single_deletion", "planted_mark"]
# Each test with a known answer explains every image again, so the slow explainers are left out.
QUICK = ["occlusion", "gradcam", "input_x_gradient", "libragrad", "concepts", "debate"]
QUICK += ["random", "centre", "edges", "activation"]


def concept_model(name: str, data: xb.Data, out: Path) -> xb.ConceptModel:
    if not (folder := out / name / "cem").exists():
        architecture, arguments = MODELS[name]
        net = timm.create_model(architecture, pretrained=True, **arguments)
        model = xb.wrap_with_cem(net, data.concepts, input_size=SIDE)
        xb.fit(model, data, finetune=True, epochs=EPOCHS)
        xb.save(model, folder)
    return xb.load(folder)


def debated(name: str, data: xb.Data, out: Path) -> xb.Debater:
    """A debate on a concept model, so that one model has the rows of both."""
    if not (folder := out / name / "debate").exists():
        debater = xb.wrap_with_debate(concept_model(name, data, out), precedents=0)
        xb.fit(debater, data)
        xb.save(debater, folder)
    return xb.load(folder)


def compared(
    models: dict[str, Any], data: xb.Data, known: bool, out: Path, names: list[str] | None = None
) -> xb.Comparison:
    names = names or (QUICK if known else xb.available("explainers"))
    explainers = [(name, OPTIONS.get(name, {})) for name in names]
    metrics, images, folder = (KNOWN_ANSWERS, 40, "known") if known else (METRICS, 30, "all")
    settings = {"images": images, "reference": "occlusion", "out": out / folder}
    return xb.compare(models, data, explainers, metrics, **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--cub", type=Path, required=True)
    parser.add_argument("--known", action="store_true", help="Run the tests with a known answer.")
    parser.add_argument("--explainer", action="append")
    args = parser.parse_args()
    data = xb.datasets.cub(args.cub)
    models = {name: debated(name, data, args.out) for name in MODELS}
    print(compared(models, data, args.known, args.out, args.explainer))


if __name__ == "__main__":
    main()
