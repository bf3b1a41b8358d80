"""Torch functions as pieces of an ONNX graph."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor, nn

from trainer.errors import UserError
from trainer.text import cause

OPSET = 18
op: Any = onnxscript.opset18
Axes = Mapping[str, Mapping[int, str]]
"""By input: the axes whose size is left open, and their names."""


class Function(nn.Module):
    """The exporter wants a module, whose own weights are those that the function uses."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.function, self.names, self.parts = function, names, nn.ModuleList(modules)

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.function(**dict(zip(self.names, inputs, strict=True)))


def searchsorted(sorted_sequence: Any, self: Any) -> Any:
    """For DDPM's timestep. ONNX has no such operator, so this counts the smaller entries."""
    last = op.Constant(value_ints=[-1])
    smaller = op.Cast(op.Less(sorted_sequence, op.Unsqueeze(self, last)), to=ir.DataType.INT64)
    return op.ReduceSum(smaller, last, keepdims=0)


@contextmanager
def silenced() -> Iterator[None]:
    """The exporter warns of its own affairs, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def traced(
    name: str, function: Callable[..., Any], modules: Sequence[nn.Module], examples: Mapping[str, Tensor], axes: Axes
) -> ir.Graph:
    """`function` takes the examples as keywords. Each name in the graph begins with `name` and a slash."""
    try:
        with silenced(), torch.no_grad():
            program = torch.onnx.export(
                Function(function, [*examples], modules).eval(),
                ([example.clone() for example in examples.values()],),  # one tensor twice would become one input
                input_names=[*examples],
                dynamic_shapes=([dict(axes.get(each, {})) for each in examples],),
                opset_version=OPSET,
                custom_translation_table={torch.ops.aten.searchsorted.Tensor: searchsorted},
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # of the tracer, the translation or the optimiser
        raise UserError(f"torch cannot export this model's {name} to ONNX: {cause(error.__cause__ or error)}") from None
    assert program
    graph = program.model.graph
    members: list[ir.Node | ir.Value] = [*graph.inputs, *graph.initializers.values(), *graph.all_nodes()]
    members += [value for node in graph.all_nodes() for value in node.outputs]
    for member in members:
        member.name = f"{name}/{member.name}"
    annotated: list[ir.Graph | ir.Node | ir.Value] = [graph, *graph.subgraphs(), *members]
    for each in annotated:
        each.metadata_props.clear()  # stack traces, with this machine's paths
        each.doc_string = None
    graph.name = name
    return graph


def bind(piece: ir.Graph, outer: Mapping[str, ir.Value]) -> ir.Graph:
    """Those of its inputs that `outer` names become these values of a graph around it."""
    for value in list(piece.inputs):
        if (name := str(value.name).rpartition("/")[2]) in outer:
            ir.convenience.replace_all_uses_with(value, outer[name])
            piece.inputs.remove(value)
    return piece


def inline(graph: ir.Graph, piece: ir.Graph, outer: Mapping[str, ir.Value]) -> list[ir.Value]:
    """Moves the piece, all of whose inputs `outer` names, to the end of the graph. Returns its outputs."""
    nodes, weights, outputs = list(bind(piece, outer)), list(piece.initializers.values()), list(piece.outputs)
    piece.outputs.clear()
    piece.initializers.clear()
    piece.remove(nodes)
    graph.extend(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    return outputs
