"""Class predictors other than the linear default."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import nn

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.names import shape_text

PredictorLike: TypeAlias = Sequence[int] | nn.Module | Callable[[int, int], nn.Module]


def make_predictor(given: PredictorLike, width: int, n_classes: int) -> nn.Module:
    """A module from ``width`` numbers to class logits: from hidden sizes, a module or a factory."""
    if isinstance(given, nn.Module):
        predictor = copy.deepcopy(given)
    elif callable(given):
        predictor = given(width, n_classes)
    elif isinstance(given, list | tuple):
        sizes = [width, *(check_count("Each size in predictor", size) for size in given)]
        hidden = [(nn.Linear(a, b), nn.LeakyReLU()) for a, b in itertools.pairwise(sizes)]
        last = nn.Linear(sizes[-1], n_classes)
        return nn.Sequential(*(layer for pair in hidden for layer in pair), last) if given else last
    else:
        raise UsageError(
            "predictor must be a list of hidden sizes, an nn.Module, or a function "
            f"(in_features, n_classes) -> nn.Module; got {given!r}."
        )
    need = f"The predictor must map {width} numbers to {n_classes} class logits"
    try:
        with torch.no_grad(), evaluating(predictor.float().cpu()):
            shape = predictor(torch.zeros(2, width)).shape
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UsageError(f"{need}, but it failed: {first_line(error)}.") from error
    if shape != (2, n_classes):
        raise UsageError(
            f"{need}, but it gives {shape_text(shape[1:])}. Wrap with classes=data.classes, "
            "or pass a function (in_features, n_classes) -> nn.Module."
        )
    return predictor
