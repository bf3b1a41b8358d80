"""From a plan and its inputs to a Trainer, with the weights that the run starts from."""

import logging
from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator

from trainer.config.run import Plan
from trainer.data.attributes import coarse
from trainer.data.augmentation import AUGMENTATIONS
from trainer.data.batches import Examples
from trainer.data.order import Purpose, generator
from trainer.diffusion.denoiser import Denoiser
from trainer.models.layers import ConditionEmbedding
from trainer.planning.sizing import Workload, compiles, passes
from trainer.ranks import Ranks
from trainer.run.fine_tuning import inherited_weights
from trainer.run.inputs import Inputs
from trainer.run.latents import encoded
from trainer.sampling.apple_gpu import check_against_cpu
from trainer.sampling.conditions import fixed_columns, unchanged
from trainer.sampling.loading import build_denoiser
from trainer.sampling.pipeline import Pipeline
from trainer.sampling.steering import Steering
from trainer.training.objective import Denoising, Objective
from trainer.training.trainer import Trainer

logger = logging.getLogger(__name__)
VALUES_TO_FIT = 2**23  # enough of the data to learn its spectrum from


def build_trainer(
    plan: Plan,
    inputs: Inputs,
    workload: Workload,
    objective: Objective | None,
    accelerator: Accelerator,
    ranks: Ranks,
    is_fresh: bool,
) -> Trainer:
    data, codec, classes = inputs.data, inputs.codec, inputs.data.selection.classes
    pairs = data.train_conditions.pairs, plan.condition.upscale
    examples = encoded(ranks, codec, data.listed_train, data.images, accelerator.device, *pairs).subset(data.epoch)
    torch.default_generator.manual_seed(plan.seed)
    denoiser = build_denoiser(plan, inputs.network, codec, classes)
    if is_fresh:
        fit_to_data(denoiser, plan, examples)
    for layer in denoiser.modules():
        if plan.diffusion.is_steered and isinstance(layer, ConditionEmbedding) and layer.vectors is not None:
            # Augmentation may set in late, when random vectors for it would upset all that the network has learned.
            layer.vectors.data[-AUGMENTATIONS:] = 0
    if inputs.source:
        denoiser.load_state_dict(inherited_weights(denoiser, plan, classes, inputs.source, inputs.source.weights))
    check_against_cpu(Pipeline(denoiser, codec, plan, classes), accelerator.device)
    objective = objective or Denoising(plan.diffusion.loss)
    execution = passes(plan, workload), compiles(plan, workload), replays(plan, workload, objective)
    trainer = Trainer(denoiser, objective, examples, plan, [], accelerator, ranks, codec, classes, *execution)
    trainer.model = replace(trainer.model, steering=Steering(inputs.encoder, data.cases(plan)))
    if (source := inputs.source) and source.guide and (snapshots := trainer.learner.snapshots):
        snapshots.start_from(inherited_weights(denoiser, plan, classes, source, source.guide))
    return trainer


def fit_to_data(denoiser: Denoiser, plan: Plan, examples: Examples) -> None:
    sample = examples.spread(max(16, VALUES_TO_FIT // examples.array[0].size))
    columns = fixed_columns(plan, replace(sample, captions=None), np.arange(len(sample)), torch.device("cpu"))
    columns |= {name: each.as_shown() for name, each in sample.image_columns.items() if each.neighbours}
    denoiser.fit(*unchanged(plan, sample, columns))
    if plan.condition.columns:
        order = generator(plan.seed, Purpose.EVALUATION).permutation(len(examples))
        rows = np.resize(order, len(denoiser.attribute_rows))
        table = np.column_stack([examples.labels[rows], coarse(examples.others["attributes"][rows])])
        denoiser.attribute_rows.copy_(torch.from_numpy(table))


def replays(plan: Plan, workload: Workload, objective: Objective) -> bool:
    """Whether the step runs as CUDA graphs."""
    if not (plan.cuda_graphs and workload.on_gpu):
        return False
    if is_foreign := type(objective) is not Denoising:
        logger.warning("Your objective's Python must run at every step, so this run uses no CUDA graphs.")
    return not is_foreign
