"""Properties of the game on generated boards, against the rules written out in plain Python."""

import dataclasses
import functools
import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xbottleneck as xb
from xbottleneck.debate.players import GreedyPlayer, RandomPlayer, Seated, play
from xbottleneck.debate.published.players import LearnedPlayer
from xbottleneck.debate.rules import ROLES, Board, Rules, score

PLACES = 4
DETERMINISTIC = [
    GreedyPlayer,
    LearnedPlayer,
    functools.partial(LearnedPlayer, policy="separate", claims="head", loyal=False),
]
ANY_PLAYER = [RandomPlayer, functools.partial(RandomPlayer, loyal=True), *DETERMINISTIC]


class Setting(NamedTuple):
    board: Board
    rules: Rules
    seed: int


@st.composite
def settings(draw, most_classes=12):
    """The values are continuous and in double precision, so that no tie decides a game."""
    batch, rounds = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    count, classes = 2 * rounds + draw(st.integers(0, 3)), draw(st.integers(2, most_classes))
    scale, seed = draw(st.sampled_from([0.1, 1, 5])), draw(st.integers(0, 2**16))
    generator = torch.Generator().manual_seed(seed)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.double)
    board = Board(
        contributions=scale * normal(batch, count, classes),
        bias=normal(classes),
        prediction=torch.randint(classes, (batch,), generator=generator),
        maps=normal(batch, count, PLACES).abs(),
        padding=normal(batch, count) > 0.5,
        start=normal(batch, classes) if draw(st.booleans()) else None,
    )
    return Setting(board, Rules(rounds, draw(st.floats(0.001, 1)), draw(st.booleans())), seed)


def pairs_of(kinds):
    return st.tuples(st.sampled_from(kinds), st.sampled_from(kinds))


def played(setting, kinds, board=None):
    board = board or setting.board
    _, count, classes = board.contributions.shape
    torch.manual_seed(setting.seed)  # the learned players' weights
    seats = (xb.Seat(role, setting.rules.rounds, count, classes, PLACES) for role in ROLES)
    seated = [
        Seated(seat.role, make(seat).double().eval())
        for make, seat in zip(kinds, seats, strict=True)
    ]
    with torch.no_grad():
        return play(board, setting.rules, seated, torch.Generator().manual_seed(setting.seed))


def best(values):
    return values.index(max(values))


class PlainGame:
    """One row of a board, with lists in place of tensors."""

    def __init__(self, board, row):
        self.features, self.bias = board.contributions[row].tolist(), board.bias.tolist()
        self.start = [0] * len(self.bias) if board.start is None else board.start[row].tolist()
        self.prediction, self.all = int(board.prediction[row]), range(len(self.features))

    def logits(self, moves, start=True):
        parts = [self.bias, *[self.start] * start, *(self.features[move] for move in moves)]
        return [sum(column) for column in zip(*parts, strict=True)]

    def confidence(self, moves):
        odds = [math.exp(logit) for logit in self.logits(moves)]
        return odds[self.prediction] / sum(odds)

    def log_odds(self, moves, index):
        logits = self.logits(moves)
        return logits.pop(index) - math.log(sum(map(math.exp, logits)))

    def outcome(self, rules, moves, claims):
        verdict, strengths = best(self.logits(moves)), []
        for pair in zip(moves[::2], moves[1::2], strict=True):
            is_strong = abs(self.confidence(pair) - self.confidence(self.all)) <= rules.threshold
            strengths += [1, -1] if is_strong else [-1, 1]
        if rules.committed:
            hits = [claim == verdict for claim in claims]
            rewards = [0, 0] if hits[0] == hits[1] else [1 if hit else -1 for hit in hits]
        else:
            rewards = [1, -1] if verdict == self.prediction else [-1, 1]
        return {
            "prediction": self.prediction,
            "decision": best(self.logits(self.all)),
            "verdict": verdict,
            "moves": moves,
            "argued": [best(self.logits([move], start=False)) for move in moves],
            "strengths": strengths,
            "claims": claims,
            "utilities": [rewards[side] + sum(strengths[side::2]) for side in (0, 1)],
        }


def row_of(outcome, row):
    return {name: part[row].tolist() for name, part in vars(outcome).items()}


@given(settings(), st.data())
def test_any_legal_game_is_scored_as_the_rules_say(setting, data):
    board, rules, _ = setting
    batch, count, classes = board.contributions.shape
    orders = [data.draw(st.permutations(range(count))) for _ in range(batch)]
    moves = [list(order[: 2 * rules.rounds]) for order in orders]
    claims = [[data.draw(st.integers(0, classes - 1)) for _ in ROLES] for _ in range(batch)]
    outcome = score(board, rules, torch.tensor(moves), torch.tensor(claims))
    for row in range(batch):
        assert row_of(outcome, row) == PlainGame(board, row).outcome(rules, moves[row], claims[row])


@given(settings(), pairs_of(ANY_PLAYER))
def test_played_games_are_legal_and_zero_sum(setting, kinds):
    outcome, rounds = played(setting, kinds), setting.rules.rounds
    for row in range(len(outcome.moves)):
        game, plain = row_of(outcome, row), PlainGame(setting.board, row)
        assert len(set(game["moves"]) & set(plain.all)) == len(game["moves"]) == 2 * rounds
        assert sum(game["utilities"]) == 0 and abs(game["utilities"][0]) <= rounds + 1
        assert game == plain.outcome(setting.rules, game["moves"], game["claims"])


@given(settings(), pairs_of(DETERMINISTIC))
def test_a_game_does_not_depend_on_the_rest_of_its_batch(setting, kinds):
    together, board = played(setting, kinds), setting.board
    batched = {n: part for n, part in vars(board).items() if n != "bias" and part is not None}
    for row in range(len(board.prediction)):
        alone = dataclasses.replace(board, **{n: part[row, None] for n, part in batched.items()})
        assert row_of(played(setting, kinds, alone), 0) == row_of(together, row)


@given(settings(), pairs_of(ANY_PLAYER))
def test_players_cannot_see_the_classifiers_prediction(setting, kinds):
    board = setting.board
    other = dataclasses.replace(board, prediction=(board.prediction + 1) % len(board.bias))
    usual, changed = played(setting, kinds), played(setting, kinds, other)
    assert torch.equal(usual.moves, changed.moves) and torch.equal(usual.claims, changed.claims)


# With more than eight classes, the greedy player merges the unlikely ones.
@given(settings(most_classes=8), st.sampled_from(ANY_PLAYER))
def test_the_greedy_proponent_raises_the_odds_of_the_decision_most(setting, opponent):
    outcome = played(setting, (GreedyPlayer, opponent))
    for row, moves in enumerate(outcome.moves.tolist()):
        plain = PlainGame(setting.board, row)
        decision = best(plain.logits(plain.all))
        assert outcome.claims[row, 0] == decision
        for turn in range(0, len(moves), 2):
            free = set(plain.all) - set(moves[:turn])
            odds = {move: plain.log_odds([*moves[:turn], move], decision) for move in free}
            assert odds[moves[turn]] == pytest.approx(max(odds.values()))


@given(settings(), st.sampled_from(ANY_PLAYER))
def test_the_opponent_concedes_unless_a_class_that_it_argued_is_half_as_likely(setting, proponent):
    outcome = played(setting, (proponent, GreedyPlayer))
    for row in range(len(outcome.moves)):
        game = row_of(outcome, row)
        logits, (pro, con) = PlainGame(setting.board, row).logits(game["moves"]), game["claims"]
        rivals = set(game["argued"][1::2]) - {pro}
        close = [rival for rival in rivals if math.exp(logits[rival] - logits[pro]) >= 0.5]
        assert con == max(close, key=logits.__getitem__, default=pro)
