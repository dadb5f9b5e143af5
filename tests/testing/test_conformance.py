"""The conformance kit passes every built-in component, and fails faulty ones with advice."""

import pytest
import torch
from torch import nn

import xbottleneck as xb
from xbottleneck import testing

CHECKS = {
    "bottlenecks": testing.check_bottleneck,
    "explainers": testing.check_explainer,
    "metrics": testing.check_metric,
    "players": testing.check_player,
    "policies": testing.check_policy,
}
# A clock does not repeat.
BUILT_IN = [(kind, name) for kind in CHECKS for name in xb.available(kind) if name != "seconds"]


@pytest.mark.parametrize(("kind", "name"), BUILT_IN)
def test_the_built_ins_conform(kind, name):
    assert CHECKS[kind](name) is None


class Sound(xb.Bottleneck):
    def __init__(self, in_features, concepts, n_classes):
        super().__init__(concepts, n_classes)
        self.scorer = nn.Linear(in_features, len(concepts.slots))

    def encode(self, features):
        return xb.Encoding(self.scorer(features))

    def code(self, encoding, corrections):
        return self.layout.correct(encoding.logits, corrections)


class Deaf(Sound):
    def code(self, encoding, corrections):
        return super().code(encoding, None)


class Narrow(Sound):
    def encode(self, features):
        return xb.Encoding(self.scorer(features)[:, :2])


class Detached(Sound):
    def encode(self, features):
        return xb.Encoding(self.scorer(features).detach())


class Leaky(Sound):
    def code(self, encoding, corrections):
        own = super().code(encoding, None)
        return own if corrections is None else (own + corrections) / 2


class Forgetful(Sound):
    shift = 0

    def calibrate(self, logits):
        self.shift = 0.5

    def code(self, encoding, corrections):
        return super().code(encoding, corrections) + self.shift


class Repeater(xb.Player):
    def move(self, view):
        return torch.zeros(len(view.free), dtype=torch.long)


class Unseeded(xb.Player):
    def move(self, view):
        return torch.multinomial(view.free.float(), 1)[:, 0]


class Unteachable(xb.Player):
    def __init__(self, seat):
        super().__init__(seat)
        self.taste = nn.Parameter(torch.ones(seat.n_features))

    def move(self, view):
        return (self.taste * view.free).argmax(1)

    def loss(self, outcome, phase):
        return outcome.utilities.float().mean()


def hooking(request):
    request.score.register_forward_hook(lambda *_: None)
    return request.x.sum(1)


def retraining(trial):
    trial.model.head.predictor.bias.data.zero_()
    return 1.0


@pytest.mark.parametrize(
    ("kind", "factory", "advice"),
    [
        ("bottlenecks", Deaf, r'"colour" does not change.*layout\.correct'),
        ("bottlenecks", Narrow, r"\(1, 2\), not \(1, 4\).*concepts\.slots"),
        ("bottlenecks", Detached, "no gradient.*detach"),
        ("bottlenecks", Leaky, "NaN in corrections"),
        ("bottlenecks", Forgetful, "register_buffer"),
        ("players", Repeater, "illegal move.*argued already"),
        ("players", Unseeded, r"view\.generator"),
        ("players", Unteachable, "loss must have a gradient"),
        ("explainers", lambda: lambda r: r.x, r"must give a tensor of \(3, 24, 32\)"),
        ("explainers", lambda: lambda r: torch.rand_like(r.x[:, 0]), r"request\.seeds"),
        ("explainers", lambda: lambda r: r.x[:, 0] - r.x[0, 0], "rest of its batch"),
        ("explainers", lambda: hooking, "model's hooks"),
        ("metrics", lambda: lambda trial: trial.logits.amax(1), "Return their mean"),
        ("metrics", lambda: lambda trial: torch.rand(()), r"trial\.seed"),
        ("metrics", lambda: retraining, "model's weights"),
        ("policies", lambda: lambda asking: asking.logits, "a score for each input and question"),
        ("policies", lambda: lambda asking: torch.rand(asking.open.shape), r"inquiry\.generator"),
        ("policies", lambda: lambda asking: asking.corrections.zero_()[:, :2], "in place"),
    ],
)
def test_a_faulty_component_is_told_what_to_fix(kind, factory, advice):
    before = xb.available(kind)
    with pytest.raises(testing.ConformanceError, match=advice):
        CHECKS[kind](factory)
    assert xb.available(kind) == before


def test_the_head_that_those_are_spoilt_from_is_sound():
    assert testing.check_bottleneck(Sound) is None
