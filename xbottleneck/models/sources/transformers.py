"""The adapter for transformers' image models. The package is imported only when it is needed."""

import functools
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from xbottleneck.base.errors import UsageError, first_line, warn
from xbottleneck.base.text import quote, quote_all
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.sources.plain import Source, made_by
from xbottleneck.models.transform import Pipeline, Transform
from xbottleneck.models.wiring import Wiring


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
        """The core's config, or that of its vision tower if it has a text tower too."""
        return getattr(self.core.config, "vision_config", self.core.config)

    def core_class_count(self) -> int:
        kinds = type(self.core).__mro__
        is_classifier = any("ForImageClassification" in kind.__name__ for kind in kinds)
        return self.core.config.num_labels if is_classifier else 0

    def core_class_names(self) -> list[str] | None:
        by_index = {int(index): str(name) for index, name in self.core.config.id2label.items()}
        names = [by_index[index] for index in sorted(by_index)]
        return None if names == [f"LABEL_{index}" for index in range(len(names))] else names

    def _looks_multi_label(self, wiring: Wiring) -> bool:
        problem = self.core.config.problem_type if wiring.follows_core else None
        return problem == "multi_label_classification" or super()._looks_multi_label(wiring)

    def _pretrained_config(self) -> Any:
        """Find the config that names the repository: the core's, or a parent's such as CLIP's."""
        parts = self.core_name.split(".") if self.core_name else []
        holders = (self.net.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
        configs = (holder.config for holder in holders if hasattr(holder, "config"))
        return next((config for config in configs if getattr(config, "name_or_path", "")), None)

    def preprocessing(self) -> Pipeline:
        size = getattr(self._config, "image_size", None) or 224
        sides = size if isinstance(size, list | tuple) else (size, size)
        plain = Preprocessing((self.input_channels(), sides[0], sides[1]))
        if (config := self._pretrained_config()) is None:
            return plain
        name, revision = config.name_or_path, getattr(config, "_commit_hash", None)
        try:
            load = _processor if Path(name).exists() else _remembered_processor
            processor = load(name, revision)
        except (ImportError, OSError, ValueError) as error:
            if "mean" not in self.declared.preprocessing:
                fault = f"The image processor of {quote(name)} cannot be loaded"
                advice = "Give it, or its statistics, with xb.declare(model, preprocessing=...)."
                if (Path(name) / "preprocessor_config.json").is_file():
                    raise UsageError(f"{fault}: {first_line(error)}. {advice}") from error
                # The model may never have had a processor, so treat it like a plain module.
                warn(
                    f"{fault} ({first_line(error)}), so ImageNet's statistics are assumed. {advice}"
                )
            return plain
        return Transform(processor, "L" if plain.input_size[0] == 1 else "RGB", sides[0])

    def stores_preprocessing(self, pipeline: Pipeline) -> bool:
        return isinstance(pipeline, Transform)

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield type(self.net).__name__, _inert(json.loads(self.net.config.to_json_string(False)))


def from_pretrained(address: str, needed: str = "all") -> nn.Module:
    """Load a classifier from a folder, or from ``hf-hub:owner/name`` with any ``@revision``.

    Args:
        needed: The weights that must be present: ``"all"``, ``"features"`` or ``"none"``.
    """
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
    # A model does not record its revision, and its processor must come from the same one.
    net.config._commit_hash = revision or None
    missing = [] if needed == "none" else loaded["missing_keys"]
    require_weights(address, [n for n in missing if needed == "all" or "classifier" not in n])
    return net


def require_weights(address: str, missing: Collection[str]) -> None:
    """Refuse a model with missing weights, which transformers would initialise at random."""
    if missing:
        raise UsageError(
            f"{address} has no weights for {quote_all(sorted(missing), 4)}, so its predictions "
            "would be random. Give the folder of the whole, trained model."
        )


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys of a config that can name a path, or code to download."""
    return {
        name: _inert(value) if isinstance(value, dict) and name.endswith("config") else value
        for name, value in config.items()
        if not name.startswith("_")
        and not name.endswith(("implementation", "name_or_path", "auto_map", "backbone"))
    }


def _processor(name: str, revision: str | None) -> Any:
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)


# Each call of `attribute` would otherwise ask the Hub again.
_remembered_processor = functools.cache(_processor)
