"""From a config to a training state, on the tuned path."""

import logging
import os
import warnings
from copy import deepcopy

import torch
from accelerate import Accelerator, DataLoaderConfiguration, DDPCommunicationHookType, DistributedDataParallelKwargs
from ema_pytorch import EMA
from ema_pytorch.post_hoc_ema import sigma_rel_to_gamma

from trainer import hardware
from trainer.config.run import Config
from trainer.data.augmentation import AUGMENTATIONS
from trainer.data.batches import Examples
from trainer.diffusion.denoiser import Denoiser
from trainer.errors import UserError
from trainer.models.codecs import Codec
from trainer.models.layers import ConditionEmbedding
from trainer.pipeline import Pipeline
from trainer.training.dropout import use_keyed_dropout
from trainer.training.optimizer import MuonAdamW
from trainer.training.state import TrainState

logger = logging.getLogger(__name__)
VALUES_TO_FIT = 2**23  # enough of the data to learn its spectrum from


def build_accelerator(config: Config, is_precision_given: bool) -> tuple[Accelerator, str]:
    """Also gives the precision that it settled on."""
    device, asked = hardware.default_device(), config.precision
    if not is_precision_given and not hardware.suits(asked, device):
        logger.warning("The run was trained in %s, which this device lacks; choosing again.", asked)
        asked = "auto"
    precision = hardware.resolved_precision(asked, device)
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise UserError("Imago trains with DDP; launch it without FSDP or DeepSpeed")
    if config.compress_gradients and not torch.distributed.is_nccl_available():
        raise UserError("--compress-gradients needs a build of torch with NCCL; pass --compress-gradients off")
    ddp = DistributedDataParallelKwargs(
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        find_unused_parameters=config.trust_code,  # only other people's networks may leave some out
        comm_hook=DDPCommunicationHookType.BF16 if config.compress_gradients else DDPCommunicationHookType.NO,
    )
    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without this, several CPU processes would not form a group
        mixed_precision="no" if precision == "fp32" else precision,
        dataloader_config=DataLoaderConfiguration(split_batches=True),
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        kwargs_handlers=[ddp],
    )
    hardware.tune(accelerator.device, config.deterministic)
    return accelerator, precision


def fit_process(denoiser: Denoiser, examples: Examples) -> None:
    sample = examples.spread(max(16, VALUES_TO_FIT // examples.array[0].size))
    denoiser.process.fit(sample.clean(sample.gather()))


def silence_augmentation(denoiser: Denoiser) -> None:
    """Augmentation sets in late, when random vectors for it would upset all that the network has learned."""
    for module in denoiser.modules():
        if isinstance(module, ConditionEmbedding) and module.vectors is not None:
            module.vectors.data[-AUGMENTATIONS:] = 0


def build_ema(denoiser: Denoiser, length: float) -> EMA:
    """The power-function average of Karras et al. 2024: with power 1, the decay at step t is t / (t + γ + 1)."""
    return EMA(
        denoiser,
        ema_model=deepcopy(denoiser).eval(),  # left to itself, EMA answers a failed copy with exit(0)
        beta=1 - 1e-12,  # no cap; exactly 1 would freeze it
        power=1,
        inv_gamma=sigma_rel_to_gamma(length) + 1,
        update_after_step=0,
        update_every=1,
        use_foreach=True,
        include_online_model=False,
    )


def build_state(
    config: Config,
    accelerator: Accelerator,
    denoiser: Denoiser,
    codec: Codec,
    classes: tuple[str, ...],
    examples: Examples,
    passes: int,
) -> TrainState:
    device, options = accelerator.device, config.optimizer
    assert options.ema_length
    dropout_keys = use_keyed_dropout(denoiser)
    denoiser.to(device)
    optimizer = MuonAdamW(
        denoiser,
        muon=options.kind == "muon",
        matmul_dtype=torch.bfloat16 if config.precision == "bf16" else torch.float32,
        lr=options.lr,
        betas=(options.beta1, options.beta2),
        weight_decay=options.weight_decay,
    )
    # The EMA's own counters stay on the CPU, where reading them costs nothing.
    ema = build_ema(denoiser, options.ema_length)
    wants_compiler = device.type == "cuda" if config.compile is None else config.compile
    if wants_compiler and hardware.compiler_works(device):
        mode = "reduce-overhead" if config.cuda_graphs else None
        denoiser.network.compile(dynamic=False, mode=mode)  # in place, which keeps the names of the weights
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other way to say it
        prepared, optimizer = accelerator.prepare(denoiser, optimizer)
    # DDP has just given every rank the main rank's parameters, but neither its buffers nor its EMA.
    for buffer in denoiser.buffers() if accelerator.num_processes > 1 else ():
        torch.distributed.broadcast(buffer, src=0)
    ema.ema_model.load_state_dict(denoiser.state_dict())
    pipeline = Pipeline(ema.ema_model, codec, config, classes)
    return TrainState(config, accelerator, denoiser, prepared, optimizer, ema, pipeline, examples, dropout_keys, passes)
