"""Whether the proponent's first argument peaks on a planted patch, for a CNN and for a ViT.

    python benchmarks/debate_planted.py [--seeds 3]

Each seed trains a classifier from nothing on `xb.datasets.planted`, and fits a default debate. The
controls are a random proponent, the feature's own untraced map, and the image's contrast alone.
"Relies" is how often painting the patch out changes the classifier's decision.
"""

import argparse
import statistics

import timm
import torch
from torch import Tensor
from torch.nn import functional

import xbottleneck as xb

MODELS = {"test_resnet": ({}, 3, 3e-3), "test_vit": ({"img_size": 64}, 12, 1e-3)}


def trained_classifier(name: str, data: xb.Data, seed: int) -> xb.Classifier:
    arguments, epochs, rate = MODELS[name]
    torch.manual_seed(seed)
    net = timm.create_model(name, **arguments)
    model = xb.wrap_classifier(net, input_size=64, preprocessing={"crop_pct": 1.0})
    rates = {"learning_rate": rate, "backbone_learning_rate": rate}
    xb.fit(
        model, data, seed=seed, finetune=True, epochs=epochs, augment=False, cache=False, **rates
    )
    return model


def peaks_inside(heat: Tensor, box: Tensor) -> bool:
    y, x = divmod(int(heat.argmax()), heat.shape[1])
    return bool(box[0] <= x < box[2] and box[1] <= y < box[3])


def measure(debater: xb.Debater, x: Tensor, box: Tensor, seed: int) -> dict[str, bool]:
    left, top, right, bottom = box.int().tolist()
    flat, painted = x.mean((1, 2), keepdim=True), x.clone()
    painted[:, top:bottom, left:right] = flat
    before, after = debater(torch.stack([x, painted])).argmax(1)
    maps = {
        "learned": debater.explain(x).arguments[0].map,
        "random": debater.explain(x, players=("random", None), seed=seed).arguments[0].map,
        "untraced": debater.explain(x, trace=False).arguments[0].map,
        "contrast": functional.avg_pool2d((x - flat).abs().sum(0)[None], 5, 1, 2)[0],
    }
    return {"relies": bool(before != after)} | {n: peaks_inside(m, box) for n, m in maps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=150, help="test images that have a patch")
    args = parser.parse_args()
    data = xb.datasets.planted(3000)
    rows = [row for row in data.rows("test").tolist() if data.boxes[row].isfinite().all()]
    for name in MODELS:
        found = []
        for seed in range(args.seeds):
            debater = xb.wrap_with_debate(trained_classifier(name, data, seed))
            xb.fit(debater, data, seed=seed, cache=False)
            prepare = debater.backbone.preprocessing
            own = [
                measure(debater, prepare(data.inputs[row]), data.boxes[row], row)
                for row in rows[: args.images]
            ]
            found.append({kind: statistics.mean(one[kind] for one in own) for kind in own[0]})
        print(name)
        for kind in found[0]:
            values = [one[kind] for one in found]
            each = " ".join(f"{value:.3f}" for value in values)
            print(f"  {kind:10} {statistics.mean(values):.3f}   ({each})", flush=True)


if __name__ == "__main__":
    main()
