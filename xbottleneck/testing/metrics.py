"""The check of a metric."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.choices import Choice, make
from xbottleneck.base.errors import NotApplicable
from xbottleneck.saliency.attribution import run_explainer
from xbottleneck.saliency.gradients import DeepLift
from xbottleneck.saliency.results import Maps
from xbottleneck.saliency.trial import MapTrial
from xbottleneck.testing import examples
from xbottleneck.testing.harness import Candidate, examining, repeated, require, step, untouched

_KINDS = ("concepts", "debate", "maps", "classes", "labels", "mimic", "places", "model_labels")


def check_metric(metric: Candidate, **options: Any) -> None:
    """The form of its value, determinism, and an untouched model and trial.

    A metric that raises `NotApplicable` for the small models here is checked only up to that point.
    """
    with examining("metrics", metric) as name:
        with step("building it"):
            made = make("metrics", Choice(name, options))
        require(callable(made), "The factory must return a callable: register(name, lambda: f).")
        kinds = getattr(made, "models", ("concepts",))
        require(
            kinds and set(kinds) <= set(_KINDS),
            f"models is {kinds!r}. Make it a tuple of some of {_KINDS}.",
        )
        for kind in kinds:
            trial = _maps() if kind == "maps" else _on_test_split(kind)
            names = ("x", "maps", "target") if kind == "maps" else ("logits", "labels")
            shared = {f"trial.{one}": getattr(trial, one) for one in names}
            model = trial.score if isinstance(trial, MapTrial) else trial.model
            with step(f"measuring {kind}"), untouched(model, **shared):
                repeated(
                    functools.partial(_value, made, trial), "Seed a generator from trial.seed."
                )


def _on_test_split(kind: str) -> Any:
    model = examples.usual(kind if kind in ("debate", "labels", "mimic") else "concepts")
    data = examples.data(many_labels=kind == "labels")
    return model.trial_type.of(model, data, data.rows("test"), 0, False, False)


def _maps() -> Any:
    def explain(score: FrozenClassifier, x: Tensor, target: Tensor) -> Maps:
        return run_explainer("deeplift", DeepLift(), score, x, target, None, 0)

    x = examples.inputs(3)
    masks = torch.zeros_like(x[:, 0], dtype=torch.bool)
    masks[:, 4:16, 8:20] = True
    return MapTrial(
        explain, FrozenClassifier.copying(examples.usual("concepts")), x, masks, 0, True
    )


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
