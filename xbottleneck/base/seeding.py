"""Seeded randomness that leaves the caller's random state unchanged."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base import parallel


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed all global generators inside the block, since a user's augmentation may use any."""
    device = device or torch.device("cpu")
    before = random_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            with _current(device):
                getattr(torch, device.type).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        set_random_state(before, device)


def _current(device: torch.device) -> AbstractContextManager[object]:
    """Make a device the current one, since ``manual_seed`` seeds only that."""
    return getattr(torch, device.type).device(device) if device.index else nullcontext()


def per_process_seed() -> AbstractContextManager[None]:
    """Seed each process differently inside the block. Outside, their generators stay in step."""
    if parallel.count() == 1:
        return nullcontext()
    return seeded(int(torch.randint(2**31, ())) + parallel.rank(), parallel.state().device)


def random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    state["numpy"] = (name, np.asarray(keys).tolist(), *rest)
    if device.type != "cpu":
        state[device.type] = getattr(torch, device.type).get_rng_state(device)
    return state


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)


def sample(rows: Tensor, most: int | None, seed: int | torch.Generator) -> Tensor:
    """Draw up to ``most`` of the rows, in a random order that depends only on the seed."""
    generator = seed if isinstance(seed, torch.Generator) else torch.Generator().manual_seed(seed)
    return rows[torch.randperm(len(rows), generator=generator)[:most]]


def in_turns(rows: Tensor, classes: Tensor) -> Tensor:
    """Reorder rows so that the classes alternate. ``classes`` holds each row's class."""
    own, order = classes.sort(stable=True)
    turns = torch.empty_like(order)
    turns[order] = torch.arange(len(rows)) - torch.searchsorted(own, own)
    return rows[turns.argsort(stable=True)]
