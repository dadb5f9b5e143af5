"""A component as a user names it, with its options."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xbottleneck import registry
from xbottleneck.errors import UsageError, blaming
from xbottleneck.names import quote, quote_all

ChoiceLike: TypeAlias = str | tuple[str, Mapping[str, Any]]

_SINGULAR = {
    "players": "player",
    "explainers": "explainer",
    "metrics": "metric",
    "policies": "policy",
}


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


def choose(kind: str, given: Any) -> Choice:
    parts: Any = (given, {}) if isinstance(given, str) else given
    if not _is_pair(parts):
        raise UsageError(
            f"Each {_SINGULAR[kind]} is a name, or a name and a dict of options; got {given!r}."
        )
    registry.installed().get(kind, parts[0])
    return Choice(parts[0], dict(parts[1]))


def choose_all(kind: str, given: ChoiceLike | Iterable[ChoiceLike]) -> list[Choice]:
    listed: Any = [given] if isinstance(given, str) or _is_pair(given) else given
    return [choose(kind, one) for one in listed]


def check_options(kind: str, choice: Choice, *arguments: object) -> None:
    signature = inspect.signature(registry.installed().get(kind, choice.name).factory)
    try:
        signature.bind(*arguments, **choice.options)
    except TypeError as error:
        known = quote_all(list(signature.parameters)[len(arguments) :])
        raise UsageError(
            f"The options do not suit {quote(choice.name)}: {error}. Its options are: {known}."
        ) from error


def make(kind: str, choice: Choice, *arguments: object) -> Any:
    """Call a component's factory."""
    check_options(kind, choice, *arguments)
    with blaming(f"The {_SINGULAR[kind]} {quote(choice.name)}"):
        return registry.installed().get(kind, choice.name).factory(*arguments, **choice.options)
