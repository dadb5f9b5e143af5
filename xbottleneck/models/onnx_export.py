"""Exporting a module to ONNX, and checking that the exported model gives the same outputs."""

import copy
import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.base.errors import StorageError, UsageError, first_line
from xbottleneck.base.version import __version__
from xbottleneck.models.probing import same_output

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# A protocol buffer holds at most 2 GiB.
_MOST_BYTES = 2_000_000_000


def to_onnx(
    module: nn.Module,
    examples: Callable[[int], dict[str, Tensor]],
    outputs: Sequence[str],
    about: Mapping[str, Any],
    edit: Callable[[Any], None] | None = None,
) -> bytes:
    """Return the bytes of an ONNX file. After ``edit``, only the first input may be required.

    Args:
        examples: Takes a batch size, and returns example inputs by name.
        outputs: The names of the outputs, with the logits first.
        about: The metadata.
        edit: Changes the ONNX graph in place.
    """
    if absent := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"Exporting needs more packages: pip install {' '.join(absent)}")
    if sum(value.numel() * 4 for value in module.state_dict().values()) > _MOST_BYTES:
        raise StorageError("The model is over 2 GB, which is more than one ONNX file can hold.")
    import onnx

    module = copy.deepcopy(module).to("cpu", torch.float32).requires_grad_(False).eval()
    given, batch = examples(2), torch.export.Dim("batch")
    try:
        with _quiet(), torch.inference_mode(False):
            program: Any = torch.onnx.export(
                module,
                tuple(given.values()),
                dynamo=True,
                dynamic_shapes=[{0: batch}] * len(given),
                input_names=list(given),
                output_names=list(outputs),
                verbose=False,
            )
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise StorageError(f"torch cannot export this model to ONNX: {cause}.") from error
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, which reveal local paths
    if edit is not None:
        edit(proto.graph)
    about = {**about, "library_version": __version__}
    onnx.helper.set_model_props(proto, {name: json.dumps(value) for name, value in about.items()})
    content = proto.SerializeToString()
    _verify(content, module, examples(3))
    return content


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's messages about its own workings, which a user cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _verify(content: bytes, graph: nn.Module, given: dict[str, Tensor]) -> None:
    import onnxruntime

    for feed in (given, {"input": given["input"]}):
        try:
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            theirs = session.run(["logits"], {name: one.numpy() for name, one in feed.items()})[0]
        except Exception as error:
            raise StorageError(
                f"onnxruntime cannot run this model: {first_line(error)}."
            ) from error
        if not same_output(torch.from_numpy(theirs), graph(*feed.values())[0], 1e-3):
            raise StorageError(
                "The outputs of onnxruntime and torch differ, so nothing is written."
            )
