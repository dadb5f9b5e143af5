"""An explanation in words and as a picture."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from xbottleneck.base.text import joined, percent, printable, signed, table_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import AGAINST, FAINT, FOR, INK, OTHER, short
from xbottleneck.evaluation.explanations import SummaryRow
from xbottleneck.labelling.checks import Check
from xbottleneck.models.task import task_of

if TYPE_CHECKING:
    from xbottleneck.concepts.results import ConceptReading, Explanation


_MOST_CONCEPTS, _REASONS = 20, 2

_WIDTH, _MAPS_ACROSS = 13.0, 6


def strongest(explanation: Explanation, top: int) -> tuple[list[ConceptReading], float | None]:
    """The corrected concepts and the largest contributions, and the sum of those left out."""
    by_size = sorted(explanation.concepts, key=lambda c: -abs(c.contribution or 0))
    # Correcting a whole group must not crowd out the concepts that decided.
    corrected = sorted(
        (c for c in by_size if c.corrected), key=lambda c: c.value == c.predicted_value
    )
    ranked = list(dict.fromkeys(corrected[: max(1, top // 3)] + by_size))
    shown = sorted(ranked[:top], key=lambda c: -(c.contribution or 0))
    return shown, sum(c.contribution or 0 for c in ranked[top:]) if ranked[top:] else None


def other_terms(explanation: Explanation, top: int) -> list[tuple[str, float]]:
    """What must be added to the strongest concepts' contributions to reach the logit."""
    if explanation.bias is None:
        return []
    _, rest = strongest(explanation, top)
    terms = [] if rest is None else [(f"{len(explanation.concepts) - top} other concepts", rest)]
    terms += [("not through a concept", explanation.residual)] if explanation.residual else []
    return [*terms, ("bias", explanation.bias)]


def headline(explanation: Explanation) -> str:
    return _answer(explanation, explanation.logits, explanation.prediction)


def _answer(explanation: Explanation, logits: Tensor, index: int) -> str:
    task, name = task_of(explanation.many_labels), printable(explanation.classes[index])
    probability = percent(float(task.probabilities(logits)[index]))
    if not task.many_labels:
        return f"{name} ({probability})"
    state = "present" if task.decide(logits)[index] else "absent"
    return f"{name}: {state} (probability {probability})"


def likeliest(explanation: Explanation, top: int) -> list[tuple[str, float]]:
    return sorted(explanation.probabilities.items(), key=lambda pair: -pair[1])[:top]


def all_labels(explanation: Explanation) -> list[str]:
    """With many labels, a line that lists those that are present."""
    found = likeliest(explanation, len(explanation.labels))
    names = ", ".join(f"{printable(name)} ({percent(chance)})" for name, chance in found)
    return [f"Labels present: {names or 'none'}."] if explanation.many_labels else []


def before_correction(explanation: Explanation) -> str | None:
    if not any(reading.corrected for reading in explanation.concepts):
        return None
    logits, index = explanation.uncorrected_logits, explanation.uncorrected_prediction
    return f"Before the correction: {_answer(explanation, logits, index)}"


def shown_value(reading: ConceptReading) -> str:
    """The value that pushes. One that is not the likeliest is only a "maybe"."""
    if reading.pushing_value is None:
        return "no one value"
    return "maybe " * (reading.pushing_value != reading.value) + printable(reading.pushing_value)


def certainty(reading: ConceptReading) -> str:
    if reading.corrected:
        unchanged = reading.value == reading.predicted_value
        return "given" if unchanged else f"given; was {printable(reading.predicted_value)}"
    chance = percent(reading.probabilities.get(reading.pushing_value or ""))
    unseen = f"{printable(reading.place)} not seen" * (not reading.seen)
    return ", ".join(filter(None, [chance, unseen or "unsure" * reading.unsure]))


def reliability(
    check: Check | None,
    accuracy: float | None,
    size: float | None = None,
    majority: float | None = None,
) -> str:
    """How often a concept is read rightly, on how many images, and against its commonest value."""
    if check is not None:
        return f"model-labelled, {check}"
    if accuracy is None or size is None:
        return percent(accuracy)
    return f"{accuracy:.0%} of {size:,} (guessing {majority:.0%})"


def following(cues: Sequence[str]) -> str:
    return printable(f"follows the {joined(list(cues))}") if cues else ""


def reliability_of(one: ConceptReading) -> str:
    own = reliability(
        one.check, one.validation_accuracy, one.validation_size, one.validation_majority
    )
    return "; ".join(filter(None, [own, following(one.follows)]))


def suggestions(explanation: Explanation) -> list[str]:
    lines = []
    if explanation.next_question is not None:
        scope = ", for all labels" if explanation.many_labels else ""
        lines.append(f"Check next{scope}: {printable(explanation.next_question)}.")
    if (other := explanation.counterfactual) is not None:
        changes = [printable(f"{name} = {value}") for name, value in other.corrections.items()]
        rest = f", and {len(changes) - 4} more" if len(changes) > 4 else ""
        outcome = f"{printable(other.class_name)} ({percent(other.probability)})"
        if explanation.many_labels:
            chance = other.probability if other.prediction else 1 - other.probability
            outcome = (
                f"{'present' if other.prediction else 'absent'} (probability {percent(chance)})"
            )
        lines.append(f"It would be {outcome} with {', '.join(changes[:4])}{rest}.")
    return lines


def remarks(explanation: Explanation) -> list[str]:
    f1, name = explanation.validation_f1, printable(explanation.class_name)
    own = [] if f1 is None else [f"On the validation split, the F1 of {name} is {percent(f1)}."]
    if explanation.agrees is False:
        theirs = printable(explanation.original_name)
        own.insert(
            0, f"Your classifier disagrees here: it says {theirs}. These are not its reasons."
        )
    return own + shared_remarks(explanation)


def shared_remarks(explanation: Explanation) -> list[str]:
    """Those that hold for every image."""
    trust = []
    if explanation.validation_accuracy is not None:
        accuracy = percent(explanation.validation_accuracy)
        trust = [f"The model's class is right on {accuracy} of the validation split."]
        if explanation.many_labels:
            trust = [f"The model gets {accuracy} of all labels right on the validation split."]
    return trust + [printable(note) for note in explanation.notes]


def concept_rows(explanation: Explanation, top: int) -> list[list[str]]:
    """A table with its header first, whose last column sums to the logit in its last row."""
    rows = [["concept", "value", "probability", "read rightly", "contribution"]]
    shown, _ = strongest(explanation, top)
    for c in shown:
        term = "" if c.contribution is None else signed(c.contribution)
        rows.append([printable(c.name), shown_value(c), certainty(c), reliability_of(c), term])
    if explanation.bias is None and len(explanation.concepts) > top:
        rows.append([f"({len(explanation.concepts) - top} other concepts)", "", "", "", ""])
    rows += [
        [f"({name})", "", "", "", signed(term)] for name, term in other_terms(explanation, top)
    ]
    rows.append(
        [f"logit of {printable(explanation.class_name)}", "", "", "", signed(explanation.logit)]
    )
    return rows


def table_row(explanation: Explanation) -> SummaryRow:
    """Its reasons are the concepts that push most towards the answer, be that an absence."""
    brief: dict[str, Any] = {"class": explanation.class_name}
    rest: dict[str, Any] = {}
    if explanation.many_labels:
        brief = {"labels": "; ".join(explanation.labels), "explained": explanation.class_name}
        rest = {f"probability: {name}": p for name, p in explanation.probabilities.items()}
    brief["probability"] = explanation.probability
    if explanation.agrees is not None:
        brief["your classifier"] = explanation.original_name
    if explanation.contributions:
        sign = 1 if explanation.present else -1
        pushes = {c: sign * (c.contribution or 0) for c in explanation.concepts}
        reasons = [c for c in sorted(pushes, key=lambda c: -pushes[c])[:_REASONS] if pushes[c] > 0]
        brief["reasons"] = "; ".join(f"{c.name} = {shown_value(c)}" for c in reasons)
    if explanation.concepts:
        rest["check next"] = explanation.next_question
    rest |= {f"value: {c.name}": c.value for c in explanation.concepts}
    return SummaryRow(
        brief, rest | {f"contribution: {n}": c for n, c in explanation.contributions.items()}
    )


def explanation_text(explanation: Explanation) -> str:
    title = "Explaining" if explanation.many_labels else "Prediction:"
    lines = [*all_labels(explanation), f"{title} {headline(explanation)}"]
    if before := before_correction(explanation):
        lines.append(before)
    if explanation.concepts:
        rows = concept_rows(explanation, _MOST_CONCEPTS)
        lines += ["", table_text(rows, right={2, 3, 4}), ""]
    lines += suggestions(explanation)
    return "\n".join(lines + remarks(explanation)).rstrip()


def draw(figure: Figure, explanation: Explanation, top: int) -> None:
    shown, _ = strongest(explanation, top)
    others = other_terms(explanation, top)
    mapped = [reading for reading in shown if reading.grid is not None]
    across = min(_MAPS_ACROSS, max(len(mapped), 4))
    heights = [max(3.6, 0.29 * (len(shown) + len(others)) + 1.0)]
    heights += [math.ceil(len(mapped) / across) * (_WIDTH / across + 0.4) + 0.4] if mapped else []
    footer = all_labels(explanation) + suggestions(explanation)
    footer = [line for one in footer + remarks(explanation) for line in textwrap.wrap(one, 170)]
    figure.set_size_inches(_WIDTH, sum(heights) + 0.5 + 0.2 * len(footer))
    figure.suptitle(short(headline(explanation), 80), fontsize=15, fontweight="bold")
    figure.supxlabel("\n".join(footer), fontsize=9, color=FAINT)
    panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    if explanation.image is None:
        bars = panels[0].subplots()
    else:
        picture, bars = panels[0].subplots(1, 2, width_ratios=[1, 1.5])
        picture.imshow(explanation.image)
        picture.set_axis_off()
    bars.set_title(short(before_correction(explanation) or "", 70), fontsize=10, color=FAINT)
    if explanation.concepts and explanation.bias is not None:
        _contribution_bars(bars, explanation, shown, others)
    else:
        _probability_bars(bars, explanation, shown, top)
    if mapped:
        _maps(panels[1], explanation, mapped, across)


def _label(reading: ConceptReading) -> str:
    sure = short(certainty(reading), 32)
    return f"{short(reading.name, 30)}: {short(shown_value(reading), 24)} ({sure})"


def _bars(
    axes: Axes,
    labels: list[str],
    values: list[float],
    colours: list[str],
    form: Callable[[float], str],
) -> None:
    bars = axes.barh(range(len(values)), values, color=colours, height=0.68)
    axes.bar_label(bars, [form(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(values)), labels)
    axes.set_ylim(len(values) - 0.4, -0.6)
    low, high = min(0, *values), max(0, *values)
    margin = 0.16 * (high - low or 1)
    axes.set_xlim(low - margin * (low < 0), high + margin)
    axes.set_xticks([])
    axes.axvline(0, color=INK, linewidth=0.8)
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def _contribution_bars(
    axes: Axes,
    explanation: Explanation,
    shown: list[ConceptReading],
    others: list[tuple[str, float]],
) -> None:
    terms = [reading.contribution or 0.0 for reading in shown]
    _bars(
        axes,
        [*map(_label, shown), *(name for name, _ in others)],
        terms + [term for _, term in others],
        [FOR if term >= 0 else AGAINST for term in terms] + [OTHER] * len(others),
        signed,
    )
    for reading, label in zip(shown, axes.get_yticklabels(), strict=False):
        label.set_fontweight("bold" if reading.corrected else "normal")
    if any(trust := [reliability_of(reading) for reading in shown]):
        beside = axes.secondary_yaxis("right")
        beside.set_yticks([-0.9, *range(len(shown))], ["read rightly on held-out images:", *trust])
        beside.tick_params(length=0, labelsize=8, labelcolor=FAINT)
        beside.spines[:].set_visible(False)
        axes.set_ylim(top=-1.3)
    axes.set_xlabel(
        f"Contributions, which sum to the logit {signed(explanation.logit)}", color=FAINT
    )


def _probability_bars(
    axes: Axes, explanation: Explanation, shown: list[ConceptReading], top: int
) -> None:
    """With no contributions to draw: the concepts' probabilities, or else the classes'."""
    labels, values = list(map(_label, shown)), [reading.probability for reading in shown]
    if not shown:
        best = likeliest(explanation, top)
        labels, values = [short(name, 40) for name, _ in best], [chance for _, chance in best]
    _bars(axes, labels, values, [FOR] * len(values), percent)
    axes.set_xlabel("Probability", color=FAINT)


def _map_caption(reading: ConceptReading) -> str:
    if reading.place is None:
        return f"evidence for {reading.value}"
    return f"read at the {reading.place}" if reading.seen else f"{reading.place} not seen"


def _maps(
    panel: SubFigure, explanation: Explanation, mapped: list[ConceptReading], across: int
) -> None:
    assert explanation.image is not None
    panel.suptitle("Where each concept is read (yellow is strongest)", color=FAINT)
    grid = panel.subplots(math.ceil(len(mapped) / across), across, squeeze=False).flatten()
    for axes in grid:
        axes.set_axis_off()
    for axes, reading in zip(grid, mapped, strict=False):
        axes.imshow(canvas.overlay(explanation.image, cast(Tensor, reading.map) * reading.seen))
        weight = "bold" if reading.corrected else "normal"
        axes.set_title(
            f"{short(reading.name, 25)}\n{short(_map_caption(reading), 30)}",
            fontsize=9,
            fontweight=weight,
        )
