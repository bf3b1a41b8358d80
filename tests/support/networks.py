"""Networks that go wrong on purpose, for --model.target."""

import json
import os
import signal
import time

import torch

from examples.tiny_network import Tiny


class Faulty(Tiny):
    def __init__(self, fault, first, last=10**9, rank=0, **shape):
        super().__init__(**shape)
        self.fault, self.faulty_calls, self.rank, self.calls = fault, range(first, last + 1), rank, 0

    def forward(self, *inputs):
        output = super().forward(*inputs)
        self.calls += self.training
        if self.fault == "memory in evaluation" and not self.training:
            torch.empty(2**58)
        if self.fault == "nan samples":
            return output if self.training else output * torch.inf
        if self.training and self.calls in self.faulty_calls and int(os.environ.get("RANK", 0)) == self.rank:
            if self.fault == "bug":
                raise ZeroDivisionError("a bug in the network")
            if self.fault == "memory":
                torch.empty(2**58)
            if self.fault == "term":
                output.register_hook(lambda gradient: signal.raise_signal(signal.SIGTERM))
            if self.fault == "slow":
                time.sleep(0.5)
            if self.fault == "drift":
                next(self.parameters()).data += 1e-6
            if self.fault == "unrepeatable":
                return output + 10 * (-1) ** self.calls
            if self.fault == "spike":
                return output + 3
            if self.fault == "nan":
                return output * torch.nan
        return output


class Reporting(Tiny):
    def __init__(self, **shape):
        super().__init__(**shape)
        rank, gpus, cache = map(os.environ.get, ("RANK", "CUDA_VISIBLE_DEVICES", "TORCHINDUCTOR_CACHE_DIR"))
        os.write(1, f"rank {rank} sees the GPUs {gpus!r} and compiles into {cache}\n".encode())


def faulty(fault, first=1, **more):
    settings = json.dumps({"fault": fault, "first": first, **more})
    return "--model.target", "tests.support.networks:Faulty", "--model.options", settings
