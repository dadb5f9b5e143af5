"""Saliency maps against their peers and their own sum rule, on trained weights.

    python benchmarks/saliency_checks.py PHOTOS [gradcam] [completeness] [memory] [sums]

PHOTOS is a folder of at least 110 images. "gradcam" needs the grad-cam package.
"""

import argparse
import time
import warnings
from pathlib import Path

import captum.attr
import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from timing import megabytes
from torch import Tensor, nn

import xbottleneck as xb

TRAINED_BRIEFLY = ("densenet121", "efficientnet_b0", "mobilenetv3_small_100", "res2net50_48w_2s")
VIT_NAMES = {
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.": "",
    "vit.encoder.layer": "blocks",
    "vit.layernorm": "norm",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "attention.attention.query": "attn.qkv",
    "classifier": "head",
}


def pretrained_vit() -> nn.Module:
    """Google's ViT-B/16, under timm's names."""
    saved, weights = (
        load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors")),
        {},
    )
    for key, value in saved.items():
        if ".query." in key:
            value = torch.cat([saved[key.replace("query", p)] for p in ("query", "key", "value")])
        for old, new in VIT_NAMES.items():
            key = key.replace(old, new)
        weights[key] = value
    net = timm.create_model("vit_base_patch16_224")
    net.load_state_dict({key: weights[key] for key in net.state_dict()})
    return net.eval()


def inputs(net: nn.Module, paths: list[Path]) -> Tensor:
    prepare = xb.wrap_classifier(net).backbone.preprocessing
    return torch.stack([prepare(Image.open(path)) for path in paths])


def gradcam(paths: list[Path]) -> None:
    from pytorch_grad_cam import GradCAM

    resnet, vit = timm.create_model("resnet18", pretrained=True), pretrained_vit()
    swin = timm.create_model("swin_tiny_patch4_window7_224")
    for name, net, layer, reshape in (
        ("ResNet-18", resnet, resnet.layer4, None),
        ("ViT-B", vit, vit.blocks[-1].norm1, lambda t: t[:, 1:].mT.unflatten(2, (14, 14))),
        ("Swin-T, random weights", swin, swin.norm, lambda t: t.permute(0, 3, 1, 2)),
    ):
        x = inputs(net, paths[:3])
        ours = xb.attribute(net, x, "gradcam").maps.flatten(1).numpy()
        with GradCAM(net, [layer], reshape) as peer:
            theirs = peer(x, None).reshape(len(x), -1)
        least = min(np.corrcoef(a, b)[0, 1] for a, b in zip(ours, theirs, strict=True))
        print(f"{name}: the least correlation with grad-cam is {least:.4f}", flush=True)


def errors(name: str, model: nn.Module, x: object, baselines: object, shap: bool = True) -> None:
    cases = {"deeplift": ("deeplift", baselines[:1], {})}
    cases["Captum's rules"] = ("deeplift", baselines[:1], {"rules": "captum"})
    cases |= {"deepshap": ("deepshap", baselines, {})} if shap else {}
    found = []
    for label, (method, baseline, options) in cases.items():
        with warnings.catch_warnings(record=True) as caught:
            try:
                result = xb.attribute(model, x, method, baseline=baseline, **options)
            except xb.NotApplicable:
                found.append(f"{label} fails")
                continue
        warned = any(issubclass(one.category, xb.XBottleneckWarning) for one in caught)
        found.append(f"{label} {float(result.completeness_error.max()):.1e}{' (warned)' * warned}")
    print(f"{name}: {', '.join(found)}", flush=True)


def completeness(paths: list[Path]) -> None:
    """The largest error over three images, with three others as baselines."""
    for name in ("resnet18", "resnet50"):
        errors(name, timm.create_model(name, pretrained=True), paths[:3], paths[3:6])
    errors("ViT-B", pretrained_vit(), paths[:3], paths[3:6], shap=False)
    data = xb.datasets.shapes(460)
    images = [data.inputs[row] for row in data.rows("test")[:6].tolist()]
    for name in (*TRAINED_BRIEFLY, "resnet18 with a CEM"):
        torch.manual_seed(0)
        net = timm.create_model(name.split()[0], pretrained="CEM" in name)
        if "CEM" in name:
            model = xb.wrap_with_cem(net, data.concepts, input_size=64)
            xb.fit(model, data, cache=False)
        else:
            model = xb.wrap_classifier(net, input_size=64)
            xb.fit(model, data, finetune=True, epochs=2, cache=False)
        errors(name, model, images[:3], images[3:])


def sums(paths: list[Path]) -> None:
    """How often the sum rule holds on 50 photos, and the time beside that of 32 fixed steps."""
    net, seconds = timm.create_model("resnet18", pretrained=True), []
    for method, options in (
        ("integrated_gradients", {"steps": 32}),
        ("integrated_gradients", {}),
        ("gradientshap", {}),
    ):
        started = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = xb.attribute(net, paths[:50], method, **options)
        seconds.append(time.process_time() - started)
        error, noise = result.completeness_error, result.standard_error
        print(
            f"{method} {options}: within 5% on {int((error <= 0.05).sum())}, median miss "
            f"{error.median():.1%}; {seconds[-1] / 50:.1f} s each, {seconds[-1] / seconds[0]:.2f}×",
            flush=True,
        )
        if noise is not None:
            kept = int((error <= (4 * noise).clamp(min=0.05)).sum())
            print(f"  median standard error {noise.median():.0%}; within four of them on {kept}")


def most_megabytes() -> float:
    """Not ru_maxrss, which starts at the peak of whatever process launched this one."""
    return megabytes("VmHWM")


def memory(paths: list[Path]) -> None:
    """Run this first or alone: it reads the process's high-water mark."""
    net = timm.create_model("resnet18", pretrained=True).eval()
    x = inputs(net, paths[:101])
    before, started = most_megabytes(), time.perf_counter()
    xb.attribute(net, x[:1], "deepshap", baseline=x[1:], target=0)
    ours = (time.perf_counter() - started) / 100
    added = most_megabytes() - before
    for part in net.modules():
        part.inplace = False
    started = time.perf_counter()
    captum.attr.DeepLiftShap(net).attribute(x[:1], x[1:17], 0)
    theirs = (time.perf_counter() - started) / 16
    print(
        f"DeepSHAP, 100 baselines: {added:.0f} MB more; {ours / theirs:.2f} of Captum's time each"
    )


def main() -> None:
    checks = {"memory": memory, "gradcam": gradcam, "completeness": completeness, "sums": sums}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("checks", nargs="*", default=list(checks))
    args = parser.parse_args()
    paths = sorted(args.photos.rglob("*.jpg"))
    paths = [paths[at] for at in np.random.default_rng(0).permutation(len(paths))]
    for name in args.checks:
        checks[name](paths)


if __name__ == "__main__":
    main()
