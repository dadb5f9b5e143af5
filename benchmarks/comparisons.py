"""Every explainer on a frozen ResNet-18's classifier, and the cheap ones on its CEM.

    python benchmarks/comparisons.py OUT --cub FOLDER

The models and the finished work are kept in OUT, so the same command resumes.
"""

import argparse
from pathlib import Path

import timm

import xbottleneck as xb

FOR_CLASSIFIER = ["gradcam", "debate", "random", "centre", "deeplift", "deepshap"]
FOR_CLASSIFIER += ["integrated_gradients", "gradientshap", "lime"]
FOR_CEM = ["gradcam", "concepts", "random", "centre"]


def models(data: xb.Data, out: Path) -> tuple[xb.Debater, xb.ConceptModel]:
    """A debate on a plain head, and a CEM: the defaults, on a pretrained ResNet-18."""
    if not (out / "debate").exists():
        classifier = xb.wrap_classifier(timm.create_model("resnet18", pretrained=True))
        xb.fit(classifier, data)
        debater = xb.wrap_with_debate(classifier)
        xb.fit(debater, data)
        xb.save(debater, out / "debate")
    if not (out / "cem").exists():
        model = xb.wrap_with_cem(timm.create_model("resnet18", pretrained=True), data.concepts)
        xb.fit(model, data)
        xb.save(model, out / "cem")
    return xb.load(out / "debate"), xb.load(out / "cem")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--cub", type=Path, required=True)
    parser.add_argument("--images", type=int, default=40)
    args = parser.parse_args()
    data = xb.datasets.cub(args.cub)
    debater, cem = models(data, args.out)
    for name, model, explainers in (("classifier", debater, FOR_CLASSIFIER), ("cem", cem, FOR_CEM)):
        result = xb.compare(
            {name: model}, data, explainers, images=args.images, out=args.out / f"on-{name}"
        )
        print(result, end="\n\n", flush=True)
        for control in ("random", "centre"):
            gap = result.difference(explainers[1], control, "deletion")
            print(f"Deletion, {explainers[1]} less {control}: {gap}")


if __name__ == "__main__":
    main()
