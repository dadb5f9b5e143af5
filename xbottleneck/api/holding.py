"""The user's own classifier, as a model that can be measured and shown."""

from collections.abc import Iterable

import torch
from torch import nn

from xbottleneck.backbone.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.devices import DeviceLike
from xbottleneck.data.classes import class_names
from xbottleneck.data.dataset import Data
from xbottleneck.patterns.protocol import Finished
from xbottleneck.setup_check.check import check_classifier, take_setup
from xbottleneck.setup_check.labels import with_own_names


def held(
    model: nn.Module,
    data: Data,
    device: DeviceLike,
    progress: bool,
    beside: Iterable[ClassifierHolder | None] = (),
) -> tuple[WrappedModel, Data]:
    """A checked copy, unless it is one of ours already; and the data as that model reads it.

    Args:
        beside: Results that may be of the same classifier, whose set-up it then takes.
    """
    if isinstance(model, WrappedModel):
        return model, with_own_names(data.read_by(model.backbone), model.classes)
    shape = data.inputs.tensor_shape
    with torch.inference_mode(False):
        classifier = FrozenClassifier.copying(model, shape if len(shape or ()) == 3 else None)
        for other in filter(None, beside):
            if classifier.has_weights_of(other.classifier) and other.label is None:
                take_setup(classifier, other)
        data, backbone = check_classifier(classifier, data, device, progress), classifier.backbone
        backbone.measure(shape := data.inputs.shape(backbone.preprocessing))
        with torch.no_grad():
            count = classifier(probe_input(shape).to(backbone.device)).shape[1]
    return Finished(classifier, classifier.names or class_names(count)), data
