"""`check_setup`: settle what a checkpoint does not record, before any method rests on it."""

from collections.abc import Sequence

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.backbone.setup import DECLARED, FOUND
from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.classes import are_unnamed
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import ImageFiles
from xbottleneck.setup_check.labels import with_own_names
from xbottleneck.setup_check.verdict import Check

_USUAL_PASSES = 2500


def check_setup(
    backbone: Backbone,
    names: Sequence[str],
    data: Data,
    device: DeviceLike,
    progress: bool,
    keeps_head: bool = True,
) -> tuple[list[str], Data]:
    """Set a backbone up as its labelled images bear out, or raise a `SetupError`.

    A backbone is set up only once. Returns its outputs' names, and the data as it reads them.

    Args:
        names: Those that the outputs have so far.
        keeps_head: False if the model's own head is to be replaced. That head may be untrained, so
            nothing is refused, and only a set-up in which it answers well is adopted.
    """
    if not backbone.origins.is_settled:
        if not are_unnamed(names) and "classes" not in backbone.origins.of:
            backbone.origins = backbone.origins.updated({"classes": DECLARED})
        bar = progress_bar("Checking the set-up", _USUAL_PASSES, progress)
        with placed(backbone, device), bar as passes:
            settled = parallel.from_first(
                lambda: Check(backbone, names, data, passes).settle(keeps_head)
            )
        if settled.weights is not None and (file := backbone.source.declared.checkpoint):
            backbone.net.load_state_dict(file.others[settled.weights], strict=False)
        if settled.pipeline is not None:
            backbone.adopt(settled.pipeline)
        backbone.origins = settled.origins.updated(is_settled=True)
        backbone.decoding, names = settled.decoding, settled.names or names
    data = data.read_by(backbone)
    _remember_decoding(backbone, data)
    return list(names), with_own_names(data, names)


def check_classifier(
    classifier: FrozenClassifier, data: Data, device: DeviceLike, progress: bool
) -> Data:
    """`check_setup`, if the user's own head decides. The classifier must be a private copy."""
    backbone, is_one_label = classifier.backbone, classifier.label is not None
    if not classifier.has_own_head:
        backbone.origins = backbone.origins.updated(is_settled=True)
    known = (backbone.source.class_names() or []) if is_one_label else classifier.names
    names, data = check_setup(backbone, known, data, device, progress)
    classifier.names = classifier.names if is_one_label else names
    return data


def take_setup(classifier: FrozenClassifier, result: ClassifierHolder) -> None:
    """Run as a result of the same weights does, and take its class names if there are none."""
    classifier.backbone.take_setup(result.backbone)
    if are_unnamed(classifier.names):
        classifier.names = result.classes


def _remember_decoding(backbone: Backbone, data: Data) -> None:
    """A model reads later files, even one at a time, as it read these."""
    files = data.inputs
    if not isinstance(files, ImageFiles):
        return
    backbone.decoding = files.decoding
    origins, is_ambiguous = {}, any(one.is_ambiguous for one in files.facts.values())
    if files.stated.mode or is_ambiguous:
        origins["decoding"] = DECLARED if files.stated.mode else backbone.origins["decoding"]
    if files.bit_depth:
        earlier = backbone.origins.of.get("bit_depth", FOUND)
        origins["bit_depth"] = DECLARED if files.stated.bit_depth else earlier
    backbone.origins = backbone.origins.updated(origins)
