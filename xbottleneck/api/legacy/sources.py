"""Only for loading: models as saved formats 1 and 2 read them, since weights were fitted to that.

Anything but a bare timm model was a plain module, whose output is both its embedding and its
logits. No map was checked against the image.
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
