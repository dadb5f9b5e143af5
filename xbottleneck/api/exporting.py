"""`export`: a model as ONNX."""

import os
from pathlib import Path

from xbottleneck.api.protocol import Method, require_model
from xbottleneck.base.outputs import Output


def export(
    model: Method,
    path: str | os.PathLike[str],
    *,
    corrections: bool = True,
    overwrite: bool = False,
) -> Path:
    """Write a trained model as one ONNX file, once onnxruntime has given the same answers.

    It takes ``input``, a preprocessed batch of any size, and optionally ``corrections``, B×k with
    NaN for "leave alone". It gives ``logits`` and ``concepts``. The names and the preprocessing are
    in its metadata, as JSON, with ``many_labels``: whether each logit takes a sigmoid of its own.

    Args:
        corrections: False leaves that input out, for a runtime that has no optional inputs.
        overwrite: Replace whatever is there, and not only an unedited output of this kind.
    """
    export_to = require_model(model, "to_onnx").to_onnx
    return Output(path, "ONNX model", overwrite).write(lambda: export_to(corrections))
