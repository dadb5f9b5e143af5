"""Taking one prediction apart."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from xbottleneck.backbone.adapter import evaluating, shape_text
from xbottleneck.bottlenecks.heatmaps import evidence_grids
from xbottleneck.concepts.corrections import Intervention
from xbottleneck.data.inputs import as_item, as_tensor
from xbottleneck.errors import DataError
from xbottleneck.protocols import Encoding
from xbottleneck.results import ConceptReading, Explanation

if TYPE_CHECKING:
    from xbottleneck.bottlenecks.model import ConceptModel


def explain_image(
    model: "ConceptModel", image: Any, intervene: Intervention | None, maps: bool
) -> Explanation:
    backbone, layout = model.backbone, model.head.layout
    item = as_item(image)
    with torch.inference_mode(False), torch.no_grad(), evaluating(model):
        corrections = model.corrections(intervene, 1)
        corrections = None if corrections is None else corrections.clone()
        x = _one_input(as_tensor(item, backbone.preprocessing), backbone.input_shape)
        x = backbone.accept(x.to(backbone.device)).clone()
        if maps and model.concepts:
            features, grids = evidence_grids(backbone, x, lambda f: _scores(model, f, corrections))
        else:
            features, grids = backbone(x), None
        encoding = model.encode(features)
        own, final = model.finish(encoding), model.finish(encoding, corrections)
        if not final.logits.isfinite().all():
            raise DataError(
                "The model's output for this input is NaN or infinite. Check the input."
            )
        predicted = int(final.logits.argmax())
        terms, bias, residual = _contributions(model, encoding, corrections, predicted)
        own_grid, grid = layout.grid(own.concepts)[0], layout.grid(final.concepts)[0]
        given = torch.zeros_like(own.concepts) if corrections is None else ~corrections.isnan()
        corrected = (layout.total(given.float())[0] > 0).tolist()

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
        image=_picture(model, x[0], from_pixels=isinstance(item, Image.Image)),
        crop_box=_crop_box(model, item, x),
        notes=_notes(model, terms is not None, grids is not None or x.ndim != 4 or not maps),
    )


def _one_input(x: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None or x.ndim != len(shape) + 1:
        return x[None]
    if len(x) != 1:
        raise DataError(
            f"explain takes one input, but this tensor has shape {shape_text(x.shape)}. "
            "Pass x[0], or use model.predict for a batch."
        )
    return x


def _scores(model: "ConceptModel", features: Tensor, corrections: Tensor | None) -> Tensor:
    """For each concept, the logit of the value shown, less the mean logit of its other values."""
    layout, logits = model.head.layout, model.encode(features).logits
    shown = layout.grid(layout.harden(layout.correct(logits, corrections)))[0].detach()
    others = layout.real * (1 - shown)
    return ((shown - others / others.sum(1, keepdim=True)) * layout.log_grid(logits)[0]).sum(1)


def _contributions(
    model: "ConceptModel", encoding: Encoding, corrections: Tensor | None, target: int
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


def _picture(model: "ConceptModel", x: Tensor, from_pixels: bool) -> Image.Image | None:
    if x.ndim != 3:
        return None
    preprocessing = model.backbone.preprocessing
    pixels = preprocessing.restore(x) if len(x) == len(preprocessing.mean) else x.float().cpu()
    if not (from_pixels or model.backbone.is_timm) or pixels.min() < -0.01 or pixels.max() > 1.01:
        # Not normalised with our statistics, so show it at full contrast.
        pixels = (x.float().cpu() - float(x.min())) / max(float(x.max() - x.min()), 1e-12)
    pixels = pixels if len(pixels) == 3 else pixels.mean(0, keepdim=True).expand(3, -1, -1)
    array = np.rint(pixels.clamp(0, 1).permute(1, 2, 0).numpy() * 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(array))


def _crop_box(
    model: "ConceptModel", item: Image.Image | Tensor, x: Tensor
) -> tuple[float, float, float, float] | None:
    if isinstance(item, Image.Image):
        return model.backbone.preprocessing.crop_box(item.size)
    return (0.0, 0.0, float(x.shape[3]), float(x.shape[2])) if x.ndim == 4 else None


def _notes(model: "ConceptModel", has_terms: bool, has_maps: bool) -> list[str]:
    notes = []
    if not model.concepts:
        return ["This is a plain classifier, so it has no concepts to show."]
    if untaught := model.validation.get("untaught"):
        names = "any concept" if len(untaught) == len(model.concepts) else ", ".join(untaught)
        notes.append(f"Training taught nothing about {names}, so those values mean nothing.")
    if not has_terms:
        notes.append("The class predictor is not linear, so the logit has no exact contributions.")
    if not has_maps:
        notes.append("The model has no spatial features at this input size, so there are no maps.")
    return notes
