"""Concepts that are read in their places, and concept models on modern backbones.

    python benchmarks/places.py [clicks] [backbones] [shifts] [speed] --cub FOLDER --wbcatt FOLDER

Clicks are CUB's own part locations, on five training photos in which every part is in view.
"""

import argparse
import dataclasses
import functools
import warnings

import real_data
import torch
from timing import medians

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.concepts.metrics.location import Localisation
from xbottleneck.concepts.metrics.scores import SHIFTS

SCORES = ["accuracy", "steerability", "steerability_ceiling", "concept_f1"]


@functools.cache
def unplaced(backbone: str, data: xb.Data) -> xb.ConceptModel:
    model = xb.wrap_with_cem(real_data.backbone(backbone), data.concepts)
    xb.fit(model, data, progress=False)
    return model


def placed(backbone: str, data: xb.Data, seed: int, epochs: int | None = None) -> xb.ConceptModel:
    points = data.points.within(data.rows("train"))
    whole = points.rows.unique()[
        ~torch.isin(points.rows.unique(), points.rows[points.xy[:, 0].isnan()])
    ]
    places = xb.datasets.cub_places(data.concepts)
    model = xb.wrap_with_cem(real_data.backbone(backbone), data.concepts, places=places)
    clicked = dataclasses.replace(data, points=points.within(sample(whole, 5, seed)))
    xb.fit(model, clicked, seed=seed, epochs=epochs, progress=False)
    return model


def rounded(scores: xb.Evaluation) -> dict[str, object]:
    beside = {name: f" ({value:.3f})" for name, value in scores.controls.items()}
    return {name.split()[0]: f"{value:.3f}{beside.get(name, '')}" for name, value in scores.items()}


def trustworthiness(model: xb.ConceptModel, data: xb.Data, images: int = 60) -> float:
    """After Huang et al. (2024): on the bird's box at 224 px, a peak within ±45 px of the part."""
    rows, hits = sample(data.rows("test"), images, 0), []
    points, boxes = data.points.within(rows), data.boxes[data.points.within(rows).rows]
    xy = (points.xy - boxes[:, :2]) / (boxes[:, 2:] - boxes[:, :2]) * 224
    crops = [
        data.inputs[row].crop(data.boxes[row].tolist()).resize((224, 224)).convert("RGB")
        for row in rows.sort().values
    ]
    prepare = model.backbone.preprocessing.updated({"crop_pct": 1.0})
    cropped = xb.load_tensors(
        list(map(prepare, crops)),
        None,
        data.concept_values[rows.sort().values],
        concept_names=data.concepts,
        split="test",
    )
    moved = dataclasses.replace(
        points, rows=torch.searchsorted(rows.sort().values, points.rows), xy=xy
    )
    trial = model.trial_type.of(
        model, dataclasses.replace(cropped, points=moved), torch.arange(images), 0, False, False
    )
    for image, places, counts, peaks in Localisation().peaks(trial):
        for place, peak in zip(places[counts].tolist(), peaks[counts], strict=True):
            hits.append(bool(((image.points[place] - peak).abs() <= 45).all(1).any()))
    return sum(hits) / len(hits)


def clicks(name: str, data: xb.Data, args: argparse.Namespace) -> None:
    for backbone in ("DINOv2-S", "ResNet-18") if name == "CUB" else ():
        where = ("localisation", {"places": xb.datasets.cub_places(data.concepts), "images": 50})
        print(
            backbone,
            "unplaced",
            rounded(xb.evaluate(unplaced(backbone, data), data, [*SCORES, where], progress=False)),
            flush=True,
        )
        for seed in range(args.seeds):
            model = placed(backbone, data, seed)
            metrics = [*SCORES, "localisation", *[("locality", {"images": 15})] * (seed == 0)]
            print(
                backbone,
                "placed",
                rounded(xb.evaluate(model, data, metrics, progress=False)),
                flush=True,
            )
        print(f"{backbone}: trustworthiness {trustworthiness(model, data):.3f}")
        test, points = data.rows("test"), data.points.within(data.rows("test"))
        seen = model.finder.is_seen(model.extract(data, test, True, False))
        places = points.indices_among(list(model.places))
        said, truth = (
            seen[torch.searchsorted(test, points.rows), places][places >= 0],
            ~points.xy[places >= 0, 0].isnan(),
        )
        print(
            f"  seen: {said[truth].float().mean():.3f} of visible parts, "
            f"{said[~truth].float().mean():.3f} of hidden ones"
        )


def backbones(name: str, data: xb.Data, args: argparse.Namespace) -> None:
    for backbone in ("ResNet-18", "ConvNeXt-T", "DINOv2-S"):
        scores = xb.evaluate(
            unplaced(backbone, data), data, ["plain_accuracy", *SCORES], progress=False
        )
        print(name, backbone, rounded(scores), flush=True)


def shifts(name: str, data: xb.Data, args: argparse.Namespace) -> None:
    model = unplaced("ResNet-18", data)
    for metric in (
        "concept_ceiling",
        *(("shifted_accuracy", {"shift": s, "images": 300}) for s in SHIFTS),
    ):
        print(name, metric, rounded(xb.evaluate(model, data, [metric], progress=False)), flush=True)


def speed(name: str, data: xb.Data, args: argparse.Namespace) -> None:
    """On ViT-S, with all 112 maps. In the placed model, every group is given a place."""
    data, net = (
        dataclasses.replace(data, splits={"train": data.rows("train")[:40]}),
        real_data.backbone("ViT-S"),
    )
    x, calls = torch.randn(1, 3, 224, 224), {}
    for title, places in (("unplaced", None), ("placed", {"beak": list(data.concepts.groups)})):
        model = xb.wrap_with_cem(net, data.concepts, places=places)
        xb.fit(model, data, epochs=1, progress=False)
        calls[title] = functools.partial(model.explain, x)
    seconds = medians({"forward": torch.no_grad()(lambda: net(x)), **calls}, 5)
    print(
        {title: round(seconds[title] / seconds["forward"], 1) for title in calls}, "forward passes"
    )


def main() -> None:
    parts = {part.__name__: part for part in (clicks, backbones, shifts, speed)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    real_data.add_folders(parser)
    args = parser.parse_args()
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    for name, data in real_data.photographs(args).items():
        for part in args.parts:
            parts[part](name, data, args)


if __name__ == "__main__":
    main()
