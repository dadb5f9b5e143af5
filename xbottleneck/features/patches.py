"""DINOv2's view of an image. Regions, precedents and the subject's mask are found from it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.devices import batch_size
from xbottleneck.data.inputs import digest
from xbottleneck.models import building
from xbottleneck.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from xbottleneck.models.probing import hooked

# DINOv2 has 13×13 patches at this size.
SIDE = 182
# The features of this many images take about 200 MB.
_MOST_KNOWN = 768
MODEL, DINO = "XBOTTLENECK_SUBJECT_MODEL", "vit_small_patch14_dinov2.lvd142m"


class Patches(NamedTuple):
    """The features of B images, in float32.

    Attributes:
        tokens: B×places×C: each patch's features, row by row.
        whole: B×C: the class token.
        attention: B×places: the class token's attention to each patch, in the last block.
    """

    tokens: Tensor
    whole: Tensor
    attention: Tensor


_known: ContextVar[dict[bytes, Patches] | None] = ContextVar("patches", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Inside this block, an image goes through DINOv2 once, whichever encoder is given it."""
    token = _known.set({} if (known := _known.get()) is None else known)
    try:
        yield
    finally:
        _known.reset(token)


class PatchEncoder(nn.Module):
    """Reads B×C×H×W pixels from 0 to 1, at ``side`` pixels. Offline, it raises a `UsageError`.

    Args:
        saved: The `architecture` of an encoder whose weights are about to be loaded.
    """

    def __init__(self, side: int, saved: str | None = None) -> None:
        super().__init__()
        if saved is not None and not re.fullmatch(r"\w+", saved):
            raise ValueError(f"{saved!r} is not the name of an architecture")
        name = saved or os.environ.get(MODEL) or DINO
        with torch.random.fork_rng(devices=[]):
            net: Any = building.create(name, pretrained=not saved, img_size=side, num_classes=0)
        self.net, self.side = net.requires_grad_(False).eval(), side
        self.architecture: str = net.pretrained_cfg["architecture"]
        self.grid: tuple[int, int] = net.patch_embed.grid_size
        self.width: int = net.num_features

    @torch.no_grad()
    def forward(self, images: Tensor) -> Patches:
        if (known := _known.get()) is None:
            return self._encode(images)
        # Rounding makes the same picture look the same, by whatever way it was restored.
        levels = (255 * images).round().short().cpu()
        names = [digest(f"{self.architecture} {self.side}", one) for one in levels]
        found = {name: known[name] for name in names if name in known}
        if missing := {name: at for at, name in enumerate(names) if name not in found}:
            each = zip(*self._encode(images[list(missing.values())]), strict=True)
            found |= {name: Patches(*one) for name, one in zip(missing, each, strict=True)}
            known |= found if len(known) < _MOST_KNOWN else {}
        return Patches(*map(torch.stack, zip(*map(found.__getitem__, names), strict=True)))

    def _encode(self, images: Tensor) -> Patches:
        like = self.net.pos_embed
        colours = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
        colours = functional.interpolate(
            colours.to(like.device), (self.side,) * 2, mode="bilinear", antialias=True
        )
        mean, std = (
            colours.new_tensor(one)[:, None, None] for one in (IMAGENET_MEAN, IMAGENET_STD)
        )
        x = ((colours - mean) / std).to(like)
        parts = map(self._read, x.split(2 * batch_size(x.shape[1:], like.device)))
        return Patches(*map(torch.cat, zip(*parts, strict=True)))

    def _read(self, x: Tensor) -> Patches:
        attention, projections = self.net.blocks[-1].attn, []
        with hooked([attention.qkv], lambda *call: projections.append(call[2])):
            tokens = self.net.forward_features(x).float()
        queries, keys, _ = (
            projections[0].float().unflatten(2, (3, attention.num_heads, -1)).unbind(2)
        )
        scores = torch.einsum("bhc,bthc->bht", queries[:, 0], keys) * attention.scale
        first = self.net.num_prefix_tokens
        return Patches(tokens[:, first:], tokens[:, 0], scores.softmax(-1).mean(1)[:, first:])
