import itertools

import pytest
import torch
from torch import nn

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_conformance():
    xb.testing.check_player("search", depth=3, width=2)
    xb.testing.check_metric("exploitability", depth=2)


@pytest.fixture(scope="module")
def small_game():
    """Two rounds over six features, so that every game can be played out."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 4, 4), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(8, 3, bias=False))
    nn.init.normal_(net[-1].weight, std=3)
    x = 4 * torch.randn(80, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3)
    debater = xb.wrap_with_debate(
        net,
        rounds=2,
        players=("greedy", "greedy"),
        surrogate="patterns",
        features=1,  # and two regions, for each side
        codebook_size=8,
        threshold=0.15,
        input_size=16,
    )
    data = xb.load_tensors(x)
    xb.fit(debater, data, cache=False)
    return debater, data, x


class Scripted(xb.Player):
    def __init__(self, seat, game):
        super().__init__(seat)
        self.game = game

    def move(self, view):
        return torch.full((len(view.moves),), self.game[view.moves.shape[1]])

    def claim(self, view):
        return view.decision if view.role == "pro" else view.judge(view.moves).argmax(1)


def test_a_full_search_reaches_the_value_that_the_librarys_own_scoring_gives(small_game):
    debater, _, x = small_game
    with xb.register("players", "scripted", Scripted):
        played = {
            game: debater.predict(x, players=[("scripted", {"game": game})] * 2).utilities[:, 0]
            for game in itertools.permutations(range(6), 4)
        }

    def value(start):
        if start in played:
            return played[start]
        after = torch.stack([value((*start, move)) for move in range(6) if move not in start])
        return after.amin(0) if len(start) % 2 else after.amax(0)

    found = debater.predict(x, players=[("search", {"depth": 4, "width": 6})] * 2)
    assert len(value(()).unique()) > 1
    assert torch.equal(found.utilities[:, 0], value(()))


def test_random_players_can_be_exploited_and_a_full_search_cannot(small_game):
    debater, data, _ = small_game
    full = {"depth": 4, "width": 6}

    def exploitability(player):
        scores = xb.evaluate(debater, data, [("exploitability", full)], players=[player] * 2)
        return scores["exploitability depth=4 width=6"]

    assert exploitability(("search", full)) == 0 and exploitability("random") > 0.5
