"""Attention rollout (Abnar and Zuidema, 2020), for a transformer with global attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xbottleneck.base.errors import NotApplicable
from xbottleneck.models.spatial import MOST_PREFIX_TOKENS
from xbottleneck.saliency.request import Request, enlarged_grid, require_python


class _Attention(TorchFunctionMode):
    """Collects each block's B×N×N attention, as the mean over its heads."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Tensor] = []

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), options: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name == "multi_head_attention_forward":
            options |= {"need_weights": True, "average_attn_weights": True}
        result = function(*given, **options)
        if name == "multi_head_attention_forward":
            self.blocks.append(result[1])
        elif name == "softmax" and result.ndim == 4:
            self.blocks.append(result.mean(1))
        elif name == "scaled_dot_product_attention":
            # With the identity for its values, attention returns its own weights.
            query, key, _, *rest = given
            identity = torch.eye(key.shape[-2]).to(key).expand(*key.shape[:-1], -1)
            self.blocks.append(function(query, key, identity, *rest, **options).mean(1))
        return result


class Rollout:
    """The product of the blocks' attention, each averaged with the identity for its residual."""

    title, description = "Attention rollout", "where attention flows from, whatever the class"
    ignores_target, default = True, False

    def __call__(self, request: Request) -> Tensor:
        require_python(request.score, self.title)
        x = request.x
        with torch.no_grad(), _Attention() as attention:
            request.score.outputs(x)
        if not attention.blocks:
            raise NotApplicable("the model has no attention")
        tap, count = request.score.backbone.tap(x), attention.blocks[0].shape[-1]
        prefix = count - math.prod(tap.grid) if tap else -1
        is_global = all(one.shape == (len(x), count, count) for one in attention.blocks)
        if tap is None or not (is_global and 0 <= prefix <= MOST_PREFIX_TOKENS):
            raise NotApplicable("its attention is not over all of one grid in every block")
        # A model that pools its patches has its map at the very end. One that reads its class
        # token has it earlier, since its final patches are not used.
        flow = x.new_zeros(len(x), 1, count, dtype=torch.float32)
        flow[..., slice(1) if prefix and tap.earlier else slice(prefix, None)] = 1
        for block in reversed(attention.blocks):
            flow = (flow + flow @ block.float()) / 2
        return enlarged_grid(flow[:, 0, prefix:].unflatten(1, tap.grid), x)
