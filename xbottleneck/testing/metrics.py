"""The check of a metric."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xbottleneck.attribution.gradients import DeepLift
from xbottleneck.attribution.running import run_explainer
from xbottleneck.choices import Choice, make
from xbottleneck.errors import NotApplicable
from xbottleneck.metrics.debate_trial import DebateTrial
from xbottleneck.metrics.map_trial import MapTrial
from xbottleneck.metrics.trial import Trial
from xbottleneck.request import Scorer
from xbottleneck.testing import specimens
from xbottleneck.testing.harness import Candidate, examining, repeated, require, step, untouched

_MODELS = ("concepts", "debate", "maps")


def check_metric(metric: Candidate, **options: Any) -> None:
    """The form of its value, determinism, and an untouched model and trial.

    A metric that raises `NotApplicable` for the small models here is checked only up to that point.
    """
    with examining("metrics", metric) as name:
        with step("building it"):
            made = make("metrics", Choice(name, options))
        require(callable(made), "The factory must return a callable: register(name, lambda: f).")
        kinds = getattr(made, "models", _MODELS[:1])
        require(
            kinds and set(kinds) <= set(_MODELS),
            f"models is {kinds!r}. Make it a tuple of some of {_MODELS}.",
        )
        for kind in kinds:
            trial = {"concepts": _concepts, "debate": _debate, "maps": _maps}[kind]()
            names = ("x", "maps", "target") if kind == "maps" else ("logits", "labels")
            shared = {f"trial.{one}": getattr(trial, one) for one in names}
            model = trial.score if isinstance(trial, MapTrial) else trial.model
            with step(f"measuring {kind}"), untouched(model, **shared):
                repeated(
                    functools.partial(_value, made, trial), "Seed a generator from trial.seed."
                )


def _concepts() -> Any:
    data = specimens.data()
    return Trial(specimens.usual("concepts"), data, data.rows("test"), cache=False)


def _debate() -> Any:
    data = specimens.data()
    return DebateTrial.reading(specimens.usual("debate"), data, data.rows("test"), 0, False, False)


def _maps() -> Any:
    def explain(score: Scorer, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor | None]:
        return run_explainer("deeplift", DeepLift(), score, x, target, None, 0)[::2]

    x = specimens.inputs(3)
    masks = torch.zeros_like(x[:, 0], dtype=torch.bool)
    masks[:, 4:16, 8:20] = True
    return MapTrial(explain, Scorer(specimens.usual("concepts"), None, None), x, masks, 0, True)


def _value(metric: Any, trial: Any) -> Tensor:
    try:
        value = metric(trial)
    except NotApplicable:
        return torch.zeros(1)
    if isinstance(trial, MapTrial):
        values = torch.as_tensor(value)
        require(
            values.shape == (len(trial.x),),
            f"It gave {tuple(values.shape)} values for {len(trial.x)} maps. Give one for each.",
        )
        return values
    parts = [
        torch.as_tensor(v) for v in (value.values() if isinstance(value, Mapping) else [value])
    ]
    require(
        all(part.numel() == 1 for part in parts),
        "It gave several numbers. Return their mean, or a dict of numbers by concept name.",
    )
    values = torch.stack([part.reshape(()) for part in parts])
    require(values.isfinite().all(), "It gave NaN or infinity. Raise xb.NotApplicable instead.")
    return values
