"""Taking one prediction apart."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.choices import ChoiceLike
from xbottleneck.base.errors import DataError
from xbottleneck.concepts import text
from xbottleneck.concepts.heads.base import Encoding
from xbottleneck.concepts.heatmaps import concept_grids
from xbottleneck.concepts.mimicry import as_classes
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.results import ConceptReading, Explanation
from xbottleneck.concepts.suggestions import next_question, smallest_change, value_moves
from xbottleneck.data.interventions import Intervention
from xbottleneck.evaluation.deferring import later
from xbottleneck.evaluation.explanations import Explanations
from xbottleneck.evaluation.inputs import Input, each_batch, listed, require_unchanged
from xbottleneck.labelling.checks import Checks

LOW_STEERABILITY = 0.8
# It prints as 0.00.
_NO_PUSH = 0.005
# If a head mixes its concepts, the search for a question grows with the square of this.
_MOST_SLOTS_SEARCHED = 2000
# From a picture, and a function that gives each concept's map.
_Build = Callable[[Image.Image | None, Callable[[int], Tensor | None]], Explanation]


class ExplainSettings(NamedTuple):
    """The options of `explain`. ``label`` is an index, or None for the likeliest."""

    maps: bool
    policy: ChoiceLike | None
    by: str
    label: int | None = None


@contextmanager
def _explaining(model: ConceptNetwork) -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), evaluating(model):
        yield


def _corrections(model: ConceptNetwork, intervene: Intervention | None, size: int) -> Tensor | None:
    corrections = model.corrections(intervene, size)
    return None if corrections is None else corrections.clone()


def explain_image(
    model: ConceptNetwork, image: Any, intervene: Intervention | None, wanted: ExplainSettings
) -> Explanation:
    with _explaining(model):
        one, x = Input.open(image, model.backbone)
        corrections = _corrections(model, intervene, 1)
        if wanted.maps and model.concepts:
            features, grids = concept_grids(model, x, corrections)
        else:
            features, grids = model.embed(x), None
        size = None if grids is None else (x.shape[2], x.shape[3])
        notes = _notes(model, lacks_maps=wanted.maps and x.ndim == 4 and grids is None)
        build = _analyse(
            model, one, features, corrections, wanted, size, notes, _originals(model, x)[0]
        )
    return build(one.picture(x), lambda row: None if grids is None else grids[row])


def explain_images(
    model: ConceptNetwork,
    images: Any,
    intervene: Intervention | None,
    wanted: ExplainSettings,
    batch_size: int,
    progress: bool,
) -> Explanations[Explanation]:
    names, sources = listed(images, progress)

    def explain(rows: Tensor, inputs: list[Input], x: Tensor) -> list[Callable[[], Explanation]]:
        needs_maps = wanted.maps and bool(model.concepts) and x.ndim == 4
        has_maps = needs_maps and model.backbone.tap(x) is not None
        size = (x.shape[2], x.shape[3]) if has_maps else None
        notes, makers = _notes(model, lacks_maps=needs_maps and not has_maps), list[Any]()
        each = zip(
            rows.tolist(), inputs, model.embed(x).split(1), _originals(model, x), strict=True
        )
        for row, one, features, original in each:
            given = None if every is None else every[row, None]
            build = _analyse(model, one, features, given, wanted, size, notes, original)
            makers.append(functools.partial(_deferred, model, one, given, build, has_maps))
        return makers

    with _explaining(model):
        every = _corrections(model, intervene, len(sources))
        makers = each_batch(explain, sources, model.backbone, batch_size, progress)
    return Explanations(names, makers, text.table_row, text.shared_remarks(makers[0]()))


def _originals(model: ConceptNetwork, x: Tensor) -> list[Any]:
    return list(as_classes(model.backbone.logits(x))) if model.mimic else [None] * len(x)


def _deferred(
    model: ConceptNetwork, one: Input, corrections: Tensor | None, build: _Build, has_maps: bool
) -> Explanation:
    @functools.cache
    def grids() -> Any:
        with _explaining(model):
            features, found = concept_grids(model, one.reopen(), corrections)
            require_unchanged(model.classify(features)[0], explanation_logits)
        return found

    explanation = build(
        later(one.picture), lambda row: later(lambda: grids()[row]) if has_maps else None
    )
    # Not the explanation itself, whose pixels a cycle would keep until the next collection.
    explanation_logits = explanation.uncorrected_logits
    return explanation


def _analyse(
    model: ConceptNetwork,
    one: Input,
    features: Tensor,
    corrections: Tensor | None,
    wanted: ExplainSettings,
    size: tuple[int, int] | None,
    notes: list[str],
    original: Tensor | None,
) -> _Build:
    """All but the pixels, from one input's 1×D embedding. What it returns holds few numbers."""
    layout, encoding = model.head.layout, model.encode(features)
    own, final = model.finish(encoding), model.finish(encoding, corrections)
    if not final.logits.isfinite().all():
        raise DataError(f"The model's output for {one.name} is NaN or infinite. Check the input.")
    target = int(final.logits.argmax()) if wanted.label is None else wanted.label
    terms, bias, residual = contributions(model, encoding, corrections, target)
    so_far = torch.full_like(own.concepts, torch.nan) if corrections is None else corrections
    corrected = (layout.total((~so_far.isnan()).float())[0] > 0).tolist()
    question = counterfactual = None
    is_searched = wanted.policy is not None and len(model.concepts.slots) <= _MOST_SLOTS_SEARCHED
    if model.concepts and (terms is not None or is_searched):
        moves = value_moves(model.head, encoding, so_far.float())[0]
    if model.concepts and wanted.policy is not None and is_searched:
        question = next_question(model, encoding, so_far.float(), moves, wanted.policy, wanted.by)
        counterfactual = smallest_change(model, encoding, so_far.float(), moves, target)
    own_logits, logits = (result.logits[0].float().cpu() for result in (own, final))
    own_grid, grid = (layout.grid(result.concepts)[0].float().cpu() for result in (own, final))
    concepts, classes, validation = model.concepts, model.classes, model.validation
    many_labels, pushing = model.many_labels, grid.argmax(1).tolist()
    if terms:
        pushing = _pushing_values(
            grid, torch.tensor(terms), moves[..., target].cpu(), layout.real.cpu()
        )
    seen = [] if model.finder is None else model.finder.is_seen(features)[0].tolist()
    places = {
        name: pair
        for pair in zip(model.places, seen, strict=True)
        for name in model.places[pair[0]]
    }
    counts, checks = validation.get("concept_counts", {}), checks_of(model)

    def build(image: Image.Image | None, heat: Callable[[int], Tensor | None]) -> Explanation:
        readings = [
            ConceptReading(
                name=concept.name,
                value=concept.choices[int(grid[row].argmax())],
                probabilities=dict(zip(concept.choices, grid[row].tolist(), strict=False)),
                contribution=None if terms is None else terms[row],
                corrected=corrected[row],
                predicted_value=concept.choices[int(own_grid[row].argmax())],
                validation_accuracy=validation.get("concept_accuracy", {}).get(concept.name),
                grid=heat(row),
                size=size,
                pushing_value=[*concept.choices, None][pushing[row]],
                validation_size=counts.get(concept.name, [None])[0],
                validation_majority=counts.get(concept.name, [None])[-1],
                place=places.get(concept.name, (None, True))[0],
                seen=places.get(concept.name, (None, True))[1],
                check=checks.get(concept.name),
            )
            for row, concept in enumerate(concepts)
        ]
        return Explanation(
            prediction=target,
            classes=list(classes),
            logits=logits,
            concepts=readings,
            bias=bias,
            residual=residual,
            uncorrected_logits=own_logits,
            validation_accuracy=validation.get("accuracy"),
            image=image,
            crop_box=one.crop_box,
            setup=model.setup_for(isinstance(one.source, Tensor)),
            notes=list(notes),
            next_question=question,
            counterfactual=counterfactual,
            many_labels=many_labels,
            validation_f1=validation.get("label_f1", {}).get(classes[target]),
            original_logits=original,
        )

    return build


def _pushing_values(chances: Tensor, terms: Tensor, moves: Tensor, real: Tensor) -> list[int]:
    """For each concept, the index of the value that its term comes from, or -1.

    Args:
        chances: n×v probabilities.
        terms: n, as they stand, and
        moves: n×v: how each value would change them.
    """
    pushes = ((terms[:, None] + moves) * terms.sign()[:, None]).masked_fill(~real, -torch.inf)
    likeliest = chances.argmax(1)
    own = pushes.gather(1, likeliest[:, None])[:, 0]
    is_enough = (own >= terms.abs() / 4) | ((own >= 0) & (terms.abs() < _NO_PUSH))
    most, best = (chances.clamp(min=1e-30) * pushes).max(1)
    return likeliest.where(is_enough, best.where(most > 0, -1)).tolist()


def contributions(
    model: ConceptNetwork, encoding: Encoding, corrections: Tensor | None, target: int
) -> tuple[list[float] | None, float | None, float | None]:
    """Each concept's term in a class's logit, the bias, and the term that no concept owns."""
    head = model.head
    if type(head.predictor) is not nn.Linear:
        return None, None, None
    products = head.code(encoding, corrections)[0].cpu().double()
    products = products * head.predictor.weight[target].cpu().double()
    k = len(model.concepts.slots)
    slots = products[: k * head.slot_width].view(k, head.slot_width).sum(1)
    terms = slots.new_zeros(len(model.concepts)).index_add(0, head.layout.owner.cpu(), slots)
    bias = 0.0 if head.predictor.bias is None else float(head.predictor.bias[target])
    return terms.tolist(), bias, float(products[k * head.slot_width :].sum())


def checks_of(model: ConceptNetwork) -> Checks:
    saved = model.validation.get("checks", {})
    return Checks.from_dict(
        {n: saved.get(n, {}) for n in model.validation.get("model_labelled", ())}
    )


def _notes(model: ConceptNetwork, lacks_maps: bool) -> list[str]:
    notes = []
    if not model.concepts:
        return ["This is a plain classifier, so it has no concepts to show."]
    if checks := checks_of(model):
        notes.append(
            f"{len(checks)} of the concepts were learnt from model-labelled data. "
            f"{checks.summary()}"
        )
    if "agreement" in model.validation:
        agreement, left = model.validation["agreement"], model.validation.get("unexplained", 1)
        notes.append(
            f"This model mimics your classifier, and agrees with it on {agreement:.0%} "
            f"of the validation split. Its concepts' values leave {left:.0%} "
            "of the variance in your classifier's logits unexplained."
        )
    if untaught := model.validation.get("untaught"):
        names = "any concept" if len(untaught) == len(model.concepts) else ", ".join(untaught)
        notes.append(f"Training taught nothing about {names}, so those values mean nothing.")
    if (steered := model.validation.get("steerability", 1)) < LOW_STEERABILITY:
        outcome = (
            f"another input's concepts, {steered:.0%} of the labels that differ followed them on"
            if model.many_labels
            else f"another class's concepts, the model named that class on {steered:.0%} of"
        )
        notes.append(f"Corrections may not decide: told {outcome} the validation split.")
    if type(model.head.predictor) is not nn.Linear:
        notes.append("The class predictor is not linear, so the logit has no exact contributions.")
    if lacks_maps:
        notes.append("The model has no spatial features at this input size, so there are no maps.")
    return notes
