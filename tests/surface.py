"""The public surface as plain data, so that a release's can be kept and compared with today's.

    python tests/surface.py > tests/fixtures/surface-COMMIT.json

A member counts as public if it is a field of a result or the manual names it.
"""

import dataclasses
import inspect
import json
import re
import sys
import warnings
from pathlib import Path

import timm
import torch
import typer
from torch import nn

import xbottleneck as xb
from xbottleneck.base import hookspecs, registry
from xbottleneck.cli.app import app

QUIET = {"cache": False, "progress": False}
# The classes that users construct or derive from. The others only come back from calls.
CONSTRUCTED = {"Bottleneck", "Concept", "ConceptLoss", "Concepts", "Encoding", "Estimate", "Player"}
CONSTRUCTED |= {"Seat", "Shares"}


def arguments(function):
    """Each argument's name, kind and default, in order."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "other"

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in parameters]


def names():
    found = {}
    for module in (xb, xb.datasets, xb.metrics, xb.testing):
        for name in module.__all__:
            value = getattr(module, name)
            is_called = inspect.isfunction(value) or name in CONSTRUCTED
            found[f"{module.__name__}.{name}"] = arguments(value) if is_called else None
    return found


def errors():
    """What each error can be caught as."""
    kinds = [*(getattr(xb, name) for name in xb.__all__), xb.testing.ConformanceError]
    kinds = [kind for kind in kinds if inspect.isclass(kind) and issubclass(kind, Exception)]
    return {kind.__name__: [base.__name__ for base in kind.__mro__] for kind in kinds}


def examples():
    """One live object of each kind that a user or a plugin is handed."""
    torch.manual_seed(0)
    found, data = {}, xb.datasets.shapes(90, size=32)
    net, image = timm.create_model("test_resnet"), data.inputs[0]
    model = xb.wrap_with_cem(net, list(data.concepts)[:3], input_size=32)
    found["InformationPlane"] = xb.information_plane(model, data, epochs=1, **QUIET)
    found["History"] = history = xb.fit(model, data, epochs=1, **QUIET)

    def noting(name, answer, **traits):
        def component(given):
            found[name] = given
            return answer(given)

        vars(component).update(traits)
        return lambda: component

    class Noting(xb.Player):
        def move(self, view):
            found.update(GameView=view, Seat=self.seat, Player=self, Rules=view.rules)
            return view.free.int().argmax(1)

    with (
        xb.register("players", "noting", Noting),
        xb.register("policies", "noting", noting("Inquiry", lambda asked: asked.open)),
        xb.register("explainers", "noting", noting("Request", lambda asked: asked.x.sum(1))),
        xb.register("metrics", "concepts", noting("Trial", lambda _: 1)),
        xb.register("metrics", "debate", noting("DebateTrial", lambda _: 1, models=["debate"])),
        xb.register("metrics", "maps", noting("MapTrial", lambda t: t.target, models=["maps"])),
    ):
        debater = xb.wrap_with_debate(model, players=("noting", "greedy"), codebook_size=8)
        xb.fit(debater, data, epochs=1, **QUIET)
        explanation, debate = model.explain(image, policy="noting"), debater.explain(image)
        found["Debates"] = debater.predict(image)
        xb.evaluate(debater, data, "debate", **QUIET)
        found["Outcome"] = found["DebateTrial"].games
        found["Evaluation"] = xb.evaluate(model, data, "concepts", **QUIET)
        comparison = xb.compare(model, data, ["noting"], ["maps"], images=2, progress=False)
    curves = xb.intervention_curves(model, data, **QUIET)
    return found | {
        "Data": data,
        "Concepts": data.concepts,
        "Concept": data.concepts[0],
        "ConceptModel": model,
        "Classifier": xb.wrap_classifier(net),
        "backbone": model.backbone,
        "Bottleneck": model.head,
        "layout": model.head.layout,
        "Prediction": model.predict(image),
        "Explanation": explanation,
        "reading": explanation["shape"],
        "Counterfactual": xb.Counterfactual({}, 0, "", 1.0),
        "Epoch": history[0],
        "Debater": debater,
        "Debate": debate,
        "Argument": debate.arguments[0],
        "Attribution": xb.attribute(model, image, "centre"),
        "Comparison": comparison,
        "row": comparison.rows[0],
        "summary": comparison.rows[0].summary("maps"),
        "score": found["Request"].score,
        "questions": found["Inquiry"].questions,
        "Curves": curves,
        "curve": curves.curves[0],
        "Alignment": xb.metrics.concept_alignment(torch.randn(9, 1), torch.arange(9)[:, None] % 2),
        "Probes": xb.probe_concepts(model, data, **QUIET),
        "Neighbours": xb.concept_neighbours(model, data, "shape", **QUIET),
        "Projection": xb.concept_tsne(model, data, "shape", **QUIET),
        "Study": xb.Study([], [], []),
        "Estimate": xb.metrics.Estimate(0.5, 0, 1),
    }


def members(value, documented=None):
    """With a method's arguments. Given the manual's words, only those that are promised."""
    inherited = {name for base in (nn.Module(), {}, 0.0, ()) for name in dir(base)}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    promised = None if documented is None else documented | {field.name for field in fields}
    found = {}
    for name in sorted(set(dir(value)) - inherited | {field.name for field in fields}):
        if not name.startswith("_") and (promised is None or name in promised):
            member = getattr(type(value), name, None)
            found[name] = arguments(member) if inspect.isfunction(member) else None
    return found


def commands(command=None, path="xbottleneck"):
    """Each command's arguments by position and its flags by name, with their defaults."""
    command, found = command or typer.main.get_command(app), {}
    positional = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        flags = [f"argument {positional.index(p)}"] if p in positional else p.opts
        for flag in (*flags, *p.secondary_opts):
            found[f"{path} {flag}"] = "required" if p.required else str(p.default)
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{path} {name}")
    return found


def surface(documented=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xb.XBottleneckWarning)  # the models are barely trained
        live = examples()
    hooks = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("register_")}
    return {
        "names": names(),
        "members": {
            f"{kind}.{name}": signature
            for kind, value in live.items()
            for name, signature in members(value, documented).items()
        },
        "hooks": {name: arguments(hook) for name, hook in hooks.items()},
        "components": {
            f"{kind} {name}": None if kind == "metrics" else arguments(component.factory)
            for kind, known in registry.installed().components.items()
            for name, component in known.items()
        },
        "errors": errors(),
        "keys": {kind: list(v.to_dict()) for kind, v in live.items() if hasattr(v, "to_dict")},
        "flags": commands(),
    }


if __name__ == "__main__":
    manual = "\n".join(p.read_text("utf-8") for p in Path(__file__).parents[1].glob("docs/*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    parts = (
        f'"{part}": {{\n' + ",\n".join(f" {json.dumps({k: v})[1:-1]}" for k, v in own.items()) + "}"
        for part, own in surface(words).items()
    )
    sys.stdout.write("{" + ",\n".join(parts) + "}\n")
