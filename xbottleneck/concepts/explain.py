"""Taking one prediction apart."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.choices import ChoiceLike
from xbottleneck.base.errors import DataError
from xbottleneck.concepts.explanation import Explanation
from xbottleneck.concepts.heads.base import Encoding
from xbottleneck.concepts.heatmaps import evidence_grids
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.results import ConceptReading
from xbottleneck.concepts.suggestions import next_question, smallest_change
from xbottleneck.data.inputs import as_item, as_tensor
from xbottleneck.data.interventions import Intervention
from xbottleneck.data.pictures import as_picture, crop_box, one_input

LOW_STEERABILITY = 0.8
# The searches for a question and for a correction grow with the square of this.
_MOST_SLOTS_SEARCHED = 2000


def explain_image(
    model: ConceptNetwork,
    image: Any,
    intervene: Intervention | None,
    maps: bool,
    policy: ChoiceLike | None,
    by: str,
) -> Explanation:
    backbone, layout = model.backbone, model.head.layout
    item = as_item(image)
    with torch.inference_mode(False), torch.no_grad(), evaluating(model):
        corrections = model.corrections(intervene, 1)
        corrections = None if corrections is None else corrections.clone()
        x = one_input(as_tensor(item, backbone.preprocessing), backbone.input_shape)
        x = backbone.accept(x.to(backbone.device)).clone()
        if maps and model.concepts:
            features, grids = evidence_grids(
                backbone, x, lambda f: concept_scores(model, f, corrections)
            )
        else:
            features, grids = backbone(x), None
        encoding = model.encode(features)
        own, final = model.finish(encoding), model.finish(encoding, corrections)
        if not final.logits.isfinite().all():
            raise DataError(
                "The model's output for this input is NaN or infinite. Check the input."
            )
        predicted = int(final.logits.argmax())
        terms, bias, residual = contributions(model, encoding, corrections, predicted)
        own_grid, grid = layout.grid(own.concepts)[0], layout.grid(final.concepts)[0]
        given = torch.zeros_like(own.concepts) if corrections is None else ~corrections.isnan()
        corrected = (layout.total(given.float())[0] > 0).tolist()
        question = counterfactual = None
        if policy is not None and 0 < len(model.concepts.slots) <= _MOST_SLOTS_SEARCHED:
            so_far = (
                torch.full_like(own.concepts, torch.nan) if corrections is None else corrections
            )
            question = next_question(model, encoding, so_far.float(), policy, by)
            counterfactual = smallest_change(model, encoding, so_far.float())

    accuracies = model.validation.get("concept_accuracy", {})
    readings = [
        ConceptReading(
            name=concept.name,
            value=concept.choices[int(grid[row].argmax())],
            probabilities=dict(zip(concept.choices, grid[row].tolist(), strict=False)),
            contribution=None if terms is None else terms[row],
            corrected=corrected[row],
            predicted_value=concept.choices[int(own_grid[row].argmax())],
            validation_accuracy=accuracies.get(concept.name),
            grid=None if grids is None else grids[row],
            size=None if grids is None else (x.shape[2], x.shape[3]),
        )
        for row, concept in enumerate(model.concepts)
    ]
    return Explanation(
        prediction=predicted,
        classes=list(model.classes),
        logits=final.logits[0].float().cpu(),
        concepts=readings,
        bias=bias,
        residual=residual,
        uncorrected_logits=own.logits[0].float().cpu(),
        validation_accuracy=model.validation.get("accuracy"),
        image=as_picture(backbone, x[0], from_pixels=isinstance(item, Image.Image)),
        crop_box=crop_box(backbone, item, x),
        notes=_notes(model, terms is not None, grids is not None or x.ndim != 4 or not maps),
        next_question=question,
        counterfactual=counterfactual,
    )


def concept_scores(model: ConceptNetwork, features: Tensor, corrections: Tensor | None) -> Tensor:
    """For each concept, the logit of the value shown, less the mean logit of its other values."""
    layout, logits = model.head.layout, model.encode(features).logits
    shown = layout.grid(layout.harden(layout.correct(logits, corrections)))[0].detach()
    others = layout.real * (1 - shown)
    return ((shown - others / others.sum(1, keepdim=True)) * layout.log_grid(logits)[0]).sum(1)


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


def _notes(model: ConceptNetwork, has_terms: bool, has_maps: bool) -> list[str]:
    notes = []
    if not model.concepts:
        return ["This is a plain classifier, so it has no concepts to show."]
    if untaught := model.validation.get("untaught"):
        names = "any concept" if len(untaught) == len(model.concepts) else ", ".join(untaught)
        notes.append(f"Training taught nothing about {names}, so those values mean nothing.")
    if (steered := model.validation.get("steerability", 1)) < LOW_STEERABILITY:
        notes.append(
            f"Corrections may not decide: told another class's concepts, the model named that "
            f"class on {steered:.0%} of the validation split."
        )
    if not has_terms:
        notes.append("The class predictor is not linear, so the logit has no exact contributions.")
    if not has_maps:
        notes.append("The model has no spatial features at this input size, so there are no maps.")
    return notes
