"""The training loop. It knows nothing of what it trains."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import lr_scheduler

from xbottleneck.errors import TrainingError
from xbottleneck.progress import Bar, progress_bar
from xbottleneck.results import Epoch, History
from xbottleneck.training.batches import Batches
from xbottleneck.training.seeding import seeded
from xbottleneck.training.settings import Plan

# For each rate that validation reports, a batch's hits and its total.
Tally = dict[str, tuple[Tensor, Tensor]]

_LEAST_GAIN = 1e-3
_MOST_GRADIENT_NORM = 5.0


@dataclass(frozen=True)
class Stage:
    """One run of the optimiser.

    Attributes:
        objective: Takes a batch and gives its loss and a `Tally`.
        changing: The module whose weights and buffers this stage may change.
        groups: The optimiser's parameter groups, each with its ``lr`` and ``weight_decay``.
    """

    name: str
    objective: nn.Module
    changing: nn.Module
    groups: list[dict[str, Any]]
    train: Batches
    val: Batches | None
    plan: Plan


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value.detach().to("cpu", copy=True) for name, value in module.state_dict().items()
    }


def run_stage(
    stage: Stage,
    accelerator: Accelerator,
    history: History,
    progress: bool,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> None:
    """Train until the validation loss stops falling. Keeps the best weights, even on an error."""
    optimizer = _optimizer(stage)
    peaks = [group["lr"] for group in stage.groups]
    cycle = plateau = None
    if stage.plan.one_cycle:
        steps = max(stage.plan.epochs * len(stage.train), 10)
        cycle = lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=steps, pct_start=0.25)
    else:
        factor, wait = stage.plan.cut or (0.3, max(1, stage.plan.patience // 3))
        plateau = lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=factor, patience=wait, threshold=_LEAST_GAIN
        )
    objective, optimizer = accelerator.prepare(stage.objective, optimizer)
    best, best_weights, last_gain = math.inf, snapshot(stage.changing), 0
    try:
        total = stage.plan.epochs * len(stage.train)
        with progress_bar(f"Training ({stage.name})", total, progress) as bar:
            for number in range(1, stage.plan.epochs + 1):
                rate = optimizer.param_groups[0]["lr"]
                loss = _train_epoch(stage, objective, optimizer, cycle, accelerator, bar, number)
                figures = _validate(stage, objective, accelerator.device)
                score = figures.get("loss", loss)
                _check_finite(score, stage, number)
                epoch = Epoch(
                    stage.name,
                    number,
                    loss,
                    figures.get("loss"),
                    figures.get("accuracy"),
                    figures.get("concept_accuracy"),
                    learning_rate=rate,
                )
                history.epochs.append(epoch)
                if score < best * (1 - _LEAST_GAIN) - 1e-5:
                    last_gain = number
                if score < best or stage.plan.keep_last:
                    best, best_weights = score, snapshot(stage.changing)
                    history.best[stage.name] = epoch
                if on_epoch is not None:
                    with seeded(0):  # so that watching does not change the run
                        on_epoch(epoch)
                shown = ", ".join(f"{n.replace('_', ' ')} {v:.3f}" for n, v in figures.items())
                bar.advance(0, f"epoch {number}: {'val ' + shown if shown else f'loss {loss:.3f}'}")
                if number - last_gain >= stage.plan.patience:
                    break
                if plateau is not None:
                    plateau.step(score)
    finally:
        stage.changing.load_state_dict(best_weights)
        stage.changing.zero_grad()
        accelerator.unwrap_model(objective, keep_fp32_wrapper=False)


def _optimizer(stage: Stage) -> torch.optim.Optimizer:
    if stage.plan.optimizer == "sgd":
        return torch.optim.SGD(stage.groups, momentum=0.9)
    weights = [weight for group in stage.groups for weight in group["params"]]
    fused = all(weight.device.type in ("cpu", "cuda") for weight in weights) or None
    kind = torch.optim.Adam if stage.plan.optimizer == "adam" else torch.optim.AdamW
    return kind(stage.groups, fused=fused)


def _train_epoch(
    stage: Stage,
    objective: nn.Module,
    optimizer: torch.optim.Optimizer,
    cycle: lr_scheduler.LRScheduler | None,
    accelerator: Accelerator,
    bar: Bar,
    number: int,
) -> float:
    objective.train()
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    total = 0.0
    for batch in stage.train:
        loss, _ = objective(*(part.to(accelerator.device) for part in batch))
        total += loss.item()
        _check_finite(total, stage, number)
        optimizer.zero_grad()
        accelerator.backward(loss)
        if stage.plan.one_cycle:
            accelerator.clip_grad_norm_(weights, _MOST_GRADIENT_NORM)
        optimizer.step()
        if cycle is not None:
            cycle.step()
        bar.advance()
    return total / len(stage.train)


def _validate(stage: Stage, objective: nn.Module, device: torch.device) -> dict[str, float]:
    if stage.val is None:
        return {}
    objective.eval()
    hits: dict[str, float] = {}
    totals: Counter[str] = Counter()
    # The same draws in every epoch, so that the losses can be compared.
    with torch.no_grad(), seeded(0):
        for batch in stage.val:
            loss, tally = objective(*(part.to(device) for part in batch))
            size = len(batch[0])
            for name, (hit, total) in {"loss": (loss * size, size), **tally}.items():
                hits[name] = hits.get(name, 0.0) + float(hit)
                totals[name] += int(total)
    return {name: hits[name] / totals[name] for name in hits if totals[name]}


def _check_finite(loss: float, stage: Stage, number: int) -> None:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss became NaN or infinite in epoch {number} ({stage.name}). Lower "
            "learning_rate, and check that inputs and augmentation hold no NaN. "
            "The model keeps its best weights from before that."
        )
