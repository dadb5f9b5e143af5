"""What depends on what in one pass of a model, read from autograd's graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

Node = Any


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _reached(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), [] if start is None else [start]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def leaves(output: Tensor) -> set[Tensor]:
    """The weights and inputs that would get a gradient from an output."""
    nodes = _reached(output.grad_fn, _sources)
    return {node.variable for node in nodes if hasattr(node, "variable")}


class Paths:
    """The steps of a pass that lead from its input to its output."""

    def __init__(self, x: Tensor, output: Tensor) -> None:
        self._users: dict[Node, list[Node]] = defaultdict(list)
        start = None
        for node in _reached(output.grad_fn, _sources):
            start = node if getattr(node, "variable", None) is x else start
            for source in _sources(node):
                self._users[source].append(node)
        self._steps = _reached(start, self._users.__getitem__)

    def beside(self, node: Node) -> set[Node]:
        """The steps that neither lead to a node nor follow from it: those of other branches."""
        return self._steps - _reached(node, _sources) - _reached(node, self._users.__getitem__)
