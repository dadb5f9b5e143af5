"""The check of an explainer."""

from typing import Any

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.choices import Choice, make
from xbottleneck.base.errors import NotApplicable
from xbottleneck.saliency.attribution import run_explainer
from xbottleneck.saliency.request import Explainer
from xbottleneck.testing import examples
from xbottleneck.testing.harness import (
    Candidate,
    ConformanceError,
    close,
    examining,
    repeated,
    require,
    step,
    untouched,
)


def check_explainer(explainer: Candidate, **options: Any) -> None:
    """Shapes, determinism, the same map alone as in a batch, and an untouched model."""
    with examining("explainers", explainer) as name:
        with step("building it"):
            made = make("explainers", Choice(name, options))
        for model in map(examples.usual, ("concepts", "debate")):
            with step("explaining"):
                try:
                    _check_on(name, made, FrozenClassifier.copying(model, keep_holder=True))
                    return
                except NotApplicable:
                    continue
        raise ConformanceError(
            "It raised NotApplicable for both a concept model and a debate. It must explain one."
        )


def _check_on(name: str, explainer: Explainer, score: FrozenClassifier) -> None:
    x = examples.inputs(3)
    target = score(x).argmax(1)

    def maps(rows: slice) -> Tensor:
        return run_explainer(name, explainer, score, x[rows], target[rows], None, 0)[0]

    with untouched(score):
        whole = repeated(
            lambda: maps(slice(None)), "Seed a generator for each input from request.seeds."
        )
    require(whole.flatten(1).std(1).any(), "Every map is flat. A map must rank the pixels.")
    with torch.no_grad():
        require(
            close(maps(slice(2, 3)).double(), whole[2:], 0.01),
            "An input's map depends on the rest of its batch. Use each input's own target and "
            "its own seed from request.seeds, and scale each map by itself.",
        )
