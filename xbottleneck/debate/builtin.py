"""The built-in players, registered as any plugin's are."""

from xbottleneck.debate.learned import LearnedPlayer
from xbottleneck.debate.players import GreedyPlayer, RandomPlayer
from xbottleneck.debate.saliency import evidence_map
from xbottleneck.hookspecs import Register, hookimpl


@hookimpl
def register_players(register: Register) -> None:
    register("learned", LearnedPlayer)
    register("greedy", GreedyPlayer)
    register("random", RandomPlayer)


@hookimpl
def register_explainers(register: Register) -> None:
    register("debate", lambda: evidence_map)
