"""`export`: a model as ONNX."""

import os
from pathlib import Path

from xbottleneck.api.protocol import Model, require_model
from xbottleneck.base.files import write_file


def export(model: Model, path: str | os.PathLike[str], *, corrections: bool = True) -> Path:
    """Write a trained model as one ONNX file, once onnxruntime has given the same answers.

    It takes ``input``, a preprocessed batch of any size, and optionally ``corrections``, B×k with
    NaN for "leave alone". It gives ``logits`` and ``concepts``. The names and the preprocessing are
    in its metadata, as JSON, with ``many_labels``: whether each logit takes a sigmoid of its own.

    Args:
        corrections: False leaves that input out, for a runtime that has no optional inputs.
    """
    require_model(model)
    return write_file(Path(path).expanduser(), lambda: model.to_onnx(corrections))
