"""`attribute`: one signature for every explainer."""

import itertools
import os
import zlib
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, choose_device, device_of
from xbottleneck.base.errors import (
    DataError,
    MapWarning,
    NotApplicable,
    PluginError,
    UsageError,
    blaming,
    check_seed,
    warn,
)
from xbottleneck.base.registry import Choice, make
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import as_truth, key, quote, shape_text, suggest
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import blurred
from xbottleneck.data.images import list_images
from xbottleneck.data.inputs import as_batch, as_item, as_tensor, crop_box
from xbottleneck.data.pictures import as_picture
from xbottleneck.models import Backbone
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.saliency.request import (
    CheckedMaps,
    ConceptValues,
    Explainer,
    Margin,
    Request,
    Shares,
    at_once,
    in_batches,
    is_rounded,
    selected_concept,
)
from xbottleneck.saliency.results import Attribution, Maps

_FROM_DATA = 16

_ROUNDING = "Rounding may be the cause: try the model in float32, without autocast."


def as_baselines(given: Any, x: Tensor, backbone: Backbone, seed: int) -> Tensor | None:
    """The baselines as B×R×C×H×W. Several baselines are shared by every input, as a view."""
    if given is None:
        return None
    if isinstance(given, Real):
        given = torch.full(x.shape[1:], float(given))
    elif isinstance(given, str) and given == "blur":
        return blurred(x)[:, None]
    elif isinstance(given, Data):
        rows = given.rows("train" if "train" in given.splits else "all")
        given = given.read_by(backbone).inputs.batch(
            sample(rows, _FROM_DATA, seed).tolist(), backbone.preprocessing
        )
    tensor = as_batch(given, backbone).detach().to(x)
    tensor = tensor.clone() if tensor.is_inference() else tensor
    if tensor.shape[-3:] != x.shape[1:] or tensor.ndim > 4 or not tensor.numel():
        raise DataError(
            f"The baseline is {shape_text(tensor.shape)}, but each input is "
            f"{shape_text(x.shape[1:])}. Give one of that shape, or a stack of them."
        )
    if not tensor.isfinite().all():
        raise DataError("There is a NaN or an infinity in the baseline.")
    return tensor.expand(len(x), *tensor.shape[-4:-3] or (1,), -1, -1, -1)


def choose_targets(
    score: FrozenClassifier, x: Tensor, target: Any, rival: Any
) -> tuple[Tensor, Tensor | None]:
    """The B targets and the B rivals, if any. A default target is the best non-rival class."""
    scores = in_batches(score, x)
    if not scores.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check the input.")
    rivals = None if rival is None else _indices("rival", rival, score, scores)
    if rivals is not None:
        scores = scores.scatter(1, rivals[:, None], -torch.inf)
    elif target is None and _is_yes_no(score):
        target = "yes"
    targets = scores.argmax(1) if target is None else _indices("target", target, score, scores)
    if rivals is not None and (targets == rivals).any():
        (name,) = names_of(score, rivals[targets == rivals][:1])
        raise UsageError(f"{quote(name)} is both the target and the rival. They must differ.")
    return targets, rivals


def _is_yes_no(score: FrozenClassifier) -> bool:
    concept = selected_concept(score)
    return concept is not None and concept.is_yes_no


def names_of(score: FrozenClassifier, indices: Tensor) -> list[str]:
    return [score.names[at] if score.names else str(at) for at in indices.tolist()]


def _indices(role: str, given: Any, score: FrozenClassifier, scores: Tensor) -> Tensor:
    size, count = scores.shape
    if _is_yes_no(score) and not hasattr(given, "tolist"):
        given = next((n for n in score.names if as_truth(n) == as_truth(str(given))), given)
    listed = given.tolist() if hasattr(given, "tolist") else given
    listed = listed if isinstance(listed, list | tuple | range) else [listed] * size
    if len(listed) != size:
        raise UsageError(f"There are {len(listed)} {role}s for {size} inputs.")
    places = {key(name): index for index, name in enumerate(score.names)}
    indices = [places.get(key(one)) if isinstance(one, str) else one for one in listed]
    for one, index in zip(listed, indices, strict=True):
        if not isinstance(index, int) or not 0 <= index < count:
            raise UsageError(
                f"There is no {role} {quote(one)}; they run from 0 to {count - 1:,}."
                f"{suggest(one, score.names) if isinstance(one, str) else ''}"
            )
    return torch.tensor(indices, dtype=torch.long, device=scores.device)


def attribute(
    model: nn.Module,
    x: Any,
    method: str,
    *,
    target: Any = None,
    rival: Any = None,
    concept: str | None = None,
    baseline: Any = None,
    seed: int = 0,
    device: DeviceLike = "auto",
    **options: Any,
) -> Attribution:
    """Compute saliency maps for any classifier or wrapped model. The model is not changed.

    Args:
        model: The model to explain. No layer names are needed.
        x: A preprocessed batch or single input, one or more paths or PIL images, or a folder.
        method: One of ``xb.available("explainers")``.
        target: A class's index or name, or one for each input. By default the predicted class,
            or the most probable label of a multi-label model.
        rival: Another class, given in the same way. The maps then explain the target's logit minus
            the rival's, and the default target is the best of the other classes.
        concept: Explain a concept's logit in place of a class's: ``"spotted"``, ``"colour=red"``,
            or ``"colour"`` for its predicted value.
        baseline: What an input is compared with: a number, ``"blur"``, an image or tensor, several
            of those, or a data set to draw 16 from. By default the mean colour, or for the SHAP
            methods eight flat colours.
        seed: The seed for methods that draw random samples.
        device: Where it runs, as for `fit`. The results are on the model's own device.
        options: The method's options, such as ``steps``.
    """
    explainer, seed = make("explainers", Choice(method, options)), check_seed(seed)
    with torch.inference_mode(False):
        sources, shape = _sources(x), x.shape[-3:] if isinstance(x, Tensor) else None
        if concept is not None and "=" in concept and concept not in getattr(model, "concepts", ()):
            concept, target = concept.rsplit("=", 1)
        score = FrozenClassifier.copying(model, shape, keep_holder=True)
        home = device_of(score)
        score.to(choose_device(device, score))
        if concept is not None:
            values = ConceptValues.named(concept, score)
            score = score.selecting(values, values.concept.choices)
        backbone, tensors, boxes = score.backbone, [], []
        for source in sources:  # one by one: a folder's originals may not fit in memory
            item = as_item(source, backbone)
            tensors.append(as_tensor(item, backbone.preprocessing))
            boxes.append(crop_box(backbone, item, tensors[-1][None]))
        batch = backbone.accept(as_batch(tensors, backbone)).detach()
        baselines = as_baselines(baseline, batch, backbone, seed)
        takes_many = getattr(explainer, "takes_many_baselines", False)
        if baselines is not None and baselines.shape[1] == len(batch) > 1 and not takes_many:
            baselines = baselines[0, :, None]  # one for each input
        targets, rivals = choose_targets(score, batch, target, rival)
        found = run_explainer(
            method, explainer, score, batch, targets, baselines, seed, rivals, _is_folder(x)
        )
    targets, rivals = _to(targets, home), _to(rivals, home)
    return Attribution(
        method=method,
        **{name: _to(one, home) for name, one in found._asdict().items()},
        target=targets,
        target_names=names_of(score, targets),
        images=[
            as_picture(backbone, one, not isinstance(source, Tensor))
            for one, source in zip(batch, sources, strict=True)
        ],
        crop_boxes=boxes,
        rival=rivals,
        rival_names=None if rivals is None else names_of(score, rivals),
        paths=[Path(one) if isinstance(one, str | os.PathLike) else None for one in sources],
        setup=score.setup(isinstance(sources[0], Tensor)),
    )


def _to(tensor: Tensor | None, device: torch.device) -> Any:
    return None if tensor is None else tensor.to(device)


def _is_folder(x: Any) -> bool:
    return isinstance(x, str | os.PathLike) and os.path.isdir(Path(x).expanduser())  # noqa: PTH112


def _sources(x: Any) -> list[Any]:
    """One tensor, path or PIL image for each input."""
    if isinstance(x, Tensor):
        x = x[None] if x.ndim == 3 else x
        if x.ndim != 4 or not len(x):
            raise DataError(f"Maps need images, B×C×H×W; got a tensor of {tuple(x.shape)}.")
    elif _is_folder(x):
        if found := list_images(Path(x).expanduser()):
            return found
        raise DataError(f"There are no images in {x}.")
    return list(x) if isinstance(x, Tensor | list | tuple) else [x]


def run_explainer(
    name: str,
    explainer: Explainer,
    score: FrozenClassifier,
    x: Tensor,
    target: Tensor,
    baselines: Tensor | None,
    seed: int,
    rival: Tensor | None = None,
    share: bool = False,
) -> Maps:
    """Run an explainer in batches, check its results, and warn if they break its sum rule.

    Args:
        share: Whether to divide the inputs among the launched processes, which all have them.
    """
    seeds = [zlib.crc32(one.float().cpu().contiguous().numpy().data, seed) for one in x]

    def answer(rows: slice) -> Any:
        own = None if baselines is None else baselines[rows]
        against = None if rival is None else int(rival[rows][0])
        scored = score
        if against is not None:
            margin = Margin(score.selection, int(target[rows][0]), against)
            scored = score.selecting(margin, score.names)
        request = Request(scored, x[rows].clone(), target[rows].clone(), own, seeds[rows], against)
        checked = _checked(name, _ask(name, explainer, request), x[rows].shape)
        return tree_map_only(Tensor, lambda one: one.detach().cpu(), checked)

    answers = list(
        (parallel.shared_map if share else map)(answer, list(_requests(x, target, rival)))
    )

    def joined(field: str) -> Tensor:
        return torch.cat([getattr(answer, field) for answer in answers]).float()

    if isinstance(answers[0], Tensor):
        return Maps(torch.cat(answers).float().to(x.device))
    if isinstance(answers[0], CheckedMaps):
        maps, values, sums = joined("maps"), None, joined("sums")
    else:
        values = joined("values")
        maps, sums = values.sum(1), values.double().sum((1, 2, 3))
    if answers[0].total is None:
        return Maps(maps.to(x.device), _to(values, x.device))
    total = joined("total")
    scale = total.abs().clamp(min=1e-12)
    error = ((sums - total).abs() / scale).float()
    is_sampled = getattr(answers[0], "standard_error", None) is not None
    noise = joined("standard_error") / scale if is_sampled else None
    found = Maps(*(_to(one, x.device) for one in (maps, values, error, noise)))
    if misses := list(filter(None, found.misses)):
        warn(
            f"The values of {quote(name)} do not sum to the change in the score: they miss by more "
            f"than 5% on {len(misses)} of {len(x)} inputs, and by up to "
            f"{max(misses):.0%}. {_ROUNDING if is_rounded(x) else answers[0].advice}",
            MapWarning,
        )
    return found


def _requests(x: Tensor, target: Tensor, rival: Tensor | None) -> Iterator[slice]:
    """The rows of each request. With rivals, they share their target and their rival."""
    pairs = [None] * len(x) if rival is None else torch.stack([target, rival], 1).tolist()
    start, size = 0, at_once(x)
    for _, run in itertools.groupby(pairs):
        end = start + len(list(run))
        yield from (slice(at, min(at + size, end)) for at in range(start, end, size))
        start = end


def _ask(name: str, explainer: Explainer, request: Request) -> object:
    try:
        with torch.enable_grad(), blaming(f"The explainer {quote(name)}"):
            try:
                return explainer(request)
            except (RuntimeError, UsageError) as error:
                if isinstance(error, UsageError) or "grad" in str(error):
                    _require_gradient(request.score, request.x[:1])
                raise
    except NotApplicable as reason:
        raise NotApplicable(f"{quote(name)} does not apply: {reason}.") from reason


def _require_gradient(score: FrozenClassifier, x: Tensor) -> None:
    """Raise `NotApplicable`, with the cause, if no gradient leads from the scores to the input."""
    x = x.detach().requires_grad_()
    outputs = score.outputs(x)
    if not outputs.requires_grad:
        cause = "its forward uses torch.no_grad(), detach() or a step such as argmax"
    elif not score.scores(outputs).requires_grad:
        cause = "its head makes hard yes-or-no decisions on the way to a class"
    else:
        return
    raise NotApplicable(f'the model has no gradient, as {cause}. "lime" needs none')


def _checked(name: str, answer: object, shape: torch.Size) -> object:
    tensor = answer[0] if isinstance(answer, Shares | CheckedMaps) else answer
    wanted = tuple(shape) if isinstance(answer, Shares) else (shape[0], *shape[2:])
    if not isinstance(tensor, Tensor) or tuple(tensor.shape) != wanted:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise PluginError(f"The explainer {quote(name)} must give a tensor of {wanted}; got {got}.")
    if not tensor.isfinite().all():
        raise PluginError(f"The explainer {quote(name)} gave NaN or infinite values.")
    return answer
