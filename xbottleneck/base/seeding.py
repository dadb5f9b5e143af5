"""Repeatable randomness that leaves the caller's own alone."""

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
    """Seed every global generator, since a user's augmentation may draw from any, then restore."""
    device = device or torch.device("cpu")
    before = random_state(device)
    try:
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield
    finally:
        set_random_state(before, device)


def per_process_seed() -> AbstractContextManager[None]:
    """Give each process draws of its own. Outside the block, their generators stay in step."""
    if parallel.count() == 1:
        return nullcontext()
    return seeded(int(torch.randint(2**31, ())) + parallel.rank(), parallel.state().device)


def random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    state["numpy"] = (name, np.asarray(keys).tolist(), *rest)
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def sample(rows: Tensor, most: int | None, seed: int | torch.Generator) -> Tensor:
    """Up to ``most`` of some rows, in a random order that depends only on the seed."""
    generator = seed if isinstance(seed, torch.Generator) else torch.Generator().manual_seed(seed)
    return rows[torch.randperm(len(rows), generator=generator)[:most]]
