"""Joins the traced stages into one graph. The steps are a loop, so its size does not depend on their number."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from trainer.diffusion.condition import parts_of
from trainer.diffusion.guidance import guided_levels
from trainer.sampling.conditions import random_condition
from trainer.sampling.onnx_export.recurrence import Recurrence
from trainer.sampling.onnx_export.stages import Stages, input_shape
from trainer.sampling.onnx_export.tracing import OPSET, bind, inline, traced
from trainer.sampling.pipeline import Pipeline

IR_VERSION = 8  # the first with this opset
BATCH = 2  # of the examples; the exporter takes a size of 1 for fixed
TEXT = ("input_ids", "attention_mask")
AXES = {name: {0: "batch"} for name in ("x", "earlier", "noise", "worse", "vector", "given")}
AXES |= {name: {0: "batch", 1: "length"} for name in ("tokens", *TEXT)}
Values = dict[str, ir.Value]
Examples = dict[str, Tensor]


def example_inputs(model: Pipeline, draws: int) -> Examples:
    options, examples = model.config.condition, {"noise": torch.zeros(BATCH, draws, *model.shape)}
    if model.classes:
        examples["label"] = torch.zeros(BATCH, dtype=torch.int64)
    if options.columns:
        examples["attributes"] = torch.zeros(BATCH, len(options.attributes))
    if options.takes_image:
        examples["image"] = torch.zeros(BATCH, *input_shape(model.config))
    if options.inpaint:
        examples["mask"] = torch.zeros(BATCH, *model.config.image_size, dtype=torch.bool)
    if options.text:
        examples |= dict.fromkeys(TEXT, torch.ones(BATCH, 5, dtype=torch.int64))
    return examples


def graph_input(name: str, example: Tensor) -> ir.Value:
    shape = ["batch", *(["length"] if name in TEXT else example.shape[1:])]
    return ir.Value(name=name, shape=ir.Shape(shape), type=ir.TensorType(ir.tensor(example).dtype))


def scan(graph: ir.Graph, body: ir.Graph, states: Sequence[ir.Value], rows: Sequence[ir.Value]) -> Sequence[ir.Value]:
    """Runs `body(*states, *row)` for each row. Gives the last states, then the body's other outputs, stacked."""
    attributes: dict[str, ir.Graph | int] = {"body": body, "num_scan_inputs": len(rows)}
    graph.append(node := ir.node("Scan", [*states, *rows], attributes, num_outputs=len(body.outputs)))
    return node.outputs


def skipped_unless(condition: ir.Value, piece: ir.Graph, otherwise: ir.Value) -> ir.Node:
    same = ir.node("Identity", [otherwise], outputs=[ir.Value(name="unguided", type=otherwise.type)])
    skip = ir.Graph([], same.outputs, nodes=[same], name="skip")
    return ir.node("If", [condition], {"then_branch": piece, "else_branch": skip}, outputs=[ir.Value(name="worse")])


def add_start(graph: ir.Graph, stages: Stages, inputs: Values, examples: Examples) -> tuple[ir.Value, Values, Examples]:
    """The first x, the parts of the condition, and an example of each part."""
    model, one = stages.model, {name: example[0] for name, example in examples.items() if name not in TEXT}
    start = traced("start", stages.start, [model.denoiser, model.codec], one, {})
    x, *results = scan(graph, start, [], [inputs[name] for name in one])
    told = parts_of(random_condition(model.config, model.classes, model.shape, BATCH))
    named = {"vector": told.vector, "given": told.image}
    condition = {name: part.contiguous() for name, part in named.items() if part is not None and part.numel()}
    parts = dict(zip(condition, results, strict=True))
    if (encoder := model.steering.encoder) and told.tokens is not None:
        text = traced("text encoder", stages.text, [encoder.network], {name: examples[name] for name in TEXT}, AXES)
        (parts["tokens"],), condition["tokens"] = inline(graph, text, inputs), told.tokens
    return x, parts, condition


def add_steps(
    graph: ir.Graph, stages: Stages, recurrence: Recurrence, x: ir.Value, outer: Values, condition: Examples
) -> ir.Value:
    """The last x. `outer` has the noise and the parts of the condition."""
    model, state = stages.model, torch.zeros(BATCH, *stages.model.shape)
    lowest, highest = guided_levels(model.denoiser.process, model.device)
    table = {"sigma": recurrence.sigmas, "weights": recurrence.weights, "draw": recurrence.draws}
    table["is_guided"] = (lowest <= recurrence.sigmas) & (recurrence.sigmas <= highest)
    columns = [ir.Value(name=f"steps/{name}", const_value=ir.tensor(column)) for name, column in table.items()]
    for column in columns:
        graph.register_initializer(column)
    own = {"x": state, "earlier": state} | {name: torch.tensor(column[0]) for name, column in table.items()}
    examples = own | condition | {"noise": torch.zeros(BATCH, recurrence.draw_count, *model.shape)}
    guide = model.guide if model.config.sampling.autoguidance != 1 else None
    step = traced("network", stages.step, [model.denoiser], examples | ({"worse": state} if guide else {}), AXES)
    if guide:
        row = dict(zip(own, step.inputs, strict=False))
        piece = traced("guide", stages.guide, [guide], {"x": state, "sigma": own["sigma"], **condition}, AXES)
        step.insert_before(step[0], choice := skipped_unless(row["is_guided"], bind(piece, row | outer), row["x"]))
        bind(step, {"worse": choice.outputs[0]})
    return scan(graph, bind(step, outer), [x, x], columns)[0]  # the first row gives `earlier` no weight


def add_finish(graph: ir.Graph, stages: Stages, x: ir.Value, inputs: Values, examples: Examples) -> None:
    model, config = stages.model, stages.model.config
    kept = {name: examples[name][0] for name in ("image", "mask") if config.condition.inpaint}
    finish = traced("decoder", stages.finish, [model.codec], {"x": torch.zeros(model.shape), **kept}, {})
    (images,) = scan(graph, finish, [], [x, *(inputs[name] for name in kept)])
    images.name, images.type = "images", finish.outputs[0].type
    images.shape = ir.Shape(["batch", *config.image_size, config.channels])
    graph.outputs.append(images)


def sampling_graph(model: Pipeline, recurrence: Recurrence) -> ir.Model:
    stages, examples = Stages(model, float(recurrence.sigmas[0])), example_inputs(model, recurrence.draw_count)
    inputs = {name: graph_input(name, example) for name, example in examples.items()}
    graph = ir.Graph([*inputs.values()], [], nodes=[], opset_imports={"": OPSET}, name="imago")
    x, parts, condition = add_start(graph, stages, inputs, examples)
    x = add_steps(graph, stages, recurrence, x, parts | {"noise": inputs["noise"]}, condition)
    add_finish(graph, stages, x, inputs, examples)
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="imago")
