"""LibraGrad on pretrained models, and where a planted patch shows on other libraries' models.

    python benchmarks/transformer_maps.py CUB_FOLDER [sums] [birds] [corners] [random_corners]

"corners" and "random_corners" need transformers. With --out, "birds" resumes and draws its maps.
"""

import argparse
import sys
import warnings
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor, nn

import xbottleneck as xb
from xbottleneck.base.seeding import sample
from xbottleneck.models import Backbone

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from family_checks import CORNERS, brightest_quarter

PRETRAINED = {
    "ViT-S": ("vit_small_patch16_224.augreg_in21k_ft_in1k", {}),
    # It comes with no classifier, so its head is random.
    "DINOv2": ("vit_small_patch14_dinov2.lvd142m", {"img_size": 224, "num_classes": 30}),
    "Swin-T": ("swin_tiny_patch4_window7_224.ms_in1k", {}),
    "ConvNeXt-T": ("convnext_tiny.fb_in22k_ft_in1k", {}),
}
METHODS = {"gradcam": {"relu": False}, "libragrad": {}}


def pretrained(name: str) -> nn.Module:
    architecture, arguments = PRETRAINED[name]
    torch.manual_seed(0)
    return timm.create_model(architecture, pretrained=True, **arguments).eval()


def photos(data: xb.Data, count: int) -> list[Path]:
    return [data.paths[row] for row in sample(data.rows("test"), count, 0).tolist()]


def sums(data: xb.Data, args: argparse.Namespace) -> None:
    """How far the terms of the input and of the biases miss the predicted class's logit."""
    for name in PRETRAINED:
        with warnings.catch_warnings(action="error", category=xb.XBottleneckWarning):
            errors = xb.attribute(pretrained(name), photos(data, 8), "libragrad").completeness_error
        print(f"{name}: the largest error on 8 photos is {float(errors.max()):.1e}", flush=True)


def birds(data: xb.Data, args: argparse.Namespace) -> None:
    result = xb.compare(
        {args.model: pretrained(args.model)},
        data,
        ["libragrad", "gradcam", "random", "centre"],
        ["deletion", "insertion", "pointing", "energy", "weight_sensitivity"],
        images=args.images,
        out=args.out,
    )
    ours, theirs = (result.row(name).summary("deletion").mean for name in ("libragrad", "gradcam"))
    print(f"{result}\nLibraGrad's deletion is {ours / theirs:.2f} of Grad-CAM's", flush=True)


def correlation(a: Tensor, b: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1])


def corners(data: xb.Data, args: argparse.Namespace) -> None:
    """A bird fills one quarter of a grey image. The target is the class of the bird's own photo."""
    from transformers import AutoModelForImageClassification

    for name in ("microsoft/resnet-50", "google/vit-base-patch16-224"):
        net = AutoModelForImageClassification.from_pretrained(name)
        prepare = Backbone(net).preprocessing
        whole = torch.stack([prepare(Image.open(path).convert("RGB")) for path in photos(data, 12)])
        places = [divmod(at % 4, 2) for at in range(len(whole))]
        x = torch.zeros_like(whole)
        for canvas, small, (row, column) in zip(x, nn.AvgPool2d(2)(whole), places, strict=True):
            canvas[:, 112 * row : 112 * row + 112, 112 * column : 112 * column + 112] = small
        with torch.no_grad():
            target = net(whole).logits.argmax(1)
        maps = {m: xb.attribute(net, x, m, target=target, **o).maps for m, o in METHODS.items()}
        for method, heats in maps.items():
            hits = sum(brightest_quarter(h) == p for h, p in zip(heats, places, strict=True))
            print(f"{name}: {method} lights the bird's quarter in {hits} of {len(x)}", flush=True)
        if "resnet" in name:
            with torch.no_grad():
                features = net.resnet(x).last_hidden_state
                exact = torch.einsum("bc,bchw->bhw", net.classifier[1].weight[target], features)
            exact = nn.functional.interpolate(exact[None], 224, mode="bilinear")[0]
            least = min(map(correlation, maps["gradcam"], exact))
            print(f"{name}: Grad-CAM's least correlation with the exact CAM is {least:.4f}")


def random_corners(data: xb.Data, args: argparse.Namespace) -> None:
    """The tests' tiny models, with random weights and a head aimed at a bright patch."""
    from library_models import MODELS, aim_at_patch

    for name, make in MODELS.items():
        hits = dict.fromkeys(METHODS, 0)
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            net = make().eval()
            x = aim_at_patch(net)
            for method, options in METHODS.items():
                maps = xb.attribute(net, x, method, target=0, **options).maps
                hits[method] += list(map(brightest_quarter, maps)) == list(CORNERS.values())
        print(f"{name}: seeds of {args.seeds} with both corners right: {hits}", flush=True)


def main() -> None:
    checks = {check.__name__: check for check in (sums, birds, corners, random_corners)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cub", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--model", choices=PRETRAINED, default="ViT-S")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    data = xb.datasets.cub(args.cub)
    for name in args.checks:
        checks[name](data, args)


if __name__ == "__main__":
    main()
