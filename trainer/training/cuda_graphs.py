"""Replays the parts of the step as CUDA graphs. A small network's kernels take less time than their launches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, cuda
from torch.utils._pytree import tree_leaves

from trainer.errors import RankError
from trainer.text import cause

Part = Callable[..., Any]
# A graph keeps its memory, so sampling needs room beside it. A step that fills more is not held up by its launches.
MOST_SHARE_OF_FREE_MEMORY = 1 / 2


def tensors_in(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]


@dataclass
class Recording:
    """The kernels of one call, with the memory that they read and write."""

    graph: cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any

    def replay(self, arguments: Any) -> Any:
        for recorded, given in zip(self.inputs, tensors_in(arguments), strict=True):
            if given.data_ptr() != recorded.data_ptr():  # as another graph's result is already in place
                recorded.copy_(given)
        self.graph.replay()
        return self.result


class CudaGraphs:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.recordings: dict[Part, Recording | None] = {}
        """None for a part that has had its first call."""

    @cached_property
    def stream(self) -> cuda.Stream:
        """The default stream cannot be recorded."""
        return cuda.Stream()

    def replayed(self, part: Part) -> Part:
        """`part` must launch the same kernels at every call. A call writes over earlier arguments and results."""
        if not self.is_on:
            return part

        def call(*arguments: Any) -> Any:
            if part not in self.recordings:
                self.recordings[part] = None
                return self.warm_up(part, arguments)
            if not self.recordings[part] and self.has_room:
                self.recordings[part] = self.record(part, arguments)
            recording = self.recordings[part]
            return recording.replay(arguments) if recording else part(*arguments)

        return call

    def forget(self) -> None:
        """For when a part will take another branch, or a tensor that it holds has been replaced."""
        self.recordings.clear()

    def warm_up(self, part: Part, arguments: tuple[Any, ...]) -> Any:
        """Compiling, choosing kernels and making their workspaces cannot be recorded, and happen in the first call."""
        self.stream.wait_stream(cuda.current_stream())
        with cuda.stream(self.stream):
            result = part(*arguments)
        cuda.synchronize()
        return result

    @cached_property
    def has_room(self) -> bool:
        """Is first asked after one whole step."""
        return cuda.memory_reserved() <= MOST_SHARE_OF_FREE_MEMORY * cuda.mem_get_info()[0]

    def record(self, part: Part, arguments: tuple[Any, ...]) -> Recording:
        graph = cuda.CUDAGraph()
        try:
            # Meanwhile other threads pin memory for the next batches.
            with cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                result = part(*arguments)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            reason = cause(error.__context__ or error)  # ending a broken recording raises too
            raise RankError(f"the step cannot be a CUDA graph, so pass --cuda-graphs off: {reason}") from error
        return Recording(graph, tensors_in(arguments), result)
