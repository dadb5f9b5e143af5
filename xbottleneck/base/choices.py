"""A component as a user names it, with its options."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from xbottleneck.base import registry
from xbottleneck.base.checks import check_options
from xbottleneck.base.errors import UsageError, blaming
from xbottleneck.base.names import quote

ChoiceLike: TypeAlias = str | tuple[str, Mapping[str, Any]]

_SINGULAR = {
    "players": "player",
    "explainers": "explainer",
    "metrics": "metric",
    "policies": "policy",
    "annotators": "annotator",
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


def checked_factory(kind: str, choice: Choice, arguments: int = 0) -> Callable[..., Any]:
    """A component's factory, once the options are known to suit it."""
    factory = registry.installed().get(kind, choice.name).factory
    check_options(quote(choice.name), factory, choice.options, arguments)
    return factory


def make(kind: str, choice: Choice, *arguments: object) -> Any:
    """Call a component's factory."""
    factory = checked_factory(kind, choice, len(arguments))
    with blaming(f"The {_SINGULAR[kind]} {quote(choice.name)}"):
        return factory(*arguments, **choice.options)
