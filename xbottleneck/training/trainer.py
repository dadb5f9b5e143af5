"""What all stages of one `fit` share: the device, the history, the checkpoints and the logs."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs
from torch import nn

from xbottleneck.backbone import Backbone
from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device, may_use_bfloat16
from xbottleneck.base.errors import StorageError, TrainingError, UsageError, first_line
from xbottleneck.data.dataset import Data
from xbottleneck.features.cache import cache_root
from xbottleneck.training.checkpoints import Checkpoints, run_name
from xbottleneck.training.history import Epoch, History
from xbottleneck.training.settings import Settings


@dataclasses.dataclass
class Trainer:
    accelerator: Accelerator
    device: torch.device
    checkpoints: Checkpoints
    progress: bool
    on_epoch: Callable[[Epoch], object] | None
    history: History = dataclasses.field(default_factory=History)

    def log(self, epoch: Epoch) -> None:
        figures = dataclasses.asdict(epoch).items()
        named = {f"{epoch.stage}/{n}": value for n, value in figures if isinstance(value, float)}
        self.accelerator.log(named, step=epoch.epoch)


@contextmanager
def training(
    settings: Settings, model: nn.Module, backbone: Backbone, data: Data, *about: object
) -> Iterator[Trainer]:
    """The checkpoints outlast the block only if the same call could do better next time.

    Args:
        model: The weights that the run starts from.
        about: Whatever else decides how the run goes, beside those, the settings and the data.
    """
    resume, device = settings.resume, choose_device(settings.device, backbone)
    if resume is None:
        # A change to a function cannot be seen, so an old checkpoint might not be this run's.
        resume = not any(map(callable, vars(settings).values())) and settings.cache
    if (folder := cache_root(resume)) is not None:
        behaviour = backbone.probe(data.inputs.shape(backbone.preprocessing)).bfloat16().tolist()
        about += settings, backbone.preprocessing, behaviour, may_use_bfloat16(device)
        folder = folder / "checkpoints" / run_name(model, data, about)
    is_ours = not (AcceleratorState._shared_state or parallel.is_launched())
    accelerator = _accelerator(settings.log_dir, device)
    trainer = Trainer(
        accelerator, device, Checkpoints(folder), settings.progress, settings.on_epoch
    )
    try:
        yield trainer
        trainer.checkpoints.discard()
    except TrainingError:
        trainer.checkpoints.discard()
        raise
    finally:
        # Not end_training, which would also disconnect the processes.
        for tracker in trainer.accelerator.trackers:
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
