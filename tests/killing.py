"""A small run that is killed at random moments and resumed.

Its shards, and the time between its checkpoints, are made small too.
"""

import multiprocessing
import random
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import timm
import torch

import xbottleneck as xb
from xbottleneck.api import storage as writing
from xbottleneck.concepts import fit as fitting
from xbottleneck.features import extraction as features
from xbottleneck.training import checkpoints, loop

PHASES = ("extraction", "training", "saving")


def job(folder: Path, pipe: Connection, seed: int) -> None:
    """It announces each phase as it starts, and at the end says how much work it did."""
    calls = dict.fromkeys(["shards", "epochs", *PHASES], 0)

    def watch(owner: object, name: str, event: str) -> None:
        real: Callable[..., Any] = getattr(owner, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            calls[event] += 1
            if event in PHASES and calls[event] == 1:
                pipe.send(event)
            return real(*arguments, **options)

        setattr(owner, name, watched)

    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    torch.set_num_threads(1)
    features._SHARD_ROWS, checkpoints._SECONDS_BETWEEN = 32, 0
    watch(features, "_stream", "extraction")
    watch(fitting, "run_stage", "training")
    watch(writing, "together", "saving")
    watch(features.FeatureCache, "write", "shards")
    watch(loop, "_train_epoch", "epochs")
    torch.manual_seed(0)
    data = xb.datasets.shapes(180)
    model = xb.wrap_with_cem(timm.create_model("test_resnet"), data.concepts, input_size=64)
    xb.fit(model, data, seed=seed, epochs=6, cache=folder / "cache", progress=False)
    xb.save(model, folder / "model")
    pipe.send(calls)


def run(folder: Path, kill: tuple[str, float] | None = None, seed: int = 0) -> dict[str, Any]:
    """When each phase began, and the work done. ``kill`` is a phase and the seconds into it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["xbottleneck.api.running", "torch._dynamo"])
    ours, theirs = context.Pipe(duplex=False)
    process, found = context.Process(target=job, args=(folder, theirs, seed)), {}
    process.start()
    theirs.close()
    while isinstance(event := ours.recv(), str):
        found[event] = time.monotonic()
        if kill and event == kill[0]:
            time.sleep(kill[1])
            process.kill()
            break
    found["end"] = time.monotonic()
    process.join()
    return found | {"work": event}


def state(folder: Path) -> tuple[bytes, str]:
    model = xb.load(folder / "model")
    weights = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    return weights, repr(model.validation)


def trials(root: Path, kills: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Each starts with an empty cache, and with another model in the place that it saves to."""
    run(root / "old", seed=1)
    whole = run(root / "whole")
    old, new = state(root / "old"), state(root / "whole")
    lengths = {a: whole[b] - whole[a] for a, b in zip(PHASES, (*PHASES[1:], "end"), strict=True)}
    chance = random.Random(seed)
    for number in range(kills):
        folder, phase = root / str(number), PHASES[number % 3]
        shutil.copytree(root / "old" / "model", folder / "model")
        share = chance.random()
        run(folder, (phase, share * lengths[phase]))
        left = {old: "old", new: "new"}.get(state(folder), "DAMAGED")
        work = run(folder)["work"]
        redone = {name: f"{work[name]}/{whole['work'][name]}" for name in ("shards", "epochs")}
        same = state(folder) == new
        yield {"phase": phase, "at": f"{share:.0%}", "left": left, **redone, "same": same}
