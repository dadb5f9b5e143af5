"""An audit, as users and the rest of the library see it."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.backbone.transform import Transform
from xbottleneck.backbone.wrapped import Saved
from xbottleneck.base.checks import check_seed
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import sample
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.task import find_class
from xbottleneck.display import canvas
from xbottleneck.display.notebook import notebook_html
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.patterns import plots, repairing, text
from xbottleneck.patterns.album import Album, KeptImages
from xbottleneck.patterns.contrast import contrast
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.findings import Spot
from xbottleneck.patterns.labels import ClassLike
from xbottleneck.patterns.marks import read_marks
from xbottleneck.patterns.record import Record
from xbottleneck.patterns.repaired import Repaired
from xbottleneck.patterns.report import AuditSection
from xbottleneck.patterns.results import Contrast, Example, Pattern
from xbottleneck.patterns.state import AuditState
from xbottleneck.setup_check.labels import with_own_names

# Beside the patterns' examples, a saved audit keeps this many other images for `remove`.
_SPARE_IMAGES, _MISTAKES_KEPT = 200, 24


class Audit(AuditState):
    """What a classifier relies on. ``audit["cat"]`` is a class's patterns, the largest first.

    Attributes:
        patterns: Every `Pattern`, in order of id.
        classes: The class names.
        notes: What to know before believing it.
    """

    saved_as = "audit"

    def contrast(self, a: ClassLike, b: ClassLike, *, device: DeviceLike = "auto") -> Contrast:
        """The patterns that tell two classes apart, and those behind the mistakes between them."""
        first, second = (find_class(one, self.classes) for one in (a, b))
        with torch.inference_mode(False), placed(self.classifier, device):
            return contrast(self, first, second)

    def remove(
        self,
        patterns: Pattern | int | Iterable[Pattern | int] | str | os.PathLike[str],
        data: DataLike | None = None,
        *,
        seed: int = 0,
        device: DeviceLike = "auto",
        progress: bool = True,
    ) -> Repaired:
        """A new model that gives logits without relying on some patterns. Print it to see the cost.

        Args:
            patterns: Patterns or their ids; or the file of marks from the report's page.
            data: Labelled images. The last layer is then refitted on their training split, and
                measured on their test split.
            seed: For the images that the patterns are tried on.
            device: Where the model runs meanwhile.
            progress: Show a progress bar on standard error.
        """
        if isinstance(patterns, str | os.PathLike):
            patterns = read_marks(self, Path(patterns).expanduser())
        listed = patterns if isinstance(patterns, Iterable) else [patterns]
        if not (chosen := list(dict.fromkeys(map(self.pattern, listed)))):
            raise UsageError(
                "No pattern was given or marked as irrelevant, so none can be removed."
            )
        data = None if data is None else as_data(data, "train", progress=progress)
        data = data and with_own_names(data.read_by(self.backbone), self.classes)
        with torch.inference_mode(False):
            return repairing.remove(self, chosen, data, check_seed(seed), device, progress)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        which: ClassLike | Iterable[Pattern] | None = None,
    ) -> Figure:
        """Draw a row of crops for each of some patterns.

        Args:
            path: A file to write the picture to.
            which: A class, or a list of patterns. By default the suspects, or else the largest.
        """
        return canvas.plot(functools.partial(plots.draw, audit=self, which=which), path)

    def __repr__(self) -> str:
        return text.audit_text(self)

    def _repr_html_(self) -> str:
        draw, rows = (
            functools.partial(plots.draw, audit=self),
            text.pattern_rows(self.patterns[:200]),
        )
        return notebook_html(draw, text.headline(self), "pattern", rows)

    def section(self, request: ReportRequest) -> Section:
        return AuditSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        raise UsageError("An audit cannot be exported. Export the model that remove gives.")

    def config(self) -> dict[str, Any]:
        patterns = [
            vars(pattern) | {"examples": [list(example.spot) for example in pattern.examples]}
            for pattern in self.patterns
        ]
        return {
            "model": self.saved_as,
            **super().config(),
            "patterns": patterns,
            "notes": self.notes,
            "width": len(self.dictionary.mean),
            "tensor_shape": self.album.inputs.tensor_shape,
            "crops": len(self._kept_rows()),
        }

    def _kept_rows(self) -> set[int]:
        rows = {example.row for pattern in self.patterns for example in pattern.examples}
        rows |= {row for pair in self.confusions for row in pair.rows[:_MISTAKES_KEPT]}
        return rows | set(sample(self.record.rows, _SPARE_IMAGES, 0).tolist())

    def extra_tensors(self) -> dict[str, Tensor]:
        return self.record._asdict() | {
            f"album.{name}": part for name, part in self.album.packed(self._kept_rows()).items()
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        record = Record(*(saved.extra[name] for name in Record._fields))
        kept = {n.removeprefix("album."): t for n, t in saved.extra.items() if "album." in n}
        shape = config["tensor_shape"] and tuple(config["tensor_shape"])
        is_own = isinstance(saved.backbone.preprocessing, Transform)
        depth = saved.backbone.decoding.bit_depth if is_own else None
        album = Album(KeptImages(kept, len(record.labels), shape, depth), saved.backbone)
        patterns = [
            Pattern(**one | {"examples": [Example(Spot(*spot), album) for spot in one["examples"]]})
            for one in config["patterns"]
        ]
        parts = Dictionary.blank(len(patterns), config["width"]), record, album, patterns
        return cls(cls.saved_classifier(config, saved), config["classes"], *parts, config["notes"])
