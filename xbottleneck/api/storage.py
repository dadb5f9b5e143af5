"""Saving a model, and loading it from a folder or from the Hub."""

import dataclasses
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbottleneck.api.legacy.migration import (
    declaration_fields,
    legacy_parts,
    migrate,
    migrate_weights,
    took_logs_for_logits,
    warn_if_misread,
)
from xbottleneck.api.protocol import METHODS, Method, require_model
from xbottleneck.api.saved_format import (
    CONFIG,
    EDITED,
    EXTRA,
    FORMAT,
    FORMAT_VERSION,
    PROBE,
    SEAL,
    TRAINED_ON,
    WEIGHTS,
    checksum,
    crop_tensors,
    is_edited,
    read_config,
    seal_of,
    take_crops,
)
from xbottleneck.base import parallel
from xbottleneck.base.changes import together, writing
from xbottleneck.base.errors import (
    MAX_PROBE_VALUES,
    IncompleteSaveWarning,
    StorageError,
    XBottleneckError,
    check_count,
    first_line,
    warn,
)
from xbottleneck.base.files import refusal, refuse_input, surviving_folder
from xbottleneck.base.progress import say
from xbottleneck.base.text import quote
from xbottleneck.base.version import __version__
from xbottleneck.concepts.heads import PredictorLike
from xbottleneck.models import Backbone, building, saved_transforms
from xbottleneck.models.declaration import Declaration, Declared, Origins
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.probing import copy_of, same_output, weights_of
from xbottleneck.models.sources import unwrap
from xbottleneck.models.wrapped import CropFiles, Saved, WrappedModel, unwrapped

PREFIX = "hf-hub:"
T = TypeVar("T")

# What messages call each method's model. `fit` makes either of the first two, so they are one kind.
_KINDS = {"concepts": "fitted model", "classifier": "fitted model", "repaired": "repaired model"}

_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_FACTORIES = {
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.arange,
    torch.eye,
    torch.randn,
    torch.rand,
}
# As shares of the probe's largest value: what any rounding may change, and that of half precision.
_ROUNDING, _MOST_HALF_ROUNDING = 0.02, 0.2
# How many times as much as this one another device may round.
_OTHER_DEVICES = 10
# What a config with a missing or an odd value can raise.
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
_COPY_AGAIN = "Copy or save the model again."


def download(address: str, names: list[str]) -> Path:
    """The cached folder with these files of ``hf-hub:owner/name``, or of ``...name@revision``."""
    repo_id, _, revision = address.removeprefix(PREFIX).partition("@")
    with hub_errors(f"download {address}"):
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision or None, allow_patterns=names
            )
        )


@contextmanager
def hub_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (XBottleneckError, Warning):
        raise
    except Exception as error:  # its errors, and its HTTP client's, share no base class
        raise StorageError(
            f"Could not {action}: {first_line(error)}. Check the name, the network and your token."
        ) from error


def save(
    model: Method,
    path: str | os.PathLike[str],
    *,
    examples: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model, backbone and all, to a folder that `load` opens with no network.

    A model already saved there is replaced only once the new one is whole. Other files in the
    folder are kept. Returns the folder.

    Args:
        examples: The most crops of your images to keep for each pattern of an audit or a debate. By
            default, all that it shows.
        overwrite: Replace a model of another kind too, or one that has names typed by a person.
    """
    model = unwrapped(model)
    shape = require_model(model).network.backbone.input_shape
    if shape is None:
        raise StorageError("This model has not seen an input yet, so it has no head. Fit it first.")
    most = None if examples is None else check_count("examples", examples, 0)
    target = Path(path).expanduser()
    parallel.from_first(lambda: _write(model, shape, target, most, overwrite))
    return target


def _write(
    model: Method, shape: tuple[int, ...], target: Path, examples: int | None, overwrite: bool
) -> None:
    config = _config(model)
    check_target(target, model.saved_as, overwrite, config)
    crops = model.crops(examples)
    config["crops"] = sum(map(len, crops.values()))
    network = model.network
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: one.cpu().contiguous().clone() for name, one in weights_of(network).items()}
    weights[PROBE] = network.backbone.probe(shape).contiguous()
    weights[TRAINED_ON] = network.trained_on
    weights |= crop_tensors(crops) if config["crops"] else {}
    weights |= {
        EXTRA + name: one.cpu().contiguous().clone() for name, one in model.extra_tensors().items()
    }
    try:
        if (earlier := surviving_folder(target)) != target:
            earlier.rename(target.resolve())
        with together() as change:
            change.checks.append(lambda: check_target(target, model.saved_as, overwrite, config))
            weights_file, config_file = (change.draft(target / name) for name in (WEIGHTS, CONFIG))
            safetensors.torch.save_file(weights, weights_file)
            config["weights_sha256"] = checksum(weights_file)
            config[SEAL] = seal_of(json.loads(_as_json(config)))
            config_file.write_text(_as_json(config), "utf-8", "backslashreplace")
            shutil.copymode(config_file, weights_file)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"The model could not be saved to {target}: {first_line(error)}. "
            "What was there is unchanged. Make room, or choose another folder."
        ) from error
    if config["crops"]:
        say(
            f"The saved {model.saved_as} holds {config['crops']:,} crops of your images. To keep "
            "none, pass examples=0, or --examples 0 to a command."
        )
    if config["backbone"] is None:
        warn(
            "The backbone cannot be rebuilt from a name and arguments. Its weights are saved, "
            "but xb.load will need backbone=, a model made the same way.",
            IncompleteSaveWarning,
        )
    if saved_transforms.needs_code(config["preprocessing"]):
        warn(
            "The transform is code of your own, which is not saved. To read images, the loaded "
            "model will need it again: xb.load(path, preprocessing=transform).",
            IncompleteSaveWarning,
        )
    for message in network.unsaved():
        warn(message, IncompleteSaveWarning)


def check_target(
    target: Path, saved_as: str, overwrite: bool, config: dict[str, Any] | None = None
) -> None:
    """Refuse a place that cannot take a model, or where saving would lose something.

    Args:
        config: That of the new model, if it is made yet.
    """
    try:
        existing = next(p for p in (target.absolute(), *target.absolute().parents) if p.exists())
        if not existing.is_dir():
            raise StorageError(
                f"{existing} is a file, but a model is a folder. Choose another path."
            )
        if not os.access(existing, os.W_OK):
            raise StorageError(f"{target} cannot be written. Choose another folder.")
        earlier = surviving_folder(target)
        for name in (CONFIG, WEIGHTS):
            refuse_input(target / name)
        if not overwrite and earlier.exists() and (reason := _loss(earlier, saved_as, config)):
            raise refusal(target, reason)
    except OSError as error:
        raise StorageError(f"{target} cannot be used: {first_line(error)}.") from error


def _loss(folder: Path, saved_as: str, new: dict[str, Any] | None) -> str | None:
    """Why what is in a folder must be kept, if it must."""
    if all(entry.name.startswith(".") for entry in folder.iterdir()):
        return None
    if (old := _earlier(folder)) is None:
        return "holds files and is not a saved model"
    kind, wanted = (_KINDS.get(name, name) for name in (old["model"], saved_as))
    if kind != wanted:
        return f"holds a saved {kind}, and no {wanted}"
    if is_edited(old):
        return f"has a {CONFIG} that was edited"
    typed, kept = (METHODS[saved_as].given_names(migrate(one)) if one else {} for one in (old, new))
    # Within one audit, a person may change a name.
    is_same = new is not None and "identity" in new and new["identity"] == old.get("identity")
    lost = [n for at, n in typed.items() if n not in kept.values() and not (is_same and at in kept)]
    return f"holds names that a person gave, such as {quote(lost[0])}" if lost else None


def _earlier(folder: Path) -> dict[str, Any] | None:
    """The config of the model that is saved in a folder, if one is."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = read_config(folder)
        return config if config["format"] == FORMAT and config["model"] in METHODS else None
    return None


def holds_model(folder: Path) -> bool:
    return _earlier(surviving_folder(folder)) is not None


def discard(folder: Path, saved_as: str, overwrite: bool) -> None:
    """Remove a saved model, if `save` would replace it. Other files in its folder are kept."""

    def remove() -> None:
        with together() as change, writing(folder):
            change.checks.append(lambda: check_target(folder, saved_as, overwrite))
            if _earlier(folder) or not (folder / CONFIG).exists():
                for name in (WEIGHTS, CONFIG):
                    change.remove(folder / name)

    parallel.from_first(remove)


def _config(model: Method) -> dict[str, Any]:
    backbone = model.network.backbone
    # A mimic of one of our own classifiers holds all of it as its backbone.
    inner = (
        {"inner": _config(require_model(backbone.net))}
        if isinstance(backbone.net, WrappedModel)
        else {}
    )
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "library_version": __version__,
        **inner,
        "backbone": inner["inner"]["backbone"] if inner else building.describe(backbone),
        "declaration": backbone.source.declared.config(),
        "input_shape": backbone.input_shape,
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "preprocessing": saved_transforms.describe(backbone.preprocessing),
        "decoding": dataclasses.asdict(backbone.decoding),
        "origins": dataclasses.asdict(backbone.origins),
        **model.config(),
    }


def _as_json(config: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise StorageError(
            f"The options cannot be saved, because {value!r} is not a JSON value. "
            "Use numbers, text, lists and dicts."
        )

    return json.dumps(config, indent=2, ensure_ascii=False, default=plain) + "\n"


class _Given(NamedTuple):
    """The user's own code, which no saved model holds."""

    net: nn.Module | None
    predictor: PredictorLike | None
    transform: Callable[..., Any] | None


class _SizeLimit(TorchFunctionMode):
    """Refuses to make a tensor that is larger than any in the file, or than any probe needs.

    A model is built from the sizes in its config, before those can be compared with its weights.
    """

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._most = max(MAX_PROBE_VALUES, *(one.numel() for one in weights.values()))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in _FACTORIES:
            try:
                size = function(*arguments, **options | {"device": "meta"}).numel()
            except RuntimeError as error:
                raise ValueError(first_line(error)) from error
            if size > self._most:
                raise ValueError(f"a size in its config asks for {size:,} values at once")
        return function(*arguments, **options)


def load(
    path: str | os.PathLike[str],
    *,
    backbone: nn.Module | None = None,
    predictor: PredictorLike | None = None,
    preprocessing: Callable[..., Any] | None = None,
) -> Any:
    """Open a folder that `save` wrote, on the CPU. It runs no code from there.

    It gives what was saved: a `ConceptModel`, a `Classifier`, a `Debater`, an `Audit` or a
    `Repaired` model.

    Args:
        path: The folder, which needs no network; or ``"hf-hub:owner/name"``, with an optional
            ``@revision``.
        backbone: A model made as the wrapped one was, if `save` said that one would be needed.
            The saved weights go into a copy of it.
        predictor: The module or function that was given as ``predictor=``, if one was.
        preprocessing: Your transform, if `save` said that it would be needed. It is checked
            against the one that was saved, unless the model has only ever seen tensors.
    """
    is_shared = str(path).startswith(PREFIX)
    path = download(str(path), [CONFIG, WEIGHTS]) if is_shared else path
    folder = surviving_folder(Path(path).expanduser())
    config, given = _read_config(folder), _Given(backbone, predictor, preprocessing)
    try:
        weights = migrate_weights(config, _read_weights(folder, config["weights_sha256"]))
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]), _SizeLimit(weights):
            return _rebuild(folder, migrate(config), weights, given)
    except _MALFORMED as error:
        raise StorageError(
            f"The model in {folder} cannot be rebuilt: {_cause(error)}. Check that {CONFIG} is as "
            "it was saved, and that timm and any backbone= are as they were then."
        ) from error


def from_config(folder: Path, read: Callable[[dict[str, Any]], T]) -> T:
    """What ``read`` makes of the config of a saved model, which is not built."""
    config = _read_config(surviving_folder(folder))
    try:
        return read(migrate(config))
    except XBottleneckError:
        raise
    except _MALFORMED as error:
        message = f"{folder / CONFIG} is damaged: {_cause(error)}. {_COPY_AGAIN}"
        raise StorageError(message) from error


def _cause(error: Exception) -> str:
    return f"{error} is missing or wrong" if isinstance(error, KeyError) else first_line(error)


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    if not file.is_file():
        state = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
        state = state if folder.exists() else "does not exist"
        raise StorageError(f"{folder} {state}. Give the folder that xb.save or `fit --out` wrote.")
    try:
        config = read_config(folder)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"{file} is truncated or damaged ({first_line(error)}). {_COPY_AGAIN}"
        ) from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise StorageError(f"{file} is not from xbottleneck. Give the folder that xb.save wrote.")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{file} has no valid format_version. {_COPY_AGAIN}")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{file} is in format version {version}, from xbottleneck "
            f"{config.get('library_version')}, which is newer than this one ({__version__}, format "
            f"{FORMAT_VERSION}). Upgrade xbottleneck."
        )
    if is_edited(config) and config.get(SEAL) != EDITED:
        raise StorageError(
            f"{file} has changed since it was saved: its checksum is wrong. {_COPY_AGAIN} If you "
            f'edited it on purpose, set "{SEAL}" in it to "{EDITED}".'
        )
    return config


def _read_weights(folder: Path, expected: str) -> dict[str, Tensor]:
    file = folder / WEIGHTS
    try:
        # It is read and not mapped, since Windows cannot replace a file that is mapped.
        content = file.read_bytes()
        if hashlib.sha256(content).hexdigest() == expected:
            return safetensors.torch.load(content)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{file} cannot be read: {first_line(error)}. {_COPY_AGAIN}") from error
    raise StorageError(f"{file} is truncated or damaged: its checksum is wrong. {_COPY_AGAIN}")


def _rebuild(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor], given: _Given
) -> Method:
    extra = {n.removeprefix(EXTRA): weights.pop(n) for n in list(weights) if n.startswith(EXTRA)}
    model = _build(folder, config, given, extra, take_crops(weights))
    _fill(model.network, folder, weights)
    model.network.restore(config)
    if model.network.has_own_head:
        warn_if_misread(folder, model.network.backbone)
    return model


def _build(
    folder: Path, config: dict[str, Any], given: _Given, extra: dict[str, Tensor], crops: CropFiles
) -> Any:
    """The model, before its weights go in."""

    def build(part: dict[str, Any]) -> Any:
        return METHODS[part["model"]].from_config(part, saved)

    if (inner := config["inner"]) and not isinstance(given.net, WrappedModel):
        held = _build(folder, inner, given._replace(predictor=None), {}, {})
        held.restore(inner)
        given = given._replace(net=held.eval())
    backbone = _build_backbone(folder, config, given)
    saved = Saved(
        folder, backbone, given.predictor, build, extra, crops, legacy_parts(config, extra)
    )
    return build(config)


def _build_backbone(folder: Path, config: dict[str, Any], given: _Given) -> Backbone:
    if given.net is None and config["backbone"] is None:
        raise StorageError(
            f"The backbone in {folder} cannot be rebuilt from a name. "
            "Pass a model made the same way: xb.load(path, backbone=model)."
        )
    net, said = unwrap(building.build(config["backbone"]) if given.net is None else given.net)
    is_absent = saved_transforms.needs_code(config["preprocessing"])
    transform = given.transform or (said.transform if is_absent else None)
    origins = Origins(**config["origins"])
    checked = transform if origins.reads_images else None
    pipeline = saved_transforms.build(config["preprocessing"], checked)
    shape = config["input_shape"]
    if math.prod(shape) > MAX_PROBE_VALUES:
        raise ValueError(f"its input_shape is over the limit of {MAX_PROBE_VALUES:,} values")
    declared = Declaration(
        **declaration_fields(config),
        decoding=Decoding(**config["decoding"]),
        inherited=(pipeline, origins),
    )

    def built(declared: Declaration) -> Backbone:
        backbone = Backbone(Declared(net, declared), shape if len(shape) == 3 else None)
        backbone.to("cpu", _DTYPES[config["dtype"]]).adopt(pipeline, shape)
        return backbone

    backbone = built(declared)
    if took_logs_for_logits(config, backbone):
        return built(replace(declared, output="logits"))
    if not origins.reads_images and (transform := transform or said.transform):
        backbone.declare(None, transform)
    return backbone


def _fill(model: WrappedModel, folder: Path, weights: dict[str, Tensor]) -> None:
    probe, model.trained_on = weights.pop(PROBE), weights.pop(TRAINED_ON)
    wanted = {name: value.shape for name, value in weights_of(model).items()}
    saved = {name: value.shape for name, value in weights.items()}
    if odd := [name for name in wanted | saved if wanted.get(name) != saved.get(name)]:
        shapes = [tuple(side[odd[0]]) if odd[0] in side else "absent" for side in (saved, wanted)]
        raise ValueError(f"the weight {odd[0]} is {shapes[0]} in the file and {shapes[1]} here")
    model.load_state_dict(weights)
    if not _computes(model.backbone, probe):
        raise StorageError(
            f"The backbone computes other features than when {folder} was saved, so predictions "
            "would differ. Pass backbone=, made with the same arguments and version of timm."
        )


def _computes(backbone: Backbone, probe: Tensor) -> bool:
    """Whether it gives the saved probe, but for another device's rounding."""
    now = backbone.probe(shape := backbone.input_shape or ())
    if same_output(now, probe, _ROUNDING):
        return True
    if backbone.dtype.itemsize >= 4 or not same_output(now, probe, _MOST_HALF_ROUNDING):
        return False
    # Half precision can round much more. How much is measured here, against single precision.
    exact = copy_of(backbone).float().probe(shape)
    return bool((probe - now).abs().max() <= _OTHER_DEVICES * (exact - now).abs().max())
