"""Explaining a prediction by its concepts, and suggesting what to check or correct next."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.base.registry import ChoiceLike
from xbottleneck.concepts.heads import Encoding, is_corrected, one_hot_slots
from xbottleneck.concepts.heatmaps import concept_grids
from xbottleneck.concepts.inquiry import Inquiry, Questions, logits_under, policy_named, value_moves
from xbottleneck.concepts.network import ConceptNetwork, as_classes
from xbottleneck.concepts.places import place_indices
from xbottleneck.concepts.propagation import Propagation, propagated
from xbottleneck.concepts.reading import MOVED, ConceptReading, is_weak
from xbottleneck.concepts.results import Counterfactual, Explanation, shared_remarks, table_row
from xbottleneck.data.interventions import Intervention
from xbottleneck.evaluation.explanations import (
    Explanations,
    Input,
    each_batch,
    later,
    listed,
    require_unchanged,
)
from xbottleneck.models.probing import evaluating
from xbottleneck.saliency.request import Request, enlarged_grid

_RIVALS_TRIED, _SIZES_TRIED = 3, 32
# A question is worth asking only if some answer to it could move a probability by this much.
_LEAST_CHANGE = 0.01
LOW_STEERABILITY = 0.8
_TIE_BREAK = 1e-6
# If a head mixes its concepts, the search for a question grows with the square of this.
_MOST_SLOTS_SEARCHED = 2000
# Builds an explanation from its picture, and a function that gives each concept's map.
_Build = Callable[[Image.Image | None, Callable[[int], Tensor | None]], Explanation]


def next_question(
    model: ConceptNetwork,
    encoding: Encoding,
    corrections: Tensor,
    moves: Tensor,
    policy: ChoiceLike,
    by: str,
    propagation: Propagation | None,
) -> str | None:
    """The question that the policy asks, if any matters. ``moves`` comes from `value_moves`."""
    choose, questions, task = policy_named(policy), Questions.of(model.concepts, by), model.task
    now = task.by_decision(model.finish(encoding, corrections, propagation).logits.float()[0])
    moves = task.by_decision(moves.masked_fill(~_has_gaps(model, corrections)[:, None, None], 0))
    best = now.argmax(1, keepdim=True)
    leads = now - now.gather(1, best)
    gains = moves - moves.gather(3, best.expand(*moves.shape[:3], 1))
    # The most and the least that each question could add to each option's lead over the answer.
    ends = (leads + questions.total(one[None])[0] for one in gains.aminmax(dim=1))
    reach = torch.stack([(end.sigmoid() - leads.sigmoid()).abs().amax((1, 2)) for end in ends])
    is_open = (reach.amax(0) >= _LEAST_CHANGE)[None]
    if not is_open.any():
        return None
    generator = torch.Generator().manual_seed(0)
    inquiry = Inquiry(
        model.head, encoding, questions, is_open, corrections, generator, None, task, propagation
    )
    return questions.names[int(choose(inquiry))]


def _has_gaps(model: ConceptNetwork, corrections: Tensor) -> Tensor:
    """n: whether one input's corrections leave any slot of each concept open."""
    return model.head.layout.total(corrections.isnan().float())[0] > 0


def smallest_change(
    model: ConceptNetwork,
    encoding: Encoding,
    corrections: Tensor,
    moves: Tensor,
    target: int,
    propagation: Propagation | None,
) -> Counterfactual | None:
    """The fewest further concepts to set so that the class changes. Corrected ones are left alone.

    For a multi-label model, the label ``target`` must change.

    Each concept's values are tried alone, and then the strongest are tried together. With a linear
    class layer and no propagation their effects add, so no smaller set exists. Otherwise the result
    is verified to change the class, but may not be the smallest.
    """
    head, layout, task = model.head, model.head.layout, model.task
    decision = task.decision_about(target)
    names = task.options(model.classes)[decision]

    def logits(given: Tensor) -> Tensor:
        rows = given.new_zeros(len(given), dtype=torch.long)
        return task.by_decision(logits_under(head, encoding, rows, given, propagation))[:, decision]

    def setting(chosen: Tensor, values: Tensor) -> Tensor:
        """R×k corrections, for R×n chosen concepts and their value indices."""
        return one_hot_slots(layout, values).where(chosen[:, layout.owner], corrections)

    is_free = ~is_corrected(layout, corrections)[0]
    if not is_free.any():
        return None
    now, n, moves = logits(corrections)[0], len(is_free), task.by_decision(moves)[:, :, decision]
    predicted, is_shut = int(now.argmax()), ~(layout.real & is_free[:, None])
    gains = (moves - moves[..., predicted, None]).masked_fill(is_shut[..., None], -torch.inf)
    best, best_value = gains.max(1)
    ranked, order = best.sort(dim=0, descending=True, stable=True)
    lead = now - now[predicted] + ranked.clamp(min=0).cumsum(0)
    needed = (lead <= 0).sum(0)
    # Among rivals that need equally many, the one that then leads by most comes first.
    cost = needed - lead.gather(0, needed.clamp(max=n - 1)[None])[0].sigmoid()
    cost[predicted] = torch.inf

    found: list[Counterfactual] = []
    for rival in cost.argsort()[: min(_RIVALS_TRIED, len(now) - 1)].tolist():
        useful = int((best[:, rival] > 0).sum())
        sizes = {*range(_SIZES_TRIED), int(needed[rival]), useful - 1}
        if not useful:
            continue
        steps = torch.tensor(sorted(size for size in sizes if size < useful), device=now.device)
        chosen, values = order[:, rival].argsort() <= steps[:, None], best_value[:, rival]
        after = logits(setting(chosen, values.expand_as(chosen))).softmax(1)
        for step in (after.argmax(1) != predicted).nonzero().flatten()[:1].tolist():
            indices = order[: int(steps[step]) + 1, rival].tolist()
            index = int(after[step].argmax())
            given = {model.concepts[i].name: model.concepts[i].choices[values[i]] for i in indices}
            probability = float(after[step, index])
            found.append(Counterfactual(given, index, names[index], probability))
    return min(found, key=lambda one: len(one.corrections), default=None)


class ExplainSettings(NamedTuple):
    """The options of `explain`. ``label`` and ``rival`` are indices, or None for the likeliest."""

    maps: bool
    policy: ChoiceLike | None
    by: str
    label: int | None = None
    rival: int | None = None
    propagation: Propagation | None = None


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
            features, grids = concept_grids(model, x, corrections, wanted.propagation)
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
            makers.append(functools.partial(_deferred, model, one, given, wanted, build, has_maps))
        return makers

    with _explaining(model):
        every = _corrections(model, intervene, len(sources))
        makers = each_batch(explain, sources, model.backbone, batch_size, progress)
    return Explanations(names, makers, table_row, shared_remarks(makers[0]()))


def _originals(model: ConceptNetwork, x: Tensor) -> list[Any]:
    return list(as_classes(model.backbone.logits(x))) if model.mimic else [None] * len(x)


def _deferred(
    model: ConceptNetwork,
    one: Input,
    corrections: Tensor | None,
    wanted: ExplainSettings,
    build: _Build,
    has_maps: bool,
) -> Explanation:
    @functools.cache
    def grids() -> Any:
        with _explaining(model):
            features, found = concept_grids(model, one.reopen(), corrections, wanted.propagation)
            require_unchanged(model.classify(features)[0], explanation_logits)
        return found

    explanation = build(
        later(one.picture), lambda row: later(lambda: grids()[row]) if has_maps else None
    )
    # `grids` must not refer to the explanation, or a reference cycle would keep its pixels alive.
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
    """Compute all but the pixels from one input's 1×D embedding.

    The result is a function that builds the explanation. It takes far less memory than the
    explanation does, which matters for a large folder.
    """
    layout, encoding = model.head.layout, model.encode(features)
    propagation = wanted.propagation
    own, updated = model.finish(encoding), propagated(encoding, corrections, propagation)
    final = model.finish(updated, corrections)
    if not final.logits.isfinite().all():
        raise DataError(f"The model's output for {one.name} is NaN or infinite. Check the input.")
    target = int(final.logits.argmax()) if wanted.label is None else wanted.label
    terms, bias, residual = contributions(model, updated, corrections, target)
    given = torch.full_like(own.concepts, torch.nan).float() if corrections is None else corrections
    corrected = is_corrected(layout, given)[0].tolist()
    question = counterfactual = None
    policy = wanted.policy if 0 < len(model.concepts.slots) <= _MOST_SLOTS_SEARCHED else None
    if model.concepts:
        moves = value_moves(model.head, encoding, given, propagation)[0]
    if policy is not None:
        question = next_question(model, encoding, given, moves, policy, wanted.by, propagation)
        counterfactual = smallest_change(model, encoding, given, moves, target, propagation)
    own_logits, logits = (result.logits[0].float().cpu() for result in (own, final))
    own_grid, grid = (layout.grid(result.concepts)[0].float().cpu() for result in (own, final))
    rival = model.task.rival(logits, target, wanted.rival)
    # A corrected concept has no other likely value, so the model's own belief breaks the tie.
    ranks = (grid + _TIE_BREAK * own_grid).masked_fill(~layout.real.cpu(), -1)
    others = ranks.scatter(1, grid.argmax(1, keepdim=True), -1).argmax(1)
    effects = []
    if model.concepts:
        changes = moves.cpu()[torch.arange(len(others)), others]
        effects = (-changes @ model.task.margin_weights(logits, target, rival)).tolist()
    moved = ((grid - own_grid).abs().amax(1) >= MOVED) | (grid.argmax(1) != own_grid.argmax(1))
    seen = [] if model.finder is None else model.finder.is_seen(features)[0].tolist()
    concepts, classes, task = model.concepts, model.classes, model.task
    validation, checks = model.validation, model.checks

    def build(image: Image.Image | None, heat: Callable[[int], Tensor | None]) -> Explanation:
        readings, place_of = [], place_indices(model.places, concepts)
        for row, concept in enumerate(concepts):
            name, choices, place = concept.name, concept.choices, place_of[row]
            count, majority = validation.get("concept_counts", {}).get(name, (None, None))
            reading = ConceptReading(
                name=name,
                value=choices[int(grid[row].argmax())],
                probabilities=dict(zip(choices, grid[row].tolist(), strict=False)),
                contribution=None if terms is None else terms[row],
                corrected=corrected[row],
                predicted_value=choices[int(own_grid[row].argmax())],
                validation_accuracy=validation.get("concept_accuracy", {}).get(name),
                grid=heat(row),
                size=size,
                effect=effects[row],
                alternative=choices[int(others[row])],
                inferred=bool(moved[row]) and not corrected[row],
                weak=is_weak(validation, checks, name),
                validation_size=count,
                validation_majority=majority,
                follows=list(model.validation.get("follows", {}).get(name, ())),
                place=[*model.places, None][place],
                seen=place < 0 or seen[place],
                check=checks.get(name),
            )
            readings.append(reading)
        return Explanation(
            prediction=target,
            rival=rival,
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
            task=task,
            validation_f1=validation.get("label_f1", {}).get(classes[target]),
            original_logits=original,
        )

    return build


def contributions(
    model: ConceptNetwork, encoding: Encoding, corrections: Tensor | None, target: int
) -> tuple[list[float] | None, float | None, float | None]:
    """Each concept's term in a class's logit, the bias, and the residual outside all concepts."""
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


def _notes(model: ConceptNetwork, lacks_maps: bool) -> list[str]:
    notes = []
    if not model.concepts:
        return ["This is a plain classifier, so it has no concepts to show."]
    if checks := model.checks:
        notes.append(
            f"{len(checks)} of the concepts were learned from model-labelled data. "
            f"{checks.summary()}"
        )
    if "agreement" in model.validation:
        agreement, left = model.validation["agreement"], model.validation.get("unexplained", 1)
        notes.append(
            f"This model mimics your classifier, and agrees with it on {agreement:.0%} "
            f"of the validation split. Its concepts' values leave {left:.0%} "
            "of the variance in your classifier's scores unexplained."
        )
    if untaught := model.validation.get("untaught"):
        names = "any concept" if len(untaught) == len(model.concepts) else ", ".join(untaught)
        notes.append(f"Training taught nothing about {names}, so those values mean nothing.")
    if (steered := model.validation.get("steerability", 1)) < LOW_STEERABILITY:
        outcome = (
            f"another input's concepts, {steered:.0%} of the differing labels followed them on"
            if model.many_labels
            else f"another class's concepts, the model predicted that class on {steered:.0%} of"
        )
        notes.append(f"Corrections may not decide: given {outcome} the validation split.")
    if type(model.head.predictor) is not nn.Linear:
        notes.append(
            "The class predictor is not linear, so the class's score has no exact contributions."
        )
    if lacks_maps:
        notes.append("The model has no spatial features at this input size, so there are no maps.")
    return notes


def concept_map(request: Request) -> Tensor:
    """A concept model's own maps, weighted by each concept's contribution."""
    model = request.score.wrapped
    if not (isinstance(model, ConceptNetwork) and model.concepts):
        raise NotApplicable("the model has no concepts")
    if request.concept is not None:
        raise NotApplicable("it explains a class; a concept's own map is in model.explain")
    maps = []
    for x, target in zip(request.x.split(1), request.target.tolist(), strict=True):
        with torch.no_grad():
            features, grids = concept_grids(model, x)
            encoding = model.encode(features)
            terms = contributions(model, encoding, None, target)[0]
            if terms is not None and request.rival is not None:
                against = contributions(model, encoding, None, request.rival)[0] or []
                terms = [own - other for own, other in zip(terms, against, strict=True)]
        if grids is None or terms is None:
            raise NotApplicable("it needs a spatial map and a linear class layer")
        maps.append((grids * torch.tensor(terms)[:, None, None]).sum(0, keepdim=True))
    return enlarged_grid(torch.cat(maps), request.x)
