"""Layers that several networks share."""

import math
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
MOST_UNFUSED_TOKENS = 256  # beyond this, the matrix of all pairs would outweigh the other activations


def zeroed(module: M) -> M:
    """A branch that starts at zero lets a network start as the identity, and take a high learning rate."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def sinusoids(time: Tensor, size: int, highest: float, lowest: float) -> Tensor:
    """Sines, then cosines, at geometrically spaced frequencies."""
    frequencies = highest * (lowest / highest) ** torch.linspace(0, 1, size // 2, device=time.device)
    angles = time[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Embedding(nn.Module):
    """The noise level and the condition as one vector."""

    FEATURES = 32

    def __init__(self, width: int, conditions: int) -> None:
        super().__init__()
        self.time = nn.Linear(self.FEATURES, width)
        self.condition = ConditionEmbedding(conditions, width)
        self.mix = nn.Linear(width, width)

    def forward(self, time: Tensor, condition: Tensor, caption: Tensor | None = None) -> Tensor:
        # Low frequencies only: the denoiser is smooth in σ, and a short run has no time to find that out.
        embedding = self.time(sinusoids(time, self.FEATURES, highest=0.05, lowest=0.001))
        embedding = embedding if caption is None else embedding + caption
        return F.silu(self.mix(F.silu(self.condition(embedding, condition))))


class ConditionEmbedding(nn.Module):
    """Adds a learned vector for each entry of the condition. Without entries it has no parameters."""

    def __init__(self, conditions: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(0.5 * torch.randn(conditions, width)) if conditions else None

    def forward(self, embedding: Tensor, condition: Tensor) -> Tensor:
        return embedding if self.vectors is None else embedding + condition @ self.vectors


class SelfAttention(nn.Module):
    """Attention over tokens (B, N, C), with normalised queries and keys so that its logits cannot blow up."""

    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(1, width // head_width))
        self.qkv = nn.Linear(width, 3 * width)
        self.out = zeroed(nn.Linear(width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # each (B, heads, N, D)
        is_unfused = v.is_cpu and v.dtype == torch.bfloat16 and tokens.shape[1] <= MOST_UNFUSED_TOKENS
        attend = unfused_attention if is_unfused else F.scaled_dot_product_attention
        return self.out(attend(normalised(q).type_as(v), normalised(k).type_as(v), v).transpose(1, 2).flatten(2))


class Text(NamedTuple):
    tokens: Tensor
    """(B, T, width)."""
    is_token: Tensor
    """(B, T): False for padding."""
    summary: Tensor
    """(B, width)."""


class TextEmbedding(nn.Module):
    """A frozen encoder's tokens at the network's width, after a learned one that is there even without a caption."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(1, 1, width))
        self.tokens = nn.Linear(token_width, width)
        self.summary = zeroed(nn.Linear(width, width))

    def forward(self, features: Tensor) -> Text:
        tokens = torch.cat([self.first.expand(features.shape[0], 1, -1), self.tokens(features)], dim=1)
        is_token = F.pad(features.abs().sum(dim=-1), (1, 0), value=1) > 0
        # The strongest of each feature, since a mean would weaken a word by the length of its caption.
        strongest = (F.relu(tokens) * is_token[..., None]).amax(dim=1)
        return Text(normalised(tokens), is_token, self.summary(strongest))


class CrossAttention(nn.Module):
    """Attention from tokens (B, N, C) to a caption's."""

    def __init__(self, width: int, text_width: int, head_width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(1, width // head_width))
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(text_width, 2 * width)
        self.out = zeroed(nn.Linear(width, width))

    def forward(self, tokens: Tensor, text: Text) -> Tensor:
        q = self.q(tokens).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        k, v = self.kv(text.tokens).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q, k, mask = normalised(q).type_as(v), normalised(k).type_as(v), text.is_token[:, None, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


def unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In bf16 on a CPU, torch's fused kernel takes three to eight times as long for a training step."""
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1) @ v


def normalised(x: Tensor) -> Tensor:
    """Layer norm over the last axis. It has a fused kernel on every device, which RMS norm lacks on a CPU."""
    with torch.autocast(x.device.type, enabled=False):  # it sums in float32 anyway; a GPU's would also store that
        return F.layer_norm(x, x.shape[-1:])
