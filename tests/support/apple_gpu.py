"""A stand-in for Apple's GPU: CPU tensors that say they are on `mps`, and refuse what it is known to refuse.

Weights stay plain tensors, so it covers the training step and the start-up check, but not sampling's own arithmetic.
"""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

MPS = torch.device("mps")


class OnMps(torch.Tensor):
    is_mps, device = True, MPS

    def __deepcopy__(self, memo):
        return self.clone()

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def names_mps(value):
    return isinstance(value, str | torch.device) and str(value).startswith("mps")


class AppleGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.lacking = {torch.special.ndtri, F.grid_sample}
        self.faults = {}
        """For a function, what becomes of its result."""
        self.used = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch._C._nn._parse_to or function is torch.device:
            return function(*arguments, **keywords or {})
        leaves = tree_leaves((arguments, keywords))
        if is_moved := any(map(names_mps, leaves)):
            arguments, keywords = tree_map(lambda each: "cpu" if names_mps(each) else each, (arguments, keywords))
        result = function(*arguments, **keywords or {})
        if not (torch.is_tensor(result) and (is_moved or OnMps in types)):
            return result
        self.used.add(function)
        if function in self.lacking:
            raise NotImplementedError(f"The operator '{function.__name__}' is not implemented for the MPS device.")
        if result.dtype == torch.float64:
            raise TypeError(
                "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
            )
        result = self.faults.get(function, lambda same: same)(result)
        return result.as_subclass(OnMps) if is_moved and not isinstance(result, torch.nn.Parameter) else result
