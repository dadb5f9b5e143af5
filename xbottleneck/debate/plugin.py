"""The built-in players and metrics of debates, registered as any plugin's are."""

import functools

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.debate import metrics
from xbottleneck.debate.explain import evidence_map
from xbottleneck.debate.players import GreedyPlayer, RandomPlayer
from xbottleneck.debate.published.players import LearnedPlayer
from xbottleneck.evaluation.trial import BuiltinMetric, register_all


@hookimpl
def register_players(register: Register) -> None:
    register("learned", LearnedPlayer)
    register("greedy", GreedyPlayer)
    register("random", RandomPlayer)


@hookimpl
def register_explainers(register: Register) -> None:
    register("debate", lambda: evidence_map)


@hookimpl
def register_metrics(register: Register) -> None:
    uncontrolled = functools.partial(BuiltinMetric, models=("debate",))
    controlled = functools.partial(uncontrolled, controlled=True)  # also run with random players
    register_all(
        register,
        controlled(
            metrics.sway, "the model's margin on the proponent's regions, less the opponent's"
        ),
        uncontrolled(metrics.sway_advantage, "that, less random players' on the same images"),
        uncontrolled(metrics.surrogate_agreement, "all features give the classifier's class"),
        controlled(metrics.faithfulness, "the verdict is the classifier's class"),
        uncontrolled(metrics.random_faithfulness, "faithfulness with random players"),
        uncontrolled(metrics.faithfulness_unargued, "faithfulness before any argument"),
        controlled(metrics.faithfulness_against_greedy, "faithfulness against the greedy opponent"),
        controlled(metrics.completeness, "the verdict is the true class"),
        controlled(metrics.consensus, "both players claim the classifier's class"),
        controlled(metrics.contested, "the opponent does not concede"),
        controlled(metrics.rival_match, "a contesting opponent claims the second choice"),
        controlled(metrics.error_when_contested, "the classifier is wrong, in contested debates"),
        controlled(metrics.error_when_agreed, "the classifier is wrong, in conceded debates"),
        uncontrolled(metrics.mistakes_flagged, "of its mistakes, those that are contested"),
        uncontrolled(metrics.mistakes_flagged_by_softmax, "the same, by its own confidence"),
        controlled(metrics.strong_rounds, "rounds that are strong for the proponent"),
        uncontrolled(metrics.pro_advantage, "the proponent's utility over a random one's"),
        uncontrolled(metrics.con_advantage, "the opponent's utility over a random one's"),
        controlled(metrics.split_ratio, "the proponent's share of the codes used"),
        controlled(metrics.code_overlap, "of the codes used, those that both players used"),
        uncontrolled(metrics.codebook_use, "codebook entries that any feature falls on"),
    )
