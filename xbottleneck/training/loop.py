"""The training loop for every kind of model, and the state that the stages of one `fit` share."""

import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.optim import lr_scheduler

from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device, may_use_bfloat16
from xbottleneck.base.errors import StorageError, TrainingError, UsageError, first_line
from xbottleneck.base.progress import Bar, progress_bar, say
from xbottleneck.base.seeding import random_state, seeded, set_random_state
from xbottleneck.data.dataset import Data
from xbottleneck.features.cache import cache_root
from xbottleneck.models import Backbone
from xbottleneck.models.probing import weights_of
from xbottleneck.training.batches import Batches
from xbottleneck.training.checkpoints import Checkpoints, run_name
from xbottleneck.training.settings import Epoch, History, Plan, Settings

# For each rate that validation reports, a batch's number correct and its total.
Tally = dict[str, tuple[Tensor, Tensor]]

_FIGURES = ("loss", "accuracy", "concept_accuracy")
_LEAST_GAIN = 1e-3
_MOST_GRADIENT_NORM = 5.0


@dataclass
class Trainer:
    accelerator: Accelerator
    device: torch.device
    checkpoints: Checkpoints
    progress: bool
    on_epoch: Callable[[Epoch], object] | None
    history: History = field(default_factory=History)

    def log(self, epoch: Epoch) -> None:
        figures = asdict(epoch).items()
        named = {f"{epoch.stage}/{n}": value for n, value in figures if isinstance(value, float)}
        self.accelerator.log(named, step=epoch.epoch)


@contextmanager
def training(
    settings: Settings, model: nn.Module, backbone: Backbone, data: Data, *about: object
) -> Iterator[Trainer]:
    """Set up a run. Checkpoints are kept only if repeating the call could finish it.

    Args:
        model: The weights that the run starts from.
        about: Anything else that affects the result, besides the model, settings and data.
    """
    resume, device = settings.resume, choose_device(settings.device, backbone)
    if resume is None:
        # A change to a user's function cannot be detected, so an old checkpoint might be stale.
        resume = not any(map(callable, vars(settings).values())) and settings.cache
    if (folder := cache_root(resume)) is not None:
        behaviour = backbone.probe(data.inputs.shape(backbone.preprocessing)).bfloat16().tolist()
        about += settings, backbone.preprocessing, behaviour, may_use_bfloat16(device)
        folder = folder / "checkpoints" / run_name(model, data, about)
    is_ours = not (AcceleratorState._shared_state or parallel.is_launched())
    accelerator = _accelerator(settings.log_dir, device)
    checkpoints = Checkpoints(folder)
    try:
        yield Trainer(accelerator, device, checkpoints, settings.progress, settings.on_epoch)
        checkpoints.discard()
    except TrainingError:
        checkpoints.discard()
        raise
    finally:
        # Not end_training, which would also disconnect the processes.
        for tracker in accelerator.trackers:
            tracker.finish()
        if is_ours:
            # accelerate keeps one state for the process, and would refuse the user's own settings.
            AcceleratorState._reset_state(reset_partial_state=True)


def _accelerator(log_dir: str | os.PathLike[str] | None, device: torch.device) -> Accelerator:
    if parallel.is_launched() and parallel.count() == 1:
        raise UsageError("Launched processes train together, so fit cannot run inside xb.alone().")
    if parallel.is_launched():
        parallel.state()
    if log_dir is not None and importlib.util.find_spec("tensorboard") is None:
        raise UsageError("log_dir needs TensorBoard: pip install tensorboard.")
    folder = None if log_dir is None else Path(log_dir).expanduser().absolute()
    # Some heads leave weights out of the loss; buffers are shared once an epoch.
    sharing = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    accelerator = Accelerator(
        device_placement=False,
        cpu=parallel.wants_cpu() or (device.type == "cpu" and not AcceleratorState._shared_state),
        kwargs_handlers=[sharing],
        log_with=folder and "tensorboard",
        project_dir=folder and folder.parent,
    )
    if folder is not None:
        try:
            parallel.from_first(lambda: folder.mkdir(parents=True, exist_ok=True))
        except OSError as error:
            raise StorageError(f"{folder} cannot hold logs: {first_line(error)}.") from error
        accelerator.init_trackers(folder.name)
    return accelerator


@dataclass(frozen=True)
class Stage:
    """One run of the optimiser.

    Attributes:
        objective: Maps a `Batch` to this process's part of the batch's loss, and a `Tally`.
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

    @classmethod
    def on_positions(
        cls,
        name: str,
        objective: nn.Module,
        changing: nn.Module,
        weights: Iterable[Tensor],
        data: Data,
        rows: tuple[Tensor, Tensor],
        plan: Plan,
        shuffle: bool = True,
    ) -> Self:
        """A stage whose objective holds its own tensors. ``rows`` are training and validation."""
        group = {"params": [*weights], "lr": plan.learning_rate, "weight_decay": plan.weight_decay}
        train = Batches(data, rows[0], plan.batch_size, shuffle)
        val = Batches(data, rows[1], 256, False) if len(rows[1]) else None
        return cls(name, objective, changing, [group], train, val, plan)


def snapshot(module: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in weights_of(module).items()}


@dataclass
class _StageState:
    """A stage's progress. ``kept`` is the number of the epoch with the best weights."""

    best_weights: dict[str, Tensor]
    best: float = math.inf
    kept: int = 0
    last_gain: int = 0
    epochs: list[dict[str, Any]] = field(default_factory=list)

    def is_over(self, plan: Plan) -> bool:
        done = len(self.epochs)
        return done >= plan.epochs or done - self.last_gain >= plan.patience


def run_stage(stage: Stage, trainer: Trainer) -> None:
    """Train until the validation loss stops falling. Keeps the best weights, even on an error."""
    accelerator, history, plan = trainer.accelerator, trainer.history, stage.plan
    optimizer = _optimizer(stage)
    schedule = _schedule(stage, optimizer)
    objective, optimizer = accelerator.prepare(stage.objective, optimizer)
    parts: dict[str, Any] = {"model": stage.changing, "optimizer": optimizer, "schedule": schedule}
    parts |= {"scaler": accelerator.scaler} if accelerator.scaler else {}
    now = _StageState(snapshot(stage.changing))
    for batches in filter(None, (stage.train, stage.val)):
        batches.keep_on(trainer.device)
    try:
        if saved := trainer.checkpoints.read(stage.name):
            now = _StageState(**saved["stage"])
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            set_random_state(saved["random"], trainer.device)
            history.epochs += [Epoch(**epoch) for epoch in now.epochs]
            history.best[stage.name] = Epoch(**now.epochs[now.kept - 1])
            if trainer.progress:
                say(f"Resuming ({stage.name}) after epoch {len(now.epochs)}.")
        total = plan.epochs * len(stage.train)
        with progress_bar(f"Training ({stage.name})", total, trainer.progress) as bar:
            bar.advance(len(now.epochs) * len(stage.train))
            while not now.is_over(plan):
                number, rate = len(now.epochs) + 1, optimizer.param_groups[0]["lr"]
                loss = _train_epoch(stage, objective, optimizer, schedule, trainer, bar, number)
                parallel.sync_weights(stage.changing)
                figures = _validate(stage, trainer.device)
                score = figures.get("loss", loss)
                _check_finite(score, stage, number)
                held = {f"val_{name}": figures.get(name) for name in _FIGURES}
                epoch = Epoch(stage.name, number, loss, **held, learning_rate=rate)
                history.epochs.append(epoch)
                now.epochs.append(asdict(epoch))
                if score < now.best * (1 - _LEAST_GAIN) - 1e-5:
                    now.last_gain = number
                if score < now.best or plan.keep_last:
                    now.best_weights, now.best, now.kept = snapshot(stage.changing), score, number
                    history.best[stage.name] = epoch
                if isinstance(schedule, lr_scheduler.ReduceLROnPlateau):
                    schedule.step(score)
                if trainer.checkpoints.is_due(now.is_over(plan)):
                    state = {name: part.state_dict() for name, part in parts.items()}
                    state |= {"stage": vars(now), "random": random_state(trainer.device)}
                    trainer.checkpoints.write(stage.name, state)
                trainer.log(epoch)
                if trainer.on_epoch is not None:
                    with seeded(0, trainer.device):  # so that the callback cannot change the run
                        trainer.on_epoch(epoch)
                shown = ", ".join(f"{n.replace('_', ' ')} {v:.3f}" for n, v in figures.items())
                bar.advance(0, f"epoch {number}: {'val ' + shown if shown else f'loss {loss:.3f}'}")
    finally:
        stage.changing.load_state_dict(now.best_weights)
        stage.changing.zero_grad()
        accelerator.unwrap_model(objective, keep_fp32_wrapper=False)


def _schedule(stage: Stage, optimizer: torch.optim.Optimizer) -> lr_scheduler.LRScheduler:
    plan = stage.plan
    if plan.one_cycle:
        peaks, steps = [group["lr"] for group in stage.groups], plan.epochs * len(stage.train)
        return lr_scheduler.OneCycleLR(optimizer, peaks, max(steps, 10), pct_start=0.25)
    factor, wait = plan.cut or (0.3, max(1, plan.patience // 3))
    return lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=factor, patience=wait, threshold=_LEAST_GAIN
    )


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
    schedule: lr_scheduler.LRScheduler,
    trainer: Trainer,
    bar: Bar,
    number: int,
) -> float:
    objective.train()
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    accelerator, total = trainer.accelerator, torch.zeros((), device=trainer.device)
    for batch in stage.train:
        loss = batch.weight * objective(batch.to(trainer.device))[0]
        total += loss.detach()  # reading it now would make each step wait for the device
        optimizer.zero_grad()
        accelerator.backward(loss * accelerator.num_processes)  # their gradients are averaged
        if stage.plan.one_cycle:
            accelerator.clip_grad_norm_(weights, _MOST_GRADIENT_NORM)
        optimizer.step()
        if stage.plan.one_cycle:
            schedule.step()
        bar.advance()
    mean = sum(parallel.gathered(total.item)) / len(stage.train)
    _check_finite(mean, stage, number)
    return mean


def _validate(stage: Stage, device: torch.device) -> dict[str, float]:
    if stage.val is None:
        return {}
    stage.objective.eval()
    sums: dict[str, Tensor] = {}
    # The same draws in every epoch, so that the losses can be compared.
    with torch.no_grad(), seeded(0, device):
        for batch in stage.val:
            loss, tally = stage.objective(batch.to(device))
            for name, pair in {"loss": (loss * len(batch.labels), len(batch.x)), **tally}.items():
                own = torch.stack([torch.as_tensor(one).to(device, torch.float32) for one in pair])
                sums[name] = sums.get(name, 0) + batch.weight * own
    shares = parallel.gathered(lambda: {name: one.cpu().double() for name, one in sums.items()})
    whole = {name: torch.stack([share[name] for share in shares]).sum(0) for name in sums}
    return {name: float(hits / total) for name, (hits, total) in whole.items() if total}


def _check_finite(loss: float, stage: Stage, number: int) -> None:
    if not math.isfinite(loss):
        raise TrainingError(
            f"The loss became NaN or infinite in epoch {number} ({stage.name}). Lower "
            "learning_rate, and check that inputs and augmentation hold no NaN. "
            "The model keeps its best weights from before that."
        )
