"""`attribute`: one signature for every explainer."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.checks import check_seed
from xbottleneck.base.choices import Choice, make
from xbottleneck.base.errors import (
    DataError,
    MapWarning,
    NotApplicable,
    PluginError,
    UsageError,
    blaming,
    warn,
)
from xbottleneck.base.names import as_truth, key, quote, suggest
from xbottleneck.data.inputs import as_batch, as_item
from xbottleneck.data.pictures import as_picture, crop_box
from xbottleneck.saliency.baselines import as_baselines
from xbottleneck.saliency.gradients import batch_size
from xbottleneck.saliency.request import Explainer, Request, Shares
from xbottleneck.saliency.results import Attribution

MOST_ERROR = 0.05


def attribute(
    model: nn.Module,
    x: Any,
    method: str,
    *,
    target: Any = None,
    concept: str | None = None,
    baseline: Any = None,
    seed: int = 0,
    **options: Any,
) -> Attribution:
    """Saliency maps for any timm model or wrapped model, which is left as it was.

    Args:
        model: It needs no layer names.
        x: A preprocessed batch or single input, or one or more paths or PIL images.
        method: One of ``xb.available("explainers")``.
        target: A class's index or name, or one for each input. By default the predicted class.
        concept: Explain a concept's logit in place of a class's: ``"spotted"``, ``"colour=red"``,
            or ``"colour"`` for its predicted value.
        baseline: What an input is compared with: a number, ``"blur"``, an image or tensor, several
            of those, or a data set to draw 16 from. By default the mean colour, or for the SHAP
            methods eight flat colours.
        seed: For methods that draw at random.
        options: For the method, such as ``steps``.
    """
    explainer, seed = make("explainers", Choice(method, options)), check_seed(seed)
    with torch.inference_mode(False):
        if isinstance(x, Tensor):
            x = x[None] if x.ndim == 3 else x
            if x.ndim != 4 or not len(x):
                raise DataError(f"Maps need images, B×C×H×W; got a tensor of {tuple(x.shape)}.")
            items, shape = list(x), x.shape[1:]
        else:
            items, shape = list(map(as_item, x if isinstance(x, list | tuple) else [x])), None
        if concept is not None and "=" in concept and concept not in getattr(model, "concepts", ()):
            concept, target = concept.rsplit("=", 1)
        score = FrozenClassifier.copying(model, shape)
        if concept is not None:
            score.select_concept(concept)
        backbone = score.backbone
        batch = backbone.accept(as_batch(items, backbone)).detach()
        baselines = as_baselines(baseline, batch, backbone, seed)
        is_paired = baselines is not None and baselines.shape[1] == len(batch) > 1
        if is_paired and not getattr(explainer, "takes_many_baselines", False):
            assert baselines is not None
            baselines = baselines[0, :, None]
        targets = _targets(score, batch, target)
        maps, values, error = run_explainer(
            method, explainer, score, batch, targets, baselines, seed
        )
    return Attribution(
        method=method,
        maps=maps,
        values=values,
        completeness_error=error,
        target=targets,
        target_names=[score.names[at] if score.names else str(at) for at in targets.tolist()],
        images=[
            as_picture(backbone, one, not isinstance(i, Tensor))
            for one, i in zip(batch, items, strict=True)
        ],
        crop_boxes=[crop_box(backbone, item, batch) for item in items],
    )


def _targets(score: FrozenClassifier, x: Tensor, given: Any) -> Tensor:
    with torch.no_grad():
        scores = torch.cat([score(part) for part in x.split(2 * batch_size(x))])
    if not scores.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check the input.")
    if score.concept is not None and score.concept.is_yes_no:
        truth = (
            as_truth("yes" if given is None else str(given))
            if not hasattr(given, "tolist")
            else None
        )
        given = next((n for n in score.names if as_truth(n) == truth), given)
    if given is None:
        return scores.argmax(1)
    listed = given.tolist() if hasattr(given, "tolist") else given
    listed = listed if isinstance(listed, list | tuple | range) else [listed] * len(x)
    if len(listed) != len(x):
        raise UsageError(f"There are {len(listed)} targets for {len(x)} inputs.")
    places = {key(name): index for index, name in enumerate(score.names)}
    indices = [places.get(key(one)) if isinstance(one, str) else one for one in listed]
    for one, index in zip(listed, indices, strict=True):
        if not isinstance(index, int) or not 0 <= index < scores.shape[1]:
            raise UsageError(
                f"There is no target {quote(one)}; they run from 0 to {scores.shape[1] - 1:,}."
                f"{suggest(one, score.names) if isinstance(one, str) else ''}"
            )
    return torch.tensor(indices, device=x.device)


def run_explainer(
    name: str,
    explainer: Explainer,
    score: FrozenClassifier,
    x: Tensor,
    target: Tensor,
    baselines: Tensor | None,
    seed: int,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The maps; and, where the method has them, its values and their relative error."""
    answers: list[Any] = []
    seeds = [zlib.crc32(one.float().cpu().contiguous().numpy().data, seed) for one in x]
    for start in range(0, len(x), batch_size(x)):
        rows = slice(start, start + batch_size(x))
        own = None if baselines is None else baselines[rows]
        request = Request(score, x[rows].clone(), target[rows].clone(), own, seeds[rows])
        answers.append(_checked(name, _ask(name, explainer, request), x[rows].shape))
    if isinstance(answers[0], Tensor):
        return torch.cat(answers).detach().float().to(x.device), None, None
    values = torch.cat([answer.values for answer in answers]).detach().float()
    if answers[0].total is None:
        return values.sum(1), values, None
    total = torch.cat([answer.total for answer in answers]).detach().double()
    missed = (values.double().sum((1, 2, 3)) - total).abs()
    error = (missed / total.abs().clamp(min=1e-12)).float()
    if (error > MOST_ERROR).any():
        warn(
            f"The values of {quote(name)} do not sum to the change in the score: they miss by more "
            f"than 5% on {int((error > MOST_ERROR).sum())} of {len(x)} inputs, and by up to "
            f"{float(error.max()):.0%}. {answers[0].advice}",
            MapWarning,
        )
    return values.sum(1), values, error


def _ask(name: str, explainer: Explainer, request: Request) -> object:
    try:
        with torch.enable_grad(), blaming(f"The explainer {quote(name)}"):
            return explainer(request)
    except NotApplicable as reason:
        raise NotApplicable(f"{quote(name)} does not apply: {reason}.") from reason


def _checked(name: str, answer: object, shape: torch.Size) -> object:
    tensor = answer.values if isinstance(answer, Shares) else answer
    wanted = tuple(shape) if isinstance(answer, Shares) else (shape[0], *shape[2:])
    if not isinstance(tensor, Tensor) or tuple(tensor.shape) != wanted:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise PluginError(f"The explainer {quote(name)} must give a tensor of {wanted}; got {got}.")
    if not tensor.isfinite().all():
        raise PluginError(f"The explainer {quote(name)} gave NaN or infinite values.")
    return answer
