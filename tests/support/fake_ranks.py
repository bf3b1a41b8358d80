"""Compiled steps of every recipe as rank 0 of 32, under real DDP. Prints how many graphs each took."""

import json
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import trainer
from benchmarks.counts import EnoughError
from tests.support.autoencoders import write_autoencoder
from trainer.config.precedence import RECIPES
from trainer.ranks import Ranks

RANKS = 32


class Disturb(trainer.Callback):
    """Does between steps what a long run does."""

    every = 1

    def run(self, run):
        assert run.compiler.is_on and isinstance(run.learner.exchange.loss, DistributedDataParallel)
        run.regularize(run.step / 4)
        run.model.pixels(range(3), steps=1)
        if run.step == 3:
            raise EnoughError


def without_exchange(self, *arguments, wrap=DistributedDataParallel.__init__, **keywords):
    """The fake group's all-reduce returns nothing."""
    wrap(self, *arguments, **keywords)
    self.register_comm_hook(None, noop_hook)


def graphs_of(recipe, data, folder):
    # Over DDP's first bucket of 1 MB, so that the graph is cut there.
    model = {"widths": [128] if "dit" in recipe else [32, 96], "depth": 2 if "dit" in recipe else 1}
    if recipe == "latent":
        model["autoencoder"] = str(write_autoencoder(folder / "autoencoder"))
    settings = {"size": 8, "batch": 2 * RANKS, "steps": 1000, "compile": True, "wandb": {"mode": "disabled"}}
    torch.compiler.reset()
    counters.clear()
    with suppress(EnoughError):
        trainer.fit(
            data,
            recipe=recipe,
            model=model,
            out=folder / recipe,
            checkpoint={"epochs": 0},
            callbacks=[Disturb()],
            **settings,
        )
    assert not counters["graph_break"], counters["graph_break"]
    return counters["stats"]["unique_graphs"]


if __name__ == "__main__":
    os.environ.update(WORLD_SIZE=str(RANKS), RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(RANKS))
    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    compile = partial(torch.compile, backend="eager")
    with (
        TemporaryDirectory() as folder,
        mock.patch("torch.compile", lambda function, options, dynamic: compile(function, dynamic=dynamic)),
        mock.patch("trainer.ranks.gloo_group", return_value=None),
        mock.patch.object(DistributedDataParallel, "__init__", without_exchange),
        mock.patch.object(Ranks, "dealt", lambda self, work, jobs: [work(job) for job in jobs]),
    ):
        print(json.dumps({recipe: graphs_of(recipe, sys.argv[1], Path(folder)) for recipe in sorted(RECIPES)}))
