"""Saving a model, and loading it from a folder or from the Hub."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbottleneck.api import saved_format
from xbottleneck.api.legacy import migration
from xbottleneck.api.protocol import METHODS, Method, require_model
from xbottleneck.api.saved_format import CONFIG, EXTRA, FORMAT, PROBE, TRAINED_ON, WEIGHTS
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

T = TypeVar("T")

# What messages call each method's model. `fit` makes either of the first two, so they are one kind.
_KINDS = {"concepts": "fitted model", "classifier": "fitted model", "repaired": "repaired model"}

_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_FACTORY_NAMES = ("empty", "zeros", "ones", "full", "arange", "eye", "randn", "rand")
_FACTORIES = {getattr(torch, n) for n in _FACTORY_NAMES}
# How far rounding may change the probe, as a fraction of its largest value.
_ROUNDING, _MOST_HALF_ROUNDING = 0.02, 0.2
# Another device's rounding error may be this many times that of this one.
_OTHER_DEVICES = 10
# The errors that a missing or invalid value in a config can cause.
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


def save(
    model: Method,
    path: str | os.PathLike[str],
    *,
    examples: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Save a model and its backbone to a folder, which `load` can open offline.

    A model already saved there is replaced only once the new one is complete. Other files in the
    folder are kept. Returns the folder.

    Args:
        examples: The maximum number of image crops to save for each pattern of an audit or a
            debate. By default all are saved, and so are a debate's donors and precedents, which are
            whole images. Any number leaves those out.
        overwrite: Also replace a model of another kind, or one whose patterns a person has named.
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
    weights = weights_of(network) | {EXTRA + n: one for n, one in model.extra_tensors().items()}
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: one.cpu().contiguous().clone() for name, one in weights.items()}
    weights |= {PROBE: network.backbone.probe(shape).contiguous(), TRAINED_ON: network.trained_on}
    weights |= saved_format.crop_tensors(crops) if config["crops"] else {}
    try:
        if (earlier := surviving_folder(target)) != target:
            earlier.rename(target.resolve())
        with together() as change:
            change.checks.append(lambda: check_target(target, model.saved_as, overwrite, config))
            saved_format.write_files(change, target, config, weights)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"The model could not be saved to {target}: {first_line(error)}. "
            "What was there is unchanged. Make room, or choose another folder."
        ) from error
    if config["crops"]:
        whole = sum(len(files) for owner, files in crops.items() if owner < 0)
        say(
            f"The saved {model.saved_as} holds {config['crops'] - whole:,} crops of your images"
            f"{f', and {whole:,} whole ones' * bool(whole)}. To keep none, pass examples=0, or "
            "--examples 0 to a command."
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
        config: The new model's config, if the model exists yet.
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
    """The reason not to replace a folder's contents, or None if nothing would be lost."""
    if all(entry.name.startswith(".") for entry in folder.iterdir()):
        return None
    if not holds_model(folder):
        return "holds files and is not a saved model"
    old = saved_format.peek_config(folder)
    kind, wanted = (_KINDS.get(name, name) for name in (old["model"], saved_as))
    if kind != wanted:
        return f"holds a saved {kind}, not a saved {wanted}"
    if saved_format.is_edited(old):
        return f"has a {CONFIG} that was edited"
    given_names = METHODS[saved_as].given_names
    typed, kept = (given_names(migration.migrate(one)) if one else {} for one in (old, new))
    # Within one audit, a person may change a name.
    is_same = new is not None and "identity" in new and new["identity"] == old.get("identity")
    lost = [n for at, n in typed.items() if n not in kept.values() and not (is_same and at in kept)]
    return f"holds names that a person gave, such as {quote(lost[0])}" if lost else None


def holds_model(folder: Path) -> bool:
    config = saved_format.peek_config(surviving_folder(folder))
    return config.get("format") == FORMAT and str(config.get("model")) in METHODS


def discard(folder: Path, saved_as: str, overwrite: bool) -> None:
    """Remove a saved model, if `save` would replace it. Other files in its folder are kept."""

    def remove() -> None:
        with together() as change, writing(folder):
            change.checks.append(lambda: check_target(folder, saved_as, overwrite))
            if holds_model(folder) or not (folder / CONFIG).exists():
                for name in (WEIGHTS, CONFIG):
                    change.remove(folder / name)

    parallel.from_first(remove)


def _config(model: Method) -> dict[str, Any]:
    backbone = model.network.backbone
    # A mimic of one of our own classifiers holds that whole classifier as its backbone.
    inner = _config(require_model(backbone.net)) if isinstance(backbone.net, WrappedModel) else None
    return {
        "format": FORMAT,
        "format_version": saved_format.FORMAT_VERSION,
        "library_version": __version__,
        **({"inner": inner} if inner else {}),
        "backbone": inner["backbone"] if inner else building.describe(backbone),
        "declaration": backbone.source.declared.config(),
        "input_shape": backbone.input_shape,
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "preprocessing": saved_transforms.describe(backbone.preprocessing),
        "decoding": dataclasses.asdict(backbone.decoding),
        "origins": dataclasses.asdict(backbone.origins),
        **model.config(),
    }


class _UserCode(NamedTuple):
    """The parts that the user passes to `load`, because code is never saved."""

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
    """Load a saved model onto the CPU. No code from its folder is run.

    Returns a `ConceptModel`, `Classifier`, `Debater`, `Audit` or `Repaired` model.

    Args:
        path: The folder that `save` wrote, or ``"hf-hub:owner/name[@revision]"``.
        backbone: A model of the same architecture, if `save` warned that one would be needed.
            The saved weights are loaded into a copy of it.
        predictor: The module or function that was given as ``predictor=``, if one was.
        preprocessing: Your transform, if `save` warned that it would be needed. It is checked
            against the one that was saved, unless the model has only ever seen tensors.
    """
    folder = saved_format.local_folder(os.fspath(path), [CONFIG, WEIGHTS])
    config, given = saved_format.read_config(folder), _UserCode(backbone, predictor, preprocessing)
    try:
        weights = saved_format.read_weights(folder, config["weights_sha256"])
        weights, config = migration.migrate_weights(config, weights), migration.migrate(config)
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]), _SizeLimit(weights):
            names = [name for name in weights if name.startswith(EXTRA)]
            extra = {name.removeprefix(EXTRA): weights.pop(name) for name in names}
            model = _build(folder, config, given, extra, saved_format.take_crops(weights))
            _fill(model.network, folder, weights)
            model.network.restore(config)
            if model.network.has_own_head:
                migration.warn_if_misread(folder, model.network.backbone)
            return model
    except _MALFORMED as error:
        raise StorageError(
            f"The model in {folder} cannot be rebuilt: {_cause(error)}. Check that {CONFIG} is as "
            "it was saved, and that timm and any backbone= are as they were then."
        ) from error


def from_config(folder: Path, read: Callable[[dict[str, Any]], T]) -> T:
    """Apply ``read`` to a saved model's config, without building the model."""
    config = saved_format.read_config(surviving_folder(folder))
    try:
        return read(migration.migrate(config))
    except XBottleneckError:
        raise
    except _MALFORMED as error:
        message = f"{folder / CONFIG} is damaged: {_cause(error)}. {saved_format.COPY_AGAIN}"
        raise StorageError(message) from error


def _cause(error: Exception) -> str:
    return f"{error} is missing or wrong" if isinstance(error, KeyError) else first_line(error)


def _build(
    folder: Path,
    config: dict[str, Any],
    given: _UserCode,
    extra: dict[str, Tensor],
    crops: CropFiles,
) -> Any:
    """Build a model from its config, without its weights."""

    def build(part: dict[str, Any]) -> Any:
        return METHODS[part["model"]].from_config(part, saved)

    if (inner := config["inner"]) and not isinstance(given.net, WrappedModel):
        held = _build(folder, inner, given._replace(predictor=None), {}, {})
        held.restore(inner)
        given = given._replace(net=held.eval())
    backbone = _build_backbone(folder, config, given)
    legacy = migration.legacy_parts(config, extra)
    saved = Saved(folder, backbone, given.predictor, build, extra, crops, legacy)
    return build(config)


def _build_backbone(folder: Path, config: dict[str, Any], given: _UserCode) -> Backbone:
    if given.net is None and config["backbone"] is None:
        raise StorageError(
            f"The backbone in {folder} cannot be rebuilt from a name. "
            "Pass a model made the same way: xb.load(path, backbone=model)."
        )
    net, declaration = unwrap(
        building.build(config["backbone"]) if given.net is None else given.net
    )
    is_absent = saved_transforms.needs_code(config["preprocessing"])
    transform = given.transform or (declaration.transform if is_absent else None)
    origins = Origins(**config["origins"])
    checked = transform if origins.reads_images else None
    pipeline = saved_transforms.build(config["preprocessing"], checked)
    shape = config["input_shape"]
    if math.prod(shape) > MAX_PROBE_VALUES:
        raise ValueError(f"its input_shape is over the limit of {MAX_PROBE_VALUES:,} values")
    declared = Declaration(
        **migration.declaration_fields(config),
        decoding=Decoding(**config["decoding"]),
        inherited=(pipeline, origins),
    )

    def built(declared: Declaration) -> Backbone:
        backbone = Backbone(Declared(net, declared), shape if len(shape) == 3 else None)
        backbone.to("cpu", _DTYPES[config["dtype"]]).adopt(pipeline, shape)
        return backbone

    backbone = built(declared)
    if migration.took_logs_for_logits(config, backbone):
        return built(dataclasses.replace(declared, output="logits"))
    if not origins.reads_images and (transform := transform or declaration.transform):
        backbone.declare(None, transform)
    return backbone


def _fill(model: WrappedModel, folder: Path, weights: dict[str, Tensor]) -> None:
    probe, model.trained_on = weights.pop(PROBE), weights.pop(TRAINED_ON)
    for name, part in model.named_modules():
        if isinstance(part, WrappedModel):
            part.make_room(weights, name and f"{name}.")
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
    """Whether the backbone reproduces the saved probe, allowing for another device's rounding."""
    now = backbone.probe(shape := backbone.input_shape or ())
    if same_output(now, probe, _ROUNDING):
        return True
    if backbone.dtype.itemsize >= 4 or not same_output(now, probe, _MOST_HALF_ROUNDING):
        return False
    # Half precision can round much more. How much is measured here, against single precision.
    exact = copy_of(backbone).float().probe(shape)
    return bool((probe - now).abs().max() <= _OTHER_DEVICES * (exact - now).abs().max())
