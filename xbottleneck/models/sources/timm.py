"""The adapter for timm's models."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import MethodType
from typing import Any, Self

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from timm.models import group_parameters
from torch import Tensor, nn

from xbottleneck.base.text import quote
from xbottleneck.models.declaration import Declaration
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.sources.plain import OnFeatures, Source
from xbottleneck.models.transform import Pipeline
from xbottleneck.models.wiring import Wiring, as_vectors

# A saved model may set only these, because some of timm's other arguments read files.
_ARGUMENTS = frozenset(
    {"num_classes", "in_chans", "img_size", "patch_size", "global_pool", "reg_tokens"}
    | {"class_token", "dynamic_img_size", "output_stride", "depth"}
)
_listener: ContextVar[Callable[[Tensor, Any], Any] | None] = ContextVar("listener", default=None)


class _Watched:
    """Wraps ``forward_features``, which is a method and so takes no hook."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __call__(self, x: Tensor, *more: Any, **options: Any) -> Any:
        features, listener = self.method(x, *more, **options), _listener.get()
        return features if listener is None else listener(x, features)


class TimmSource(Source):
    library = "timm"
    is_known = True
    pooling_advice = (
        'Create it with pooling: not with global_pool="", and not as an "_enc" variant.'
    )

    _is_watched = False  # the user's forward calls forward_features exactly once
    _is_direct = False  # it equals forward_features then forward_head, so those can run instead

    def __init__(
        self, net: Any, declared: Declaration, core_name: str = "", core_count: int = 1
    ) -> None:
        super().__init__(net, declared, core_name, core_count)
        core, prefix = self.core, f"{core_name}." if core_name else ""
        self.is_channels_last = str(getattr(core, "output_fmt", "")).endswith("NHWC")
        self.stages = {prefix + stage["module"] for stage in getattr(core, "feature_info", [])}
        if not isinstance(core.forward_features, _Watched):
            core.forward_features = _Watched(core.forward_features)

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        # Check the class, because PEFT's wrapper forwards attributes to the model that it holds.
        has_methods = all(hasattr(type(module), f"forward_{n}") for n in ("features", "head"))
        return has_methods and hasattr(module, "num_features")

    @staticmethod
    def build(architecture: str, arguments: dict[str, Any]) -> nn.Module:
        if not timm.is_model(architecture):
            raise ValueError(f"timm {timm.__version__} has no architecture {quote(architecture)}")
        if unknown := sorted(set(arguments) - _ARGUMENTS):
            raise ValueError(f"{quote(unknown[0])} is not an argument that a saved model may set")
        arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
        return timm.create_model(architecture, pretrained=False, **arguments)

    @property
    def knows_its_maps(self) -> bool:
        return self._is_watched

    def of(self, net: nn.Module) -> Self:
        if (other := super().of(net)) is not self:
            function = self.core.forward_features.method.__func__
            other.core.forward_features = _Watched(MethodType(function, other.core))
        return other

    def _trace(self, x: Tensor) -> Wiring:
        with self._watching() as calls:
            wiring = super()._trace(x)
        self._is_watched = len(calls) == 1 and self.is_alone(wiring)
        if self._is_watched and self.core is self.net:
            given, features = calls[0]
            own = as_vectors(self.core.forward_head(features), len(x))
            is_same = own is not None and torch.equal(own, wiring.output)
            self._is_direct = is_same and given.shape == x.shape and torch.equal(given, x)
        return replace(wiring, equals_core=True, follows_core=True) if self._is_direct else wiring

    @contextmanager
    def _watching(
        self, on_features: OnFeatures | None = None
    ) -> Iterator[list[tuple[Tensor, Any]]]:
        """Collect the inputs and outputs of ``forward_features``, in this thread."""
        calls: list[tuple[Tensor, Any]] = []

        def listen(x: Tensor, given: Any) -> Any:
            features, *rest = given if self._has_aux else (given,)
            calls.append((x, features if on_features is None else on_features(features)))
            return (calls[-1][1], *rest) if self._has_aux else calls[-1][1]

        token = _listener.set(listen)
        try:
            yield calls
        finally:
            _listener.reset(token)

    @property
    def _has_aux(self) -> bool:
        """With aux_logits=True, Inception adds an auxiliary output to its features and logits."""
        return bool(getattr(self.core, "aux_logits", False))

    def vectors(self, output: Any, batch: int) -> Tensor:
        is_pair = self._has_aux and isinstance(output, tuple)
        return super().vectors(output[0] if is_pair else output, batch)

    def _direct(self, x: Tensor, own_logits: bool, on_features: OnFeatures | None = None) -> Tensor:
        features = self.core.forward_features.method(x)
        features = features[0] if self._has_aux else features
        features = features if on_features is None else on_features(features)
        return self.vectors(self.core.forward_head(features, pre_logits=not own_logits), x.shape[0])

    def run(self, x: Tensor, own_logits: bool, on_features: OnFeatures | None = None) -> Tensor:
        wiring = self.study(x)
        if self.declared.output == "features":
            with self._watching(on_features):
                return self.output(x)
        if self._is_direct and own_logits:
            return wiring.activation.undo(lambda: self._direct(x, True, on_features))
        if self._is_direct:
            return self._direct(x, False, on_features)
        with self._watching(on_features) as calls:
            if own_logits or not self._gives_embedding(wiring):
                return super().run(x, own_logits)
            self.net(x)
        return self.vectors(self.core.forward_head(calls[0][1], pre_logits=True), x.shape[0])

    def _gives_embedding(self, wiring: Wiring) -> bool:
        """Whether the core's own head is in use, so that its pooled features are the embedding."""
        is_called = wiring.calls_core or self.core is self.net
        uses_head = wiring.equals_core or (is_called and self.core_class_count())
        return self._is_watched and bool(uses_head)

    def may_embed_logits(self) -> bool:
        is_own = self._is_direct or (self.wiring and self._gives_embedding(self.wiring))
        return not is_own and super().may_embed_logits()

    def layer_numbers(self, coarse: bool) -> dict[str, int]:
        if not hasattr(self.core, "group_matcher"):
            return super().layer_numbers(coarse)
        numbers = group_parameters(self.core, self.core.group_matcher(coarse=coarse), reverse=True)
        return {f"{self.core_name}.{name}".lstrip("."): at for name, at in numbers.items()}

    def last_stage(self, x: Tensor) -> Tensor | None:
        if not self._is_direct:
            with self._watching() as calls:
                self.net(x)
            x = calls[0][0]
        try:
            return self.core.forward_intermediates(x, indices=1, intermediates_only=True)[-1]
        except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
            return None

    def input_channels(self) -> int:
        declared = getattr(self.core, "in_chans", None)
        return declared if isinstance(declared, int) else super().input_channels()

    def preprocessing(self) -> Preprocessing:
        config = resolve_model_data_config(self.core)
        size = _built_size(self.core) or config["input_size"][1:]
        return Preprocessing(**{**config, "input_size": (self.input_channels(), *size)})

    def stores_preprocessing(self, pipeline: Pipeline) -> bool:
        config = getattr(self.core, "pretrained_cfg", None) or {}
        is_same_head = config.get("num_classes") == self.core_class_count()
        return is_same_head and self.declared.checkpoint is None

    def core_class_names(self) -> list[str] | None:
        """Return the pretrained weights' class names, if the model still has their head."""
        config, count = getattr(self.core, "pretrained_cfg", None), self.core_class_count()
        if not isinstance(config, dict):
            return None
        if names := config.get("label_names"):
            if isinstance(names, dict):  # from JSON, whose keys are text
                by_index = {int(index): name for index, name in names.items()}
                names = [by_index.get(index, index) for index in range(max(by_index) + 1)]
            descriptions = config.get("label_descriptions") or {}
            return [str(descriptions.get(name, name)) for name in names]
        is_same_head = config.get("num_classes") == count
        return imagenet_names(infer_imagenet_subset(self.core) if is_same_head else None)

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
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
                yield architecture, base | added


def imagenet_names(subset: str | None) -> list[str] | None:
    if subset is None:
        return None
    info = ImageNetInfo(subset)
    return [info.index_to_description(index).split(",")[0] for index in range(info.num_classes())]


def imagenet_synsets() -> list[str]:
    """Return the WordNet ids of ImageNet's 1,000 classes, in the order of a model's outputs."""
    return list(ImageNetInfo("imagenet-1k").label_names())


def _built_size(net: nn.Module) -> tuple[int, int] | None:
    """Return the ``img_size`` that a model was built with, which its config may not show."""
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
