"""`export`: a concept model or a classifier as ONNX."""

import copy
import dataclasses
import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.atomic import write_file
from xbottleneck.backbone.blueprint import same_output
from xbottleneck.backbone.families import probe_input
from xbottleneck.bottlenecks.model import ConceptModel, require_model
from xbottleneck.debate.model import Debater
from xbottleneck.errors import StorageError, UsageError, first_line
from xbottleneck.version import __version__

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
# Protocol buffers end at 2 GiB.
_MOST_BYTES = 2_000_000_000


class _Graph(nn.Module):
    def __init__(self, model: ConceptModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False)

    def forward(self, x: Tensor, corrections: Tensor | None = None) -> tuple[Tensor, ...]:
        result = self.model.finish(self.model.encode(self.model.embed(x)), corrections)
        return (result.logits, result.concepts) if self.model.concepts else (result.logits,)


def export(model: ConceptModel, path: str | os.PathLike[str], *, corrections: bool = True) -> Path:
    """Write a trained model as one ONNX file, once onnxruntime has given the same answers.

    It takes ``input``, a preprocessed batch of any size, and optionally ``corrections``, B×k with
    NaN for "leave alone". It gives ``logits`` and ``concepts``. The names and the preprocessing are
    in its metadata, as JSON.

    Args:
        corrections: False leaves that input out, for a runtime that has no optional inputs.
    """
    if isinstance(model, Debater):
        raise UsageError("A debate cannot be exported. Export the model that it was made from.")
    require_model(model).require_trained("export")
    if absent := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"Exporting needs more packages: pip install {' '.join(absent)}")
    if sum(value.numel() * 4 for value in model.state_dict().values()) > _MOST_BYTES:
        raise StorageError("The model is over 2 GB, which is more than one ONNX file can hold.")
    takes_corrections = corrections and bool(model.concepts)
    return write_file(Path(path).expanduser(), lambda: _as_onnx(model, takes_corrections))


def _examples(model: ConceptModel, batch: int, corrections: bool) -> dict[str, Tensor]:
    assert model.backbone.input_shape is not None
    given = {"input": probe_input(model.backbone.input_shape, batch)}
    if corrections:
        values = torch.full((batch, len(model.concepts.slots)), torch.nan)
        values[0, 0], values[1, -1] = 1, 0
        given["corrections"] = values
    return given


def _as_onnx(model: ConceptModel, corrections: bool) -> bytes:
    import onnx

    graph, given = _Graph(model).eval(), _examples(model, 2, corrections)
    batch = torch.export.Dim("batch")
    try:
        with _quiet(), torch.inference_mode(False):
            program: Any = torch.onnx.export(
                graph,
                tuple(given.values()),
                dynamo=True,
                dynamic_shapes=[{0: batch}] * len(given),
                input_names=list(given),
                output_names=["logits", "concepts"] if model.concepts else ["logits"],
                verbose=False,
            )
    except Exception as error:
        cause = first_line(error.__cause__ or error)
        raise StorageError(f"torch cannot export this model to ONNX: {cause}.") from error
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    if corrections:
        _make_corrections_optional(proto.graph, len(model.concepts.slots))
    about = {
        "classes": model.classes,
        "concepts": [dataclasses.asdict(concept) for concept in model.concepts],
        "slots": model.concepts.slots,
        "preprocessing": dataclasses.asdict(model.backbone.preprocessing),
        "library_version": __version__,
    }
    onnx.helper.set_model_props(proto, {name: json.dumps(value) for name, value in about.items()})
    content = proto.SerializeToString()
    _verify(content, graph, _examples(model, 3, corrections))
    return content


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter talks about its own insides."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def _make_corrections_optional(graph: Any, k: int) -> None:
    """Put "the input if it is there, or else NaN" ahead of all that reads the corrections."""
    from onnx import TensorProto, helper

    (declared,) = (one for one in graph.input if one.name == "corrections")
    plain = copy.deepcopy(declared.type)
    declared.type.CopyFrom(helper.make_optional_type_proto(plain))
    for node in graph.node:
        node.input[:] = ["corrections.all" if n == "corrections" else n for n in node.input]

    def branch(name: str, *nodes: Any) -> Any:
        return helper.make_graph(nodes, name, [], [helper.make_value_info(name, plain)])

    nan = helper.make_tensor("nan", TensorProto.FLOAT, [1], [float("nan")])
    given = helper.make_node("OptionalGetElement", ["corrections"], ["corrections.given"])
    blank = (
        helper.make_node("Shape", ["input"], ["corrections.rows"], end=1),
        helper.make_node("Constant", [], ["corrections.k"], value_ints=[k]),
        helper.make_node(
            "Concat", ["corrections.rows", "corrections.k"], ["corrections.shape"], axis=0
        ),
        helper.make_node("ConstantOfShape", ["corrections.shape"], ["corrections.none"], value=nan),
    )
    choice = helper.make_node(
        "If",
        ["corrections.there"],
        ["corrections.all"],
        then_branch=branch("corrections.given", given),
        else_branch=branch("corrections.none", *blank),
    )
    graph.node.insert(0, choice)
    graph.node.insert(
        0, helper.make_node("OptionalHasElement", ["corrections"], ["corrections.there"])
    )


def _verify(content: bytes, graph: _Graph, given: dict[str, Tensor]) -> None:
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
            raise StorageError("onnxruntime gives other answers than torch, so nothing is written.")
