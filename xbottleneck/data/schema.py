"""Concepts and their values, their slots in a B×k tensor, and arithmetic on those slots."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.errors import MAX_SLOTS, UsageError, check_count
from xbottleneck.base.text import as_truth, key, quote, quote_all, repeated, suggest

NO_YES = ("no", "yes")

# Far enough below any real logit to vanish in a softmax, and still finite in half precision.
_NEVER = -3e4


def positions(names: Iterable[str], among: Iterable[str]) -> list[int]:
    """The index of each name in another list, or -1. Case and spacing are ignored."""
    index = {key(name): at for at, name in enumerate(among)}
    return [index.get(key(name), -1) for name in names]


def select_columns(
    matrix: np.ndarray, names: Iterable[str], wanted: Iterable[str], missing: float
) -> np.ndarray:
    """Reorder a matrix's named columns. A wanted column that it lacks is all ``missing``."""
    # Position -1 selects the added column.
    return np.pad(matrix, ((0, 0), (0, 1)), constant_values=missing)[:, positions(wanted, names)]


@dataclass(frozen=True)
class Concept:
    """One concept.

    Attributes:
        name: The concept's name.
        values: A categorical concept's values, one slot each. None for a binary concept, which has
            one slot.
        group: Concepts of one group are asked about together. By default, the part of the name
            before ``::``.
    """

    name: str
    values: tuple[str, ...] | None = None
    group: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(f"A concept's name must be some text; got {self.name!r}.")
        if not self.group:
            object.__setattr__(self, "group", self.name.split("::")[0].strip() or self.name)
        if self.values is None:
            return
        if isinstance(self.values, str) or not isinstance(self.values, Iterable):
            raise UsageError(
                f"The values of {quote(self.name)} must be a list, or None for a binary concept; "
                f"got {self.values!r}."
            )
        given = sorted(self.values, key=str) if isinstance(self.values, set) else self.values
        values = tuple(map(str, given))
        if len(values) < 2 or repeated(values) is not None:
            raise UsageError(
                f"{quote(self.name)} needs two or more values that differ in more than case and "
                f"spacing; got {quote_all(values)}."
            )
        object.__setattr__(self, "values", values)

    @property
    def slots(self) -> tuple[str, ...]:
        if self.values is None:
            return (self.name,)
        return tuple(f"{self.name}={value}" for value in self.values)

    @property
    def choices(self) -> tuple[str, ...]:
        """The possible values: "no" and "yes" for a binary concept."""
        return self.values or NO_YES

    @property
    def is_yes_no(self) -> bool:
        """Whether it answers a yes/no question, in one slot or in two."""
        return len(self.choices) == 2 and {as_truth(value) for value in self.choices} == {0, 1}

    def encode(self, answer: str) -> list[float] | None:
        """The slot values for a written answer, or None if the concept has no such value."""
        if self.values is not None:
            matches = [float(key(value) == key(answer)) for value in self.values]
            if any(matches):
                return matches
        truth = as_truth(answer) if self.is_yes_no else None
        if truth is None:
            return None
        if self.values is None:
            return [truth]
        return [truth if as_truth(value) else 1 - truth for value in self.values]

    def explain_choices(self, wrong: object) -> str:
        """The end of a message about an answer that `encode` refused."""
        soft = ", or a number from 0 to 1" if self.is_yes_no else ""
        return f"{quote_all(self.choices)}{soft}.{suggest(wrong, self.choices)}"


class Concepts:
    """An ordered set of concepts. ``len()`` counts concepts; ``len(.slots)`` is k.

    Args:
        concepts: Names (binary), `Concept` objects, a dict of name to values (categorical, or None
            for binary), a count of binary concepts with no names yet, or another `Concepts`.

    Attributes:
        names: The concepts' names.
        slots: One name for each column of a B×k tensor: ``name`` or ``name=value``.
        groups: Each group's name, and the names of its concepts.
    """

    def __init__(self, concepts: "ConceptsLike" = ()) -> None:
        self._items = _parse(concepts)
        self.names = [concept.name for concept in self._items]
        self.slots = [slot for concept in self._items for slot in concept.slots]
        check_slot_count(len(self.slots))
        if (name := repeated(self.names)) is not None:
            raise UsageError(
                f"The concept {quote(name)} is named twice (case, spacing and underscores do not "
                "count). Give each concept its own name."
            )
        self._by_key = {key(concept.name): concept for concept in self._items}
        self._spans: dict[str, slice] = {}
        self.groups: dict[str, list[str]] = {}
        start = 0
        for concept in self._items:
            self._spans[concept.name] = slice(start, start + len(concept.slots))
            self.groups.setdefault(concept.group, []).append(concept.name)
            start += len(concept.slots)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Concept]:
        return iter(self._items)

    def __contains__(self, name: object) -> bool:
        return key(name.name if isinstance(name, Concept) else name) in self._by_key

    def __getitem__(self, name: str | int) -> Concept:
        """A concept by position, or by name in any case and spacing."""
        if isinstance(name, int):
            return self._items[name]
        if name not in self:
            raise UsageError(
                f"There is no concept {quote(name)}.{suggest(name, [*self.names, *self.groups])} "
                f"The concepts are {quote_all(self.names)}."
            )
        return self._by_key[key(name)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Concepts) and self._items == other._items

    def __hash__(self) -> int:
        return hash(self._items)

    def __repr__(self) -> str:
        return f"Concepts({quote_all(self.names)}; {len(self.slots)} slots)"

    def span(self, name: str) -> slice:
        """The columns of a B×k tensor that a concept occupies."""
        return self._spans[self[name].name]

    @property
    def is_unnamed(self) -> bool:
        """Whether these came from a count, so that only their positions mean anything."""
        return bool(self._items) and self.slots == _numbered(len(self._items))


ConceptsLike: TypeAlias = (
    Concepts | int | Mapping[str, Sequence[Any] | None] | Iterable[str | Concept]
)


def check_slot_count(count: int) -> None:
    if count > MAX_SLOTS:
        raise UsageError(
            f"These concepts need at least {count:,} slots, over the limit of {MAX_SLOTS:,}. "
            "Choose the ones that you need."
        )


def _numbered(count: int) -> list[str]:
    return [f"concept_{index}" for index in range(count)]


def _parse(concepts: ConceptsLike) -> tuple[Concept, ...]:
    if isinstance(concepts, Integral | int):
        count = check_count("concepts", concepts, 0)
        check_slot_count(count)
        return tuple(map(Concept, _numbered(count)))
    if isinstance(concepts, Mapping):
        pairs: Iterable[tuple[Any, Any]] = concepts.items()
        return tuple(Concept(name, values) for name, values in pairs)
    if isinstance(concepts, str | set) or not isinstance(concepts, Iterable):
        raise UsageError(
            "concepts must be a list of names, a dict of name to values, a count or "
            f"data.concepts; got {concepts!r}."
        )
    return tuple(item if isinstance(item, Concept) else Concept(item) for item in concepts)


class SlotLayout(nn.Module):
    """Treats every concept as a choice between values, so that one softmax serves all.

    A B×k tensor of slots is spread into a B×n×v grid: n concepts, each padded to the v values of
    the widest. A binary concept is the choice between "no", with logit 0, and "yes".

    Attributes:
        owner: For each of the k slots, the index of its concept.
        exclusive: For each slot, whether it belongs to a categorical concept.
        real: n×v, false where the grid is padding.
    """

    def __init__(self, concepts: Concepts) -> None:
        super().__init__()
        k = len(concepts.slots)
        width = max((len(concept.choices) for concept in concepts), default=2)
        no, padding = k, k + 1
        to_grid = torch.full((len(concepts), width), padding)
        to_slots: list[int] = []
        for row, concept in enumerate(concepts):
            span = concepts.span(concept.name)
            first = 0 if concept.values else 1
            sources = [no] * first + list(range(span.start, span.stop))
            to_grid[row, : len(sources)] = torch.tensor(sources)
            to_slots += range(row * width + first, row * width + len(sources))
        owner = torch.tensor(to_slots, dtype=torch.long) // width
        self._is_all_binary = all(concept.values is None for concept in concepts)
        # These are not buffers, since a moving average of the model would round them off.
        self.owner, self.exclusive = owner, (to_grid[:, 0] != no)[owner]
        self.real, self._is_no = to_grid != padding, to_grid == no
        self._to_grid, self._to_slots = to_grid, torch.tensor(to_slots, dtype=torch.long)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        vars(self).update({n: fn(one) for n, one in vars(self).items() if isinstance(one, Tensor)})
        return self

    def _spread(self, slots: Tensor, padding: float) -> Tensor:
        padded = functional.pad(functional.pad(slots, (0, 1)), (0, 1), value=padding)
        return padded[:, self._to_grid.to(slots.device)]

    def slots(self, grid: Tensor) -> Tensor:
        """B×n×v back to B×k."""
        return grid.flatten(1)[:, self._to_slots.to(grid.device)]

    def grid(self, values: Tensor) -> Tensor:
        """B×k probabilities or labels as B×n×v distributions. NaN stays NaN."""
        grid = self._spread(values, 0.0)
        return torch.where(self._is_no, 1 - grid[..., 1:2], grid)

    def log_grid(self, logits: Tensor) -> Tensor:
        """B×k logits as B×n×v log-probabilities."""
        return self._spread(logits, _NEVER).log_softmax(-1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """B×k: a sigmoid for binary concepts, a softmax within each categorical one."""
        if self._is_all_binary:
            return logits.sigmoid()
        return self.slots(self._spread(logits, _NEVER).softmax(-1))

    def harden(self, values: Tensor) -> Tensor:
        """B×k: 1 for each concept's likeliest value, 0 for the others."""
        grid = self.grid(values)
        return self.slots(functional.one_hot(grid.argmax(-1), grid.shape[-1])).to(values.dtype)

    def indices(self, values: Tensor) -> Tensor:
        """B×n: each concept's likeliest value in B×k labels; -1 if that is unknown or a tie."""
        grid = self.grid(values)
        is_decided = (grid == grid.amax(-1, keepdim=True)).sum(-1) == 1
        return torch.where(is_decided, grid.argmax(-1), -1)

    def total(self, slots: Tensor) -> Tensor:
        """B×k summed within each concept: B×n."""
        return self._spread(slots, 0.0).sum(-1)

    def correct(self, logits: Tensor, corrections: Tensor | None) -> Tensor:
        """B×k probabilities after an intervention. Corrections that are NaN change nothing.

        If only some slots of a categorical concept are given, the others share the remaining
        probability in the model's own proportions.
        """
        if corrections is None:
            return self.probabilities(logits)
        given = ~corrections.isnan()
        values = corrections.nan_to_num(0.0).to(logits.dtype)
        if self._is_all_binary:
            return torch.where(given, values, logits.sigmoid())
        left = (1 - self.total(values)).clamp(min=0)[:, self.owner]
        return torch.where(
            given, values, left * self.probabilities(logits.masked_fill(given, _NEVER))
        )


@runtime_checkable
class HasConcepts(Protocol):
    """The interface of a concept model, for methods that only read its concepts."""

    concepts: Concepts

    def concept_logits(self, features: Tensor) -> Tensor:
        """B×k logits, from the features that the model predicts its classes from."""
