"""Plain functions as components, a metric's traits, and the types that plugins are handed."""

import dataclasses
import functools
import inspect
import typing
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import vector_data, vector_model

import xbottleneck as xb
from xbottleneck.base import registry
from xbottleneck.base.registry import Choice


def brightness(request, power=1):
    """The mean of the channels."""
    return request.x.mean(1) ** power


brightness.is_control = True


def rows(trial, *, times=1):
    return times * len(trial.labels)


def favourite(inquiry, at=0):
    return (torch.arange(len(inquiry.questions)) == at).expand_as(inquiry.open)


def undecided(query, spots=0.5):
    return torch.tensor([spots, 1, 0, 0]).repeat(len(query.images), 1)


def channel(images, others, at, masks):
    images[:, at] = others[:, at]
    return images


def darker(images, by=0.5):
    return images * by


PLAIN = [
    ("explainers", brightness, xb.testing.check_explainer, {"power": 2}),
    ("metrics", rows, xb.testing.check_metric, {"times": 2}),
    ("policies", favourite, xb.testing.check_policy, {"at": 1}),
    ("annotators", undecided, xb.testing.check_annotator, {"spots": 0.25}),
    ("cues", channel, xb.testing.check_cue, {"at": 1}),
    ("cues", darker, xb.testing.check_cue, {"by": 0.25}),
]


@pytest.mark.parametrize(("kind", "function", "check", "options"), PLAIN)
def test_a_plain_function_conforms_and_its_further_parameters_are_options(
    kind, function, check, options
):
    check(function, **options)
    with xb.register(kind, "mine", function):
        check("mine", **options)
        with pytest.raises(xb.UsageError, match=f'Its options are: "{next(iter(options))}"\\.$'):
            registry.make(kind, Choice("mine", {**options, "other": 1}))


class Brightness(nn.Module):
    def forward(self, request, power=1):
        return brightness(request, power)


@pytest.mark.parametrize(
    "registered",
    [
        brightness,
        torch.no_grad()(brightness),
        functools.partial(brightness, power=3),
        Brightness(),
        lambda power=1: functools.partial(brightness, power=power),
        lambda power: functools.partial(brightness, power=power),
    ],
    ids=["plain", "decorated", "partial", "instance", "factory", "factory with a required option"],
)
def test_functions_and_factories_give_the_same_maps(registered):
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.randn(2, 3, 4, 4)
    with xb.register("explainers", "mine", registered):
        assert torch.equal(xb.attribute(net, x, "mine", power=2).maps, x.mean(1) ** 2)


@pytest.mark.parametrize(
    ("registered", "message"),
    [
        (lambda power: brightness, "called as a plain function.*pass the option power"),
        (lambda request=None: request.x, "called as a factory.*cannot have a default"),
        (lambda *given: len(given), r"must be callable.*called as a factory.*\*args"),
    ],
)
def test_a_callable_with_two_readings_gets_an_error_that_gives_both(registered, message):
    net, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.randn(2, 3, 4, 4)
    with (
        xb.register("explainers", "mine", registered),
        pytest.raises(xb.PluginError, match=message),
    ):
        xb.attribute(net, x, "mine")


def test_an_instance_of_a_cue_can_be_registered():
    with xb.register("cues", "corner", xb.Region(0.5, 0, 1, 0.5)):
        xb.testing.check_cue("corner")


def test_a_plain_function_is_listed_with_its_description(run):
    with xb.register("explainers", "mine", brightness):
        assert "The mean of the channels." in run("plugins")[1]


@pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")  # the model is untrained
def test_traits_decorate_a_copy_of_a_function_and_survive_its_options():
    model, data = vector_model(), vector_data()
    model.mark_trained(True)
    traits = xb.MetricTraits(description="a count", default=True, control=lambda trial: 7)
    assert xb.MetricTraits.of(traits(rows)) == traits
    assert xb.MetricTraits.of(rows) == xb.MetricTraits()
    with xb.register("metrics", "rows", traits(rows)):
        assert xb.evaluate(model, data)["rows"] == len(data.rows("test"))
        result = xb.evaluate(model, data, ("rows", {"times": 2}))
    assert result == {"rows times=2": 2 * len(data.rows("test"))}
    assert result.controls == {"rows times=2": 7}
    assert result.descriptions == {"rows times=2": "a count"}


def test_attributes_keep_their_released_defaults():
    class OfLabels:
        """Its own words."""

        models = ("labels",)

    multi_label = xb.load_tensors(torch.zeros(4, 1), torch.eye(4), many_labels=True).task
    usual, own = xb.MetricTraits(), xb.MetricTraits.of(OfLabels())
    assert usual.models == ("concepts",) and usual.controlled and not usual.default
    assert own == dataclasses.replace(usual, models=("labels",), description="Its own words.")
    assert own.supports(multi_label) and not usual.supports(multi_label)


@pytest.mark.parametrize(
    ("traits", "decorated", "message"),
    [
        (xb.MetricTraits(), Brightness, "set the traits as attributes"),
        (xb.MetricTraits(), lambda: rows, "first parameter is the trial"),
        (xb.MetricTraits(models="maps"), rows, "Make it a tuple"),
    ],
)
def test_traits_that_would_be_ignored_are_refused(traits, decorated, message):
    with pytest.raises(xb.UsageError, match=message):
        traits(decorated)


INTERFACES = [
    *(xb.Request, xb.Explainer, xb.Inquiry, xb.Policy, xb.Query, xb.Annotator, xb.Cue),
    *(xb.GameView, xb.Seat, xb.Outcome, xb.Player, xb.Bottleneck, xb.Metric, xb.MetricTraits),
    *(xb.metrics.BaseTrial, xb.metrics.Trial, xb.metrics.DebateTrial, xb.metrics.MapTrial),
]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("xbottleneck.")


def annotations_of(cls):
    """Each public member's name with one of its annotations."""
    for base in filter(is_ours, cls.__mro__):
        yield from inspect.get_annotations(base, eval_str=True).items()
        for name, member in vars(base).items():
            for wrapped in ("fget", "func", "__func__"):
                member = getattr(member, wrapped, member)
            if inspect.isfunction(member):
                yield from ((name, hint) for hint in typing.get_type_hints(member).values())


def classes_in(hint):
    if inspect.isclass(origin := typing.get_origin(hint) or hint):
        yield origin
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def test_every_type_that_a_plugin_receives_or_returns_is_exported():
    found = {
        (cls, f"{owner.__name__}.{name}")
        for owner in INTERFACES
        for name, hint in annotations_of(owner)
        if not name.startswith("_") or name == "__call__"
        for cls in filter(is_ours, classes_in(hint))
    }
    found.add((type(vector_model().head.layout), "Bottleneck.layout"))
    assert {xb.Task, xb.FrozenClassifier, xb.SlotLayout, xb.Rules} <= {cls for cls, _ in found}
    reference = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    for cls, member in found:
        name = cls.__name__
        assert cls is getattr(xb, name, getattr(xb.metrics, name, None)), f"{name} in {member}"
        assert f"`{name}" in reference or f"`metrics.{name}`" in reference
