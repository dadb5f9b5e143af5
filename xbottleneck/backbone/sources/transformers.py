"""transformers' image models. The package is imported only once the user holds one of them."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from xbottleneck.backbone.preprocessing import Preprocessing, crop_share
from xbottleneck.backbone.sources.plain import Source, made_by
from xbottleneck.base.errors import UsageError, first_line, warn
from xbottleneck.base.names import quote, quote_all

_DECLARE = "Give the right values with xb.declare(model, preprocessing=...)."
# ConvNeXt's processor crops only inputs smaller than this.
_LEAST_UNCROPPED = 384


class TransformersSource(Source):
    library = "transformers"
    is_known = True
    pooling_advice = "Load it with AutoModelForImageClassification."

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        is_theirs = made_by(module, "transformers") is not None
        return is_theirs and getattr(type(module), "main_input_name", None) == "pixel_values"

    @staticmethod
    def build(architecture: str, arguments: dict[str, Any]) -> nn.Module:
        try:
            from transformers import AutoConfig, AutoModel, AutoModelForImageClassification
        except ImportError as error:
            raise ValueError("it needs another package: pip install transformers") from error
        settings = _inert(arguments)
        if settings["model_type"] == "timm_wrapper":  # its config can name files for timm to read
            raise ValueError("a saved model may not be a timm_wrapper")
        is_classifier = "ForImageClassification" in architecture
        maker: Any = AutoModelForImageClassification if is_classifier else AutoModel
        return maker.from_config(AutoConfig.for_model(**settings), trust_remote_code=False)

    @property
    def _config(self) -> Any:
        """That of the image part, in a model that has a text part too."""
        return getattr(self.core.config, "vision_config", self.core.config)

    def core_class_count(self) -> int:
        kinds = type(self.core).__mro__
        is_classifier = any("ForImageClassification" in kind.__name__ for kind in kinds)
        return self.core.config.num_labels if is_classifier else 0

    def core_class_names(self) -> list[str] | None:
        by_index = {int(index): str(name) for index, name in self.core.config.id2label.items()}
        names = [by_index[index] for index in sorted(by_index)]
        return None if names == [f"LABEL_{index}" for index in range(len(names))] else names

    def has_many_labels(self) -> bool:
        if self.declared.many_labels is None and self.wiring and self.wiring.follows_core:
            is_said = self.core.config.problem_type == "multi_label_classification"
            return (is_said and self.wiring.output_count > 1) or super().has_many_labels()
        return super().has_many_labels()

    def preprocessing(self) -> Preprocessing:
        size = getattr(self._config, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        plain = Preprocessing((self.input_channels(), sides[0], sides[1]))
        name, is_given = self.core.config.name_or_path, "mean" in self.declared.preprocessing
        if not name:
            return plain
        try:
            processor = _processor(name) if Path(name).exists() else _remembered_processor(name)
        except (ImportError, OSError, ValueError) as error:
            if not is_given:
                warn(
                    f"The image processor of {quote(name)} cannot be loaded ({first_line(error)}), "
                    f"so images get ImageNet's statistics. {_DECLARE}"
                )
            return plain
        ours = plain.updated(_translated(processor.to_dict(), plain.input_size[0]))
        if not is_given and not _agrees(ours, processor):
            warn(
                f"The image processor of {quote(name)} does more than resize, crop and normalise, "
                "so image files will not reach the model as it expects. Pass tensors that the "
                "processor made."
            )
        return ours

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield type(self.net).__name__, _inert(json.loads(self.net.config.to_json_string(False)))


def from_pretrained(address: str) -> nn.Module:
    """The classifier in a folder, or at ``hf-hub:owner/name`` with an optional ``@revision``."""
    name, revision = str(Path(address).expanduser()), ""
    if address.startswith("hf-hub:"):
        name, _, revision = address.removeprefix("hf-hub:").partition("@")
    try:
        from transformers import AutoModelForImageClassification as Auto

        net, loaded = Auto.from_pretrained(
            name, revision=revision or None, trust_remote_code=False, output_loading_info=True
        )
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(f"transformers cannot load {address}: {first_line(error)}.") from error
    if missing := sorted(loaded["missing_keys"]):
        warn(f"{address} has no weights for {quote_all(missing)}, so they are random.")
    return net


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that can name a path, or code to download."""
    return {
        name: _inert(value) if isinstance(value, dict) and name.endswith("config") else value
        for name, value in config.items()
        if not name.startswith("_")
        and not name.endswith(("implementation", "name_or_path", "auto_map", "backbone"))
    }


def _processor(name: str) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


# Each call of `attribute` would otherwise ask the Hub again.
_remembered_processor = functools.cache(_processor)


def _translated(config: dict[str, Any], channels: int) -> dict[str, Any]:
    """A processor's settings as fields of `Preprocessing`."""
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    is_normalised = config.get("do_normalize") and "image_mean" in config
    mean, std = (config["image_mean"], config["image_std"]) if is_normalised else (0.0, 1.0)
    fields = {"mean": np.divide(mean, scale), "std": np.divide(std, scale)}
    fields["interpolation"] = Image.Resampling(int(config.get("resample", 3))).name.lower()
    size = config.get("size") or {}
    short = size.get("shortest_edge")
    resized: Any = (short, short) if short else (size.get("height"), size.get("width"))
    if None in resized:
        return fields
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    sides = (crop["height"], crop["width"]) if crop else resized
    share, mode = crop_share(sides[0], resized[0]), "center" if short else "squash"
    if short and not crop and "crop_pct" in config:
        share, mode = (config["crop_pct"], mode) if short < _LEAST_UNCROPPED else (1.0, "squash")
    return fields | {"input_size": (channels, *sides), "crop_pct": share, "crop_mode": mode}


def _agrees(ours: Preprocessing, processor: Any) -> bool:
    """Whether both make the same of a smooth, oblong picture, but for a pixel's shift."""
    if ours.input_size[0] != 3:
        return True
    colours = np.random.RandomState(0).randint(0, 256, (4, 5, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((500, 400), Image.Resampling.BICUBIC)
    theirs, mine = processor(image, return_tensors="pt")["pixel_values"][0], ours(image)
    return theirs.shape == mine.shape and bool((theirs - mine).abs().mean() < 0.05 * mine.std())
