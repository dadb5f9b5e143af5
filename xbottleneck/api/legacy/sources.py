"""Only for loading: how formats 1 and 2 ran a backbone, which their weights depend on.

Every model except a bare timm model was treated as a plain module, whose output is both its
embedding and its logits. Feature maps were not checked against the image.
"""

from torch import Tensor, nn

from xbottleneck.models.declaration import Declaration
from xbottleneck.models.sources.plain import Source
from xbottleneck.models.sources.timm import TimmSource
from xbottleneck.models.wiring import Wiring, trace_wiring


class _LegacySource(Source):
    trusts_any_map = True


class _LegacyTimmSource(TimmSource):
    trusts_any_map = _is_watched = _is_direct = True

    def _trace(self, x: Tensor) -> Wiring:
        return trace_wiring(self.net, self.core, lambda: self._direct(x, True), self.declared, True)


def legacy_source(net: nn.Module, declared: Declaration) -> Source:
    is_timm = all(hasattr(net, n) for n in ("forward_features", "forward_head", "num_features"))
    return (_LegacyTimmSource if is_timm else _LegacySource)(net, declared)
