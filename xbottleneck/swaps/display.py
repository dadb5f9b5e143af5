"""Findings as text, as a table and as a figure of example swaps."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import joined, printable
from xbottleneck.display.canvas import AGAINST, FAINT, INK, short
from xbottleneck.swaps.findings import FRAGILE, RELIES, Finding, Picture, Swap, strongest_first

FLIP_KEY = (
    "Flips are images of other classes that are predicted as this class once they are given its "
    "cue. In the control, they are given the cue of their own class."
)
KEY = (
    f"{FLIP_KEY} Share compares the cue's effect on the model's score with the effect of replacing "
    "the whole image."
)
PICTURE_KEY = "Under each picture is the model's prediction. The control has its own class's cue."
MOST_SHOWN = 12
MEANINGS = {
    "background": "everything but the subject",
    "border": "the picture's outer edge",
    "tone": "brightness, contrast and colour cast",
    "grain": "faint noise and compression",
    "saturation": "how vivid the colours are",
    "sharpness": "how strong the fine detail is",
    "spot": "the few pixels that the class relies on most",
    "pattern": "a recurring patch that the model uses as evidence",
}


def cue_names(findings: Sequence[Finding]) -> str:
    return printable(joined(list(dict.fromkeys(one.cue for one in findings))))


def cause_names(findings: Sequence[Finding]) -> str:
    """The cues as the object of a sentence, as in "a spot and the border"."""
    names = dict.fromkeys(one.cue for one in findings)
    return printable(joined([f"{'a' if n in ('spot', 'pattern') else 'the'} {n}" for n in names]))


def passed(findings: Sequence[Finding], what: str, threshold: float) -> list[str]:
    """The lines that announce a pass. ``what`` names the thing that was not found."""
    tests = [one for one in findings if one.has_control and not one.allowed]
    if not tests:
        return ["Pass: you allowed every cue that was tested."]
    return [
        f"Pass: no {what} was found in {len(tests):,} tests of {cue_names(tests)}.",
        "In each test that showed no sign, swapping the cue changes significantly fewer than "
        f"{2 * threshold:.0%} of the predictions, beyond those that the control changes.",
    ]


def asides(findings: Sequence[Finding]) -> list[str]:
    """The lines about findings that do not affect the verdict."""
    lines = []
    if fair := [f for f in findings if f.verdict == RELIES and f.allowed and not _is_on_subject(f)]:
        lines.append(f"It relies on {cue_names(fair)} where you allowed that.")
    if fragile := strongest_first(one for one in findings if one.verdict == FRAGILE):
        lines.append(f"Fragile: {fragile[0].sentence} With no control, this shows no shortcut.")
    return lines


def _is_on_subject(finding: Finding) -> bool:
    return finding.pattern is not None and not finding.pattern.is_off_subject


def worth_showing(findings: Sequence[Finding]) -> list[Finding]:
    """The findings to list, shortcuts first, and each cause above those that it explains.

    An audit of an earlier version also tested patterns on the subject, which are left out.
    """
    own = strongest_first(one for one in findings if not _is_on_subject(one))
    own.sort(key=lambda one: (not one.is_shortcut, not one.is_question, not one.is_shown))
    lasts = {one.cue: one for one in own if (one.is_shown or one.is_question) and not one.cause}
    beneath = defaultdict(list)
    for one in own:
        beneath[lasts.get(one.cause or "")].append(one)
    return [each for one in beneath[None] for each in (one, *beneath[one])]


def one_of_each_first(findings: Sequence[Finding]) -> list[Finding]:
    """Put each cue's first finding before any cue's second. Shortcuts stay ahead of the rest."""
    firsts = {one.cue: one for one in reversed(findings)}.values()
    return sorted(
        findings, key=lambda one: (not one.is_shortcut, bool(one.cause), one not in firsts)
    )


def finding_rows(findings: Sequence[Finding]) -> list[list[str]]:
    """A table with its header first."""
    rows = [
        ["cue", "class", "verdict", "flips", "control", "difference (95% CI)", "share", "images"]
    ]
    for one in findings:
        rates = one.flips, one.control_flips, one.share
        flips, control, share = ("" if rate is None else f"{rate:z.0%}" for rate in rates)
        name = printable(one.class_name or "(small classes)")
        verdict, gap = verdict_words(one), one.extra_flips
        span = f"{100 * gap:+z.0f} points ({100 * gap.low:z.0f} to {100 * gap.high:z.0f})"
        rows.append([one.title, name, verdict, flips, control, span, share, f"{one.images:,}"])
    return rows


def verdict_words(finding: Finding) -> str:
    if finding.cause:
        return f"side effect of the {finding.cause}"
    return (
        "is it an artefact?"
        if finding.is_question
        else finding.verdict + ", allowed" * finding.allowed
    )


def captioned(finding: Finding, swap: Swap) -> list[tuple[str, Picture]]:
    """A swap's pictures with their captions, in reading order."""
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
    """Draw a row for each finding, with two of its swaps."""
    if not (findings := [one for one in findings if one.examples]):
        raise UsageError("These findings have no pictures. A saved audit keeps none.")
    figure.set_size_inches(13, 2.35 * len(findings) + 0.4)
    figure.supxlabel(PICTURE_KEY, fontsize=9, color=FAINT)
    parts = figure.subfigures(len(findings), squeeze=False)[:, 0]
    for part, finding in zip(parts, findings, strict=True):
        title = textwrap.fill(
            f"{verdict_words(finding).capitalize()}. {finding.sentence}".replace("?.", "?"), 150
        )
        part.suptitle(title, x=0.005, ha="left", size=10, fontweight="bold")
        grid = part.subplots(1, 9, width_ratios=[1, 1, 1, 1, 0.1, 1, 1, 1, 1])
        for axes in grid:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, crop in zip(grid[5:], finding.crops, strict=False):
            axes.imshow(crop)
            axes.set_title("The spot, close up", size=8, color=FAINT)
        for cells, swap in zip(
            (grid[:4], grid[5:]), finding.examples[: 1 if finding.crops else 2], strict=False
        ):
            for axes, (caption, picture) in zip(cells, captioned(finding, swap), strict=False):
                is_flip = picture is swap.after and picture.answer != swap.before.answer
                axes.imshow(picture.image)
                axes.set_title(short(caption, 28), size=8, color=FAINT)
                answer = f"{short(picture.answer, 18)} ({picture.probability:.0%})"
                axes.set_xlabel(answer, size=9, color=AGAINST if is_flip else INK)
