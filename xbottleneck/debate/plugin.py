"""Registers the built-in players and metrics of debates."""

from dataclasses import replace

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.debate import metrics
from xbottleneck.debate.explain import evidence_map
from xbottleneck.debate.players import GreedyPlayer, RandomPlayer
from xbottleneck.debate.published.players import LearnedPlayer
from xbottleneck.evaluation.trial import MetricTraits, registering


@hookimpl
def register_players(register: Register) -> None:
    register("learned", LearnedPlayer)
    register("greedy", GreedyPlayer)
    register("random", RandomPlayer)


@hookimpl
def register_explainers(register: Register) -> None:
    register("debate", evidence_map)


@hookimpl
def register_metrics(register: Register) -> None:
    traits = MetricTraits(models=("debate",), default=True, many_labels=True)
    controlled = registering(register, traits)  # these are also measured with random players
    uncontrolled = registering(register, replace(traits, controlled=False))
    uncontrolled(metrics.surrogate_agreement, "all features give the classifier's class")
    controlled(metrics.faithfulness, "the verdict is the classifier's class")
    uncontrolled(metrics.weight_correlation, "the weights' rank correlation with other swaps")
    uncontrolled(metrics.doubt_auc, "how well doubt finds the classifier's mistakes")
    uncontrolled(metrics.confidence_auc, "how well its own low confidence finds them")
    uncontrolled(metrics.doubt_advantage, "the first of those minus the second")
    uncontrolled(metrics.doubt_calibration_error, "the gap between doubt and the rate of mistakes")
    controlled(metrics.sway, "the model's margin on the proponent's regions minus the opponent's")
    uncontrolled(metrics.sway_advantage, "sway minus that of random players on the same images")
    uncontrolled(metrics.random_faithfulness, "faithfulness with random players")
    uncontrolled(metrics.faithfulness_unargued, "faithfulness before any argument")
    controlled(metrics.faithfulness_against_greedy, "faithfulness against the greedy opponent")
    controlled(metrics.completeness, "the verdict is the true class")
    controlled(metrics.consensus, "both players claim the classifier's class")
    controlled(metrics.contested, "the opponent does not concede")
    controlled(metrics.rival_match, "a contesting opponent claims the runner-up class")
    controlled(metrics.error_when_contested, "the classifier's error rate in contested debates")
    controlled(metrics.error_when_agreed, "the classifier's error rate in conceded debates")
    uncontrolled(metrics.mistakes_flagged, "the share of the classifier's errors that is contested")
    uncontrolled(metrics.mistakes_flagged_by_softmax, "the share that its own confidence flags")
    controlled(metrics.strong_rounds, "rounds that are strong for the proponent")
    uncontrolled(metrics.pro_advantage, "the proponent's utility minus a random player's")
    uncontrolled(metrics.con_advantage, "the opponent's utility minus a random player's")
    controlled(metrics.split_ratio, "the proponent's share of the codes used")
    controlled(metrics.code_overlap, "the share of the codes used that both players used")
    uncontrolled(metrics.codebook_use, "the share of codebook entries that some feature uses")
