"""Pins: exactly which outside inputs a model was made from. They hold no paths, so they can be shared."""

from typing import TypedDict


class Pin(TypedDict, total=False):
    sha256: str
    """Of the content, wherever that lies."""
    commit: str
    """Of an input from the Hub."""
    step: int
    """Of the model that a fine-tune began from."""
    normalized: bool
    """An autoencoder's `latents_mean` and `latents_std` are applied. Format 1 ignored them."""


Pins = dict[str, Pin]
"""By input: `data`, `held_out`, `autoencoder` and `init`."""


def at_commit(commit: str | None) -> Pin:
    return {"commit": commit} if commit else {}
