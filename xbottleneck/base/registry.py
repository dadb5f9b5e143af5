"""The registry of named components. Built-in components and plugins both register here."""

import functools
import inspect
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple, Self, TypeAlias

import pluggy

from xbottleneck.base import hookspecs
from xbottleneck.base.errors import (
    PluginError,
    UsageError,
    blaming,
    check_choice,
    check_options,
    first_line,
    warn,
)
from xbottleneck.base.hookspecs import PROJECT
from xbottleneck.base.text import quote, quote_all, suggest

SWITCH = "XBOTTLENECK_NO_PLUGINS"
# The package name of a component that was added by `register`.
UNPACKAGED = "xb.register"

ChoiceLike: TypeAlias = str | tuple[str, Mapping[str, Any]]

# Each kind of component, with its singular.
KINDS = {
    "bottlenecks": "bottleneck",
    "metrics": "metric",
    "players": "player",
    "explainers": "explainer",
    "policies": "policy",
    "annotators": "annotator",
    "cues": "cue",
}
# The kinds that may be plain functions, with the first argument that such a function receives.
_FIRST_ARGUMENTS = {
    "metrics": "trial",
    "explainers": "request",
    "policies": "inquiry",
    "annotators": "query",
    "cues": "images",
}
_CUE_ARGUMENTS = ("donors", "masks", "donor_masks")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    # A torch module's own signature is (*args, **kwargs).
    return list(inspect.signature(getattr(function, "forward", function)).parameters.values())


def _is_input(parameter: inspect.Parameter, options: Container[str]) -> bool:
    """Whether the parameter is positional, and has neither a default nor a value in ``options``."""
    is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    return is_positional and parameter.default is parameter.empty and parameter.name not in options


def _is_class(given: object) -> bool:
    return _is_class(given.func) if isinstance(given, functools.partial) else inspect.isclass(given)


def is_plain_function(given: Callable[..., Any], options: Container[str] = ()) -> bool:
    """Whether a callable still needs its first argument after the options. A factory does not."""
    return not _is_class(given) and any(_is_input(one, options) for one in _parameters(given)[:1])


def _is_usable(kind: str, given: object) -> bool:
    return callable(given) or (kind == "cues" and hasattr(given, "swap"))


class _WithOptions(functools.partial[Any]):
    """A plain function with its options bound. It keeps the function's public attributes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.func, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result = super().__call__(*arguments, **keywords)
        if callable(result):
            first = _parameters(self.func)[0].name
            raise PluginError(
                f"{quote(getattr(self.func, '__name__', self.func))} was called as a plain "
                f"function, because its parameter {quote(first)} is required, but it returned "
                f"another callable. If it is a factory, pass the option {first}, or give that "
                "parameter a default."
            )
        return result


@dataclass(frozen=True)
class Component:
    """A registered component. ``factory`` is what was registered: it may be a plain function."""

    kind: str
    name: str
    factory: Callable[..., Any]
    package: str

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and _is_usable(self.kind, self.factory)):
            raise UsageError(
                f"register takes a name and a callable; got {self.name!r} and {self.factory!r}."
            )

    def factory_for(self, options: Container[str] = ()) -> Callable[..., Any]:
        """The factory to call with these options. A plain function is wrapped in one."""
        given = self.factory
        if self.kind == "cues" and hasattr(given, "swap") and not inspect.isclass(given):
            return lambda: given
        if self.kind not in _FIRST_ARGUMENTS or not is_plain_function(given, options):
            return given
        rest = _parameters(given)[1:]
        if self.kind == "cues":  # it may also receive donors, under any name, and masks
            rest = rest[1:] if rest and _is_input(rest[0], options) else rest
            rest = [one for one in rest if one.name not in _CUE_ARGUMENTS]
        factory: Any = functools.partial(_WithOptions, given)
        factory.__signature__ = inspect.Signature(rest)
        return factory

    def example(self) -> object:
        """The component with its default options, or its factory if that needs arguments."""
        try:
            return self.factory_for()()
        except Exception:
            return self.factory


def describe(component: object) -> str:
    """A component's ``description``, or else the first line of its docstring."""
    if isinstance(component, functools.partial):
        return describe(component.func)
    text = getattr(component, "description", None) or component.__doc__ or ""
    is_generated = text.startswith(f"{type(component).__name__}(")  # as a dataclass's is
    return "" if is_generated else text.strip().partition("\n")[0]


@dataclass(frozen=True)
class Failure:
    package: str
    cause: str


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


class Registry:
    """The components of some entry points. A faulty plugin is recorded and the rest still load."""

    def __init__(self, points: Iterable[EntryPoint]) -> None:
        self.components: dict[str, dict[str, Component]] = {kind: {} for kind in KINDS}
        self.failures: list[Failure] = []
        # The built-ins go first, so that no plugin can take one of their names.
        for point in sorted(points, key=lambda p: (_package(p) != PROJECT, _package(p), p.name)):
            try:
                self._add(point.load(), _package(point))
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                self.failures.append(Failure(_package(point), cause))

    def _add(self, plugin: object, package: str) -> None:
        # One manager a plugin, because pluggy abandons a hook call at the first exception.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(hookspecs)
        manager.register(plugin)
        hooks = [f"register_{kind}" for kind in KINDS]
        for caller in manager.get_hookcallers(plugin) or []:
            # An optional hook may belong to a later version of the library.
            if caller.name not in hooks and not caller.get_hookimpls()[0].optionalhook:
                cause = f"there is no hook {quote(caller.name)}.{suggest(caller.name, hooks)}"
                self.failures.append(Failure(package, cause))
        for kind, hook in zip(KINDS, hooks, strict=True):
            if hasattr(plugin, hook) and not getattr(manager.hook, hook).get_hookimpls():
                self.failures.append(Failure(package, f"{hook} lacks @xbottleneck.hookimpl"))
            getattr(manager.hook, hook)(register=functools.partial(self._register, kind, package))

    def _register(self, kind: str, package: str, name: str, factory: Callable[..., Any]) -> None:
        component = Component(kind, name, factory, package)
        if taken := self.components[kind].get(name):
            cause = f"{quote(name)} is already among the {kind}, from {taken.package}"
            self.failures.append(Failure(package, cause))
        else:
            self.components[kind][name] = component

    def get(self, kind: str, name: str) -> Component:
        known = self.components[kind]
        if isinstance(name, str) and name in known:
            return known[name]
        failed = "".join(f" The plugin {f.package} failed: {f.cause}." for f in self.failures)
        advice = "" if known else " Install xbottleneck with pip, which registers its built-ins."
        advice += f" {SWITCH} is set, so outside plugins are off." if plugins_are_off() else ""
        raise PluginError(
            f"{quote(name)} is not among the {kind}; there are {quote_all(sorted(known), 30)}."
            f"{suggest(name, list(known))}{failed}{advice}"
        )


def plugins_are_off() -> bool:
    return os.environ.get(SWITCH, "").lower() not in ("", "0", "false", "no")


@functools.cache
def installed() -> Registry:
    """The registry of this environment, loaded on first use."""
    points = entry_points(group=PROJECT)
    registry = Registry(p for p in points if _package(p) == PROJECT or not plugins_are_off())
    for failure in registry.failures:
        warn(f"The plugin {failure.package} did not load in full: {failure.cause}")
    return registry


def available(kind: str) -> list[str]:
    """The registered names of one kind of component, sorted.

    Args:
        kind: ``"bottlenecks"``, ``"metrics"``, ``"players"``, ``"explainers"``, ``"policies"``,
            ``"annotators"`` or ``"cues"``.
    """
    return sorted(installed().components[check_choice("kind", kind, KINDS)])


def require_saved(kind: str, name: str, package: str, holder: str) -> None:
    """Refuse a saved model whose component is not registered, and name the missing package."""
    if name in installed().components[kind]:
        return
    if package == UNPACKAGED:
        raise PluginError(
            f"{holder} {quote(name)}, which was registered in Python. "
            f"Call xb.register({kind!r}, {name!r}, ...) before loading it."
        )
    advice = "Install that; `xbottleneck plugins` shows if it failed."
    advice = f"Unset {SWITCH}, which turns it off." if plugins_are_off() else advice
    raise PluginError(f"{holder} {quote(name)}, from the package {quote(package)}. {advice}")


@dataclass(frozen=True)
class Registration:
    """The result of `register`. Use it in a ``with`` block to register temporarily."""

    component: Component

    def undo(self) -> None:
        """Remove the component, unless it has been replaced."""
        known = installed().components[self.component.kind]
        if known.get(self.component.name) is self.component:
            del known[self.component.name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _unpackaged(kind: str, name: str) -> dict[str, Component]:
    """The components of a kind, after checking that no installed package owns the name."""
    known = installed().components[check_choice("kind", kind, KINDS)]
    if name in known and known[name].package != UNPACKAGED:
        raise PluginError(
            f"{quote(name)} is among the {kind} from {known[name].package}, and cannot be "
            "replaced or removed. Choose another name."
        )
    return known


def register(kind: str, name: str, factory: Callable[..., Any]) -> Registration:
    """Register a component in this process, without a package. A repeated call replaces it.

    Args:
        kind: As for `available`.
        name: The name by which users choose the component.
        factory: A class or function that builds the component from its options. An explainer,
            metric, policy, annotator or cue may instead be a plain function. Its further
            parameters are then its options.
    """
    component = _unpackaged(kind, name)[name] = Component(kind, name, factory, UNPACKAGED)
    return Registration(component)


def unregister(kind: str, name: str) -> None:
    """Remove a component that `register` added."""
    known = _unpackaged(kind, name)
    del known[installed().get(kind, name).name]


class Choice(NamedTuple):
    """A registered name, and the options for its factory."""

    name: str
    options: dict[str, Any]

    @property
    def label(self) -> str:
        """The name and options, as tables show them."""
        brief = {
            name: value if isinstance(value, str | int | float) else type(value).__name__
            for name, value in self.options.items()
        }
        return self.name + "".join(f" {name}={value}" for name, value in brief.items())


def _is_pair(given: object) -> bool:
    return isinstance(given, Sequence) and len(given) == 2 and isinstance(given[1], Mapping)


def is_choice(given: object) -> bool:
    return isinstance(given, str) or _is_pair(given)


def choose(kind: str, given: Any) -> Choice:
    parts: Any = (given, {}) if isinstance(given, str) else given
    if not _is_pair(parts):
        raise UsageError(
            f"Each {KINDS[kind]} is a name, or a name and a dict of options; got {given!r}."
        )
    installed().get(kind, parts[0])
    return Choice(parts[0], dict(parts[1]))


def choose_all(kind: str, given: ChoiceLike | Iterable[ChoiceLike]) -> list[Choice]:
    listed: Any = [given] if is_choice(given) else given
    return [choose(kind, one) for one in listed]


def checked_factory(kind: str, choice: Choice, arguments: int = 0) -> Callable[..., Any]:
    """A component's factory, after checking that it accepts the options."""
    factory = installed().get(kind, choice.name).factory_for(choice.options)
    check_options(quote(choice.name), factory, choice.options, arguments)
    return factory


def make(kind: str, choice: Choice, *arguments: object) -> Any:
    """Build a component with its options."""
    factory = checked_factory(kind, choice, len(arguments))
    title = f"The {KINDS[kind]} {quote(choice.name)}"
    try:
        with blaming(title):
            made = factory(*arguments, **choice.options)
        if kind in _FIRST_ARGUMENTS and not _is_usable(kind, made):
            raise PluginError(f"{title} must be callable; its factory gave {type(made).__name__}.")
    except PluginError as error:
        if kind not in _FIRST_ARGUMENTS or _is_class(factory) or not _parameters(factory):
            raise
        raise PluginError(
            f"{error} It was called as a factory. If it is a plain function, its first parameter "
            f"must receive the {_FIRST_ARGUMENTS[kind]}, so that cannot have a default, be *args "
            "or be given as an option."
        ) from error
    return made
