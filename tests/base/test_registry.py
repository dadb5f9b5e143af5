"""Plugins, found through real entry points in a folder on the path."""

import sys

import pytest
import torch
from toys import vector_data, vector_model

import xbottleneck as xb
from xbottleneck.base import registry
from xbottleneck.cli import options

GOOD = """
import torch
import xbottleneck as xb

class Squashed(xb.Bottleneck):
    def __init__(self, in_features, concepts, n_classes, power=2):
        super().__init__(concepts, n_classes)
        self.scorer, self.power = torch.nn.Linear(in_features, len(concepts.slots)), power

    def encode(self, features):
        return xb.Encoding(self.scorer(features))

    def code(self, encoding, corrections):
        return self.layout.correct(encoding.logits, corrections) ** self.power

@xb.hookimpl
def register_bottlenecks(register):
    register("squashed", Squashed)

@xb.hookimpl
def register_metrics(register):
    register("rows", lambda: lambda trial: len(trial.logits))
    register("plain rows", lambda trial, times=1: times * len(trial.logits))
"""
HOOK = "import xbottleneck as xb\n@xb.hookimpl\ndef {}(register):\n    {}\n"
FAULTY = {
    "cannot_import": ("import no_such_module", "ModuleNotFoundError"),
    "misspelt": (HOOK.format("register_metric", "pass"), 'Did you mean "register_metrics"'),
    "a_name_thief": (
        HOOK.format("register_bottlenecks", "register('cem', dict)"),
        '"cem" is already',
    ),
    "unmarked": ("def register_metrics(register): pass", "lacks @xbottleneck.hookimpl"),
    "exiting": ("raise SystemExit('no licence')", "no licence"),
    "crashing": (HOOK.format("register_metrics", "1 / 0"), "ZeroDivisionError"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    names = []

    def install(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[xbottleneck]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.installed.cache_clear()

    yield install
    registry.installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.filterwarnings("ignore:The backbone cannot be rebuilt")
def test_a_plugins_head_and_metric_get_everything_else(install, tmp_path):
    install("good_plugin", GOOD)
    model, data = vector_model("squashed", power=3), vector_data()
    xb.fit(model, data, epochs=15, learning_rate=0.03)
    loaded = xb.load(xb.save(model, tmp_path / "model"), backbone=torch.nn.Identity())
    assert loaded.head.power == 3
    assert loaded.explain(torch.tensor([1.0, 0, 0, 1, 0]), {"spotted": 0}).class_name == "plain red"
    assert xb.evaluate(loaded, data, ["rows"]) == {"rows": len(data.rows("test"))}
    assert "rows" not in xb.evaluate(loaded, data)
    doubled = xb.evaluate(loaded, data, ("plain rows", {"times": 2}))
    assert doubled == {"plain rows times=2": 2 * len(data.rows("test"))}


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_plugin_is_named_and_the_rest_work(install, name):
    install(name, FAULTY[name][0])
    install("good_plugin", GOOD)
    with pytest.warns(xb.XBottleneckWarning, match=f"{name}.*{FAULTY[name][1]}"):
        assert "squashed" in xb.available("bottlenecks")
    assert registry.installed().get("bottlenecks", "cem").package == "xbottleneck"


def test_the_built_ins_come_only_through_entry_points():
    with pytest.raises(xb.PluginError, match="Install xbottleneck with pip"):
        registry.Registry([]).get("bottlenecks", "cem")


def test_an_unknown_kind():
    with pytest.raises(xb.UsageError, match="'bottlenecks'"):
        xb.available("heads")


PLAYER = """
import xbottleneck as xb

class Nth(xb.Player):
    def __init__(self, seat, skip=0):
        super().__init__(seat)
        self.skip = skip

    def move(self, view):
        return (view.free.cumsum(1) > self.skip).int().argmax(1)

@xb.hookimpl
def register_players(register):
    register("nth", Nth)
"""


@pytest.mark.filterwarnings("ignore:On held-out images")
def test_a_plugins_player_plays_and_is_saved(install, patch_classifier, planted, tmp_path):
    install("player_plugin", PLAYER)
    players = ("nth", {"skip": 2}), "nth"
    debater = xb.wrap_with_debate(patch_classifier, players=players, rounds=2, surrogate="patterns")
    xb.fit(debater, planted, cache=False)
    loaded = xb.load(xb.save(debater, tmp_path / "debate"))
    kinds, slots = loaded.surrogate.kinds, torch.tensor([[2, 0, 4, 1]])
    assert (loaded.predict(planted.inputs[0]).features % kinds).equal(slots % kinds)
    (tmp_path / "player_plugin-1.0.dist-info" / "entry_points.txt").write_text("")
    registry.installed.cache_clear()
    with pytest.raises(xb.PluginError, match='"nth", from the package "player_plugin"'):
        xb.load(tmp_path / "debate")


POLICIES = """
import xbottleneck as xb

@xb.hookimpl
def register_policies(register):
    register("widest", lambda: lambda asking: asking.questions.slots.sum(1).expand_as(asking.open))
    register("confused", lambda: lambda asking: asking.logits)
"""


def test_a_plugins_policy_chooses_and_a_faulty_one_is_named(install):
    install("policy_plugin", POLICIES)
    model, x = vector_model(), torch.zeros(5)
    model.mark_trained(True)
    assert model.explain(x, policy="widest").next_question == "colour"
    assert model.explain(x, {"colour": "red"}, policy="widest").next_question == "idle"
    with pytest.raises(xb.PluginError, match='"confused" must give a score for each'):
        model.explain(x, policy="confused")


def test_a_variable_turns_outside_plugins_off(install, monkeypatch):
    monkeypatch.setenv("XBOTTLENECK_NO_PLUGINS", "1")
    install("good_plugin", GOOD)
    assert "cem" in xb.available("bottlenecks") and "good_plugin" not in sys.modules
    with pytest.raises(xb.PluginError, match="XBOTTLENECK_NO_PLUGINS is set"):
        vector_model("squashed")


@pytest.mark.filterwarnings("ignore:The backbone cannot be rebuilt")
def test_a_component_is_registered_with_no_package_and_undone(tmp_path):
    fuzzy = registry.installed().get("bottlenecks", "fuzzy").factory
    first = xb.register("bottlenecks", "mine", dict)
    with xb.register("bottlenecks", "mine", fuzzy):  # as when a notebook's cell runs again
        first.undo()
        xb.save(vector_model("mine"), tmp_path / "model")
    with pytest.raises(xb.PluginError, match=r"xb.register\('bottlenecks', 'mine'"):
        xb.load(tmp_path / "model", backbone=torch.nn.Identity())
    xb.register("bottlenecks", "mine", fuzzy)
    assert xb.load(tmp_path / "model", backbone=torch.nn.Identity()).kind == "mine"
    xb.unregister("bottlenecks", "mine")
    assert "mine" not in xb.available("bottlenecks")
    for call in (
        lambda: xb.register("bottlenecks", "cem", dict),
        lambda: xb.unregister("bottlenecks", "cem"),
    ):
        with pytest.raises(xb.PluginError, match="from xbottleneck"):
            call()


def test_options_reach_metrics_and_policies():
    model, data = vector_model(), vector_data()
    model.mark_trained(True)

    def favouring(at=0):
        return lambda asking: (torch.arange(3) == at).expand_as(asking.open)

    with (
        xb.register("metrics", "given", lambda value=1: lambda trial: 1 / value),
        xb.register("policies", "favourite", favouring),
    ):
        assert xb.evaluate(model, data, ["given", ("given", {"value": 4})]) == {
            "given": 1,
            "given value=4": 0.25,
        }
        assert (
            model.explain(torch.zeros(5), policy=("favourite", {"at": 2})).next_question
            == "spotted"
        )
        with pytest.raises(xb.UsageError, match='Its options are: "value"'):
            xb.evaluate(model, data, ("given", {"valeu": 4}))
        with pytest.raises(xb.PluginError, match='"given value=0" failed with ZeroDivisionError'):
            xb.evaluate(model, data, ("given", {"value": 0}))


def test_options_on_the_command_line():
    text = 'head:a=1e-3,b=true,c=[1,2],d=2 words,e="x,y",f=False'
    expected = {"a": 0.001, "b": True, "c": [1, 2], "d": "2 words", "e": "x,y", "f": False}
    assert options.choice(text) == ("head", expected)
    with pytest.raises(xb.UsageError, match="OPTION=VALUE"):
        options.choice("head:a,b=1")
