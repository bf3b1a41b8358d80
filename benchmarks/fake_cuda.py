"""A pretended GPU, on which Imago's commands run unchanged.

CUDA tensors are torch's fake ones: they have a shape, a type and a device, but no values, and mixing them with CPU
tensors raises as it would on a GPU. What is read from them is made up. So are the gradients, since the backward pass
needs a driver. What would be compiled runs operator by operator, and is left out of the counts.
"""

import os
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # before the pretence, since it looks at the machine
from accelerate import PartialState
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPUS = {
    "H100": {"major": 9, "minor": 0, "multi_processor_count": 132, "total_memory": 85e9},
    "T4": {"major": 7, "minor": 5, "multi_processor_count": 40, "total_memory": 15.8e9},
}
NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh", "promote_types"}


def is_on_gpu(values) -> bool:
    return any(isinstance(value, FakeTensor) and value.is_cuda for value in tree_leaves(values))


def made_up(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Finite and all different, or 0 for an index."""
    if dtype.is_floating_point:
        return torch.linspace(50, 90, like.numel(), dtype=dtype).view(like.shape)
    return torch.full(like.shape, dtype == torch.bool, dtype=dtype)


class Counting(TorchDispatchMode):
    """Counts the waits for the device, and by name the operators outside the compiled functions."""

    def __init__(self) -> None:
        super().__init__()
        self.waits, self.eager, self.is_compiling = Counter(), Counter(), False
        self.trained: list[torch.Tensor] = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "device":
            return func(*args)
        target = kwargs.get("device")
        reads_gpu, is_for_gpu = is_on_gpu((args, kwargs)), target is not None and torch.device(target).type == "cuda"
        if not (reads_gpu or is_for_gpu):
            with unset_fake_temporarily():
                result = func(*args, **kwargs | ({"pin_memory": False} if "pin_memory" in kwargs else {}))
            return pinned(result) if kwargs.get("pin_memory") else result
        if name == "stack" and not all(map(is_on_gpu, args[0])):  # fake tensors allow it, if each is one number
            raise RuntimeError("Expected all tensors to be on the same device")
        is_download = name == "_to_copy" and target is not None and not is_for_gpu
        if is_download or name in ("_local_scalar_dense", "equal", "is_nonzero"):
            self.waits[name] += 1
            with unset_fake_temporarily():
                values = made_up(args[0], kwargs.get("dtype") or args[0].dtype)
                return values if is_download else values.item()
        source = args[0] if name == "_to_copy" else args[1] if name == "copy_" else None
        if source is not None and not is_on_gpu(source):
            is_queued = (kwargs.get("non_blocking") or any(args[2:])) and getattr(source, "is_page_locked", False)
            self.waits["upload"] += not is_queued
        if not (self.is_compiling or func.is_view or name in NO_LAUNCH):
            self.eager[name] += 1
        if name == "_to_copy" and not reads_gpu:  # torch would really upload a constant
            return torch.empty_like(source, device=target, dtype=kwargs.get("dtype"))
        return func(*args, **kwargs)

    def compile(self, function, **options):
        def marked(*arguments, **keywords):
            with self.as_compiled():
                return function(*arguments, **keywords)

        return marked

    @contextmanager
    def as_compiled(self):
        self.is_compiling = True
        try:
            yield
        finally:
            self.is_compiling = False

    def backward(self, loss: torch.Tensor, gradient: torch.Tensor) -> None:
        assert (gradient.device, gradient.shape, gradient.dtype) == (loss.device, loss.shape, loss.dtype)
        for weight in self.trained:
            weight.grad = torch.empty_like(weight)

    def move(self, module: torch.nn.Module, convert, recurse=True) -> torch.nn.Module:
        """Module.to cannot put a fake tensor in a real one's place."""
        for each in module.modules():
            for name, weight in each._parameters.items():
                if weight is not None and (moved := convert(weight.detach())).device != weight.device:
                    each._parameters[name] = torch.nn.Parameter(moved, weight.requires_grad)
                    self.trained += [each._parameters[name]] * weight.requires_grad
            each._buffers.update({name: convert(old) for name, old in each._buffers.items() if old is not None})
        return module


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    tensor.is_page_locked = True
    return tensor


def properties_of(gpu: str) -> SimpleNamespace:
    return SimpleNamespace(name=f"pretended {gpu}", **GPUS[gpu])


@contextmanager
def fake_cuda(gpu: str = "H100"):
    counting, properties = Counting(), properties_of(gpu)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_properties": properties,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_name": properties.name,
        "max_memory_reserved": 0,
        "get_rng_state": None,
        "set_rng_state": None,
        "amp.common.amp_definitely_not_available": False,
    }
    replacements = {
        "torch.cuda.is_bf16_supported": lambda including_emulation=True: including_emulation or properties.major >= 8,
        "torch.cuda.default_generators": (torch.Generator(),),
        "torch.accelerator.synchronize": lambda device: counting.waits.update(["synchronize"]),
        "torch.compile": counting.compile,
        "torch.compiler.is_compiling": lambda: counting.is_compiling,
        "torch.Tensor.pin_memory": pinned,
        "torch.Tensor.backward": lambda *arguments: counting.backward(*arguments),
        "torch.nn.Module._apply": lambda *arguments: counting.move(*arguments),
    }
    with ExitStack() as stack:
        stack.callback(PartialState._reset_state)
        PartialState._reset_state()
        stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cuda:0"))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", return_value=answer))
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        yield stack.enter_context(counting)
