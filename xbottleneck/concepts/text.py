"""The wording that text, pictures and notebooks share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from xbottleneck.base.names import printable
from xbottleneck.base.text import percent, signed, table_text
from xbottleneck.data.task import task_of
from xbottleneck.evaluation.explanations import Row
from xbottleneck.labelling.checks import Check

if TYPE_CHECKING:
    from xbottleneck.concepts.results import ConceptReading, Explanation

_MOST_CONCEPTS, _REASONS = 20, 2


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


def reliability_of(one: ConceptReading) -> str:
    return reliability(
        one.check, one.validation_accuracy, one.validation_size, one.validation_majority
    )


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
        rows.append(
            [
                printable(c.name),
                shown_value(c),
                certainty(c),
                reliability_of(c),
                term,
            ]
        )
    if explanation.bias is None and len(explanation.concepts) > top:
        rows.append([f"({len(explanation.concepts) - top} other concepts)", "", "", "", ""])
    rows += [
        [f"({name})", "", "", "", signed(term)] for name, term in other_terms(explanation, top)
    ]
    rows.append(
        [f"logit of {printable(explanation.class_name)}", "", "", "", signed(explanation.logit)]
    )
    return rows


def table_row(explanation: Explanation) -> Row:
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
    return Row(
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
