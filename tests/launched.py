"""A user's program. test_parallel.py runs it in one process, and under torchrun in two."""

import dataclasses
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import looping
import marked
import torch
from homemade import small_convnext
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.base import parallel
from xbottleneck.data.inputs import ImageArrays


def gappy_shapes():
    """Odd sizes, and unknown labels, so that the two halves of a batch count differently."""
    data = xb.datasets.shapes(431)
    data.labels[:150:7] = -1
    data.concept_values[:150:3, :3] = torch.nan
    splits = dict(
        zip(("train", "val", "test"), torch.arange(431).split([151, 31, 249]), strict=True)
    )
    return dataclasses.replace(data, splits=splits)


def fitted(model, data, **settings):
    """The gradients of each step, the history, and the final weights."""
    steps = []

    def note(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        steps.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))

    with register_optimizer_step_pre_hook(note):
        history = xb.fit(model, data, **settings)
    losses = [epoch.val_loss for epoch in history]
    return {"gradients": steps[:4], "losses": losses, "weights": model.state_dict()}


def own_loops(data):
    """Each step's mean loss over the processes, in a user's own loop with no random terms."""
    x = torch.stack([looping.TRANSFORM(data.inputs[row]) for row in range(200, 232)])
    batch = x, data.labels[200:232], data.concept_values[200:232]
    own = [part[parallel.rank() :: parallel.count()] for part in batch]
    shared = DistributedDataParallel if parallel.count() > 1 else lambda module, **_: module
    plain, found = {"randint": 0, "swap": 0}, {}
    losses = {
        "model": lambda model: xb.ConceptLoss(shared(model), **plain),
        "searching": lambda m: xb.ConceptLoss(shared(m, find_unused_parameters=True), **plain),
        "loss": lambda model: shared(xb.ConceptLoss(model, **plain)),
        "every term": lambda model: shared(xb.ConceptLoss(model)),
    }
    for name, make in losses.items():
        torch.manual_seed(0)
        model = xb.wrap_with_cem(small_convnext(), data.concepts, input_size=32, finetune=True)
        steps = torch.tensor(looping.run(make(model), own, 6, size=32))
        found[name] = torch.stack(parallel.gathered(steps.clone)).mean(0), model.state_dict()
    return found


def main(folder, cache):
    warnings.simplefilter("ignore", xb.XBottleneckWarning)
    torch.manual_seed(0)
    data, net, found = gappy_shapes(), pixel_net(), {}

    def cem():
        return xb.wrap_with_cem(net, data.concepts, input_size=64)

    model, frozen = cem(), {"epochs": 2, "batch_size": 32, "dropout": 0.2, "cache": cache}
    with mock.patch("os.fsync", wraps=os.fsync) as written:
        found["joint"] = fitted(model, data, **frozen)
        if not (folder / "model").exists():
            xb.save(model, folder / "model")
        xb.save(model, folder / "own")
    found["writes"], found["saved"] = written.call_count, xb.load(folder / "own").state_dict()
    found["sequential"] = fitted(cem(), data, schedule="sequential", **frozen)
    found["finetuned"] = fitted(cem(), data, finetune=True, epochs=1, cache=False)

    found["own loops"] = own_loops(data)

    shared, real = xb.load(folder / "model"), ImageArrays.__getitem__
    with mock.patch.object(ImageArrays, "__getitem__", autospec=True, side_effect=real) as read:
        xb.evaluate(shared, data, "accuracy", cache=False)
    found["read"], found["scores"] = (
        read.call_count,
        xb.evaluate(shared, data, cache=cache).to_dict(),
    )

    debater = xb.wrap_with_debate(shared, rounds=2, recipe="published", hessian_weight=0)
    found["debate"] = fitted(debater, data, epochs=1, batch_size=16, cache=cache)
    found["debate scores"] = dict(xb.evaluate(debater, data, "faithfulness", cache=cache))

    cues = ["border", "pattern"]
    found["audit"] = xb.audit(shared, data, cues=cues, names=False, split="train").to_dict()
    stamped = marked.pictures(90, 0)
    net = marked.declared(marked.trained_net(stamped), check=False)
    audit = xb.audit(net, stamped, cues="border", names=False, effects=False)
    found["repair"] = audit.remove(audit.shortcuts).to_dict()
    tuned = audit.remove(audit.shortcuts, finetune=True, epochs=1, cache=cache)
    found["fine-tuned repair"] = tuned.model.state_dict()
    methods = ["gradcam", ("gradientshap", {"samples": 2})]
    found["comparison"] = xb.compare(shared, data, methods, ["deletion"], images=22).records()

    def broken_for_one(inputs, row):
        if row == 182 + 100:  # in the second batch of the test split
            raise xb.DataError("a broken image")
        return real(inputs, row)

    with mock.patch.object(ImageArrays, "__getitem__", broken_for_one):
        try:
            xb.evaluate(shared, data, "accuracy", cache=False)
        except xb.DataError as error:
            found["error"] = str(error)
    if parallel.rank() == 0:
        with xb.alone():
            found["alone"] = xb.evaluate(shared, data, "accuracy", cache=cache)["accuracy"]
    return found


if __name__ == "__main__":
    place = Path(sys.argv[1])
    torch.save(main(place, place / "cache of two"), place / f"{parallel.rank()}.pt")
