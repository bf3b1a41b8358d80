"""Encoded captions, stored end to end without their padding."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Captions:
    features: np.ndarray
    """(tokens, D), memory-mapped."""
    starts: np.ndarray
    lengths: np.ndarray
    """For each example. One without a caption has no tokens."""
    longest: int
    """Every batch is padded to it, so that the step keeps one shape."""

    def subset(self, indices: np.ndarray | slice) -> "Captions":
        return replace(self, starts=self.starts[indices], lengths=self.lengths[indices])

    def gather(self, indices: np.ndarray | slice) -> np.ndarray:
        """(..., longest, D), padded with zeros."""
        places = np.arange(self.longest)
        is_token = places < self.lengths[indices][..., None]
        tokens = np.zeros((*is_token.shape, self.features.shape[1]), self.features.dtype)
        tokens[is_token] = self.features[(self.starts[indices][..., None] + places)[is_token]]
        return tokens
