"""The wording that text, pictures and notebooks share."""

from xbottleneck.base.names import printable
from xbottleneck.concepts.results import ConceptReading, ExplanationData
from xbottleneck.display.text import percent, table_text

_MOST_CONCEPTS = 20


def strongest(explanation: ExplanationData, top: int) -> tuple[list[ConceptReading], float | None]:
    """The corrected concepts and the largest contributions, and the sum of those left out."""
    by_size = sorted(explanation.concepts, key=lambda c: -abs(c.contribution or 0))
    # Correcting a whole group must not crowd out the concepts that decided.
    corrected = sorted(
        (c for c in by_size if c.corrected), key=lambda c: c.value == c.predicted_value
    )
    ranked = list(dict.fromkeys(corrected[: max(1, top // 3)] + by_size))
    shown = sorted(ranked[:top], key=lambda c: -(c.contribution or 0))
    return shown, sum(c.contribution or 0 for c in ranked[top:]) if ranked[top:] else None


def other_terms(explanation: ExplanationData, top: int) -> list[tuple[str, float]]:
    """What must be added to the strongest concepts' contributions to reach the logit."""
    if explanation.bias is None:
        return []
    _, rest = strongest(explanation, top)
    terms = [] if rest is None else [(f"{len(explanation.concepts) - top} other concepts", rest)]
    terms += [("not through a concept", explanation.residual)] if explanation.residual else []
    return [*terms, ("bias", explanation.bias)]


def headline(explanation: ExplanationData) -> str:
    return f"{printable(explanation.class_name)} ({percent(explanation.probability)})"


def before_correction(explanation: ExplanationData) -> str | None:
    if not any(reading.corrected for reading in explanation.concepts):
        return None
    index = explanation.uncorrected_prediction
    probability = float(explanation.uncorrected_logits.softmax(0)[index])
    return (
        f"Before the correction: {printable(explanation.classes[index])} ({percent(probability)})"
    )


def certainty(reading: ConceptReading) -> str:
    if not reading.corrected:
        return percent(reading.probability)
    unchanged = reading.value == reading.predicted_value
    return "given" if unchanged else f"given; was {printable(reading.predicted_value)}"


def suggestions(explanation: ExplanationData) -> list[str]:
    lines = []
    if explanation.next_question is not None:
        lines.append(f"Check next: {printable(explanation.next_question)}.")
    if (other := explanation.counterfactual) is not None:
        changes = [printable(f"{name} = {value}") for name, value in other.corrections.items()]
        rest = f", and {len(changes) - 4} more" if len(changes) > 4 else ""
        lines.append(
            f"It would be {printable(other.class_name)} ({percent(other.probability)}) with "
            f"{', '.join(changes[:4])}{rest}."
        )
    return lines


def remarks(explanation: ExplanationData) -> list[str]:
    trust = []
    if explanation.validation_accuracy is not None:
        accuracy = percent(explanation.validation_accuracy)
        trust = [f"The model's class is right on {accuracy} of the validation split."]
    return trust + [printable(note) for note in explanation.notes]


def concept_rows(explanation: ExplanationData, top: int) -> list[list[str]]:
    """A table with its header first, whose last column sums to the logit in its last row."""
    rows = [["concept", "value", "probability", "val. accuracy", "contribution"]]
    shown, _ = strongest(explanation, top)
    for c in shown:
        term = "" if c.contribution is None else f"{c.contribution:+.2f}"
        rows.append(
            [
                printable(c.name),
                printable(c.value),
                certainty(c),
                percent(c.validation_accuracy),
                term,
            ]
        )
    if explanation.bias is None and len(explanation.concepts) > top:
        rows.append([f"({len(explanation.concepts) - top} other concepts)", "", "", "", ""])
    rows += [
        [f"({name})", "", "", "", f"{term:+.2f}"] for name, term in other_terms(explanation, top)
    ]
    rows.append(
        [f"logit of {printable(explanation.class_name)}", "", "", "", f"{explanation.logit:+.2f}"]
    )
    return rows


def explanation_text(explanation: ExplanationData) -> str:
    lines = [f"Prediction: {headline(explanation)}"]
    if before := before_correction(explanation):
        lines.append(before)
    if explanation.concepts:
        rows = concept_rows(explanation, _MOST_CONCEPTS)
        lines += ["", table_text(rows, right={2, 3, 4}), ""]
    lines += suggestions(explanation)
    return "\n".join(lines + remarks(explanation)).rstrip()
