"""Saving a transform as JSON, and rebuilding it without running any saved code."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import timm.data.transforms
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from xbottleneck.base.errors import StorageError, UsageError
from xbottleneck.base.text import quote
from xbottleneck.models.backbone import Backbone
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.transform import Pipeline, Transform, does_as, is_processor

# A saved model may name only these classes. None of them reads a file or runs arbitrary code.
_NAMES = (
    "Compose Resize CenterCrop Pad Grayscale RGB ToTensor PILToTensor ToImage ToPureTensor ToDtype "
    "ConvertImageDtype Normalize MaybeToTensor MaybePILToTensor ResizeKeepRatio CenterCropOrPad"
)
_STEPS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("torchvision", transforms), ("v2", v2), ("timm", timm.data.transforms))
    for name in _NAMES.split()
    if hasattr(module, name)
}
_CONSTANTS = {
    str(one): one
    for one in (*transforms.InterpolationMode, torch.uint8, torch.float32, torch.float64)
}


class AbsentTransform(Transform):
    """A placeholder for the user's own transform, in a model that was loaded without it."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(self._refuse, config["mode"], config["side"])
        self.config, self.input_size, self.colours = config, tuple(config["input_size"]), None

    @property
    def name(self) -> str:
        return str(self.config["name"])

    @cached_property
    def samples(self) -> NoReturn:
        self._refuse()

    def _refuse(self, image: Image.Image | None = None) -> NoReturn:
        raise UsageError(
            f"This model reads images through your own transform, {quote(self.name)}, and a saved "
            "model holds no code. Pass it again: xb.load(path, preprocessing=transform)."
        )


def for_export(backbone: Backbone) -> dict[str, Any] | None:
    """Describe a backbone's preprocessing. Return None if that is unknown."""
    return describe(backbone.preprocessing) if backbone.origins.reads_images else None


@lru_cache(maxsize=16)  # a moving average asks for the state_dict at every step
def describe(pipeline: Pipeline) -> dict[str, Any]:
    """Describe preprocessing as JSON. A transform's ``steps`` are None if it needs its code."""
    if isinstance(pipeline, Preprocessing):
        return dataclasses.asdict(pipeline)
    if isinstance(pipeline, AbsentTransform):
        return dict(pipeline.config)
    steps = _proved_steps(pipeline)
    if steps is None and pipeline.nearest and does_as(pipeline.nearest, pipeline):
        return dataclasses.asdict(pipeline.nearest)
    facts = {name: getattr(pipeline, name) for name in ("name", "mode", "side", "input_size")}
    return {**facts, "steps": steps, "probe": _probe(pipeline).tolist()}


def needs_code(config: Mapping[str, Any]) -> bool:
    return config.get("steps", ()) is None


def build(config: Mapping[str, Any], given: Callable[..., Any] | None = None) -> Pipeline:
    """Rebuild preprocessing from `describe`. A ``given`` transform must match the saved one."""
    if "steps" not in config:
        plain = Preprocessing(**config)
        mode = "L" if plain.input_size[0] == 1 else "RGB"
        if given is None or any(does_as(plain, Transform(given, one)) for one in {"RGB", mode}):
            return plain
    elif given is None and needs_code(config):
        return AbsentTransform(config)
    else:
        transform = Transform(given or _built(config["steps"]), config["mode"], config["side"])
        # Loose enough for another version's rounding.
        saved = torch.tensor(config["probe"])
        if (_probe(transform) - saved).abs().max() <= 0.002 * saved.std():
            return transform
    raise StorageError(
        "The transform makes other pixels than the one that the model was saved with. "
        + ("Pass that one." if given else "Install the versions of the libraries that it had.")
    )


def _probe(transform: Transform) -> torch.Tensor:
    """Return the mean of each quarter of each channel, for each probe image."""
    means = [torch.nn.functional.adaptive_avg_pool2d(x, 2) for x in transform.samples]
    return torch.cat(means).flatten().nan_to_num()


def _proved_steps(transform: Transform) -> Any:
    try:
        steps = json.loads(json.dumps(_as_json(transform.function)))
        again = Transform(_built(steps), transform.mode, transform.side)
        return steps if does_as(again, transform) else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _as_json(value: Any) -> Any:
    if is_processor(value):
        settings = json.loads(value.to_json_string())
        if "data_config" in settings:  # TimmWrapper's only holds one of timm's transforms
            return _as_json(value.val_transforms)
        _processor_class(type(value).__name__, type(value))
        return {"processor": type(value).__name__, "settings": settings}
    if name := next((name for name, kind in _STEPS.items() if kind is type(value)), None):
        arguments = [one for one in inspect.signature(type(value)).parameters if one in vars(value)]
        return {"step": name, "settings": {one: _as_json(vars(value)[one]) for one in arguments}}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, transforms.InterpolationMode | torch.dtype):
        return {"constant": str(value)}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_built, value))
    if not isinstance(value, dict):
        return value
    if "constant" in value:
        return _CONSTANTS[value["constant"]]
    if "processor" in value:
        return _processor_class(value["processor"]).from_dict(value["settings"])
    return _STEPS[value["step"]](**{name: _built(one) for name, one in value["settings"].items()})


def _processor_class(name: str, expected: type | None = None) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ValueError("it needs another package: pip install transformers") from error
    # TimmWrapper's settings can name files for timm to read.
    is_allowed = "ImageProcessor" in name and not name.startswith(("Auto", "TimmWrapper"))
    kind = getattr(transformers, name, None) if is_allowed else None
    if kind is None or expected not in (None, kind):
        raise ValueError(f"transformers has no image processor {quote(name)}")
    return kind
