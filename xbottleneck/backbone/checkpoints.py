"""A user's own checkpoint, as a model."""

import re
from pathlib import Path
from typing import Any

import timm
from timm.models import load_state_dict
from torch import Tensor, nn

from xbottleneck.backbone.rebuild import create
from xbottleneck.backbone.sources import unwrap
from xbottleneck.base.errors import StorageError, first_line
from xbottleneck.base.names import quote, quote_all

_OWN_MODEL = (
    "If the model is a module of your own, name a function that builds it, as MODULE:FUNCTION."
)
# What training scripts save beside a model, and which never runs in it.
_FOR_TRAINING = re.compile(r"\b(\w*_)?(loss|criterion|metrics?|ema|teacher)(_\w*)?\.")


def from_checkpoint(name: str, path: Path, size: int | None = None) -> nn.Module:
    """The architecture with the file's weights, and with the file's classes and input channels."""
    weights = _read(path)
    config, arguments = timm.get_pretrained_cfg(name) if timm.is_model(name) else None, {}
    for argument, part, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layers: Any = getattr(config, part, None) or ""
        ending = f".{layers if isinstance(layers, str) else layers[0]}.weight"
        if found := [key for key in weights if f".{key}".endswith(ending)]:
            arguments[argument] = weights[min(found, key=len)].shape[axis]
    return _fill(create(name, pretrained=False, size=size, **arguments), weights, name, path)


def with_checkpoint(net: nn.Module, name: str, path: Path) -> nn.Module:
    """A model that is already built, with the file's weights."""
    _fill(unwrap(net)[0], _read(path), name, path)
    return net


def _fill(net: nn.Module, given: dict[str, Tensor], name: str, path: Path) -> nn.Module:
    wanted = net.state_dict()
    # Lightning and other wrappers put their own attribute's name before every key.
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in given if f".{key}".endswith(f".{first}")]
    prefix = min(prefixes, key=lambda one: (bool(_FOR_TRAINING.search(one)), len(one)), default="")
    weights = {key.removeprefix(prefix): given[key] for key in given if key.startswith(prefix)}
    for key, value in wanted.items():
        saved = tuple(weights[key].shape) if key in weights else "absent"
        if saved != tuple(value.shape) and not key.endswith("num_batches_tracked"):
            raise StorageError(
                f"{path} does not fit {quote(name)}: the weight {key} is {saved} in the file and "
                f"{tuple(value.shape)} in the model. Check the architecture and the input size. "
                f"{_OWN_MODEL}"
            )
    placed = {prefix + key for key in wanted}
    if extra := [key for key in given if key not in placed and not _FOR_TRAINING.search(key)]:
        raise StorageError(
            f"{path} does not fit {quote(name)}, which has no place for {quote_all(extra)}. "
            f"Check the architecture. {_OWN_MODEL}"
        )
    net.load_state_dict(weights, strict=False)
    return net.eval()


def _read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise StorageError(f"The checkpoint {path} is not a file.")
    try:
        weights = load_state_dict(str(path), weights_only=True)
        return {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    except Exception as error:
        raise StorageError(
            f"{path} cannot be read as weights alone ({first_line(error)[:80]}). Save it with "
            "torch.save(model.state_dict(), path), or as safetensors."
        ) from error
