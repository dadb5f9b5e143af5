"""One interface over the user's model, whichever library it comes from."""

from xbottleneck.models.backbone import Backbone
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.transform import Pipeline

__all__ = ["Backbone", "Pipeline", "Preprocessing"]
