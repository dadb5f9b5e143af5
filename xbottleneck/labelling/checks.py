"""Checking that a concept means its name, against a person's labels of held-out images."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import Tensor

from xbottleneck.base.errors import UsageError
from xbottleneck.base.statistics import least_auc
from xbottleneck.base.text import printable, quote_all, table_text
from xbottleneck.data.dataset import Data, require_data
from xbottleneck.data.schema import Concepts, SlotLayout

PASSED, FAILED, TOO_FEW, UNCHECKED = "passed", "failed", "too few to tell", "not checked"
# A value is judged only with this many images that have it, and as many that do not.
_LEAST_IMAGES = 3
# A concept fails with an AUC under _GOOD. To pass it must also be significantly above _POOR.
_GOOD, _POOR = 0.7, 0.6


@dataclass(frozen=True)
class Check:
    """One concept's score against a person's labels.

    Attributes:
        verdict: ``"passed"``, ``"failed"``, ``"too few to tell"`` or ``"not checked"``.
        images: The number of images in which the person labelled this concept.
        auc: How often an image that has a value is ranked above one that lacks it; 0.5 is chance.
        low: The AUC's lower 95% confidence bound.
        accuracy: How often the likeliest value is the person's.
    """

    verdict: str = UNCHECKED
    images: int = 0
    auc: float | None = None
    low: float | None = None
    accuracy: float | None = None

    def __str__(self) -> str:
        if not self.images:
            return self.verdict
        auc = "" if self.auc is None else f"AUC {self.auc:.2f}, "
        return f"{self.verdict} ({auc}{self.images:,} image{'s' * (self.images != 1)})"


class Checks(dict[str, Check]):
    """A `Check` for each concept, by name. It prints as a table."""

    @classmethod
    def from_dict(cls, saved: Mapping[str, Mapping[str, Any]]) -> Self:
        return cls({name: Check(**check) for name, check in saved.items()})

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(check) for name, check in self.items()}

    def named(self, verdict: str) -> list[str]:
        """The concepts with one verdict."""
        return [name for name, check in self.items() if check.verdict == verdict]

    @property
    def failed(self) -> list[str]:
        """The concepts that failed, the worst first."""
        return sorted(self.named(FAILED), key=lambda name: self[name].auc or 0)

    def describe_failures(self) -> str:
        if not self.failed:
            return ""
        return (
            f"These concepts failed the check against a person's labels: {quote_all(self.failed)}."
        )

    def summary(self) -> str:
        sizes = [check.images for check in self.values() if check.images]
        if not sizes:
            return (
                "No person has checked any concept, so they may not mean their names. "
                "Check them with `xbottleneck label`."
            )
        images = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + f"{max(sizes):,}"
        counts = [
            f"{len(found)} {v}" for v in (PASSED, FAILED, TOO_FEW) if (found := self.named(v))
        ]
        text = f"A person checked {len(sizes)} of {len(self)} concepts, on {images} images: "
        return f"{text}{', '.join(counts)}. {self.describe_failures()}".rstrip()

    def __str__(self) -> str:
        def number(value: float | None) -> str:
            return "" if value is None else f"{value:.2f}"

        rows = [["concept", "check", "images", "AUC", "at least", "accuracy"]]
        for name, one in self.items():
            figures = map(number, (one.auc, one.low, one.accuracy))
            rows.append([printable(name), one.verdict, f"{one.images:,}", *figures])
        is_any = any(check.images for check in self.values())
        return (f"{table_text(rows, range(2, 6))}\n\n" if is_any else "") + self.summary()


def check_concepts(
    concepts: Concepts, probabilities: Tensor, given: Tensor, units: Tensor
) -> Checks:
    """N×k probabilities against a person's N×k labels, which are NaN where there are none."""
    layout = SlotLayout(concepts)
    grid, truth = layout.grid(probabilities.double()), layout.indices(given)
    checks = Checks()
    for at, concept in enumerate(concepts):
        known = (truth[:, at] >= 0) & ~grid[:, at].isnan().any(1)
        chances = grid[known, at, : len(concept.choices)]
        checks[concept.name] = _check(chances, truth[known, at], units[known])
    return checks


def check_words(data: Data) -> Checks:
    """Check the model's labels in `annotate`'s data against a person's. Nothing is trained."""
    record = require_data(data).model_labels
    if record is None:
        raise UsageError("Nothing in this data is model-labelled. Call xb.annotate first.")
    every = check_concepts(data.concepts, record.values, data.person_values, data.units)
    blank = record.values.isnan().all(0)
    return Checks({n: c for n, c in every.items() if not blank[data.concepts.span(n)].all()})


def _check(chances: Tensor, truth: Tensor, units: Tensor) -> Check:
    size, width = chances.shape
    if not size:
        return Check()
    accuracy = float((chances.argmax(1) == truth).double().mean())
    counts = truth.bincount(minlength=width).tolist()
    values: Iterable[int] = range(width) if width > 2 else [1]
    judged = [v for v in values if min(counts[v], size - counts[v]) >= _LEAST_IMAGES]
    if not judged:
        return Check(TOO_FEW, size, accuracy=accuracy)
    auc = least_auc([(chances[:, v], truth == v) for v in judged], units)
    verdict = FAILED if auc < _GOOD else PASSED if auc.low >= _POOR else TOO_FEW
    return Check(verdict, size, float(auc), auc.low, accuracy)
