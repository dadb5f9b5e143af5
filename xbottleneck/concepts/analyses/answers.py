"""What the person in an intervention curve says: the truth, something else, or a second opinion."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xbottleneck.base.checks import check_choice
from xbottleneck.base.errors import DataError
from xbottleneck.base.names import quote_all
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.data.slots import SlotLayout


def _matching(data: Data, rows: Tensor, other: Data) -> Tensor:
    """Each row's place in another data set of the same inputs; -1 where it has none."""
    if data.paths is None or other.paths is None:
        if len(data) != len(other):
            raise DataError(
                "A second opinion on tensors must have the same rows as the data; "
                f"it has {len(other):,}, not {len(data):,}. Use NaN where it says nothing."
            )
        return rows
    place = {path.resolve(): row for row, path in enumerate(other.paths)}
    return torch.tensor([place.get(data.paths[row].resolve(), -1) for row in rows.tolist()])


def rows_answered(data: Data, rows: Tensor, sources: Sequence[str | Data]) -> Tensor:
    for other in (source for source in sources if isinstance(source, Data) and len(rows)):
        places = _matching(data, rows, other)
        rows = rows[(places >= 0) & ~other.person_values[places].isnan().all(1)]
    return rows


def answer_sheets(
    data: Data,
    rows: Tensor,
    concepts: Concepts,
    sources: Sequence[str | Data],
    noise: float,
    seed: int,
) -> dict[str, Tensor]:
    """N×k answers from each source, by name."""
    sheets, opinions = {}, 0
    for source in sources:
        if isinstance(source, Data):
            opinions += 1
            name = "second opinion" + (f" {opinions}" if opinions > 1 else "")
            sheets[name] = align_concepts(source, concepts, source.person_values)[
                _matching(data, rows, source)
            ]
        else:
            chances = {"true": 0.0, "wrong": 1.0, "noisy": noise}
            name, truth = (
                check_choice("answers", source, chances),
                align_concepts(data, concepts, data.person_values),
            )
            sheets[name] = _spoiled(truth[rows], SlotLayout(concepts), chances[name], seed)
        if sheets[name].isnan().all():
            raise DataError(f"The {name} answers have no label for {quote_all(concepts.names)}.")
    return sheets


def _spoiled(truth: Tensor, layout: SlotLayout, chance: float, seed: int) -> Tensor:
    """With some chance, each known concept takes one of its other values."""
    # Not the policy's own seed, or the order of questions would follow the errors.
    generator, grid = torch.Generator().manual_seed(seed ^ 0x9E3779B9), layout.grid(truth)
    draws = torch.rand(grid.shape, generator=generator).masked_fill(~layout.real, -1)
    other = draws.scatter(2, grid.argmax(2, keepdim=True), -1).argmax(2, keepdim=True)
    wrong = layout.slots(torch.zeros_like(grid).scatter(2, other, 1.0))
    spoil = (torch.rand(grid.shape[:2], generator=generator) < chance)[:, layout.owner]
    return torch.where(spoil & ~truth.isnan(), wrong, truth)
