"""A run folder's claim, which is defined below `data/` because the cache takes claims too."""

from trainer.claim import Claim, ClaimLostError

__all__ = ["Claim", "ClaimLostError"]
