"""What an audit holds, and the figures that follow from it. `Audit` adds the actions."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.auditing.results import ConfusedPair, Contrast, Reason, Record, Results
from xbottleneck.auditing.verdict import Baseline, Verdict
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Inputs
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import ImageHistory
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.declaration import Setup
from xbottleneck.models.task import ClassLike, find_class
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.examples import ImageSource
from xbottleneck.patterns.pattern import Pattern, listed_patterns
from xbottleneck.patterns.search import shares_of
from xbottleneck.swaps.audited import SubjectSource
from xbottleneck.swaps.findings import Finding, causes_of, strongest_first
from xbottleneck.swaps.pixels import Pixels
from xbottleneck.swaps.spot import SpotFinder

_MOST_CONFUSIONS = 5


class AuditedData(NamedTuple):
    """The data that an audit was made from.

    Attributes:
        data: The `identity` of the inputs, or None if the audit was saved before that was kept.
        tensor_shape: The shape of one input, if the inputs are tensors.
        knows_history: Whether the images that `Record.trained` lacks are known to be unseen.
    """

    data: str | None
    tensor_shape: tuple[int, ...] | None
    knows_history: bool


@dataclass(eq=False, repr=False, kw_only=True)
class AuditContents:
    """The base of `Audit`, which documents its attributes. Text, pages and repairs read this."""

    classifier: FrozenClassifier
    classes: list[str]
    identity: str
    results: Results
    record: Record
    patterns: list[Pattern]
    dictionary: Dictionary
    image_source: ImageSource | None
    source: AuditedData
    notes: list[str]

    def __post_init__(self) -> None:
        self._network = BareClassifier(self.classifier, self.classes).eval()
        self.backbone, self.task = self.classifier.backbone, self.classifier.task
        self.findings, self.concept_findings = self.results.findings, self.results.concepts
        self.groups, self.data = self.results.groups, self.results.data

    @property
    def network(self) -> BareClassifier:
        return self._network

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
        return self.network.setup_for(self.source.tensor_shape is not None)

    def is_of(self, data: Data) -> bool:
        """Whether these are the audited images, in the same order."""
        return len(data) == len(self.record.labels) and data.inputs.identity() == self.source.data

    def subject_source(self, fallback: SubjectSource) -> SubjectSource | None:
        """The audit's ``subject``, data and shuffled rows, or None if it found no subject.

        A loaded audit has no masks or images, so it gives ``fallback`` in their place.
        """
        if plan := self.results.plan:
            return plan.subject, plan.data, sample(self.record.rows, None, 0)
        return None if self.results.subject is None and self.findings else fallback

    def require_images(self) -> ImageSource:
        if self.image_source is None:
            raise UsageError(
                "A saved audit holds only crops, so this needs the images. Give their folder."
            )
        return self.image_source

    @property
    def image_history(self) -> ImageHistory:
        seen = torch.isin(self.record.rows, self.record.trained)
        return ImageHistory(seen, self.source.knows_history)

    @property
    def ruling(self) -> Verdict:
        """The `verdict`, with the shortcuts or doubts behind it."""
        own, images = self.results, len(self.record.rows)
        return Verdict.of(self.findings, own.weak_groups, own.gaps, own.older, images)

    @property
    def verdict(self) -> str:
        """``"pass"``, ``"shortcut"`` or ``"cannot tell"``."""
        return self.ruling.answer

    @property
    def doubts(self) -> list[str]:
        """The reasons other than shortcuts why it cannot pass, each with its remedy."""
        return list(map(str, self.ruling.doubts))

    @property
    def shortcuts(self) -> list[Finding]:
        """The findings that the model relies on and that are not allowed, the causes first."""
        return strongest_first(one for one in self.findings if one.is_shortcut)

    @property
    def causes(self) -> list[Finding]:
        """The shortcuts that no other cue explains, and any spot that explains one."""
        return causes_of(self.shortcuts, self.questions)

    @property
    def questions(self) -> list[Finding]:
        """The spots that flip images, and that a person has still to mark."""
        return strongest_first(one for one in self.findings if one.is_question and not one.cause)

    @property
    def follows(self) -> dict[str, list[str]]:
        """The concepts that are shown to follow a cue that is not allowed, each with those cues."""
        found: dict[str, list[str]] = {}
        for one in strongest_first(one for one in self.concept_findings if one.is_shortcut):
            found.setdefault(str(one.concept), []).append(one.cue)
        return found

    @property
    def suspects(self) -> list[Pattern]:
        """The patterns off the subject that the model relies on, the strongest first."""
        return [one for one in listed_patterns(self.patterns) if one.suspect]

    def as_baseline(self) -> Baseline:
        return self.results.as_baseline(self.source.data)

    @property
    def has_map(self) -> bool:
        """Whether the model has a spatial feature map. Without one, it has no patterns."""
        return len(self.dictionary.mean) > 0

    @property
    def stability(self) -> dict[str, float | None]:
        """How well the patterns are reproduced by other ``seeds``, and by ``halves`` of the data.

        Each is a mean overlap from 0 to 1, weighted by the patterns' shares. It is None if the
        audit has no patterns.
        """
        each = [(p.share, p.seed_overlap, p.half_overlap) for p in self.patterns]
        shares, *overlaps = torch.tensor(each).view(-1, 3).T
        seeds, halves = (float(shares @ one / shares.sum()) if each else None for one in overlaps)
        return {"seeds": seeds, "halves": halves}

    @property
    def accuracy(self) -> float | None:
        """The model's accuracy on the audited images that have a label."""
        return self.record.accuracy(self.record.rows)

    @property
    def held_out_accuracy(self) -> float | None:
        """The accuracy on the data's own test split, without any known training images."""
        return self.record.accuracy(self.record.held_out)

    def require_patterns(self) -> None:
        if not self.patterns:
            why = "none was found" if self.has_map else "the model has no spatial map"
            raise UsageError(f"This audit has no patterns, because {why}. See its findings.")

    def pattern(self, given: Pattern | int) -> Pattern:
        """One of this audit's patterns, from itself or from its id."""
        self.require_patterns()
        index = given.id if isinstance(given, Pattern) else given
        if not (isinstance(index, Integral) and 0 <= index < len(self.patterns)):
            raise UsageError(
                f"There is no pattern {quote(given)}. Give one of audit.patterns, or an id from 0 "
                f"to {len(self.patterns) - 1}."
            )
        own = self.patterns[index]
        other = given if isinstance(given, Pattern) else own
        if (other.class_name, other.share) != (own.class_name, own.share):
            raise UsageError(f"{given!r} is from another audit.")
        return own

    def images_with(self, pattern: Pattern | int) -> list[int]:
        """The rows of the data that have a pattern, the strongest first."""
        return self.record.with_pattern(self.pattern(pattern).id)[0].tolist()

    @cached_property
    def confusions(self) -> list[ConfusedPair]:
        """The pairs of classes with most mistakes. It needs single-label data with labels."""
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
            if self[true] or self[given] or not self.patterns:
                names = self.classes[true], self.classes[given]
                rate = len(own) / int((record.labels[record.rows] == true).sum())
                behind = record.strongest_in(own, self[given])
                found.append(ConfusedPair(*names, len(own), rate, own.tolist(), behind))
        return found

    def carriers_in(self, inputs: Inputs, class_index: int) -> list[int]:
        reader, record = CellReader(self.classifier, inputs, 0), self.record
        rows = sample(record.rows, None, 0)
        pixels = Pixels(reader, reader.scores, rows)
        spots = SpotFinder(self.classifier, pixels, rows, record.classes)
        return spots.carriers(record.images_of(class_index), class_index)

    def contrast_in(self, inputs: Inputs, first: int, second: int, images: int = 24) -> Contrast:
        """Contrast two classes, on up to ``images`` correct images and mistakes of each."""
        names, record = (self.classes[first], self.classes[second]), self.record
        if self.task.many_labels or first == second:
            raise UsageError("A contrast needs two different classes that exclude each other.")
        self.require_patterns()
        if not (self[first] or self[second]):
            raise UsageError(f"Neither {quote(names[0])} nor {quote(names[1])} was audited.")
        reader = CellReader(self.classifier, inputs, images, self.dictionary.mean)

        def reasons(rows: Tensor, target: int, rival: int) -> list[Reason]:
            rows = sample(rows[torch.isin(rows, inputs.available())], images, 0)
            if not len(rows):
                return []
            ids, weights = shares_of(reader.read_all(rows, target, rival), self.dictionary, target)
            means = weights.sum(1).mean(0) / (1 + self.classifier.has_one_logit)
            found = [Reason(self.patterns[at], float(w)) for at, w in zip(ids, means, strict=True)]
            return sorted((one for one in found if one.weight > 0), key=lambda one: -one.weight)

        result = Contrast(names, {}, {}, {})
        for name, own, other in ((names[0], first, second), (names[1], second, first)):
            rows = record.rows[record.classes[record.rows] == own]
            wrong = rows[record.decisions[rows] == other]
            result.telling[name] = reasons(rows[record.decisions[rows] == own], own, other)
            result.mistakes[name], result.behind[name] = wrong.tolist(), reasons(wrong, other, own)
        return result
