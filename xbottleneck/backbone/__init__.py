"""The only code that knows timm's families."""

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.preprocessing import Preprocessing

__all__ = ["Backbone", "Preprocessing"]
