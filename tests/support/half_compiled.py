"""`imago train` with a compiler that rounds in its own way on rank 0, and fails on the others."""

import os
import sys

import torch
from torch._dynamo.exc import TorchDynamoException

from trainer.cli import main
from trainer.run.self_test import check_ranks
from trainer.training.trainer import Trainer


def compile(function, **options):
    def compiled(*arguments):
        if os.environ["RANK"] != "0":
            raise TorchDynamoException("a full disk")
        if function.__name__ == "descent":
            return function(arguments[0] * 1.001, *arguments[1:])
        return function(*arguments)

    return compiled


def train_and_compare(trainer, recorded, train=Trainer.train):
    train(trainer, recorded)
    check_ranks(trainer)
    print("the ranks agree")


if __name__ == "__main__":
    torch.compile, Trainer.train = compile, train_and_compare
    main(["train", *sys.argv[1:]])
