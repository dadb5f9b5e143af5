"""The rules, against games worked out by hand, and their invariants over random games."""

import math

import pytest
import torch

import xbottleneck as xb
from xbottleneck.debate import rules
from xbottleneck.debate.players import GreedyPlayer, RandomPlayer, Seated, play
from xbottleneck.debate.published.players import LearnedPlayer, diversity
from xbottleneck.debate.published.surrogate import Codebook, hessian_penalty
from xbottleneck.debate.rules import Board, Rules

# Each feature multiplies the odds of one class. In all, class 0 leads by 9 · 3 · 1.5 to 3 · 1.5,
# so the judge's confidence is 0.9.
ODDS = [[9, 1], [1, 3], [3, 1], [1, 1.5], [1.5, 1]]


def board_of(odds, prediction=0):
    logs = torch.tensor([odds], dtype=torch.float).log()
    maps = torch.ones(1, len(odds), 4)
    return Board(logs, torch.zeros(logs.shape[2]), torch.tensor([prediction]), maps)


def scored(moves, claims, threshold=0.2, committed=True, prediction=0):
    terms = Rules(len(moves) // 2, threshold, committed)
    board = board_of(ODDS, prediction)
    return rules.score(board, terms, torch.tensor([moves]), torch.tensor([claims]))


def test_gaps_claims_strengths_and_verdict():
    # Round 1 gives 9 : 3, or 0.75. Round 2 gives 1.5 : 1.5, or 0.5.
    gaps = rules.round_gaps(board_of(ODDS), torch.tensor([[0, 1, 4, 3]]))
    assert gaps[0].tolist() == pytest.approx([0.15, 0.4])
    game = scored([0, 1, 4, 3], [0, 1])
    assert game.argued.tolist() == [[0, 1, 0, 1]]
    assert game.strengths.tolist() == [[1, -1, -1, 1]]
    assert (game.verdict.item(), game.decision.item()) == (0, 0)


def test_a_round_that_overshoots_the_confidence_is_weak_too():
    # 27 : 1 is 0.964, which misses 0.9 by 0.064.
    assert scored([0, 2], [0, 0], threshold=0.06).strengths.tolist() == [[-1, 1]]
    assert scored([0, 2], [0, 0], threshold=0.07).strengths.tolist() == [[1, -1]]


@pytest.mark.parametrize(
    ("moves", "claims", "options", "utility"),
    [
        ([0, 1], [0, 1], {}, 2),  # a strong round, and only the proponent names the verdict
        ([0, 1], [0, 0], {}, 1),  # a concession
        ([0, 1], [1, 1], {}, 1),  # both wrong
        ([0, 1], [1, 0], {}, 0),
        ([4, 1], [0, 1], {}, -2),  # 1.5 : 3 is weak, and turns the verdict
        ([0, 1, 4, 3], [0, 1], {"threshold": 0.5}, 3),
        ([0, 1], [1, 0], {"committed": False}, 2),  # the claims do not count
        ([4, 1], [1, 0], {"committed": False}, -2),
        ([0, 1], [0, 1], {"committed": False, "prediction": 1}, 0),  # not the classifier's class
    ],
)
def test_utilities(moves, claims, options, utility):
    assert scored(moves, claims, **options).utilities.tolist() == [[utility, -utility]]


def game_of(pro, con, board, terms, seed=0):
    _, count, classes = board.contributions.shape
    seated = [
        Seated(role + "_name", make(xb.Seat(role, terms.rounds, count, classes, 4)))
        for role, make in (("pro", pro), ("con", con))
    ]
    return play(board, terms, seated, torch.Generator().manual_seed(seed))


def test_greedy_players_take_their_best_features_and_the_opponent_concedes_a_lost_cause():
    game = game_of(GreedyPlayer, GreedyPlayer, board_of(ODDS), Rules(2, 0.2))
    assert (game.moves.tolist(), game.claims.tolist()) == ([[0, 1, 2, 3]], [[0, 0]])
    close = board_of([[1, 1, 2], [1, 3, 1], [4, 1, 1], [1.1, 1, 1]])
    game = game_of(GreedyPlayer, GreedyPlayer, close, Rules(1, 0.2))
    assert (game.moves.tolist(), game.claims.tolist()) == ([[2, 1]], [[0, 1]])


def published(seat):
    return LearnedPlayer(seat, policy="separate", claims="head")


@pytest.mark.parametrize("seed", range(32))
def test_utilities_sum_to_zero_and_no_feature_is_argued_twice(seed):
    torch.manual_seed(seed)
    rounds, spare, classes = (int(torch.randint(*span, ())) for span in ((1, 6), (0, 4), (2, 14)))
    count, scale = 2 * rounds + spare, 10.0 ** (seed % 5 - 2)
    board = Board(
        scale * torch.randn(16, count, classes),
        torch.randn(classes),
        torch.randint(classes, (16,)),
        torch.rand(16, count, 4),
    )
    kinds = [RandomPlayer, GreedyPlayer, LearnedPlayer, published]
    terms = Rules(rounds, float(torch.rand(())), committed=seed < 16)
    game = game_of(kinds[seed % 4], kinds[seed // 4 % 4], board, terms, seed)
    assert not game.utilities.sum(1).any() and game.utilities.abs().max() <= rounds + 1
    assert all(len(set(moves)) == 2 * rounds for moves in game.moves.tolist())


def always(answer):
    class Stubborn(xb.Player):
        def move(self, view):
            return answer(view)

    return Stubborn


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda view: view.moves[:, 0], "illegal move in round 1: feature 0 has been argued"),
        (lambda view: torch.tensor([5]), "no feature 5"),
        (lambda view: torch.tensor([-1]), "no feature -1"),
        (lambda view: torch.tensor([1.0]), "whole numbers"),
        (lambda view: None, "must be a tensor"),
        (lambda view: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_an_illegal_move_names_the_player(answer, message):
    with pytest.raises(xb.PluginError, match=f'"con_name", as opponent.*{message}'):
        game_of(GreedyPlayer, always(answer), board_of(ODDS), Rules(2, 0.2))


def test_a_player_cannot_change_the_game_through_its_view():
    def vandal(view):
        for tensor in (view.contributions, view.bias, view.moves, view.free):
            tensor.fill_(1)
        return torch.tensor([3])

    board = board_of(ODDS)
    game = game_of(GreedyPlayer, always(vandal), board, Rules(1, 0.2))
    assert game.moves.tolist() == [[0, 3]]
    assert torch.equal(board.contributions, board_of(ODDS).contributions) and not board.bias.any()


def test_the_two_distances_choose_differently_and_gradients_pass_straight_through():
    maps = torch.tensor([[1.0, 1.0]], requires_grad=True)
    for distance, code in (("cosine", 0), ("euclidean", 1)):
        codebook = Codebook(2, 2, distance)
        codebook.entries.data = torch.tensor([[9.0, 9.0], [1.0, 0.0]])
        quantized, loss = codebook(maps)
        assert torch.equal(quantized[0], codebook.entries[code])
    assert loss.item() == pytest.approx(1.25 * 0.5)
    assert torch.autograd.grad(quantized.sum(), maps)[0].tolist() == [[1, 1]]


def test_the_hessian_penalty_counts_only_what_mixes_two_inputs():
    x = torch.randn(1, 2, dtype=torch.double)
    assert hessian_penalty(lambda v: v**2 + 3 * v, x, 64) == pytest.approx(0, abs=1e-9)
    # For 3xy both off-diagonal terms are 3.
    mixed = hessian_penalty(lambda v: 3 * v.prod(-1, keepdim=True), x, 4000)
    assert math.isclose(mixed, 2 * (3**2 + 3**2), rel_tol=0.01)


def test_diversity_is_twice_the_squared_distance_between_the_players_means():
    own, other = torch.tensor([[[0.0], [2.0]]]), torch.tensor([[[3.0], [5.0]]])
    assert diversity(own, other) == 2 * 3**2
