"""Fields of a result that are made when first read, so that many results need hold no pixels."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Later(NamedTuple):
    make: Callable[[], Any]


def later(make: Callable[[], T]) -> T:
    """Stands for ``make()`` in a field that `deferring` names."""
    return _Later(make)  # type: ignore[return-value]


def deferring(name: str) -> Callable[[type[T]], type[T]]:
    """Let one field of a dataclass take a value from `later`. It goes above ``@dataclass``."""

    def read(result: object) -> Any:
        if isinstance(value := vars(result)[name], _Later):
            value = vars(result)[name] = value.make()
        return value

    def write(result: object, value: Any) -> None:
        vars(result)[name] = value

    def decorate(cls: type[T]) -> type[T]:
        setattr(cls, name, property(read, write))
        return cls

    return decorate
