"""A debate in words."""

from collections.abc import Mapping

from xbottleneck.base.names import printable
from xbottleneck.base.text import percent, table_text
from xbottleneck.debate.results import Argument, DebateData
from xbottleneck.evaluation.explanations import Row

TITLES = {"pro": "proponent", "con": "opponent"}


def headline(debate: DebateData) -> str:
    return f"{printable(debate.class_name)} ({percent(debate.probability)})"


def stance(debate: DebateData, player: str) -> str:
    """A player's final claim, as a verb phrase."""
    if player == "con" and not debate.contested:
        return "concedes"
    return f"claims {printable(debate.claim_names[player == 'con'])}"


def verdict(debate: DebateData) -> str:
    follows = "as" if debate.verdict == debate.prediction else "NOT as"
    return f"Verdict: {printable(debate.verdict_name)}, {follows} the classifier decided."


def strength(argument: Argument) -> str:
    return "strong" if argument.strength > 0 else "weak"


def remarks(debate: DebateData) -> list[str]:
    return [printable(note) for note in debate.notes] + held_out(debate.validation)


def held_out(held: Mapping[str, float]) -> list[str]:
    if not held.get("size"):
        return []
    return [
        f"On {held['size']:,} held-out images the verdict follows the classifier on "
        f"{percent(held['faithfulness'])} (random players: "
        f"{percent(held['random_faithfulness'])}), and the surrogate on "
        f"{percent(held['surrogate_agreement'])}."
    ]


def table_row(debate: DebateData) -> Row:
    brief = {
        "class": debate.class_name,
        "probability": debate.probability,
        "verdict": debate.verdict_name,
        "rival": debate.claim_names[1] if debate.contested else None,
        "trusted": debate.trusted,
    }
    return Row(brief, {"contested": debate.contested, "notes": " ".join(debate.notes)})


def argument_rows(debate: DebateData) -> list[list[str]]:
    """A table with its header first."""
    return [["round", "player", "feature", "looks like", "weight", "strength"]] + [
        [
            str(a.round),
            TITLES[a.player],
            str(a.feature),
            printable(a.claim_name),
            f"{a.weight:+.2f}",
            strength(a),
        ]
        for a in debate.arguments
    ]


def debate_text(debate: DebateData) -> str:
    ending = f"The proponent {stance(debate, 'pro')}; the opponent {stance(debate, 'con')}."
    table = table_text(argument_rows(debate), right={0, 2, 4})
    lines = [f"Prediction: {headline(debate)}", "", table, "", ending, verdict(debate)]
    return "\n".join(lines + remarks(debate))
