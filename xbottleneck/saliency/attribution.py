"""`attribute`: one signature for every explainer."""

import functools
import inspect
import itertools
import os
import zlib
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, device_of
from xbottleneck.base.errors import (
    DataError,
    MapWarning,
    NoFeatureMap,
    NotApplicable,
    PluginError,
    UsageError,
    blaming,
    check_seed,
    warn,
)
from xbottleneck.base.hookspecs import PROJECT
from xbottleneck.base.registry import Choice, installed, make
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import as_truth, key, quote, shape_text, suggest
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import blurred
from xbottleneck.data.images import list_images
from xbottleneck.data.inputs import as_batch, as_item, as_tensor, crop_box
from xbottleneck.data.pictures import restored
from xbottleneck.evaluation.explanations import later
from xbottleneck.models import Backbone, Pipeline
from xbottleneck.models.borrowing import borrowed
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.sources import unwrap
from xbottleneck.models.wrapped import WrappedModel, as_model
from xbottleneck.saliency.methods import GradCam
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
    score: FrozenClassifier, x: Tensor, target: Any, rival: Any, may_wait: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The B targets and the B rivals, if any. A default target is the best non-rival class.

    Args:
        may_wait: Save a pass if possible. A default target is then -1, for the explainer to find.
    """
    wiring = score.backbone.source.wiring
    count = len(score.names) or (max(wiring.output_count, 2) if wiring else 0)
    is_waiting = may_wait and count and rival is None
    scores = x.new_zeros(len(x), count) if is_waiting else _finite_scores(score, x)
    rivals = None if rival is None else _indices("rival", rival, score, scores)
    if rivals is not None:
        scores = scores.scatter(1, rivals[:, None], -torch.inf)
    elif target is None and _is_yes_no(score):
        target = "yes"
    if target is None:
        targets = scores.argmax(1) - int(bool(is_waiting))
    else:
        targets = _indices("target", target, score, scores)
    if rivals is not None and (targets == rivals).any():
        (name,) = names_of(score, rivals[targets == rivals][:1])
        raise UsageError(f"{quote(name)} is both the target and the rival. They must differ.")
    return targets, rivals


def _finite_scores(score: FrozenClassifier, x: Tensor) -> Tensor:
    scores = in_batches(score, x)
    if not scores.isfinite().all():
        raise DataError("The model's output is NaN or infinite. Check the input.")
    return scores


def make_explainer(choice: Choice) -> tuple[Explainer, Any]:
    """Build an explainer, and return the ``layer`` option too unless the explainer takes it."""
    options = dict(choice.options)
    factory = installed().get("explainers", choice.name).factory_for(options)
    layer = None if "layer" in inspect.signature(factory).parameters else options.pop("layer", None)
    return make("explainers", Choice(choice.name, options)), layer


def layer_name(layer: Any, model: Any) -> str | None:
    """The name of a layer within the user's own model, given the layer or its name."""
    if layer is None:
        return None
    model = as_model(model)
    net = model.backbone.net if isinstance(model, WrappedModel) else unwrap(model)[0]
    parts = dict(net.named_modules(remove_duplicate=False))
    for name in (name for name, part in parts.items() if name and layer in (name, part)):
        return name
    if isinstance(layer, str):
        raise UsageError(f"The model has no layer {quote(layer)}.{suggest(layer, list(parts))}")
    raise UsageError("layer must be one of the model's own modules, or its name.")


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
    layer: str | nn.Module | None = None,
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
        layer: For Grad-CAM and its relatives, a module of the model or its name. By default the
            last feature map that the score depends on.
        seed: The seed for methods that draw random samples.
        device: Where it runs, as for `fit`. The results are on the model's own device.
        options: The method's options, such as ``steps``.
    """
    options |= {} if layer is None else {"layer": layer}
    (explainer, layer), seed = make_explainer(Choice(method, options)), check_seed(seed)
    sources, shape = _sources(x), x.shape[-3:] if isinstance(x, Tensor) else None
    if concept is not None and "=" in concept and concept not in getattr(model, "concepts", ()):
        concept, target = concept.rsplit("=", 1)
    is_ours = installed().get("explainers", method).package == PROJECT
    with torch.inference_mode(False), borrowed(model, shape, device, is_ours) as score:
        score, home = score.selecting(score.selection, score.names), device_of(as_model(model))
        score.layer = layer_name(layer, model)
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
        targets, rivals = choose_targets(score, batch, target, rival, type(explainer) is GradCam)
        found = run_explainer(
            method, explainer, score, batch, targets, baselines, seed, rivals, _is_folder(x)
        )
        setup = score.setup(isinstance(sources[0], Tensor))
    are_ours = [backbone.source.is_known or not isinstance(one, Tensor) for one in sources]
    targets, rivals = _to(targets, home), _to(rivals, home)
    return Attribution(
        method=method,
        **{name: _to(one, home) for name, one in found._asdict().items()},
        target=targets,
        target_names=names_of(score, targets),
        images=later(functools.partial(_pictures, backbone.preprocessing, batch.cpu(), are_ours)),
        crop_boxes=boxes,
        rival=rivals,
        rival_names=None if rivals is None else names_of(score, rivals),
        paths=[Path(one) if isinstance(one, str | os.PathLike) else None for one in sources],
        setup=setup,
    )


def _pictures(pipeline: Pipeline, x: Tensor, are_ours: list[bool]) -> list[Any]:
    return [restored(pipeline, *pair) for pair in zip(x, are_ours, strict=True)]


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
        target: The B targets. Any -1 is replaced by the class that the explainer found.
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
        checked = _checked(name, _ask(name, explainer, request), request)
        return tree_map_only(Tensor, lambda one: one.detach().cpu(), (checked, request.target))

    mapping = parallel.shared_map if share else map
    answers, targets = zip(*mapping(answer, list(_requests(x, target, rival))), strict=True)
    target.copy_(target.where(target >= 0, torch.cat(targets).to(target)))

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
        with torch.enable_grad(), blaming(f"The explainer {quote(name)}"), request._hooks:
            try:
                answer = explainer(request)
            except (RuntimeError, UsageError) as error:
                if isinstance(error, UsageError) or "grad" in str(error):
                    _require_gradient(request.score, request.x[:1])
                raise
    except NoFeatureMap:
        raise
    except NotApplicable as reason:
        raise NotApplicable(f"{quote(name)} does not apply: {reason}.") from reason
    if request.score.layer is not None and not request.score.has_read_layer:
        raise UsageError(f"{quote(name)} reads no single layer, so leave layer= out.")
    return tree_map_only(np.ndarray, lambda one: torch.from_numpy(one.copy()), answer)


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


def _checked(name: str, answer: object, request: Request) -> object:
    shape = request.x.shape
    tensor = answer[0] if isinstance(answer, Shares | CheckedMaps) else answer
    wanted = tuple(shape) if isinstance(answer, Shares) else (shape[0], *shape[2:])
    if not isinstance(tensor, Tensor) or tuple(tensor.shape) != wanted:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        advice = " Return values for each channel as xb.Shares(values)." * (got == tuple(shape))
        raise PluginError(
            f"The explainer {quote(name)} must give a tensor of {wanted}; got {got}.{advice}"
        )
    if not tensor.isfinite().all():
        _finite_scores(request.score, request.x)
        raise PluginError(f"The explainer {quote(name)} gave NaN or infinite values.")
    return answer
