"""Convert concept interventions to a B×k tensor. NaN leaves a predicted value unchanged."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import as_truth, is_unknown, key, quote, quote_all, suggest
from xbottleneck.data.schema import Concept, Concepts, SlotLayout

Intervention: TypeAlias = Mapping[str, Any] | Tensor | np.ndarray

_SUM_TOLERANCE = 0.02


def as_corrections(concepts: Concepts, intervene: Intervention, batch: int) -> Tensor:
    k = len(concepts.slots)
    if isinstance(intervene, Mapping):
        corrections = torch.full((batch, k), math.nan)
        for name, answer in intervene.items():
            for columns, values in _resolve(concepts, str(name), answer, batch):
                corrections[:, columns] = torch.tensor(values)
    elif isinstance(intervene, Tensor | np.ndarray):
        corrections = torch.as_tensor(intervene).float()
        if tuple(corrections.shape) not in ((batch, k), (1, k), (k,)):
            raise UsageError(
                f"intervene must have shape {batch}×{k}, a row for each input and a column for "
                f"each of model.concepts.slots; got {'×'.join(map(str, corrections.shape))}."
            )
        corrections = corrections.expand(batch, k)
    else:
        raise UsageError(
            'intervene must be a dict such as {"colour": "red"}, or a B×k tensor; '
            f"got {type(intervene).__name__}."
        )
    # A check of the values would break a compiled graph.
    if not torch.compiler.is_compiling() and (problem := find_impossible(concepts, corrections)):
        raise UsageError(f"intervene, {problem}")
    return corrections


def find_impossible(concepts: Concepts, values: Tensor) -> str | None:
    """Describe the first thing in N×k slot values that cannot be a probability."""
    outside = ((values < 0) | (values > 1)).nonzero()
    if len(outside):
        row, column = outside[0].tolist()
        return (
            f"row {row}: {quote(concepts.slots[column])} is {float(values[row, column]):g}. Values "
            "run from 0 to 1, with NaN for unknown."
        )
    for concept in (concept for concept in concepts if concept.values):
        block = values[:, concepts.span(concept.name)]
        total, complete = block.nansum(1), ~block.isnan().any(1)
        wrong = (total > 1 + _SUM_TOLERANCE) | (complete & (total < 1 - _SUM_TOLERANCE))
        if wrong.any():
            row = int(wrong.nonzero()[0])
            return (
                f"row {row}: the values of {quote(concept.name)} sum to {float(total[row]):g}. "
                "A categorical concept's slots must sum to 1."
            )
    return None


def _resolve(
    concepts: Concepts, name: str, answer: Any, batch: int
) -> Iterator[tuple[slice, list[Any]]]:
    """The columns that one entry sets, and their values: one row for all inputs, or one each."""
    if isinstance(answer, Tensor | np.ndarray):
        answer = answer.tolist()
    if name not in concepts:
        if group := next((g for g in concepts.groups if key(g) == key(name)), None):
            yield from _resolve_group(concepts, group, answer)
            return
        for column, slot in enumerate(concepts.slots):
            if key(slot) == key(name):
                yield slice(column, column + 1), _answers(Concept(slot), answer, batch)
                return
    yield concepts.span(name), _answers(concepts[name], answer, batch)


def _resolve_group(
    concepts: Concepts, group: str, answer: Any
) -> Iterator[tuple[slice, list[float]]]:
    """Turn on the members that the answer lists, and turn off the rest."""
    if answer is None:
        return
    members = [concepts[name] for name in concepts.groups[group]]
    short = [member.name.split("::", 1)[-1] for member in members]
    if not all(member.is_yes_no for member in members):
        names = quote_all(member.name for member in members)
        raise UsageError(f"The group {quote(group)} is not all yes/no. Correct {names} by name.")
    listed = answer if isinstance(answer, Iterable) and not isinstance(answer, str) else [answer]
    by_key = {key(member.name): member for member in members}
    by_key |= {key(name): member for name, member in zip(short, members, strict=True)}
    chosen = set()
    for item in listed:
        if key(item) not in by_key:
            raise UsageError(
                f"The group {quote(group)} has no {quote(item)}; it has {quote_all(short)}."
                f"{suggest(item, short)}"
            )
        chosen.add(by_key[key(item)])
    for member in members:
        yield concepts.span(member.name), _answer(member, member in chosen)


def _answers(concept: Concept, answer: Any, batch: int) -> list[Any]:
    if not isinstance(answer, list | tuple):
        return _answer(concept, answer)
    if len(answer) != batch:
        raise UsageError(
            f"{quote(concept.name)} was given {len(answer)} values for {batch} inputs. "
            "Give one value, or one for each input."
        )
    return [_answer(concept, item) for item in answer]


def _answer(concept: Concept, answer: Any) -> list[float]:
    if isinstance(answer, Mapping) and concept.values:
        values = [0.0] * len(concept.values)
        for value, share in answer.items():
            weight = as_truth(str(share))
            if weight is None:
                raise UsageError(
                    f"The share of {quote(value)} in {quote(concept.name)} must be a number "
                    f"from 0 to 1; got {share!r}."
                )
            values = [v + weight * w for v, w in zip(values, _answer(concept, value), strict=True)]
        return values
    encoded = None if answer is None else concept.encode(str(answer))
    if encoded is not None:
        return encoded
    if answer is None or is_unknown(str(answer)):
        return [math.nan] * len(concept.slots)
    raise UsageError(
        f"{quote(concept.name)} cannot be {quote(answer)}; "
        f"the model knows {concept.explain_choices(answer)}"
    )


def with_errors(truth: Tensor, layout: SlotLayout, chance: float, seed: int) -> Tensor:
    """Give each known concept one of its other values, with the probability ``chance``."""
    # The seed differs from the policy's, or the order of questions would follow the errors.
    generator, grid = torch.Generator().manual_seed(seed ^ 0x9E3779B9), layout.grid(truth)
    draws = torch.rand(grid.shape, generator=generator).masked_fill(~layout.real, -1)
    other = draws.scatter(2, grid.argmax(2, keepdim=True), -1).argmax(2, keepdim=True)
    wrong = layout.slots(torch.zeros_like(grid).scatter(2, other, 1.0))
    spoil = (torch.rand(grid.shape[:2], generator=generator) < chance)[:, layout.owner]
    return torch.where(spoil & ~truth.isnan(), wrong, truth)
