"""A user's own timm checkpoint, as a model."""

from pathlib import Path
from typing import Any

import timm
from timm.models import load_state_dict
from torch import Tensor, nn

from xbottleneck.backbone.rebuild import create
from xbottleneck.base.errors import StorageError, first_line
from xbottleneck.base.names import quote


def from_checkpoint(name: str, path: Path, size: int | None = None) -> nn.Module:
    """The architecture with the file's weights, and with the file's classes and input channels."""
    weights = _read(path)
    config, arguments = timm.get_pretrained_cfg(name) if timm.is_model(name) else None, {}
    for argument, part, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layers: Any = getattr(config, part, None) or ""
        ending = f".{layers if isinstance(layers, str) else layers[0]}.weight"
        if found := [key for key in weights if f".{key}".endswith(ending)]:
            arguments[argument] = weights[min(found, key=len)].shape[axis]
    net = create(name, pretrained=False, size=size, **arguments)
    wanted = net.state_dict()
    # Lightning and other wrappers put their own attribute's name before every key.
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in weights if f".{key}".endswith(f".{first}")]
    prefix = min(prefixes, key=len, default="")
    weights = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
    for key, value in wanted.items():
        saved = tuple(weights[key].shape) if key in weights else "absent"
        if saved != tuple(value.shape) and not key.endswith("num_batches_tracked"):
            raise StorageError(
                f"{path} does not fit {quote(name)}: the weight {key} is {saved} in the file and "
                f"{tuple(value.shape)} in the model. Check the architecture and the input size."
            )
    # ResNet-34 has every weight of ResNet-18, and more.
    parts = {key.partition(".")[0] for key in wanted}
    if extra := [key for key in weights if key not in wanted and key.partition(".")[0] in parts]:
        raise StorageError(
            f"{path} does not fit {quote(name)}, which has no {quote(extra[0])}. "
            "Check the architecture."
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
