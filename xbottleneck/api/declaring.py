"""`declare`: saying what a model cannot show by being run."""

import dataclasses
from collections.abc import Iterable, Sequence

from torch import nn

from xbottleneck.backbone.declaration import Declared, PreprocessingLike
from xbottleneck.backbone.decoding import Decoding
from xbottleneck.backbone.sources import unwrap
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_choice
from xbottleneck.base.errors import UsageError
from xbottleneck.data.classes import class_names


def declare(
    model: nn.Module,
    *,
    output: str | None = None,
    many_labels: bool | None = None,
    classes: Iterable[str] | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    decoding: str | None = None,
    bit_depth: int | None = None,
    check: bool | None = None,
) -> nn.Module:
    """Your model with some facts about it, to pass wherever a model is taken. It is not copied.

    Args:
        output: ``"logits"`` or ``"probabilities"``. By default they are probabilities if the model
            ends in a sigmoid or a softmax.
        many_labels: Whether each output is a label that is present or absent, whatever the others
            are. By default that is so if the model ends in a sigmoid, or its config says so.
        classes: The names of its outputs, in order. A single output takes the name of what it
            detects, or the names of "no" and "yes".
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: The transform that you evaluate with: any callable from a PIL image to a
            tensor, or a transformers processor. Or a dict of changes to ``mean``, ``std``,
            ``crop_pct``, ``crop_mode`` or ``interpolation``.
        decoding: ``"pillow"`` reads files as ``ImageFolder`` does, and is the default with a
            transform. ``"viewer"`` turns them by their EXIF tag, and lays transparency on white.
        bit_depth: How many bits of 16-bit files are in use, such as 12.
        check: False to run it as it is declared or assumed, whatever the labels say.
    """
    net, earlier = unwrap(model)
    if isinstance(net, WrappedModel):
        raise UsageError("This model is from xbottleneck, which knows all this about it already.")
    if output is not None:
        check_choice("output", output, ("logits", "probabilities"))
    declaration = dataclasses.replace(
        earlier.with_preprocessing(input_size, preprocessing),
        output=output or earlier.output,
        many_labels=earlier.many_labels if many_labels is None else bool(many_labels),
        classes=earlier.classes if classes is None else class_names(classes),
        decoding=Decoding(decoding, bit_depth).over(earlier.decoding),
        check=earlier.check if check is None else bool(check),
    )
    return Declared(net, declaration)
