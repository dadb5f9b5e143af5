"""One interface over the user's model, whichever library it comes from."""

from xbottleneck.backbone.adapter import Backbone
from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.transform import Pipeline

__all__ = ["Backbone", "Pipeline", "Preprocessing"]
