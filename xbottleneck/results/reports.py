"""All that a report shows, before it is made into a page."""

from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from xbottleneck.concepts import Concepts
from xbottleneck.results.analyses import Curves
from xbottleneck.results.comparisons import Comparison
from xbottleneck.results.concepts import Explanation
from xbottleneck.results.debates import Debate
from xbottleneck.results.measures import Evaluation


class Saliency(NamedTuple):
    """One baseline's H×W map, and its completeness error if it has a sum rule."""

    method: str
    map: Tensor
    error: float | None


@dataclass(frozen=True, eq=False)
class Case:
    """One image.

    Attributes:
        name: Its file, from the folder that holds all of the data; or its row.
        label: Its class in the data, if that is known.
        truth: Each concept's value in the data, as an index; -1 where unknown.
        terms: n×(1+v)×classes: each concept's part of the logits as the model read it, and then
            under each of its values. None if corrections do not simply add up.
    """

    name: str
    image: Image.Image
    label: str | None
    logits: Tensor
    explanation: Explanation | None
    truth: list[int]
    terms: Tensor | None
    debate: Debate | None
    baselines: list[Saliency]


@dataclass(eq=False)
class Findings:
    """The measures on a whole split. Each is None where it does not apply.

    Attributes:
        not_live: Why the page cannot follow a correction, if it cannot.
        is_debate_separate: Whether the debate is about another classifier than the one shown.
    """

    title: str
    split: str
    size: int
    classes: list[str]
    concepts: Concepts
    has_files: bool
    scores: Evaluation | None = None
    curves: Curves | None = None
    debate_scores: Evaluation | None = None
    comparison: Comparison | None = None
    not_live: str | None = None
    is_debate_separate: bool = False
    warnings: list[str] = field(default_factory=list)
