"""Wrap the smallest model of every timm family, and check it against a planted truth.

    python benchmarks/families.py [MODEL ...]

The weights are random, so nothing is downloaded. A head learns to spot a bright patch; its heat
map must then light the patch's own corner.
"""

import sys
import time

import timm
import torch
from torch import Tensor, nn

import xbottleneck as xb

# A transposed or flipped map cannot put both of these in the right place.
CORNERS = {"top right": (0, 1), "bottom left": (1, 0)}


def smallest_models() -> list[str]:
    def size(name: str) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [min((n for n in names if not n.endswith("_enc")), key=size) for names in families]


def picture(shape: tuple[int, ...], corner: tuple[int, int] | None) -> Tensor:
    """Faint noise, with a bright patch in the middle of one quarter."""
    x = 0.1 * torch.randn(shape)
    if corner is not None:
        top, left = ((8 * c + 1) * side // 16 for c, side in zip(corner, shape[1:], strict=True))
        x[:, top : top + 3 * shape[1] // 8, left : left + 3 * shape[2] // 8] += 3
    return x


def brightest_quarter(heat: Tensor) -> tuple[int, int]:
    return divmod(int(nn.functional.adaptive_avg_pool2d(heat[None], 2).argmax()), 2)


def check(net: nn.Module, input_size: int | tuple[int, int] | None = None) -> None:
    """Raise an AssertionError that says what is wrong, if anything is."""
    before = {name: value.clone() for name, value in net.state_dict().items()}
    model = xb.wrap_with_cem(net, ["patch"], classes=["plain", "marked"], input_size=input_size)
    shape = model.backbone.input_shape
    corners = [(0, 0), (0, 1), (1, 0), (1, 1), None, None, None, None]
    x = torch.stack([picture(shape, corner) for corner in corners])
    marked = torch.tensor([corner is not None for corner in corners]).long()
    data = xb.load_tensors(x, marked, marked[:, None], split="train")
    xb.fit(model, data, epochs=30, cache=False, progress=False)

    with torch.no_grad():
        own, corrected = model.predict(x[:1]), model.predict(x[:1], {"patch": False})
    assert own.logits.shape == (1, 2) and own.logits.isfinite().all(), "bad logits"
    assert corrected.concepts.item() == 0, "the correction was not shown"
    assert not torch.equal(own.logits, corrected.logits), "the correction changed nothing"
    for name, corner in CORNERS.items():
        heat = model.explain(picture(shape, corner), {"patch": True})["patch"].map
        assert heat is not None and heat.shape == shape[1:], "no map at the input's size"
        found = brightest_quarter(heat)
        assert found == corner, f"a patch at the {name} lit quarter {found}"

    after = net.state_dict()
    assert all(torch.equal(value, after[name]) for name, value in before.items()), "weights changed"
    assert all(part.training for part in net.modules()), "train mode changed"
    assert all(weight.grad is None for weight in net.parameters()), "gradients were left"
    assert not any(part._forward_hooks for part in net.modules()), "hooks were left"


def main(names: list[str]) -> int:
    failures = 0
    names = names or smallest_models()
    for name in names:
        started = time.monotonic()
        torch.manual_seed(0)
        config = timm.get_pretrained_cfg(name)
        # A few families default to 500 to 900 px, which would take most of the run.
        size = 224 if config.input_size[-1] > 400 and not config.fixed_input_size else None
        try:
            check(timm.create_model(name), size)
            outcome = "ok"
        except (AssertionError, RuntimeError, xb.XBottleneckError) as error:
            failures, outcome = failures + 1, f"FAILED: {error}"
        print(f"{name:38} {time.monotonic() - started:5.1f} s  {outcome}", flush=True)
    print(f"{len(names) - failures} of {len(names)} families passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
