"""CUDA graphs on a CPU. As a script, this is `imago train` with them.

As torch's manual has it, recording runs no kernel and may not wait for one, and a replay runs the same kernels on the
same memory, without any Python.
"""

import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.cli import main
from trainer.training.cuda_graphs import tensors_in


class Graph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for declared, given in zip(func._schema.arguments, args, strict=False):
            if declared.alias_info and declared.alias_info.is_write and torch.Tag.inplace_view not in func.tags:
                self.overwritten += [(each.data, each.clone()) for each in tensors_in(given)]
        # `data` keeps the memory and the strides that a tensor has now.
        pinned = torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        self.calls.append((func, *pinned, [each.data for each in tensors_in(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for func, args, kwargs, results in self.calls:
            if not (func.is_view or torch.Tag.inplace_view in func.tags):
                for recorded, new in zip(results, tensors_in(func(*args, **kwargs)), strict=True):
                    if recorded.data_ptr() != new.data_ptr():
                        recorded.copy_(new)


@contextmanager
def recording(graph, stream, capture_error_mode):
    with graph:
        yield
    for memory, before in reversed(graph.overwritten):
        memory.copy_(before)


@contextmanager
def replaying(reserved=0):
    cuda = mock.MagicMock(
        CUDAGraph=Graph, graph=recording, memory_reserved=lambda: reserved, mem_get_info=lambda: (100 - reserved, 100)
    )
    Graph.replays = 0
    with ExitStack() as stack:
        stack.enter_context(mock.patch("trainer.training.cuda_graphs.cuda", cuda))
        stack.enter_context(mock.patch("trainer.run.building.replays", return_value=True))
        yield


if __name__ == "__main__":
    with replaying():
        main(["train", *sys.argv[1:]])
    print(f"{Graph.replays} replays")
