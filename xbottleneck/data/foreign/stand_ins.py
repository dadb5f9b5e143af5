"""Copies of a user's data set, which can be read and watched without changing the original."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset


def _can_be_copied(dataset: Any) -> bool:
    """Whether all of its state is in its attributes, as a list's is not."""
    kind: Any = type(dataset)
    is_plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    return is_plain and hasattr(dataset, "__dict__")


def stand_in(dataset: Any, made: dict[int, Any]) -> Any:
    """A shallow copy of a data set, and of the data sets, lists and dicts that it holds.

    Whatever it opens on first use stays with the copy.

    Args:
        made: The copies so far, by the id of their original. A database such as LMDB may be opened
            only once in a process, so splits of one data set share one copy.
    """
    kind = type(dataset)
    if not _can_be_copied(dataset):
        return dataset
    if id(dataset) in made:
        return made[id(dataset)]
    if hasattr(kind, "__del__"):
        # The copy must not close the files that it shares with the original.
        kind = type(kind.__name__, (kind,), {"__del__": lambda _: None})
    # copy.copy never returns for a wrapper whose __getattr__ asks the data set inside it.
    other = made[id(dataset)] = object.__new__(kind)
    for name, value in vars(dataset).items():
        if isinstance(value, Dataset):
            value = stand_in(value, made)
        vars(other)[name] = copy.copy(value) if type(value) in (list, dict) else value
    return other


def callables(dataset: Any) -> Iterator[tuple[dict[str, Any], str, Callable[..., Any]]]:
    """Each callable attribute of a stand-in and of those inside it, with where it is kept."""
    attributes = vars(dataset) if _can_be_copied(dataset) else {}
    for name, value in list(attributes.items()):
        if isinstance(value, Dataset):
            yield from callables(value)
        elif callable(value):
            yield attributes, name, value
