"""The frozen network that turns captions and prompts into tokens."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer.errors import UserError
from trainer.storage.saved_model import Pin
from trainer.storage.text_encoder import find_encoder
from trainer.text import cause, composed

logger = logging.getLogger(__name__)
MOST_TOKENS = 77  # CLIP's limit


@dataclass
class TextEncoder:
    """Nothing is read until it is needed, so a model samples without a prompt where its encoder is out of reach."""

    source: str
    pin: Pin
    device: torch.device
    prompts: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def found(self) -> tuple[Path, Pin]:
        return find_encoder(self.source, self.pin)

    def loaded(self, kind: str, **options: Any) -> Any:
        import transformers  # which takes seconds

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        try:
            return getattr(transformers, kind).from_pretrained(self.found[0], trust_remote_code=False, **options)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"cannot load the text encoder {self.source}: {cause(error)[:200]}") from None

    @cached_property
    def settings(self) -> Any:
        settings = self.loaded("AutoConfig")
        return getattr(settings, "text_config", settings)  # CLIP has a second half, for images

    @cached_property
    def tokenizer(self) -> Any:
        return self.loaded("AutoTokenizer")

    @cached_property
    def network(self) -> Any:
        options = {"config": self.settings, "use_safetensors": True, "output_loading_info": True}
        with torch.random.fork_rng(devices=[]):
            network, report = self.loaded("AutoModelForTextEncoding", **options)
        if missing := [name for name in report["missing_keys"] if "pooler" not in name]:
            raise UserError(f"the text encoder {self.source} lacks {len(missing)} of its weights")
        return network.float().to(self.device).eval()

    def unload(self) -> None:
        vars(self).pop("network", None)

    def token_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer([*map(composed, texts)], truncation=True, max_length=MOST_TOKENS)["input_ids"]

    def unknown_tokens(self, ids: Sequence[int]) -> int:
        unknown = self.tokenizer.unk_token_id
        return ids.count(unknown) if unknown != self.tokenizer.eos_token_id else 0  # CLIP has one token for both

    @torch.no_grad()
    def features(self, ids: Sequence[list[int]]) -> list[Tensor]:
        """(T, D) for each text. They are normalised, since encoders differ widely in scale, and rounded as cached."""
        rows = [torch.tensor(each or [0], device=self.device) for each in ids]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)
        tokens = self.padded_features(padded.clamp(min=0), (padded >= 0).long())
        return [row[: len(each)] for row, each in zip(tokens, ids, strict=True)]

    def padded_features(self, ids: Tensor, is_token: Tensor) -> Tensor:
        hidden = self.network(input_ids=ids, attention_mask=is_token).last_hidden_state
        return F.layer_norm(hidden, hidden.shape[-1:]).half()

    def encoded(self, prompts: Sequence[str]) -> Tensor:
        """(N, T, D). An empty prompt is no prompt."""
        for prompt in dict.fromkeys(prompts):
            if prompt not in self.prompts:
                (ids,) = self.token_ids([prompt.strip()])
                if (is_cut := len(ids) == MOST_TOKENS) or self.unknown_tokens(ids):
                    what = f"only its first {MOST_TOKENS} tokens" if is_cut else "only some of its signs"
                    logger.warning("The text encoder reads %s: %r", what, prompt[:60])
                (tokens,) = self.features([ids])
                self.prompts[prompt] = tokens if prompt.strip() else torch.zeros_like(tokens)
        return pad_sequence([self.prompts[prompt] for prompt in prompts], batch_first=True)
