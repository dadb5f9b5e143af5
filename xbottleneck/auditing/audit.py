"""An audit: what it holds, and what can be asked of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.auditing import display
from xbottleneck.auditing.confusions import confusions, contrast
from xbottleneck.auditing.experiments import Results
from xbottleneck.auditing.report import AuditSection
from xbottleneck.auditing.results import ConfusedPair, Contrast, Record
from xbottleneck.auditing.verdict import Baseline, Verdict
from xbottleneck.base.devices import DeviceLike, choose_device, device_of, placed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote, quote_all, without_paths
from xbottleneck.confounds.groups import ByLike
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data
from xbottleneck.display import canvas
from xbottleneck.display.canvas import notebook_html
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import ImageHistory
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.declaration import Setup
from xbottleneck.models.task import UNKNOWN_CLASS, ClassLike, find_class
from xbottleneck.models.wrapped import CropFiles, Saveable, Saved
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.examples import ImageSource, KeptCrops, Spot
from xbottleneck.patterns.pattern import Example, Pattern, identity_of, listed_patterns
from xbottleneck.repair.model import Repaired
from xbottleneck.repair.remove import Removal
from xbottleneck.repair.request import AS_AUDITED, WhatLike, request_of
from xbottleneck.swaps.audited import SubjectSource, require_audit
from xbottleneck.swaps.augmentation import Swaps
from xbottleneck.swaps.cue import CueLike
from xbottleneck.swaps.findings import Differences, Finding, strongest_first
from xbottleneck.swaps.subject import SubjectLike
from xbottleneck.training.settings import Settings


class AuditedData(NamedTuple):
    """What an audit was made from.

    Attributes:
        data: The `identity` of its inputs; None if it was saved before that was kept.
        tensor_shape: Theirs.
        knows_history: Whether the images that `Record.trained` lacks are known to be unseen.
    """

    data: str | None
    tensor_shape: tuple[int, ...] | None
    knows_history: bool


class Audit(Saveable):
    """What a classifier relies on. ``audit["cat"]`` is a class's patterns, the largest first.

    Attributes:
        findings: A `Finding` for every test.
        concept_findings: For a concept model, one for each concept and cue.
        results: Those, with the `threshold`, what was ``untested``, and a few ``masks`` to look at.
        groups: The accuracy of each class within each group of images, and the ``worst``.
        data: What `check_data` gives for its data.
        patterns: Every `Pattern`, in order of id.
        classes: The class names.
        notes: What to know before believing it.
        image_source: Its images. A loaded audit has none.
        identity: A pattern's id means something only within one audit.
    """

    saved_as = "audit"

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        dictionary: Dictionary,
        record: Record,
        image_source: ImageSource | None,
        patterns: list[Pattern],
        notes: list[str],
        source: AuditedData,
        results: Results,
        identity: str | None = None,
    ) -> None:
        self._network = BareClassifier(classifier, classes).eval()
        self.classifier, self.backbone = classifier, classifier.backbone
        self.classes, self.task = self._network.classes, classifier.task
        self.dictionary, self.record, self.image_source = dictionary, record, image_source
        self.patterns, self.notes, self.source = patterns, notes, source
        self.results, self.findings = results, results.findings
        self.concept_findings = results.concepts
        self.groups, self.data = results.groups, results.data
        self.identity = identity or identity_of(patterns)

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
        if (plan := self.results.plan) and self.results.audited:
            return plan.subject, self.results.audited, sample(self.record.rows, None, 0)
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
        """The `verdict`, with what it rests on."""
        own, images = self.results, len(self.record.rows)
        return Verdict.of(self.findings, own.weak_groups, own.gaps, own.older, images)

    @property
    def verdict(self) -> str:
        """``"pass"``, ``"shortcut"`` or ``"cannot tell"``."""
        return self.ruling.answer

    @property
    def doubts(self) -> list[str]:
        """Whatever but a shortcut stands in the way of a pass, each with what would settle it."""
        return list(map(str, self.ruling.doubts))

    @property
    def shortcuts(self) -> list[Finding]:
        """The findings that the model relies on and that are not allowed, the strongest first."""
        return strongest_first(one for one in self.findings if one.is_shortcut)

    @property
    def follows(self) -> dict[str, list[str]]:
        """The concepts that are shown to follow a cue that is not allowed, each with those cues."""
        found: dict[str, list[str]] = {}
        for one in strongest_first(one for one in self.concept_findings if one.is_shortcut):
            found.setdefault(str(one.concept), []).append(one.cue)
        return found

    @property
    def suspects(self) -> list[Pattern]:
        """The patterns that lie off the subject and are shown to push, the strongest first."""
        return [one for one in listed_patterns(self.patterns) if one.suspect]

    def against(self, older: Audit) -> Differences:
        """The shortcuts that are new, gone or changed since the audit of an older checkpoint."""
        baseline = require_audit(older, "older").as_baseline().require_same_images(self.source.data)
        return Differences.between(baseline.findings, self.findings)

    def as_baseline(self) -> Baseline:
        return self.results.as_baseline(self.source.data)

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
        """The same on the data's own test split, and without any that it was trained on."""
        return self._accuracy(self.record.held_out)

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
        return confusions(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures, ready for JSON."""
        return {
            "verdict": self.verdict,
            "headline": display.headline(self),
            "doubts": self.doubts,
            "shortcuts": [one.to_dict() for one in self.shortcuts],
            "findings": [one.to_dict() for one in self.findings],
            "follows": self.follows,
            "concept_findings": [one.to_dict() for one in self.concept_findings],
            "threshold": self.results.threshold,
            "untested": self.results.untested,
            "groups": [one.to_dict() for one in self.groups],
            "data": self.data.config(),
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

    def contrast(
        self,
        a: ClassLike,
        b: ClassLike,
        data: DataLike | None = None,
        *,
        device: DeviceLike = "auto",
    ) -> Contrast:
        """The patterns that tell two classes apart, and those behind the mistakes between them.

        Args:
            data: The audited images, which an audit from `load` needs again.
        """
        first, second = (find_class(one, self.classes) for one in (a, b))
        given = None if data is None else as_data(data).read_by(self.backbone)
        if given is not None and not self.is_of(given):
            raise DataError(
                "These are not the images that were audited. Give those, or audit these."
            )
        inputs = (self.require_images() if given is None else given).inputs
        with torch.inference_mode(False), placed(self.classifier, device):
            return contrast(self, inputs, first, second)

    def remove(
        self,
        what: WhatLike,
        data: DataLike | None = None,
        finetune: bool = False,
        *,
        by: ByLike = None,
        cues: CueLike | Iterable[CueLike] | None = None,
        subject: SubjectLike = AS_AUDITED,
        protect_missing: bool = True,
        seed: int = 0,
        device: DeviceLike = "auto",
        progress: bool = True,
        **settings: Any,
    ) -> Repaired:
        """A new model that has learnt to do without some cues. Print it to see whether that worked.

        Args:
            what: Findings, such as `shortcuts`; patterns or their ids; or the page's file of marks,
                for all that it marks as a shortcut and the `shortcuts` that it leaves unmarked.
            data: Images, by default the audited ones. It learns from their training split, and is
                judged on the others. An audit from `load` needs them again.
            finetune: Train every layer, and not only the last.
            by: As for `audit`. Each group then counts alike, and the verdict rests on the groups.
            cues: Your own, which an audit from `load` needs again; and likewise
            subject: your masks or boxes.
            protect_missing: Make only changes that cannot harm a class with too few images to
                measure, and refuse if there are none.
            seed: For the images that are held out, and for the donors.
            device: Where the model runs meanwhile.
            progress: Show progress bars on standard error.
            settings: With ``finetune``, as for `fit`: ``epochs``, ``learning_rate``,
                ``batch_size``, ``resume`` and so on.
        """
        if settings and not finetune:
            raise UsageError(f"remove takes {quote_all(settings)} only with finetune=True.")
        if finetune and getattr(self.classifier.wrapped, "concepts", None):
            raise UsageError("Fine-tuning would undo this model's concepts. Leave finetune out.")
        plan = Settings.of(settings | {"seed": seed, "device": device, "progress": progress})
        request = request_of(self, what, data, cues, subject, by, progress)
        request = request._replace(protect_missing=protect_missing)
        with torch.inference_mode(False):
            classifier = FrozenClassifier.copying(self)
            home = device_of(classifier)
            with placed(classifier, device):
                how = plan.seed, progress, plan if finetune else None
                repaired = Removal(self, classifier, request, *how).run()
            return repaired.to(home)

    def swaps(
        self,
        what: WhatLike,
        data: DataLike | None = None,
        *,
        cues: CueLike | Iterable[CueLike] | None = None,
        subject: SubjectLike = AS_AUDITED,
        device: DeviceLike = "auto",
    ) -> Swaps:
        """The swaps that `remove` learns from, as a transform of batches for your own loop.

        The arguments are those of `remove`. The donors are the data's training images.
        """
        request = request_of(self, what, data, cues, subject, (), False)
        with torch.inference_mode(False):
            classifier = FrozenClassifier.copying(self)
            classifier.to(choose_device(device, classifier))
            return Removal(self, classifier, request, 0, False).swaps()

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        which: display.Drawn = None,
        *,
        overwrite: bool = False,
    ) -> Figure:
        """Draw the proof of some findings, or a row of crops for each of some patterns.

        Args:
            path: A file to write the picture to.
            which: A class, or a list of patterns or of findings. By default the shortcuts, or else
                the largest patterns.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        return canvas.plot(
            functools.partial(display.draw, audit=self, which=which), path, overwrite
        )

    def __repr__(self) -> str:
        return display.audit_text(self)

    def _repr_html_(self) -> str:
        draw = functools.partial(display.draw, audit=self)
        rows = display.pattern_rows(self, self.patterns[:200])
        return notebook_html(draw, display.headline(self), "pattern", rows)

    def section(self, request: ReportRequest) -> Section:
        return AuditSection(request, self)

    def config(self) -> dict[str, Any]:
        patterns = [
            vars(pattern) | {"examples": [[*one.spot, *one.box] for one in pattern.examples]}
            for pattern in self.patterns
        ]
        return {
            "model": self.saved_as,
            **self.network.config(),
            "identity": self.identity,
            "patterns": patterns,
            "results": self.results.config(),
            "notes": list(map(without_paths, self.notes)),
            **self.source._asdict(),
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        return self.network.extra_tensors() | self.record._asdict() | self.dictionary.state_dict()

    def crops(self, most: int | None) -> CropFiles:
        return {p.id: [e.source.file(e.spot) for e in p.examples[:most]] for p in self.patterns}

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        return {one["id"]: one["given_name"] for one in config["patterns"] if one["given_name"]}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        record = Record(*(saved.extra[name] for name in Record._fields))
        whole = saved.legacy.get("whole_images")
        image_source = None if whole is None else ImageSource(whole, saved.backbone)

        def examples(pattern: dict[str, Any]) -> list[Example]:
            if image_source is not None:
                return [Example(Spot(*spot), image_source) for spot in pattern["examples"]]
            pairs = zip(pattern["examples"], saved.crops.get(pattern["id"], ()), strict=False)
            kept = {Spot(*one[:3]): (tuple(one[3:]), file) for one, file in pairs}
            return [Example(spot, KeptCrops(kept)) for spot in kept]

        patterns = [Pattern(**one | {"examples": examples(one)}) for one in config["patterns"]]
        source = AuditedData(*(config[name] for name in AuditedData._fields))
        return cls(
            BareClassifier.saved_classifier(config, saved),
            config["classes"],
            Dictionary(*(saved.extra[name] for name in Dictionary.TENSORS)),
            record,
            image_source,
            patterns,
            config["notes"],
            source,
            Results.from_config(config["results"], patterns),
            config["identity"],
        )
