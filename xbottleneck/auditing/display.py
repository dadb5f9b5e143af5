"""An audit as text, and its patterns as rows of crops."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from matplotlib.figure import Figure

from xbottleneck.auditing.contents import AuditContents
from xbottleneck.auditing.results import ConfusedPair
from xbottleneck.auditing.verdict import CANNOT_TELL, PASS, SHORTCUT
from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import (
    and_more,
    joined,
    percent,
    printable,
    signed,
    table_text,
    without_paths,
)
from xbottleneck.display.canvas import AGAINST, FAINT, short
from xbottleneck.evaluation.results import describe_history
from xbottleneck.models.task import ClassLike
from xbottleneck.patterns.pattern import Pattern, listed_patterns
from xbottleneck.patterns.search import EXAMPLES
from xbottleneck.swaps import display as cues
from xbottleneck.swaps.findings import NO_SIGN, UNCLEAR, Finding, causes_of, strongest_first

CAUTION = (
    "An audit cannot show that a model is free of shortcuts: it tests only these cues, on these "
    "images."
)
KEY = (
    "Share is the pattern's part of the class's evidence. Flips are other images that switch to "
    "the class when the pattern is pasted on them, with the control's rate in brackets. A name "
    "with ? was guessed by a model."
)
_EFFECT_KEY = (
    " Effect is the fall in the class's score when the pattern is hidden. Random is the fall when "
    "the same area is hidden elsewhere."
)
MOST_LISTED, _ROW = 12, 1.3
_MOST_DRAWN, _MOST_DOUBTS, _MOST_SUMMARISED = 4, 6, 5

Drawn: TypeAlias = ClassLike | Iterable[Pattern] | Finding | Iterable[Finding] | None


def headline(audit: AuditContents) -> str:
    return " ".join(verdict(audit)[:2])


def verdict(audit: AuditContents, most_doubts: int = _MOST_DOUBTS) -> list[str]:
    """The verdict in one sentence, followed by its evidence, its doubts or what was tested."""
    answer, shortcuts, doubts, accepted = audit.ruling
    has_baseline = audit.results.older is not None
    if answer == SHORTCUT:
        beyond = ", more than the baseline did" * has_baseline
        causes = causes_of(shortcuts, audit.questions)
        lines = [f"Shortcut found: the model relies on {cues.cause_names(causes)}{beyond}."]
        lines.append(causes[0].sentence)
        if rest := [f for f in shortcuts if f.cause and f.cue not in {c.cue for c in causes}]:
            lines.append(f"That also explains the findings for {cues.cue_names(rest)}.")
        lines += [_carried(one) for one in shortcuts if one.rows]
        lines += map(str, doubts[: bool(audit.questions and doubts)])
        lines += [f"It is weak on {group}." for group in audit.results.weak_groups[:1]]
    elif answer == PASS:
        what = "new or larger shortcut" if has_baseline else "shortcut"
        lines = cues.passed(audit.findings, what, audit.results.threshold)
    else:
        lines = [printable(f"Cannot tell: {doubts[0].reason}."), printable(doubts[0].remedy)]
        lines += map(str, doubts[1:most_doubts])
    if accepted:
        lines.append(f"It relies on {cues.cue_names(accepted)}, as the baseline did.")
    return lines + cues.asides(audit.findings)


def _carried(spot: Finding) -> str:
    return printable(
        f"About {len(spot.rows):,} images carry the spot of {spot.class_name}. The finding's rows "
        "list them."
    )


def unsound_concepts(audit: AuditContents) -> list[str]:
    """For a concept model, which concepts follow a cue, and the strongest evidence of that."""
    if not (findings := audit.concept_findings):
        return []
    if not (follows := audit.follows):
        tested, names = {one.concept for one in findings}, cues.cue_names(findings)
        unclear = sum(one.verdict == UNCLEAR for one in findings)
        doubt = f" Of the {len(findings):,} tests, {unclear:,} are unclear." * bool(unclear)
        return [f"None of {len(tested):,} concepts was shown to follow {names}.{doubt}"]
    listed = [f"{name} ({joined(own)})" for name, own in follows.items()]
    shown = ", ".join(listed[:MOST_LISTED])
    more = f", and {len(listed) - MOST_LISTED} more" * (len(listed) > MOST_LISTED)
    proof = strongest_first(one for one in findings if one.is_shortcut)[0].sentence
    return [printable(f"Concepts that follow a cue: {shown}{more}."), proof]


def facts(pattern: Pattern) -> list[str]:
    lines = [
        f"{pattern.share:.0%} of the evidence, in {pattern.coverage:.0%} of the class's images"
    ]
    if pattern.off_subject is not None:
        lines.append(f"{pattern.off_subject:.0%} of this pattern lies outside the subject")
    if pattern.effect is not None and pattern.random_effect is not None:
        own, other = signed(-pattern.effect), signed(-pattern.random_effect)
        lines.append(f"Hiding it changes the class's logit by {own} (another area: {other})")
    return lines


def pattern_rows(audit: AuditContents, patterns: Sequence[Pattern]) -> list[list[str]]:
    """A table with its header first, and no empty column."""
    tested = [one for one in audit.findings if one.pattern]
    tests = {one.pattern: f"{one.flips:.0%} ({one.control_flips:.0%})" for one in tested}
    rows = [["pattern", "class", "share", "in images", "off subject", "flips", "effect", "random"]]
    for one in patterns:
        rates = one.share, one.coverage, one.off_subject
        shares = ["" if v is None else f"{v:.0%}" for v in rates]
        effects = ["" if v is None else f"{v:z.2f}" for v in (one.effect, one.random_effect)]
        rows.append([one.title, printable(one.class_name), *shares, tests.get(one, ""), *effects])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return list(map(list, zip(*columns, strict=True)))


def confusion(pair: ConfusedPair) -> str:
    why = f", mostly because of {pair.behind.title}" if pair.behind else ""
    return printable(
        f"{pair.true_class} is predicted as {pair.predicted_class} in {pair.mistakes:,} of its "
        f"audited images ({pair.rate:.0%}){why}."
    )


def remarks(audit: AuditContents) -> list[str]:
    record, accuracy, held_out = audit.record, audit.accuracy, audit.held_out_accuracy
    images = f"{len(record.rows):,} images, {describe_history(audit.image_history.counts)}"
    lines = [f"{len(audit.patterns):,} patterns were found in {images}."]
    if not audit.patterns:
        lines = [f"The audit used {images}."]
    if held_out is not None:
        lines[0] += (
            f" The model's accuracy is {percent(held_out)} on the {len(record.held_out):,} that "
            f"are held out, and {percent(accuracy)} with the training images."
        )
    elif accuracy is not None:
        lines[0] += f" The model's accuracy on them is {percent(accuracy)}."
    if audit.patterns:
        check = (
            "As a check, the search was repeated. With another random seed, the patterns matched "
            "by {seeds:.0%}. With half of the images, they matched by {halves:.0%}."
        )
        lines.append(check.format(**audit.stability))
    return [*lines, *(printable(without_paths(note)) for note in audit.notes), CAUTION]


def audit_summary(audit: AuditContents) -> str:
    """The verdict with its evidence, the tests that showed something, and the caveats."""
    lines = [*verdict(audit, 1), *unsound_concepts(audit)]
    if audit.verdict == CANNOT_TELL and (reasons := [d.reason for d in audit.ruling.doubts[1:]]):
        lines.insert(2, printable(f"Also, {'; '.join(reasons[:_MOST_DOUBTS])}."))
    for spot in audit.questions if audit.verdict == SHORTCUT else ():  # the table has its figures
        lines[2:] = [line.replace(f" {spot.sentence}", "") for line in lines[2:]]
    worst = audit.groups.worst
    if worst and worst.accuracy < 1 and not any(str(worst) in line for line in lines):
        lines.append(f"The worst group is {worst}.")
    blocks = ["\n".join(lines)]
    if findings := [one for one in cues.worth_showing(audit.findings) if one.verdict != NO_SIGN]:
        shown = findings[:_MOST_SUMMARISED]
        table = table_text([row[:6] for row in cues.finding_rows(shown)], range(3, 6))
        first = shown[0].cue
        meaning = (
            f' "{first.capitalize()}" means {cues.MEANINGS[first]}.'
            if first in cues.MEANINGS
            else ""
        )
        blocks.append(f"{table}{and_more(len(findings) - len(shown))}\n{cues.FLIP_KEY}{meaning}")
    notes = [note for note in audit.notes if not note.startswith("Patterns have no names")]
    caveats = [printable(without_paths(one)) for one in (*audit.results.untested, *notes)]
    caveats += [audit.setup.warning, CAUTION * (audit.verdict == PASS)]
    return "\n\n".join(filter(None, [*blocks, "\n".join(filter(None, caveats))]))


def audit_text(audit: AuditContents) -> str:
    untested = map(printable, audit.results.untested)
    first = [*verdict(audit), *unsound_concepts(audit), *untested]
    blocks = ["\n".join(first), str(audit.setup)]
    if findings := cues.worth_showing(audit.findings):
        rest = len(findings) - cues.MOST_SHOWN
        table = table_text(cues.finding_rows(findings[: cues.MOST_SHOWN]), range(3, 8))
        blocks += [table + and_more(rest, "tests"), cues.KEY]
    blocks += [str(audit.groups) if audit.groups else "", "\n".join(audit.data.summary())]
    if shown := listed_patterns(audit.patterns)[:MOST_LISTED]:
        more = and_more(len(audit.patterns) - len(shown), "patterns")
        table = table_text(pattern_rows(audit, shown), range(2, 8)) + more
        key = KEY + _EFFECT_KEY * any(one.effect is not None for one in shown)
        blocks += ["What each class relies on most:", table, key]
    if suspects := audit.suspects[:MOST_LISTED]:
        blocks.append("\n".join(printable(f"{p.title} is suspect: {p.suspect}.") for p in suspects))
    blocks += ["\n".join(map(confusion, audit.confusions)), "\n".join(remarks(audit))]
    return "\n\n".join(filter(None, blocks))


def draw(figure: Figure, audit: AuditContents, which: Drawn = None) -> None:
    chosen: Any = which
    if which is None:
        findings = list(dict.fromkeys(audit.causes + audit.questions))
        findings = findings if audit.patterns else cues.worth_showing(audit.findings)
        chosen = cues.one_of_each_first([f for f in findings if f.examples])[:_MOST_DRAWN]
        chosen = chosen or listed_patterns(audit.patterns)[:MOST_LISTED]
        if not chosen:
            raise UsageError(
                "There is nothing to draw. This audit has no patterns, and no finding has "
                "pictures. A saved audit keeps none."
            )
    elif isinstance(which, str | int):
        chosen = audit[which]
    listed: list[Any] = list(chosen) if isinstance(chosen, Iterable) else [chosen]
    if listed and all(isinstance(one, Finding) for one in listed):
        cues.draw(figure, listed)
    else:
        audit.require_patterns()
        _draw_patterns(figure, list(map(audit.pattern, listed)))


def _draw_patterns(figure: Figure, patterns: Sequence[Pattern]) -> None:
    if not patterns:
        raise UsageError("There are no patterns to draw: that class was not audited.")
    figure.set_size_inches(12.4, _ROW * len(patterns) + 0.8)
    figure.suptitle("Patterns that the model relies on", fontsize=14, fontweight="bold")
    key = "Each crop is from another image. A name with ? was guessed by a model."
    figure.supxlabel(key, fontsize=9, color=FAINT)
    ratios = [3.6] + [1] * EXAMPLES
    grid = figure.subplots(len(patterns), EXAMPLES + 1, squeeze=False, width_ratios=ratios)
    for (label, *cells), pattern in zip(grid, patterns, strict=True):
        for axes in (label, *cells):
            axes.set_axis_off()
        for axes, example in zip(cells, pattern.examples, strict=False):
            axes.imshow(example.image)
        heading = f"{short(pattern.class_name, 26)}: {short(pattern.title, 26)}"
        label.text(0, 0.98, heading, va="top", fontweight="bold", in_layout=False)
        label.text(0, 0.78, "\n".join(facts(pattern)), va="top", size=9, in_layout=False)
        if pattern.suspect:
            reason = textwrap.fill(f"Suspect: {pattern.suspect}.", 62)
            label.text(0, 0.38, reason, va="top", size=9, color=AGAINST, in_layout=False)
