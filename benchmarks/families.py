"""Wrap the smallest model of every timm family, and check it against a planted truth.

    python benchmarks/families.py [--debates] [--gradcam] [--held] [MODEL ...]

Each model must wrap, train, predict, take a correction, give maps, and be left unchanged. Its
spatial map must be the right way round: a corner of it must depend most on the input's own. With
--debates or --gradcam, each must be debated or give class-dependent maps instead; with --held,
it must give the same logits and map inside a user's module as it does bare.

A second count is of models whose heat map lights a planted patch. The weights are random, so that
nothing is downloaded, and a deep random network need not keep a patch's evidence in its place. That
count therefore does not fail the run.
"""

import sys
import time
from pathlib import Path

import timm
import torch
from torch import nn

import xbottleneck as xb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))  # the tests run a sample of this
from family_checks import (
    check,
    check_debate,
    check_gradcam,
    check_held,
    lights_a_patch,
    random_model,
)


def smallest_models() -> list[str]:
    def size(name: str) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())

    families = (timm.list_models(module=module) for module in timm.list_modules())
    return [min((n for n in names if not n.endswith("_enc")), key=size) for names in families]


def main(names: list[str]) -> int:
    failures = lit = 0
    flags = {"--debates": check_debate, "--gradcam": check_gradcam, "--held": check_held}
    other_checks = [flags[name] for name in names if name in flags]
    names = [name for name in names if name not in flags] or smallest_models()
    for name in names:
        started = time.monotonic()
        torch.manual_seed(0)
        config = timm.get_pretrained_cfg(name)
        # A few families default to 500 to 900 px, which would take most of the run.
        size = 224 if config.input_size[-1] > 400 and not config.fixed_input_size else None
        try:
            if other_checks:
                # Few classes, since fitting a debate takes a gradient for each.
                net = random_model(name, size, num_classes=5)
                for weight in net.parameters():
                    if weight.ndim == 2 and len(weight) == 5:  # some families' heads start at zero
                        nn.init.normal_(weight, std=0.02)
                for other_check in other_checks:
                    other_check(net, size)
                outcome = "ok"
            else:
                net = random_model(name, size)
                check(net, size)
                lights = lights_a_patch(net, size)
                lit, outcome = lit + lights, "ok" if lights else "ok; patch not lit"
        except (AssertionError, RuntimeError, xb.XBottleneckError) as error:
            failures, outcome = failures + 1, f"FAILED: {error}"
        print(f"{name:38} {time.monotonic() - started:5.1f} s  {outcome}", flush=True)
    print(
        f"{len(names) - failures} of {len(names)} families passed",
        *[f"{lit} lit the patch"] * (not other_checks),
        sep="; ",
    )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
