"""Class names, and labels as indices into them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral

import torch
from torch import Tensor

from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import UsageError
from xbottleneck.base.limits import MAX_CLASSES
from xbottleneck.base.names import as_number, key, natural_order, quote, repeated, tidy
from xbottleneck.data.task import UNKNOWN_CLASS

ClassesLike = int | Iterable[str]


def class_names(classes: ClassesLike) -> list[str]:
    """Names from a list of names, or "0", "1", ... from a count."""
    if isinstance(classes, Integral | int):
        count = check_count("classes", classes)
        names = [str(index) for index in range(min(count, MAX_CLASSES + 1))]
    elif isinstance(classes, str | set | dict) or not isinstance(classes, Iterable):
        raise UsageError(f"classes must be a list of names or a count; got {classes!r}.")
    else:
        names = [
            str(name) for name in (classes.tolist() if hasattr(classes, "tolist") else classes)
        ]
    if len(names) > MAX_CLASSES:
        raise UsageError(f"There are more classes than the limit of {MAX_CLASSES:,}.")
    if (name := repeated(names)) is not None:
        raise UsageError(f"The class {quote(name)} is named twice. Give each class its own name.")
    return names


def are_unnamed(classes: Sequence[str]) -> bool:
    """Whether these came from a count, so that only their positions mean anything."""
    return all(name == str(index) for index, name in enumerate(classes))


def spellings(counts: Counter[str]) -> dict[str, str]:
    """The commonest spelling of each distinct word, by key, in natural order."""
    best: dict[str, str] = {}
    for text, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        best.setdefault(key(text), tidy(text) if as_number(text) is None else key(text))
    return dict(sorted(best.items(), key=lambda item: natural_order(item[0])))


def index_labels(
    labels: Sequence[str | None], order: Sequence[str] = ()
) -> tuple[list[str], Tensor]:
    """The class names among written labels, and each label's index. None is unknown.

    Those in ``order`` come first, and the rest in natural order.
    """
    counts = Counter(label for label in labels if label is not None)
    names = {key(name): name for name in order} | spellings(counts)
    position = {word: index for index, word in enumerate(names)}
    index: dict[str | None, int] = {text: position[key(text)] for text in counts}
    indices = [index.get(label, UNKNOWN_CLASS) for label in labels]
    return class_names(names.values()), torch.tensor(indices, dtype=torch.long)
