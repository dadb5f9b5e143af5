"""The check of each kind of component."""

import functools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from xbottleneck.base.devices import CPU
from xbottleneck.base.errors import MapWarning, NotApplicable
from xbottleneck.base.registry import Choice, make
from xbottleneck.concepts.analyses.curves import accuracy_curve
from xbottleneck.concepts.heads import Bottleneck, Encoding
from xbottleneck.concepts.inquiry import Inquiry, policy_named
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.model import ConceptModel
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.data.schema import Concepts
from xbottleneck.debate.model import Debater
from xbottleneck.debate.players import is_trainable
from xbottleneck.evaluation.trial import MetricTraits
from xbottleneck.labelling.annotators import CheckedAnnotator, Query
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.attribution import run_explainer
from xbottleneck.saliency.methods import DeepLift
from xbottleneck.saliency.request import Explainer
from xbottleneck.saliency.results import Maps
from xbottleneck.saliency.trial import Bench, MapTrial, Sample, scrambled
from xbottleneck.swaps.cue import CheckedCue, Cue, checked_cues
from xbottleneck.swaps.subject import inside_border
from xbottleneck.testing import examples
from xbottleneck.testing.harness import (
    UNSAVED,
    Candidate,
    ConformanceError,
    close,
    examining,
    reloaded,
    repeated,
    require,
    step,
    untouched,
)


def check_bottleneck(bottleneck: Candidate, **options: Any) -> None:
    """Shapes, gradients, effective interventions, training, determinism, and save and load."""
    with examining("bottlenecks", bottleneck) as name:
        data = examples.data()
        x, truth = examples.inputs(6), data.concept_values[:6]
        with step("building it"):
            fresh = ConceptModel(
                examples.usual("concepts").backbone, data.concepts, data.classes, name, options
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


def check_player(player: Candidate, **options: Any) -> None:
    """Legal moves and claims in both seats, gradients, determinism, and save and load."""
    with examining("players", player) as name:
        both = ((name, options),) * 2
        with step("fitting a debate"):
            debater = examples.debate(both)
            if any(is_trainable(own) for _, own in debater.seated()):
                ours, still = (
                    parameters_to_vector(one.seats.parameters())
                    for one in (debater, examples.debate(both, learning_rate=0))
                )
                require(
                    not torch.equal(ours, still),
                    "Training left its weights as they were. loss must have a gradient for them.",
                )
        x = examples.inputs(12)

        def played(by: Debater, size: int = len(x), players: Any = None) -> Tensor:
            games = by.predict(x[:size], players=players)
            return torch.cat([games.features, games.claims], 1).double()

        with step("playing"), untouched(debater):
            own = repeated(
                lambda: played(debater),
                "Draw from view.generator, and forget the last game in begin.",
            )
            for size, pairing in ((1, None), (5, (None, "random")), (5, ("random", None))):
                played(debater, size, pairing)
        require(close(played(reloaded(debater)), own, 0), UNSAVED)


def check_explainer(explainer: Candidate, **options: Any) -> None:
    """Shapes, determinism, no effect of the batch, and an untouched model.

    The map must also depend on the model and on the target, unless the explainer has the attribute
    ``is_control``. A method that gives one map for all classes has ``ignores_target``.
    """
    with examining("explainers", explainer) as name:
        with step("building it"):
            made = make("explainers", Choice(name, options))
        for model in map(examples.usual, ("concepts", "debate", "transformer")):
            with step("explaining"):
                try:
                    _check_on(name, made, FrozenClassifier.copying(model, keep_holder=True))
                    return
                except NotApplicable:
                    continue
        raise ConformanceError(
            "It raised NotApplicable for a concept model, a debate and a ViT. It must explain one."
        )


def _check_on(name: str, explainer: Explainer, score: FrozenClassifier) -> None:
    x = examples.inputs(3)
    target = (scores := score(x)).argmax(1)

    def maps(rows: slice, model: FrozenClassifier = score, shift: int = 0) -> Tensor:
        classes = (target[rows] + shift) % scores.shape[1]
        with warnings.catch_warnings(action="ignore", category=MapWarning):
            return run_explainer(name, explainer, model, x[rows], classes, None, 0)[0]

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
    if getattr(explainer, "is_control", False):
        return
    require(
        not close(maps(slice(None), _sample(score).once(scrambled)).double(), whole, 1e-3),
        "Its maps stay the same when the model's weights are shuffled, so they do not explain the "
        "model. If it is meant as a control, give it the attribute is_control = True.",
    )
    require(
        getattr(explainer, "ignores_target", False)
        or not close(maps(slice(None), shift=1).double(), whole, 1e-3),
        "Its maps are the same for another class. Use request.target. If the method has one map "
        "for all classes, give it the attribute ignores_target = True.",
    )


def check_metric(metric: Candidate, **options: Any) -> None:
    """The form of its value, determinism, and an untouched model and trial.

    A metric that raises `NotApplicable` for the small models here is checked only up to that point.
    """
    with examining("metrics", metric) as name:
        with step("building it"):
            made = make("metrics", Choice(name, options))
            (traits := MetricTraits.of(made)).check_models()
        for kind in traits.models:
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

    return MapTrial(explain, _sample(FrozenClassifier.copying(examples.usual("concepts"))))


def _sample(score: FrozenClassifier) -> Sample:
    x, data = examples.inputs(3), examples.data()
    masks = torch.zeros_like(x[:, 0], dtype=torch.bool)
    masks[:, 4:16, 8:20] = True
    return Sample(Bench(score, data, data.rows("test"), 0), score, torch.arange(3), x, masks, True)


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


def check_policy(policy: Candidate, *, bottleneck: str | None = None, **options: Any) -> None:
    """A score for each input and question at every step, determinism, and an untouched model.

    Args:
        bottleneck: The installed head that the policy needs, if it needs its own.
    """
    with examining("policies", policy) as name, step("asking"):
        model = examples.concept_model(bottleneck) if bottleneck else examples.usual("concepts")
        choose = policy_named((name, options))

        def checked(inquiry: Inquiry) -> Tensor:
            shared = {"inquiry.open": inquiry.open, "inquiry.corrections": inquiry.corrections}
            with untouched(model, **shared):
                return repeated(
                    lambda: choose(replace(inquiry, generator=torch.Generator().manual_seed(0))),
                    "Draw from inquiry.generator.",
                ).long()

        for size in (1, 24):
            trial = Trial(model, examples.data(), torch.arange(size), cache=False)
            accuracy_curve(trial, trial.concept_values, checked, "concept", 0)


def check_annotator(annotator: Candidate, **options: Any) -> None:
    """Probabilities for each image and slot, determinism, and no effect of the order."""
    concepts = Concepts({"spots": None, "colour": ["red", "green", "blue"]})
    texts = [["spots"], ["red", "scarlet"], ["green"], ["blue"]]
    with examining("annotators", annotator) as name, step("annotating"):
        pixels = torch.randint(256, (5, 1, 1, 3), dtype=torch.uint8).repeat(1, 24, 32, 1)

        def ask(order: list[int]) -> torch.Tensor:
            query = Query(
                ImageArrays(pixels[order].numpy()), concepts, texts, [""], CPU, False, False
            )
            return CheckedAnnotator((name, options))(query)

        ask([0])
        usual = repeated(lambda: ask([0, 1, 2, 3, 4]), "Take a seed as an option.")
        require(
            torch.allclose(ask([4, 3, 2, 1, 0]).flip(0).double(), usual, atol=0.02, equal_nan=True),
            "Reversing the images did not reverse the answers. Give a row for each, in order.",
        )


def check_cue(cue: Candidate | Cue, **options: Any) -> None:
    """Shapes and range, determinism, no effect of the batch, and that the donor matters.

    ``cue`` may also be an instance of `Cue`.
    """
    with examining("cues", cue) as name, step("swapping"):
        (checked,) = checked_cues([(name, options)])
        # Noise over coarse blocks, so that the images differ in their colours and their detail.
        blocks = torch.rand(8, 3, 4, 5).repeat_interleave(12, 2).repeat_interleave(12, 3)
        mixed = (0.8 * blocks + 0.2 * torch.rand_like(blocks)) ** (0.5 + torch.rand(8, 1, 1, 1))
        _check_swaps(checked, *mixed.split(4))


def _check_swaps(cue: CheckedCue, images: Tensor, donors: Tensor) -> None:
    masks = inside_border(images)

    def swap(x: Tensor, given: Tensor) -> Tensor:
        return cue.swap(x, given, masks[: len(x)], masks[: len(x)])

    swapped = repeated(lambda: swap(images, donors), "A swap must depend only on its images.")
    require(
        swapped.min() > -0.01 and swapped.max() < 1.01,
        f"swap gave values from {swapped.min():.3g} to {swapped.max():.3g}. Keep them from 0 to 1.",
    )
    require(not close(swapped, images.double()), "swap changed nothing.")
    require(
        close(swap(images[1:2], donors[1:2]).double(), swapped[1:2], 1e-3),
        "An image changes differently in a batch than alone. Use only its own donor.",
    )
    if cue.has_donor:
        require(
            not close(swap(images, donors.flip(0)).double(), swapped),
            "swap ignores its donors. If it needs none, take only the images.",
        )
        require(
            not close(swap(images.flip(0), donors).double(), swapped),
            "swap keeps nothing of the images. It must leave their subject where it is.",
        )
    if cue.can_measure:
        measured = repeated(
            lambda: cue.measure(images, masks), "It must depend only on the images."
        )
        require(
            close(cue.measure(images[1:2], masks[:1]).double(), measured[1:2], 1e-3),
            "An image measures differently in a batch than alone.",
        )
