"""The check of a bottleneck."""

from typing import Any

import torch
from torch import Tensor

from xbottleneck.concepts.heads.base import Bottleneck, Encoding
from xbottleneck.concepts.model import ConceptModel
from xbottleneck.testing import examples
from xbottleneck.testing.harness import (
    UNSAVED,
    Candidate,
    close,
    examining,
    reloaded,
    repeated,
    require,
    step,
    untouched,
)


def check_bottleneck(bottleneck: Candidate, **options: Any) -> None:
    """Shapes, gradients, corrections that take effect, training, determinism, and save and load."""
    with examining("bottlenecks", bottleneck) as name:
        data = examples.data()
        x, truth = examples.inputs(6), data.concept_values[:6]
        with step("building it"):
            fresh = ConceptModel(
                examples.usual("concepts").backbone,
                data.concepts,
                data.classes,
                name,
                options,
            )
        features = fresh.embed(x)
        with step("running it"):
            for size in (1, len(x)):
                _check_shapes(fresh.head, features[:size], truth.shape[1])
        with step("taking gradients"):
            _check_gradients(fresh.head.train(), features, truth)
        with step("training it"):
            model, again = (examples.concept_model(name, **options) for _ in range(2))
        with torch.no_grad(), step("correcting it"):
            _check_corrections(model, model.scaler(features), truth)
            require(
                close(model(x), again(x)),
                "Two fits from one seed differ. Draw only from torch's, numpy's or Python's "
                "global generator, which fit seeds.",
            )
            read = model.validation["concept_accuracy"].values()
            require(
                not model.head.default_concept_weight or min(read) > 0.7,
                f"After training it reads an easy concept at only {min(read):.0%}. "
                "Encoding.logits must be logits, in the order of concepts.slots.",
            )
            loaded = reloaded(model)
            for given in (None, truth):
                ours, theirs = (one.predict(x, given).logits for one in (model, loaded))
                require(close(theirs, ours), UNSAVED)
        with step("explaining an input"):
            model.explain(x[0], {"bright": True})


def _check_shapes(head: Bottleneck, features: Tensor, k: int) -> None:
    encoding, size = head.encode(features), len(features)
    require(
        isinstance(encoding, Encoding),
        f"encode gave a {type(encoding).__name__}. Return xb.Encoding(logits, state).",
    )
    require(
        encoding.logits.shape == (size, k),
        f"encode gave logits of {tuple(encoding.logits.shape)}, not {(size, k)}. Give one for "
        "each of concepts.slots: a categorical concept has several.",
    )
    require(
        encoding.state is None
        or (isinstance(encoding.state, Tensor) and len(encoding.state) == size),
        "Encoding.state must be None, or one tensor with the batch first.",
    )
    code = head.code(encoding, None)
    require(
        code.shape == (size, head.code_width),
        f"code gave {tuple(code.shape)}, not {(size, head.code_width)}. Pass the slot_width and "
        "extra_width that it has to Bottleneck.__init__.",
    )
    embeddings = head.embeddings(code)
    require(
        embeddings is None or (embeddings.ndim == 3 and embeddings.shape[:2] == (size, k)),
        "embeddings must give B×k×m, or None.",
    )


def _check_gradients(head: Bottleneck, features: Tensor, truth: Tensor) -> None:
    def gradients(output: Tensor, weights: list[Any]) -> list[Tensor]:
        if not (output.requires_grad and weights):
            return []
        found = torch.autograd.grad(output, weights, torch.randn_like(output), allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    weights = [weight for weight in head.parameters() if weight.requires_grad]
    require(
        any(gradient.any() for gradient in gradients(head.encode(features).logits, weights)),
        "The concept logits have no gradient, so they cannot be trained. Do not detach them in "
        "encode, and keep layers as attributes or in an nn.ModuleList.",
    )
    require(
        gradients(head(features), list(head.class_parameters())),
        "The class logits have no gradient for class_parameters(). Yield the predictor's weights.",
    )
    partly = truth.masked_fill(torch.arange(len(truth))[:, None] % 2 == 0, torch.nan)
    output = head(features, partly)
    require(
        output.isfinite().all() and all(g.isfinite().all() for g in gradients(output, weights)),
        'A NaN in corrections, which means "leave alone", reached the output or its gradient. '
        "Use self.layout.correct(logits, corrections).",
    )


def _check_corrections(model: ConceptModel, features: Tensor, truth: Tensor) -> None:
    head, blank = model.head, torch.full_like(truth, torch.nan)
    with untouched(head, features=features, corrections=blank):
        own = repeated(lambda: head(features), "Draw at random only while self.training.").float()
        require(
            close(head(features, blank), own),
            "Corrections that are all NaN changed the output. They must be the same as None.",
        )
    require(
        close(head(features[2:3]), own[2:3]),
        "An input's output depends on the rest of its batch. Outside training, treat each alone.",
    )
    for concept in model.concepts:
        first, last = (
            head(features, model.corrections({concept.name: value}, len(features)))
            for value in (concept.choices[0], concept.choices[-1])
        )
        require(
            not close(first, last),
            f'Correcting "{concept.name}" does not change the class logits. In code, use '
            "self.layout.correct(encoding.logits, corrections).",
        )
