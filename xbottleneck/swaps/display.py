"""Findings in words, and their proof in pictures."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import joined, printable
from xbottleneck.display.canvas import AGAINST, FAINT, INK, short
from xbottleneck.swaps.findings import (
    FRAGILE,
    RELIES,
    Finding,
    Picture,
    Swap,
    strongest_first,
)

KEY = (
    "Flips are other classes' images that are given to the class once they have its cue; control, "
    "once they have their own class's. Share is how far the cue moves the model from one class to "
    "the other."
)
PICTURE_KEY = "Under each picture is the model's answer. The control has its own class's cue."
OVERLAP = "Cues overlap: a border has its own tone and grain, so several may be one shortcut."
MOST_SHOWN = 12
MEANINGS = {
    "background": "everything but the subject",
    "border": "the picture's outer edge",
    "tone": "brightness, contrast and colour cast",
    "grain": "faint noise and sharpness",
    "pattern": "a patch away from the subject",
}


def cue_names(findings: Sequence[Finding]) -> str:
    return printable(joined(list(dict.fromkeys(one.cue for one in findings))))


def passed(findings: Sequence[Finding], what: str, threshold: float) -> list[str]:
    """That no such thing was found, and what the tests showed."""
    tests = [one for one in findings if one.has_control and not one.allowed]
    if not tests:
        return ["Pass: you allowed every cue that was tested."]
    return [
        f"Pass: no {what} was found in {len(tests):,} tests of {cue_names(tests)}.",
        f"Each test that showed no sign flips significantly under {2 * threshold:.0%} more images "
        "than its control.",
    ]


def asides(findings: Sequence[Finding]) -> list[str]:
    """What was found, and does not count for the verdict."""
    lines = []
    if fair := [f for f in findings if f.verdict == RELIES and f.allowed and not _is_on_subject(f)]:
        lines.append(f"It relies on {cue_names(fair)} where you allowed that.")
    if fragile := strongest_first(one for one in findings if one.verdict == FRAGILE):
        lines.append(
            f"Fragile: {fragile[0].sentence} That has no control, so it shows no shortcut."
        )
    return lines


def _is_on_subject(finding: Finding) -> bool:
    return finding.pattern is not None and not finding.pattern.is_off_subject


def worth_showing(findings: Sequence[Finding]) -> list[Finding]:
    """Shortcuts first. Patterns on the subject are listed with the other patterns."""
    own = strongest_first(one for one in findings if not _is_on_subject(one))
    return sorted(own, key=lambda one: (not one.is_shortcut, not one.is_shown))


def one_of_each_first(findings: Sequence[Finding]) -> list[Finding]:
    """Each cue's first, before a second of any. Shortcuts stay ahead of the rest."""
    firsts = {one.cue: one for one in reversed(findings)}.values()
    return sorted(findings, key=lambda one: (not one.is_shortcut, one not in firsts))


def finding_rows(findings: Sequence[Finding]) -> list[list[str]]:
    """A table with its header first."""
    rows = [["cue", "class", "verdict", "flips", "control", "difference", "share", "images"]]
    for one in findings:
        rates = [
            "" if v is None else f"{v:z.0%}" for v in (one.flips, one.control_flips, one.share)
        ]
        name = printable(one.class_name or "(small classes)")
        said = one.verdict + ", allowed" * one.allowed
        rows.append(
            [one.title, name, said, *rates[:2], one.extra_flips.span, rates[2], f"{one.images:,}"]
        )
    return rows


def captioned(finding: Finding, swap: Swap) -> list[tuple[str, Picture]]:
    """A swap's pictures in the order of the story."""
    what = "pattern" if finding.pattern else finding.title
    if swap.donor is None or swap.control is None:
        return [("Before", swap.before), (f"With {what}", swap.after)]
    return [
        ("Before", swap.before),
        ("The donor", swap.donor),
        (f"With the donor's {what}", swap.after),
        ("The control", swap.control),
    ]


def draw(figure: Figure, findings: Sequence[Finding]) -> None:
    """A row for each finding, with two of its swaps."""
    if not (findings := [one for one in findings if one.examples]):
        raise UsageError("These findings have no pictures. A saved audit keeps none.")
    figure.set_size_inches(13, 2.35 * len(findings) + 0.4)
    figure.supxlabel(PICTURE_KEY, fontsize=9, color=FAINT)
    for part, finding in zip(
        figure.subfigures(len(findings), squeeze=False)[:, 0], findings, strict=True
    ):
        title = textwrap.fill(f"{finding.verdict.capitalize()}. {finding.sentence}", 150)
        part.suptitle(title, x=0.005, ha="left", size=10, fontweight="bold")
        grid = part.subplots(1, 9, width_ratios=[1, 1, 1, 1, 0.1, 1, 1, 1, 1])
        for axes in grid:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for cells, swap in zip((grid[:4], grid[5:]), finding.examples, strict=False):
            for axes, (caption, picture) in zip(cells, captioned(finding, swap), strict=False):
                is_flip = picture is swap.after and picture.answer != swap.before.answer
                axes.imshow(picture.image)
                axes.set_title(short(caption, 28), size=8, color=FAINT)
                answer = f"{short(picture.answer, 18)} ({picture.probability:.0%})"
                axes.set_xlabel(answer, size=9, color=AGAINST if is_flip else INK)
