"""Turns a run's cells into what its model takes: attributes as positions, and captions encoded once into the cache."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from trainer.config.run import Config
from trainer.data.attributes import positions, values_of
from trainer.data.cache import cache_file
from trainer.data.captions import Captions
from trainer.errors import UserError
from trainer.ranks import Ranks
from trainer.run.conditions import Conditions
from trainer.run.latents import cached_array
from trainer.run.run_data import RunData
from trainer.sampling.text_encoder import MOST_TOKENS, TextEncoder
from trainer.text import counted

logger = logging.getLogger(__name__)
CAPTIONS_PER_CHUNK, TOKENISED_AT_ONCE = 64, 10_000
MOST_SHARE_UNREAD = 0.25  # of the tokens


def with_attributes_of(data: RunData, config: Config) -> Config:
    cells = data.train_conditions.cells
    return config.updated(
        {"condition.attributes": {name: values_of(name, cells[name].tolist()) for name in config.condition.columns}}
    )


def described(ranks: Ranks, data: RunData, config: Config, encoder: TextEncoder | None) -> RunData:
    options, parts = config.condition, [data.train_conditions, data.held_conditions]
    if options.columns:
        parts = [replace(part, attributes=attribute_positions(config, part)) for part in parts]
    if options.text and encoder:
        train, held = ([*map(first_caption, part.cells[options.text])] for part in parts)
        if not any(train):
            raise UserError(f"the column {options.text!r} is empty for every training image")
        captions = encoded_captions(ranks, encoder, train + held)
        shares = slice(len(train)), slice(len(train), None)
        parts = [replace(part, captions=captions.subset(share)) for part, share in zip(parts, shares, strict=True)]
    return replace(data, train_conditions=parts[0], held_conditions=parts[1])


def attribute_positions(config: Config, part: Conditions) -> np.ndarray:
    columns = config.condition.attributes.items()
    return np.stack([positions(values, part.cells[name].tolist()) for name, values in columns], axis=1)


def first_caption(cell: str | None) -> str:
    """Some data sets have a list of them for each image."""
    if cell and cell.startswith("["):
        with suppress(ValueError):
            return next((str(each).strip() for each in json.loads(cell)), "")
    return cell or ""


def token_counts(encoder: TextEncoder, texts: Sequence[str]) -> np.ndarray:
    """Also warns of what the encoder cannot read, and refuses captions of which that is much."""
    counts, cut, unknown = [], 0, 0
    for start in range(0, len(texts), TOKENISED_AT_ONCE):
        for ids in encoder.token_ids(texts[start : start + TOKENISED_AT_ONCE]):
            counts.append(len(ids))
            cut, unknown = cut + (len(ids) == MOST_TOKENS), unknown + encoder.unknown_tokens(ids)
    remedy = "For other languages than English, name a multilingual --condition.encoder"
    if unknown > MOST_SHARE_UNREAD * sum(counts):
        raise UserError(f"{encoder.source} cannot read {unknown / sum(counts):.0%} of the captions' tokens. {remedy}")
    if unknown:
        logger.warning("The text encoder does not know %s of the captions. %s.", counted(unknown, "token"), remedy)
    if cut:
        logger.warning("Of %s, only the first %d tokens are read.", counted(cut, "long caption"), MOST_TOKENS)
    return np.array(counts, np.int64)


def encoded_captions(ranks: Ranks, encoder: TextEncoder, cells: Sequence[str]) -> Captions:
    texts = sorted(set(cells) - {""}, key=lambda text: (len(text), text))  # so that a chunk has little padding
    lengths = ranks.from_main(lambda: token_counts(encoder, texts))
    path = cache_file("captions", encoder.found[1]["sha256"].encode(), json.dumps([MOST_TOKENS, texts]).encode())

    def encode(chunk: Sequence[int]) -> np.ndarray:
        return torch.cat(encoder.features(encoder.token_ids([texts[place] for place in chunk]))).cpu().numpy()

    shape = (int(lengths.sum()), encoder.settings.hidden_size)
    features = cached_array(
        ranks, path, shape, lambda: ranks.mapped(encode, len(texts), CAPTIONS_PER_CHUNK, "Encoding")
    )
    encoder.unload()  # its memory is the step's from here on
    place_of = {text: place for place, text in enumerate(texts)}
    places = np.array([place_of.get(cell, -1) for cell in cells])
    starts = np.cumsum(lengths) - lengths
    return Captions(features, starts[places], np.append(lengths, 0)[places], int(lengths.max()))
