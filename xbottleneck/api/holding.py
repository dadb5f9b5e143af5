"""The user's own classifier, as a model that can be measured and shown."""

from collections.abc import Iterable
from typing import Any

import torch

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import WrappedModel, as_model
from xbottleneck.base.devices import DeviceLike
from xbottleneck.data.classes import class_names
from xbottleneck.data.dataset import Data
from xbottleneck.patterns.protocol import BareClassifier
from xbottleneck.setup_check.check import check_classifier, take_setup
from xbottleneck.setup_check.labels import with_own_names


def checked_model(
    model: Any,
    data: Data,
    device: DeviceLike,
    progress: bool,
    beside: Iterable[Any] = (),
) -> tuple[WrappedModel, Data]:
    """A checked copy, unless it is one of ours already; and the data as that model reads it.

    Args:
        beside: Results that may be of the same classifier, whose set-up it then takes.
    """
    if isinstance(model := as_model(model), WrappedModel):
        return model, with_own_names(data.read_by(model.backbone), model.classes)
    shape = data.inputs.tensor_shape
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(model, shape if len(shape or ()) == 3 else None)
        for other in (as_model(one) for one in beside if one is not None):
            if classifier.has_weights_of(other.classifier) and other.label is None:
                take_setup(classifier, other)
        data, backbone = check_classifier(classifier, data, device, progress), classifier.backbone
        backbone.measure(shape := data.inputs.shape(backbone.preprocessing))
        with torch.no_grad():
            count = classifier(probe_input(shape).to(backbone.device)).shape[1]
    return BareClassifier(classifier, classifier.names or class_names(count)), data
