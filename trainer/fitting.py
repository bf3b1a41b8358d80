"""`trainer.fit`: the training command as a function."""

import atexit
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from trainer import hardware
from trainer.config.flags import flatten
from trainer.config.precedence import given_options
from trainer.config.run import Config
from trainer.data.sources.memory import keeping_random_states, offered
from trainer.errors import UserError
from trainer.launcher import environment
from trainer.models.registry import Constructor
from trainer.progress import logging_to_console
from trainer.ranks import disband
from trainer.run.launch import launch
from trainer.run.request import is_trial, requested_folder, settled_config
from trainer.sampling.loading import load
from trainer.sampling.pipeline import Pipeline
from trainer.training.callback import Callback
from trainer.training.objective import Denoising, Objective

atexit.register(disband, waits=False)  # not after each call: the caller's script may go on with its ranks


def fit(
    data: Any = None,
    *,
    network: Constructor | None = None,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Pipeline | None:
    """Trains a model, or continues the run in its folder, and returns it as `trainer.load` would.

    `data` is whatever --data takes, an array (N, H, W[, C]), a tensor (N, C, H, W), or a torch or Hugging Face
    `Dataset`. Each option of `imago train` is a keyword, and each section a dict: `optimizer={"lr": 1e-3}`.
    `condition={"image": inputs}` takes the same kinds of data, in the same order.
    A keyboard interrupt saves and returns. A dry run or a self-test leaves no model, and returns None.
    """
    started = time.time()
    check_parts(network, objective, callbacks)
    with ExitStack() as stack:
        stack.enter_context(logging_to_console())
        stack.enter_context(leaving_torch_as_found())
        stack.enter_context(environment(CUBLAS_WORKSPACE_CONFIG=None, PYTORCH_ENABLE_MPS_FALLBACK=None))
        asked = {name: value for name, value in flatten(options, Config).items() if value is not None}
        if data is not None:
            asked["data"] = data if isinstance(data, str | os.PathLike) else stack.enter_context(offered(data))
        if not isinstance(pairs := asked.get("condition.image", ""), str | os.PathLike):
            asked["condition.image"] = stack.enter_context(offered(pairs))
        if type(objective) is Denoising:  # which is an option, so that the command can continue the run
            asked["diffusion.loss"], objective = objective.norm, None
        if network:
            named = getattr(network, "func", network)  # of a partial
            asked["model.target"] = f"{named.__module__}:{named.__qualname__}"
        asked = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in asked.items()}
        given = given_options(asked, Path(config) if config else None)
        folder = requested_folder(given)
        settled, _ = settled_config(given, folder)
        stopped_by = launch(given, folder, started, network, objective, callbacks)
        if stopped_by and stopped_by != signal.SIGINT:
            signal.raise_signal(stopped_by)  # it was meant for the whole program, and the run is saved now
        if is_trial(settled):
            return None
        if stopped_by and not folder.status().get("saved_step"):
            raise KeyboardInterrupt  # before the first step, so there is no model
        precision, trust_code = given.get("precision", "auto"), settled.trust_code
        device = hardware.default_device(settled.device)
        return load(folder.path, device=device, precision=precision, trust_code=trust_code, network=network)


def check_parts(network: object, objective: object, callbacks: Sequence[object]) -> None:
    if network is not None and (isinstance(network, torch.nn.Module) or not callable(network)):
        raise UserError("`network` takes a class, not an instance: Imago builds it with the shapes that the data needs")
    if objective is not None and not isinstance(objective, Objective):
        raise UserError("`objective` takes an instance of a subclass of trainer.Objective")
    if not (isinstance(callbacks, Sequence) and all(isinstance(each, Callback) for each in callbacks)):
        raise UserError("`callbacks` takes a list of instances of subclasses of trainer.Callback")


@contextmanager
def leaving_torch_as_found() -> Iterator[None]:
    """The random states, and the process-wide settings that training tunes."""
    threads = torch.get_num_threads()
    benchmark, deterministic = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    gpus = range(torch.cuda.device_count() if hardware.default_device().type == "cuda" else 0)
    try:
        with keeping_random_states(gpus), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
