"""A concept model as an ONNX graph, whose corrections are an optional input."""

import copy
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.models import saved_transforms
from xbottleneck.models.onnx_export import to_onnx
from xbottleneck.models.probing import probe_input


class _Graph(nn.Module):
    def __init__(self, model: ConceptNetwork) -> None:
        super().__init__()
        self.model, self.propagates = model, model.propagates

    def forward(self, x: Tensor, corrections: Tensor | None = None) -> tuple[Tensor, ...]:
        encoding = self.model.encode(self.model.embed(x))
        result = self.model.finish(encoding, corrections, self.model.propagation(self.propagates))
        return (result.logits, result.concepts) if self.model.concepts else (result.logits,)


def concepts_to_onnx(model: ConceptNetwork, corrections: bool) -> bytes:
    corrections, slots = corrections and bool(model.concepts), model.concepts.slots
    about = {
        "classes": model.classes,
        "many_labels": model.many_labels,
        "concepts": [dataclasses.asdict(concept) for concept in model.concepts],
        "slots": slots,
        "propagates": model.propagates,
        "preprocessing": saved_transforms.for_export(model.backbone),
    }
    return to_onnx(
        _Graph(model),
        lambda batch: _examples(model, batch, corrections),
        ["logits", "concepts"] if model.concepts else ["logits"],
        about,
        functools.partial(_make_corrections_optional, k=len(slots)) if corrections else None,
    )


def _examples(model: ConceptNetwork, batch: int, corrections: bool) -> dict[str, Tensor]:
    assert model.backbone.input_shape is not None
    given = {"input": probe_input(model.backbone.input_shape, batch)}
    if corrections:
        values = torch.full((batch, len(model.concepts.slots)), torch.nan)
        values[0, 0], values[1, -1] = 1, 0
        given["corrections"] = values
    return given


def _make_corrections_optional(graph: Any, k: int) -> None:
    """Add nodes that supply NaN to the graph when its corrections input is left out."""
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
    is_given = helper.make_node("OptionalHasElement", ["corrections"], ["corrections.there"])
    graph.node.insert(0, is_given)
