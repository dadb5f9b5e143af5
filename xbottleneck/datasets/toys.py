"""The three generated tasks of "Concept Embedding Models": vectors, split 70/10/20."""

from collections.abc import Sequence

import numpy as np

from xbottleneck.base.checks import check_choice, check_count, check_seed
from xbottleneck.data.dataset import Data
from xbottleneck.data.load_tensors import load_tensors


def _generator(n: int, seed: int) -> np.random.Generator:
    check_count("n", n)
    return np.random.default_rng(check_seed(seed))


def _data(x: np.ndarray, y: np.ndarray, c: np.ndarray, names: Sequence[str], seed: int) -> Data:
    return load_tensors(
        x.astype(np.float32),
        y.astype(np.int64),
        c.astype(np.float32),
        concept_names=names,
        classes=["no", "yes"],
        seed=seed,
    )


def xor(n: int = 3000, *, seed: int = 0) -> Data:
    """Two uniform numbers. A concept says that one is over a half, and the class is their XOR."""
    x = _generator(n, seed).random((n, 2))
    high = x > 0.5
    return _data(x, high[:, 0] != high[:, 1], high, ["x1 high", "x2 high"], seed)


def trig(n: int = 3000, *, task: str = "reference", seed: int = 0) -> Data:
    """Seven functions of three hidden normal numbers, whose signs are the concepts.

    Args:
        task: ``"reference"`` asks whether all three sum to more than 1, as the authors' code does.
            ``"paper"`` asks whether the first two sum to more than 0, as their text does.
    """
    check_choice("task", task, ("reference", "paper"))
    h = _generator(n, seed).normal(0, 2, (n, 3))
    waves = np.stack([np.sin(h) + h, np.cos(h) + h], axis=2).reshape(n, 6)
    x = np.hstack([waves, np.square(h).sum(1, keepdims=True)])
    y = h.sum(1) > 1 if task == "reference" else h[:, :2].sum(1) > 0
    return _data(x, y, h > 0, [f"h{i} positive" for i in (1, 2, 3)], seed)


def dot(n: int = 3000, *, seed: int = 0) -> Data:
    """The sum and difference of two plane vectors. The class is whether they point the same way.

    The concepts say whether the first points along (1, 1) and the second along (−1, −1), which is
    far from enough to tell the class.
    """
    first, second = _generator(n, seed).normal(0, 2, (2, n, 2))
    c = np.stack([first.sum(1) > 0, second.sum(1) < 0], axis=1)
    x = np.hstack([first + second, first - second])
    return _data(x, (first * second).sum(1) > 0, c, ["v1 along", "v2 against"], seed)
