"""Whatever a release offered must still be there. Its surface is a fixture, never regenerated."""

import json
from pathlib import Path

import pytest
from surface import surface
from toys import pixel_net

import xbottleneck as xb

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("surface-*.json"))


@pytest.fixture(scope="module")
def today():
    return surface()


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


# These now depend on the model. Their released values can still be passed.
NOW_CHOSEN = {
    "names": {
        "xbottleneck.report": ["baselines has another default"],
        "xbottleneck.wrap_with_debate": ["players has another default"],
    },
    "components": {"explainers integrated_gradients": ["steps has another default"]},
}


def breaks(old, new, passed_on=False):
    """How calls written for the old arguments would fail with the new ones."""
    now = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new or [])}
    for at, (name, kind, default) in enumerate(old or []):
        if kind.startswith("VAR"):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
        elif name not in now:
            if not passed_on:
                yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (at, kind):
            yield f"{name} has moved"
        elif default not in ("required", now[name][2]):
            yield f"{name} has another default"
    for name, (_, kind, default) in now.items() if old is not None else ():
        if default == "required" and "VAR" not in kind and name not in [one[0] for one in old]:
            yield f"{name} is new and required"


def test_the_check_of_arguments_sees_each_kind_of_break():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", "required"], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert not list(breaks([a], [a, b]))
    assert list(breaks([a, b], [a])) == ["b is gone"]
    assert list(breaks([a, b], [b, a])) == ["a has moved", "b has moved"]
    assert list(breaks([b], [[*b[:2], "2"]])) == ["b has another default"]
    assert list(breaks([b], [b, a])) == ["a is new and required"]


@pytest.mark.parametrize("part", ["names", "members", "hooks", "components"])
def test_names_and_their_arguments(part, released, today):
    assert not released[part].keys() - today[part].keys()
    # fit passes a method's own settings on to it. The last test calls it with each.
    found = {
        name: list(breaks(old, today[part][name], passed_on=name == "xbottleneck.fit"))
        for name, old in released[part].items()
    }
    assert {name: problems for name, problems in found.items() if problems} == (
        NOW_CHOSEN.get(part, {})
    )


@pytest.mark.parametrize("part", ["errors", "keys"])
def test_the_bases_of_errors_and_the_keys_of_results(part, released, today):
    for name, old in released[part].items():
        assert set(old) <= set(today[part][name]), name


def test_commands_and_their_flags(released, today):
    for flag, default in released["flags"].items():
        assert flag in today["flags"] and default in ("required", today["flags"][flag]), flag
    added = today["flags"].keys() - released["flags"].keys()
    known = {flag.split(" -")[0].split(" argument")[0] for flag in released["flags"]}
    required = {flag for flag in added if today["flags"][flag] == "required"}
    assert not {flag for flag in required if flag.split(" -")[0].split(" argument")[0] in known}


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
@pytest.mark.parametrize("method", ["concepts", "debate"])
def test_fit_takes_every_released_argument(method, released, shapes_data):
    given = {name: eval(default) for name, _, default in released["names"]["xbottleneck.fit"][2:]}
    if method == "debate":
        model = xb.wrap_with_debate(pixel_net(), input_size=32, players=("greedy", "greedy"))
    else:
        model = xb.wrap_with_cem(pixel_net(), shapes_data.concepts, input_size=32)
    xb.fit(model, shapes_data, **given | {"epochs": 1})
    assert model.is_trained
