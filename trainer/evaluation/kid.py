"""The unbiased KID of Bińkowski et al. 2018, over all pairs, with what it takes to tell a difference from chance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

ROWS_AT_ONCE = 1024


def kernel_sums(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, and for each column."""
    by_row, by_column = [], columns.new_zeros(len(columns))
    for part in rows.split(ROWS_AT_ONCE):
        kernel = (part @ columns.T / rows.shape[1] + 1) ** 3
        by_row.append(kernel.sum(1))
        by_column += kernel.sum(0)
    return torch.cat(by_row), by_column


def mean_to_others(features: Tensor) -> Tensor:
    return (kernel_sums(features, features)[0] - (features.square().mean(1) + 1) ** 3) / (len(features) - 1)


def standard_error(influences: Tensor) -> float:
    return influences.std().item() / math.sqrt(len(influences))


@dataclass(frozen=True)
class Kid:
    value: float
    influences: Tensor
    """How much each sample adds to the value, to first order."""
    real_influences: Tensor

    @classmethod
    def of(cls, features: Tensor, reference: Tensor) -> "Kid":
        features, reference = features.double(), reference.double()
        own, real, sums = mean_to_others(features), mean_to_others(reference), kernel_sums(features, reference)
        across, back = sums[0] / len(reference), sums[1] / len(features)
        return cls((own.mean() - 2 * across.mean() + real.mean()).item(), 2 * (own - across), 2 * (real - back))

    @property
    def sampling_error(self) -> float:
        """The standard error with the real images taken as given."""
        return standard_error(self.influences)

    @property
    def error(self) -> float:
        return math.hypot(self.sampling_error, standard_error(self.real_influences))

    def __sub__(self, other: "Kid") -> "Kid":
        """Of samples from the same seeds against the same real images, so that the luck which they share cancels."""
        return Kid(
            self.value - other.value, self.influences - other.influences, self.real_influences - other.real_influences
        )
