"""timm's models."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import Tensor, nn

from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.sources.plain import Source
from xbottleneck.base.names import key


class TimmSource(Source):
    is_known = True
    pooling_advice = (
        'Create it with pooling: not with global_pool="", and not as an "_enc" variant.'
    )

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        self.is_channels_last = str(getattr(net, "output_fmt", "")).endswith("NHWC")
        self.stages = {stage["module"] for stage in getattr(net, "feature_info", [])}

    @staticmethod
    def recognises(net: nn.Module) -> bool:
        parts = ("forward_features", "forward_head", "num_features")
        return all(hasattr(net, name) for name in parts)

    def run(self, x: Tensor, own_logits: bool) -> Any:
        return self.run_head(self.final_features(x), own_logits)

    def final_features(self, x: Tensor) -> Any:
        features = self.net.forward_features(x)
        # With aux_logits=True, Inception returns an auxiliary output that its head does not take.
        return features[0] if getattr(self.net, "aux_logits", False) else features

    def run_head(self, features: Any, own_logits: bool) -> Any:
        return self.net.forward_head(features, pre_logits=not own_logits)

    def last_stage(self, x: Tensor) -> Tensor | None:
        try:
            return self.net.forward_intermediates(x, indices=1, intermediates_only=True)[-1]
        except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
            return None

    def input_channels(self) -> int:
        declared = getattr(self.net, "in_chans", None)
        return declared if isinstance(declared, int) else super().input_channels()

    def preprocessing(self) -> Preprocessing:
        config = resolve_model_data_config(self.net)
        size = _built_size(self.net) or config["input_size"][1:]
        return Preprocessing(**{**config, "input_size": (self.input_channels(), *size)})

    def likely_shapes(self) -> list[tuple[int, ...]]:
        return [self.preprocessing().input_size]

    def needs_two_inputs(self) -> bool:
        """Only timm's models with attention or LayerNorm flatten a map into tokens."""
        parts = self.net.modules()
        has_tokens = any("Att" in type(p).__name__ or isinstance(p, nn.LayerNorm) for p in parts)
        return has_tokens and super().needs_two_inputs()

    def class_names(self) -> list[str] | None:
        """The names of its outputs, if it still has the head of its pretrained weights."""
        config, count = getattr(self.net, "pretrained_cfg", None), self.class_count()
        if not isinstance(config, dict):
            return None
        names, marks = config.get("label_names"), range(count or 0)
        if not isinstance(names, list | tuple):
            subset = infer_imagenet_subset(self.net) if config.get("num_classes") == count else None
            if subset is None:
                return None
            info = ImageNetInfo(subset)
            names = [info.index_to_description(index).split(",")[0] for index in marks]
        if len(names) != count:
            return None
        # ImageNet has a crane that flies and a crane that lifts.
        uses = Counter(map(key, names))
        return [
            f"{n} ({i})" if uses[key(n)] > 1 else str(n) for i, n in zip(marks, names, strict=True)
        ]

    def blueprints(self) -> Iterator[dict[str, Any]]:
        net, architecture = self.net, getattr(self.net, "pretrained_cfg", {}).get("architecture")
        if not architecture:
            return
        base: dict[str, Any] = {"num_classes": net.num_classes}
        if (channels := self.input_channels()) != 3:
            base["in_chans"] = channels
        if getattr(net, "dynamic_img_size", False):
            base["dynamic_img_size"] = True
        extras: list[dict[str, Any]] = []
        if size := _built_size(net) or _declared_size(net):
            extras.append({"img_size": size[0] if size[0] == size[1] else list(size)})
        if (pool := _pooling(net)) is not None:
            extras.append({"global_pool": pool})
        if hasattr(net, "num_reg_tokens"):
            extras.append(
                {
                    "patch_size": net.patch_embed.patch_size[0],
                    "reg_tokens": net.num_reg_tokens,
                    "class_token": net.cls_token is not None,
                    "depth": len(net.blocks),
                }
            )
        stages = list(getattr(net, "feature_info", []))
        if stages and stages[-1]["reduction"] in (8, 16) and not hasattr(net, "patch_embed"):
            extras.append({"output_stride": stages[-1]["reduction"]})
        for count in range(len(extras) + 1):
            for chosen in itertools.combinations(extras, count):
                added = {name: value for extra in chosen for name, value in extra.items()}
                yield {"architecture": architecture, "arguments": base | added}


def _built_size(net: nn.Module) -> tuple[int, int] | None:
    """The ``img_size`` that a model was built with. timm's config does not always follow it."""
    for holder in (getattr(net, "patch_embed", None), net):
        size = getattr(holder, "img_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def _declared_size(net: Any) -> tuple[int, int] | None:
    config = net.pretrained_cfg
    return tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None


def _pooling(net: nn.Module) -> str | None:
    for holder in (net, getattr(net, "head", None)):
        pool = getattr(holder, "global_pool", None)
        pool = getattr(pool, "pool_type", pool)
        if isinstance(pool, str):
            return pool
    return None
