"""Named components, gathered from every installed plugin. The built-ins arrive the same way."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from xbottleneck.base.hookspecs import KINDS, PROJECT
from xbottleneck.base.text import quote, quote_all, suggest

SWITCH = "XBOTTLENECK_NO_PLUGINS"
# In place of a package's name.
UNPACKAGED = "xb.register"

ChoiceLike: TypeAlias = str | tuple[str, Mapping[str, Any]]

_SINGULAR = {
    "players": "player",
    "explainers": "explainer",
    "metrics": "metric",
    "policies": "policy",
    "annotators": "annotator",
    "cues": "cue",
}


@dataclass(frozen=True)
class Component:
    kind: str
    name: str
    factory: Callable[..., Any]
    package: str

    def example(self) -> object:
        """What the factory makes with no arguments; or the factory itself, if it needs some."""
        try:
            return self.factory()
        except Exception:
            return self.factory


def describe(component: object) -> str:
    """What a component says of itself: its ``description``, or its docstring's first line."""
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
        if not isinstance(name, str) or not callable(factory):
            raise TypeError(f"register takes a name and a callable; got {name!r} and {factory!r}")
        if taken := self.components[kind].get(name):
            cause = f"{quote(name)} is already among the {kind}, from {taken.package}"
            self.failures.append(Failure(package, cause))
        else:
            self.components[kind][name] = Component(kind, name, factory, package)

    def get(self, kind: str, name: str) -> Component:
        known = self.components[kind]
        if isinstance(name, str) and name in known:
            return known[name]
        failed = "".join(f" The plugin {f.package} failed: {f.cause}." for f in self.failures)
        mend = "" if known else " Install xbottleneck with pip, which registers its built-ins."
        mend += f" {SWITCH} is set, so outside plugins are off." if plugins_are_off() else ""
        raise PluginError(
            f"{quote(name)} is not among the {kind}; there are {quote_all(sorted(known), 30)}."
            f"{suggest(name, list(known))}{failed}{mend}"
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
    """Refuse a saved model whose component is absent, and say where that comes from."""
    if name in installed().components[kind]:
        return
    if package == UNPACKAGED:
        raise PluginError(
            f"{holder} {quote(name)}, which was registered in Python. "
            f"Call xb.register({kind!r}, {name!r}, ...) before loading it."
        )
    mend = "Install that; `xbottleneck plugins` shows if it failed."
    mend = f"Unset {SWITCH}, which turns it off." if plugins_are_off() else mend
    raise PluginError(f"{holder} {quote(name)}, from the package {quote(package)}. {mend}")


@dataclass(frozen=True)
class Registration:
    """What `register` returns. `undo` removes the component, as does the end of a ``with``."""

    component: Component

    def undo(self) -> None:
        known = installed().components[self.component.kind]
        if known.get(self.component.name) is self.component:
            del known[self.component.name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _unpackaged(kind: str, name: str) -> dict[str, Component]:
    known = installed().components[check_choice("kind", kind, KINDS)]
    if name in known and known[name].package != UNPACKAGED:
        raise PluginError(
            f"{quote(name)} is among the {kind} from {known[name].package}, and cannot be "
            "replaced or removed. Choose another name."
        )
    return known


def register(kind: str, name: str, factory: Callable[..., Any]) -> Registration:
    """Add a component to this process, with no package. Running the call again replaces it.

    Args:
        kind: As for `available`.
        name: What to call it by.
        factory: What a plugin's hook would register.
    """
    if not (isinstance(name, str) and name and callable(factory)):
        raise UsageError(f"register takes a name and a callable; got {name!r} and {factory!r}.")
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
        """What a table calls it."""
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
            f"Each {_SINGULAR[kind]} is a name, or a name and a dict of options; got {given!r}."
        )
    installed().get(kind, parts[0])
    return Choice(parts[0], dict(parts[1]))


def choose_all(kind: str, given: ChoiceLike | Iterable[ChoiceLike]) -> list[Choice]:
    listed: Any = [given] if is_choice(given) else given
    return [choose(kind, one) for one in listed]


def checked_factory(kind: str, choice: Choice, arguments: int = 0) -> Callable[..., Any]:
    """A component's factory, once the options are known to suit it."""
    factory = installed().get(kind, choice.name).factory
    check_options(quote(choice.name), factory, choice.options, arguments)
    return factory


def make(kind: str, choice: Choice, *arguments: object) -> Any:
    """Call a component's factory."""
    factory = checked_factory(kind, choice, len(arguments))
    with blaming(f"The {_SINGULAR[kind]} {quote(choice.name)}"):
        return factory(*arguments, **choice.options)
