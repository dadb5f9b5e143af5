"""Building a model from its name, from a user's checkpoint, or from a saved description."""

import argparse
import dataclasses
import io
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch
import torchvision
from torch import Tensor, nn

from xbottleneck.base.devices import CPU
from xbottleneck.base.errors import StorageError, UsageError, first_line
from xbottleneck.base.text import quote, quote_all, suggest
from xbottleneck.models.backbone import Backbone
from xbottleneck.models.declaration import ASSUMED, DECLARED, Checkpoint, Declared
from xbottleneck.models.probing import copy_of, evaluating, probe_input, same_output
from xbottleneck.models.sources import LIBRARIES, unwrap
from xbottleneck.models.sources.torchvision import AUXILIARY_LAYERS, auxiliary_outputs, inception

TORCHVISION = re.compile(r"torchvision(\.models)?:(?P<name>\w+)")

Weights = dict[str, Tensor]

_OWN_MODEL = (
    "If the model is a module of your own, name a function that builds it, as MODULE:FUNCTION."
)
# Modules that training scripts save beside a model, but that its forward never runs.
_FOR_TRAINING = re.compile(r"\b(\w*_)?(loss|criterion|metrics?|ema|teacher)(_\w*)?\.")
_TORCHVISION_HEAD = re.compile(r"(?<!AuxLogits\.)\b(fc|head|classifier(\.\d+)?)\.weight$")
_NOT_A_MODEL = re.compile(r"optim|sched|scaler|callbacks|loops|rng")
_CLASS_KEYS = re.compile(
    r"(class(es)?|labels?)_?names|classes|labels|names"
    r"|(class|label)(_to_|2)(id|idx|index)|(id|idx|index)(_to_|2)(class|label)"
)
# Safe types that scripts save beside the weights, such as their arguments or a numpy score.
# numpy 2 moved the function that unpickles a scalar, so both of its names are allowed.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(
        (np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar")
        for core in ("core", "_core")
    ),
    *{type(np.dtype(code)) for code in "?U" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
]


def require_known(name: str) -> None:
    if not (timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))):
        raise UsageError(f"timm has no model {quote(name)}.{suggest(name, timm.list_models())}")


def create(name: str, *, pretrained: bool, size: int | None = None, **arguments: Any) -> nn.Module:
    """Create a model from a timm name or ``torchvision:NAME``. Fixed-size models get ``size``."""
    if match := TORCHVISION.fullmatch(name):
        return _from_torchvision(match["name"], pretrained, size, arguments)
    require_known(name)
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        if size is not None and config is not None and config.fixed_input_size:
            arguments["img_size"] = size
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:
        fix = " Check the name and the network, or start from random weights." if pretrained else ""
        raise UsageError(
            f"timm could not create {quote(name)}: {first_line(error)}.{fix}"
        ) from error


def _from_torchvision(
    name: str, pretrained: bool, size: int | None, arguments: dict[str, Any]
) -> nn.Module:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise UsageError(f"torchvision has no classifier {quote(name)}.{suggest(name, known)}")
    arguments |= {"image_size": size} if size and name.startswith("vit") else {}
    try:
        return torchvision.models.get_model(
            name, weights="DEFAULT" if pretrained else None, **arguments
        )
    except (OSError, ValueError) as error:
        raise UsageError(
            f"torchvision could not create {quote(name)}: {first_line(error)}."
        ) from error


def build(blueprint: dict[str, Any]) -> nn.Module:
    """Build a model with random weights from the result of `describe`."""
    library = LIBRARIES[blueprint["library"]]
    with torch.random.fork_rng(devices=[]):
        return library.build(blueprint["architecture"], blueprint["arguments"])


def describe(backbone: Backbone) -> dict[str, Any] | None:
    """Return the library, architecture and arguments that rebuild this model, or None.

    A model does not keep its constructor's arguments, so each guess is checked by building it and
    comparing outputs.
    """
    source, shape = backbone.source, backbone.input_shape
    if source.core is not source.net or shape is None:
        return None

    # Compare on the CPU, which is precise enough to tell a near miss from the correct guess.
    backbone = backbone if backbone.device == CPU else copy_of(backbone).to(CPU)

    def results(model: Backbone) -> list[torch.Tensor]:
        with torch.no_grad(), evaluating(model):
            output = model.source.output(model.accept(probe_input(shape).to(model.device)))
        return [model.probe(shape), output.float()]

    expected = results(backbone)
    for architecture, arguments in source.blueprints():
        blueprint = {
            "library": source.library,
            "architecture": architecture,
            "arguments": arguments,
        }
        try:
            net = build(blueprint).to(backbone.device, backbone.dtype)
            net.load_state_dict(backbone.net.state_dict())
            got = results(Backbone(net, shape))
        except Exception:
            # A wrong guess can fail anywhere inside the library, with any exception.
            continue
        if all(map(same_output, got, expected)):
            return blueprint
    return None


def has_transform_input(name: str) -> bool:
    """Whether the architecture takes ``transform_input``, which checkpoints do not record."""
    match = TORCHVISION.fullmatch(name)
    return match is not None and match["name"] in AUXILIARY_LAYERS


def from_checkpoint(
    name: str,
    path: Path,
    size: int | None = None,
    which: str | None = None,
    transform_input: bool | None = None,
) -> nn.Module:
    """Build an architecture with a checkpoint's weights, class count and input channels.

    Args:
        which: The key of the weights, if the file has several sets.
        transform_input: torchvision's argument. None leaves it to the preprocessing check.
    """
    content = _read(path)
    weights = _weights(content, path)
    config, arguments = timm.get_pretrained_cfg(name) if timm.is_model(name) else None, {}

    def named(layer: str) -> Tensor | None:
        found = [key for key in weights if f".{key}".endswith(f".{layer}")]
        return weights[min(found, key=len)] if found else None

    for argument, part, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        layers: Any = getattr(config, part, None) or ""
        layer = layers if isinstance(layers, str) else layers[0]
        if (weight := named(f"{layer}.weight")) is not None:
            arguments[argument] = weight.shape[axis]
    if TORCHVISION.fullmatch(name):
        heads = [key for key in weights if _TORCHVISION_HEAD.search(key)]
        arguments = {"num_classes": len(weights[heads[-1]])} if heads else {}
    if has_transform_input(name):
        family, value = name.partition(":")[2], bool(transform_input)
        auxiliary = auxiliary_outputs(family, weights)
        net = inception(family, arguments.get("num_classes", 1000), auxiliary, value)
        origin = ASSUMED if transform_input is None else DECLARED
        return _filled(net, content, name, path, which, transform_input=(value, origin))
    stored, positions, patches = None, named("pos_embed"), named("patch_embed.proj.weight")
    if size is None and positions is not None and patches is not None and positions.ndim == 3:
        # Rounding down leaves out the class token and any registers.
        stored = math.isqrt(positions.shape[1]) * patches.shape[-1]
    net = create(name, pretrained=False, size=size or stored, **arguments)
    return _filled(net, content, name, path, which, stored)


def with_checkpoint(net: nn.Module, name: str, path: Path, which: str | None = None) -> nn.Module:
    """Load a checkpoint's weights into a model that is already built."""
    return _filled(net, _read(path), name, path, which)


def is_torchscript(path: Path) -> bool:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _filled(
    given: nn.Module,
    content: Any,
    name: str,
    path: Path,
    which: str | None,
    size: int | None = None,
    transform_input: tuple[bool, str] | None = None,
) -> nn.Module:
    net, declared = unwrap(given)
    wanted = net.state_dict()
    sets = _sets_of_weights(wanted, content, name, path)
    keys = [key for key in sets if which is None or f".{which}." in f".{key}."]
    if not keys:
        held = quote_all(sets) if len(sets) > 1 else "only one set, so leave --weights out"
        raise UsageError(f"{path} has no weights called {quote(which)}. It has {held}.")
    chosen = which if which in sets else keys[0]
    net.load_state_dict(sets[chosen], strict=False)
    titles = {key: f"{quote(key)} in {path.name}" if len(sets) > 1 else path.name for key in sets}
    others = {titles[key]: own for key, own in sets.items() if key != chosen}
    is_chosen = which is not None or not others
    classes = _stored_classes(content)
    checkpoint = Checkpoint(titles[chosen], is_chosen, others, classes, size, transform_input)
    first = next(iter(wanted))
    layouts = {titles[key]: _layout(content, f"{key}." * bool(key), first) for key in sets}
    declared = dataclasses.replace(declared, checkpoint=checkpoint, layouts=layouts)
    return Declared(net.eval(), declared)


def _layout(content: Any, prefix: str, first: str) -> list[Any]:
    """Return the entry of `Declaration.layouts` for the weights under a dotted prefix."""
    for key, inner in content.items():
        rest = prefix.removeprefix(f"{key}.")
        if rest != prefix and rest + first in dict(_entries(inner)):
            return [key, *_layout(inner, rest, first)]
    return [prefix]


CHECKPOINT_NAMES = ("weights.pt", "weights.safetensors")


def checkpoint_name(backbone: Backbone) -> str:
    """Return a file name for `as_checkpoint`, in the format of the original checkpoint."""
    is_safetensors = str(backbone.origins.weights).endswith(".safetensors")
    return CHECKPOINT_NAMES[is_safetensors]


def as_checkpoint(backbone: Backbone) -> bytes:
    """Serialise the model's weights under the keys that they had in the user's checkpoint."""
    *outer, prefix = backbone.source.declared.layouts.get(backbone.origins.weights, [""])
    own = backbone.net.state_dict().items()
    content: Any = {prefix + key: one.cpu().contiguous().clone() for key, one in own}
    if checkpoint_name(backbone).endswith(".safetensors"):
        return safetensors.torch.save(content)
    for key in reversed(outer):
        content = {key: content}
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def _sets_of_weights(wanted: Weights, content: Any, name: str, path: Path) -> dict[str, Weights]:
    """Return each complete set of weights, by key. Moving averages and teachers come last."""
    given = _weights(content, path)
    # Lightning and other wrappers put their own attribute's name before every key.
    first = next(iter(wanted))
    prefixes = [key.removesuffix(first) for key in given if f".{key}".endswith(f".{first}")]
    prefixes.sort(key=lambda one: (bool(_FOR_TRAINING.search(one)), len(one)))
    sets, misfits = {}, []
    for prefix in prefixes or [""]:
        own = {key: given[prefix + key] for key in wanted if prefix + key in given}
        if misfit := _misfit(wanted, own):
            misfits.append(misfit)
        else:
            sets[prefix] = own
    if not sets:
        raise StorageError(
            f"{path} does not fit {quote(name)}: {misfits[0]}. Check the architecture and the "
            f"input size. {_OWN_MODEL}"
        )
    placed = {prefix + key for prefix in sets for key in wanted}
    # A single tensor beside a state dict, such as the last loss, is not part of the model.
    is_nested = any(isinstance(entry, Mapping) for entry in content.values())
    spare = [key for key in given if key not in placed and not (is_nested and key in content)]
    if extra := [key for key in spare if not _FOR_TRAINING.search(key)]:
        raise StorageError(
            f"{path} does not fit {quote(name)}, which has no place for {quote_all(extra)}. "
            f"Check the architecture. {_OWN_MODEL}"
        )
    return {prefix.rstrip("."): own for prefix, own in sets.items()}


def _misfit(wanted: Weights, given: Weights) -> str | None:
    for key, value in wanted.items():
        saved = tuple(given[key].shape) if key in given else "absent"
        if saved != tuple(value.shape) and not key.endswith("num_batches_tracked"):
            return f"the weight {key} is {saved} in the file and {tuple(value.shape)} in the model"
    return None


def _read(path: Path) -> Any:
    if not path.is_file():
        raise StorageError(f"The checkpoint {path} is not a file.")
    if is_torchscript(path):
        raise StorageError(f"{path} is a whole model, in TorchScript. Name it in MODEL's place.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise StorageError(
            f"{path} cannot be read as weights alone ({first_line(error)[:80]}). Save it with "
            "torch.save(model.state_dict(), path), or as safetensors."
        ) from error


def _entries(content: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value in nested dicts, with its dotted key."""
    content = vars(content) if isinstance(content, argparse.Namespace) else content
    for key, value in content.items() if isinstance(content, Mapping) else ():
        yield f"{prefix}{key}", value
        if not _NOT_A_MODEL.search(str(key)):
            yield from _entries(value, f"{prefix}{key}.")


def _weights(content: Any, path: Path) -> Weights:
    found = {key: value for key, value in _entries(content) if isinstance(value, Tensor)}
    if not found:
        raise StorageError(f"{path} holds no weights. Save model.state_dict() in it.")
    return found


def _stored_classes(content: Any) -> list[str] | None:
    """Find class names, stored as a list, or as a dict from name to index or index to name."""
    for key, value in _entries(content):
        if not _CLASS_KEYS.fullmatch(key.rpartition(".")[2].lower()):
            continue
        if isinstance(value, Mapping):
            is_by_name = all(isinstance(index, int) for index in value.values())
            names = {str(v): k for k, v in value.items()} if is_by_name else value
            names = {str(index): name for index, name in names.items()}
            value = [names.get(str(index)) for index in range(len(names))]
        if isinstance(value, list | tuple) and value and all(isinstance(n, str) for n in value):
            return list(map(str, value))
    return None
