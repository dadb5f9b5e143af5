"""An audit's data, from which its text, its pictures and its repair are made."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.setup import Setup
from xbottleneck.base.errors import UsageError
from xbottleneck.base.names import quote
from xbottleneck.data.dataset import Data
from xbottleneck.data.task import UNKNOWN_CLASS, find_class
from xbottleneck.evaluation.image_history import ImageHistory
from xbottleneck.evaluation.runs import digest
from xbottleneck.patterns.album import Album
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.labels import ClassLike
from xbottleneck.patterns.protocol import Finished
from xbottleneck.patterns.record import Record
from xbottleneck.patterns.results import ConfusedPair, Pattern

_MOST_CONFUSIONS = 5


class Source(NamedTuple):
    """What an audit was made from.

    Attributes:
        data: The `identity` of its inputs; None if it was saved before that was kept.
        tensor_shape: Theirs.
        knows_history: Whether the images that `Record.trained` lacks are known to be unseen.
    """

    data: str | None
    tensor_shape: tuple[int, ...] | None
    knows_history: bool


class AuditState(Finished):
    """An `Audit` without its text and pictures.

    Attributes:
        album: Its images. A loaded audit has none.
        identity: A pattern's id means something only within one audit.
    """

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        dictionary: Dictionary,
        record: Record,
        album: Album | None,
        patterns: list[Pattern],
        notes: list[str],
        source: Source,
        identity: str | None = None,
    ) -> None:
        super().__init__(classifier, classes)
        self.dictionary, self.record, self.album = dictionary, record, album
        self.patterns, self.notes, self.source = patterns, notes, source
        self.identity = identity or digest(
            [(p.class_name, p.examples[0].row, round(p.share, 3)) for p in patterns]
        )
        self.eval()

    def __getitem__(self, name: ClassLike) -> list[Pattern]:
        """A class's patterns, the largest share first."""
        return self.by_class.get(self.classes[find_class(name, self.classes)], [])

    @cached_property
    def by_class(self) -> dict[str, list[Pattern]]:
        """Each audited class's patterns, the largest share first."""
        found: dict[str, list[Pattern]] = {pattern.class_name: [] for pattern in self.patterns}
        for pattern in sorted(self.patterns, key=lambda pattern: -pattern.share):
            found[pattern.class_name].append(pattern)
        return found

    @property
    def setup(self) -> Setup:
        return self.setup_for(self.source.tensor_shape is not None)

    def is_of(self, data: Data) -> bool:
        """Whether these are the audited images, in the same order."""
        return len(data) == len(self.record.labels) and data.inputs.identity() == self.source.data

    def require_album(self) -> Album:
        if self.album is None:
            raise UsageError(
                "A saved audit holds only crops, so this needs the images. Give their folder."
            )
        return self.album

    @property
    def image_history(self) -> ImageHistory:
        seen = torch.isin(self.record.rows, self.record.trained)
        return ImageHistory(seen, self.source.knows_history)

    @property
    def suspects(self) -> list[Pattern]:
        """The likeliest shortcuts first. Only a person can tell, from their crops."""
        return sorted((p for p in self.patterns if p.suspect), key=lambda p: -p.suspicion)

    @property
    def stability(self) -> dict[str, float]:
        """How well the patterns come back from other ``seeds``, and from ``halves`` of the data.

        Each is an overlap from 0 to 1, in which a pattern counts by its share.
        """
        each = [(p.share, p.seed_overlap, p.half_overlap) for p in self.patterns]
        shares, seeds, halves = torch.tensor(each).T
        return {
            n: float(shares @ v / shares.sum()) for n, v in (("seeds", seeds), ("halves", halves))
        }

    @property
    def accuracy(self) -> float | None:
        """The model's, on the audited images that have a label."""
        return self._accuracy(self.record.rows)

    @property
    def held_out_accuracy(self) -> float | None:
        """The same without those that it is known to have been trained on, if there are any."""
        history = self.image_history
        return self._accuracy(self.record.rows[~history.seen]) if history.is_mixed else None

    def _accuracy(self, rows: Tensor) -> float | None:
        labels, decisions = self.record.labels[rows], self.record.decisions[rows]
        known = labels != UNKNOWN_CLASS
        return float((labels == decisions)[known].double().mean()) if known.any() else None

    def pattern(self, given: Pattern | int) -> Pattern:
        """One of this audit's patterns, from itself or from its id."""
        index = given.id if isinstance(given, Pattern) else given
        if not (isinstance(index, Integral) and 0 <= index < len(self.patterns)):
            raise UsageError(
                f"There is no pattern {quote(given)}. Give one of audit.patterns, or an id from 0 "
                f"to {len(self.patterns) - 1}."
            )
        own = self.patterns[index]
        if isinstance(given, Pattern) and (given.class_name, given.share) != (
            own.class_name,
            own.share,
        ):
            raise UsageError(f"{given!r} is from another audit.")
        return own

    def images_with(self, pattern: Pattern | int) -> list[int]:
        """The rows of the data that have a pattern, the strongest first."""
        return self.record.with_pattern(self.pattern(pattern).id)[0].tolist()

    @cached_property
    def confusions(self) -> list[ConfusedPair]:
        """The pairs with most mistakes. It is empty without labels, and for many labels."""
        record, rows = self.record, self.record.mistakes()
        if not len(rows):
            return []
        found: list[ConfusedPair] = []
        pairs = torch.stack([record.labels[rows], record.decisions[rows]], 1)
        distinct, counts = pairs.unique(dim=0, return_counts=True)
        for pair in distinct[counts.argsort(descending=True, stable=True)]:
            (true, given), own = pair.tolist(), rows[(pairs == pair).all(1)]
            if len(found) == _MOST_CONFUSIONS:
                break
            if self[true] or self[given]:
                names = self.classes[true], self.classes[given]
                rate = len(own) / int((record.labels[record.rows] == true).sum())
                found.append(
                    ConfusedPair(*names, len(own), rate, own.tolist(), self._behind(given, own))
                )
        return found

    def _behind(self, owner: int, rows: Tensor) -> Pattern | None:
        def amount(pattern: Pattern) -> float:
            having, amounts = self.record.with_pattern(pattern.id)
            return float(amounts[torch.isin(having, rows)].sum())

        best = max(self[owner], key=amount, default=None)
        return best if best and amount(best) else None

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures, ready for JSON."""
        return {
            "images": len(self.record.rows),
            "image_history": self.image_history.counts,
            "held_out_accuracy": self.held_out_accuracy,
            "accuracy": self.accuracy,
            "stability": self.stability,
            "suspects": [pattern.id for pattern in self.suspects],
            "confusions": [pair.to_dict() for pair in self.confusions],
            "patterns": [pattern.to_dict() for pattern in self.patterns],
            "notes": self.notes,
            "setup": self.setup.to_dict(),
        }
