"""An audit's verdict. The text, the exit status, the JSON and the page all give the same one.

A pass needs evidence: each test ran or was waived, each effect is bounded, and no group is
significantly far behind. Each obstacle to a pass is a `Doubt`, which says what would settle it.
"""

import math
import shlex
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import joined, key, printable, quote_all
from xbottleneck.confounds.groups import Group
from xbottleneck.swaps.display import cue_names
from xbottleneck.swaps.findings import UNCLEAR, Differences, Finding, strongest_first

PASS, SHORTCUT, CANNOT_TELL = "pass", "shortcut", "cannot tell"
# What ``allow=`` calls the comparison of groups, and the check that classes share their sources.
GROUPS, SOURCES = "groups", "sources"
_MOST_NAMED = 3


class Doubt(NamedTuple):
    """An obstacle to a pass. ``reason`` is a clause, and ``remedy`` says what would settle it."""

    reason: str
    remedy: str

    def __repr__(self) -> str:
        return printable(f"{self.reason[:1].upper()}{self.reason[1:]}. {self.remedy}")


NOTHING_TESTED = Doubt(
    "no cue that could be a shortcut was tested",
    "Test a cue that has a donor, on at least 32 images of each class.",
)
NO_SKILL = Doubt(
    "on these images the model is not shown to do better than guessing",
    "Give more labelled images, or check that they are of the model's kind.",
)
NO_GROUPS = Doubt(
    "no group is large enough to be measured",
    f"Choose a column with fewer values for --by, or waive that with --allow {GROUPS}.",
)
EARLIER_VERSION = Doubt(
    "this audit is from an earlier version, whose tests did not bound an effect",
    "Audit the model again.",
)


def no_subject(cues: Sequence[str]) -> Doubt:
    names = list(dict.fromkeys(cues))
    return Doubt(
        f"the {joined(names)} could not be tested without knowing where the subject is",
        "Give a mask for every image with --subject FOLDER, or waive that test with "
        f"{' '.join(_allow(name, None) for name in names)}.",
    )


def separate_sources(reason: str) -> Doubt:
    return Doubt(
        reason,
        "A source can leave traces that no swap moves, so add images of each class from another "
        f"class's source. To waive that, pass --allow {SOURCES}.",
    )


def too_few_images(classes: Sequence[str]) -> Doubt:
    return Doubt(
        f"there are too few images to test {quote_all(classes, _MOST_NAMED)}",
        "Give at least 32 images of each class, or name the classes to test with --only.",
    )


def over_budget(classes: Sequence[str]) -> Doubt:
    return Doubt(
        f"{len(classes):,} classes were beyond the budget, such as {quote_all(classes[:3])}",
        "The likeliest classes were tested first. Raise --budget, or name the classes to test with "
        "--only.",
    )


class Baseline(NamedTuple):
    """What an older model's audit found, and the identity of its images."""

    findings: list[Finding]
    weak_groups: list[Group]
    data: str | None

    def require_same_images(self, identity: str | None) -> Self:
        if not self.findings:
            raise UsageError("The baseline holds no tests to compare with. Audit that model again.")
        if self.data != identity:
            raise UsageError(
                "The baseline is an audit of other images, so a difference would say nothing of "
                "the two models. Audit the older model on these images, and use that audit."
            )
        return self


class Verdict(NamedTuple):
    """The answer, with the shortcuts or the doubts behind it.

    Attributes:
        accepted: The shortcuts that do not count, since the baseline has them too.
    """

    answer: str
    shortcuts: list[Finding]
    doubts: list[Doubt]
    accepted: list[Finding]

    @classmethod
    def of(
        cls,
        findings: Sequence[Finding],
        weak_groups: Sequence[Group],
        gaps: Iterable[Doubt],
        older: Sequence[Finding] | None,
        images: int,
    ) -> Self:
        """``gaps`` are what could not be tested, and ``older`` are the baseline's findings."""
        shortcuts = counted = strongest_first(one for one in findings if one.is_shortcut)
        known = {one.key for one in older or () if one.is_shortcut or one.is_question}
        if older is not None:
            changes = Differences.between(older, findings)
            worse = {one.key for one in (*changes.new, *(own for _, own in changes.larger))}
            counted = [one for one in shortcuts if one.key in worse]
        tests = [one for one in findings if one.has_control]
        doubts = [*gaps, _weak(weak_groups)] if weak_groups else list(gaps)
        binding = [one for one in tests if not one.allowed and one.key not in known]
        if asked := strongest_first(one for one in binding if one.is_question and not one.cause):
            doubts.insert(0, _question(asked))
        if unclear := [one for one in binding if one.verdict == UNCLEAR and not one.is_question]:
            doubts.append(_open(unclear, images))
        doubts = doubts or [NOTHING_TESTED] * (not tests)
        answer = SHORTCUT if counted else CANNOT_TELL if doubts else PASS
        return cls(answer, counted, doubts, [one for one in shortcuts if one not in counted])


def same_group(group: Group) -> tuple[Any, ...]:
    return tuple(map(key, group[:3]))


def _weak(groups: Sequence[Group]) -> Doubt:
    more = f" {len(groups):,} groups are far behind in all." * (len(groups) > 1)
    flag = _allow(GROUPS, None if more else groups[0].class_name)
    return Doubt(
        f"it is weak on {groups[0]}",
        f"{more} A swap shows a shortcut only on images in which the cue follows the class, so "
        f"audit the training images too. To accept that, pass {flag}.".lstrip(),
    )


def _question(spots: list[Finding]) -> Doubt:
    classes = [str(one.class_name) for one in spots]
    flag = _allow(spots[0].cue, None if spots[1:] else classes[0])
    return Doubt(
        f"a small spot {'flips' if spots[0].is_shown else 'may flip'} predictions to "
        f"{quote_all(classes, _MOST_NAMED)}",
        f"{spots[0].sentence} Look at its crops on the page. If they show an artefact, such as ink "
        f"or a tube, mark it as a shortcut there. If they show the subject itself, pass {flag}.",
    )


def _open(unclear: list[Finding], images: int) -> Doubt:
    ranked = sorted(unclear, key=lambda one: -one.extra_flips)
    more = "Images of many more patients"
    if all(factors := [one.shortfall or 0 for one in unclear]):
        more = f"About {10 * math.ceil((max(factors) - 1) * images / 10):,} more images"
    flags = list(dict.fromkeys(_allow(one.cue, one.class_name) for one in ranked))
    if len(flags) > _MOST_NAMED:
        flags = list(dict.fromkeys(_allow(one.cue, None) for one in ranked))
    count, them = (f"{len(ranked):,} tests", "them") if ranked[1:] else ("a test", "it")
    return Doubt(
        f"{count} of {cue_names(ranked)} {'are' if ranked[1:] else 'is'} unclear",
        f"{ranked[0].sentence} {more} would settle {them}. "
        f"To waive {them}, pass {' '.join(flags)}.",
    )


def _allow(cue: str, class_name: str | None) -> str:
    return shlex.join(["--allow", cue if class_name is None else f"{cue}:{class_name}"])
