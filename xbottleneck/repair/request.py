"""What a repair is asked to do. `auditing.removal` builds the request from an audit."""

from dataclasses import dataclass

import pandas as pd

from xbottleneck.confounds.data_check import DataCheck
from xbottleneck.data.dataset import Data
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.swaps.augmentation import Target
from xbottleneck.swaps.cue import CheckedCue
from xbottleneck.swaps.subject import SubjectFinder, SubjectLike


@dataclass(frozen=True, kw_only=True)
class RepairRequest:
    """What to remove from a classifier, and on which images.

    Attributes:
        classes: The names of the model's classes.
        small_classes: The classes of a target whose ``class_index`` is None.
        dictionary: The dictionary that locates the targets' patterns.
        check: The result of `check_data` for ``data``, if it is already known.
        cues: The cues that are tested again after the repair.
        allowed: The `Finding.key` of each test that is not run again, since its cue is allowed.
        spared: The classes that the user allows to rely on a cue.
        has_distinct_subject: Whether ``subject="auto"`` is known to work on such images.
        found_masks: The audit's automatic masks, if they are of these images.
        columns: The groups that are balanced, and on which the repair is judged.
    """

    targets: list[Target]
    classes: list[str]
    small_classes: list[int]
    dictionary: Dictionary
    data: Data
    check: DataCheck | None
    cues: list[CheckedCue]
    allowed: set[tuple[str, str]]
    spared: set[int]
    subject: SubjectLike
    has_distinct_subject: bool
    found_masks: SubjectFinder | None
    columns: dict[str, pd.Categorical]
    threshold: float

    def classes_of(self, *targets: Target) -> list[int]:
        """The classes that some targets are removed for."""
        each = (self.small_classes if t.class_index is None else [t.class_index] for t in targets)
        return sorted(set().union(*each))

    def title(self, target: Target) -> str:
        at = target.class_index
        return f"{target.title} of {'the small classes' if at is None else self.classes[at]}"
