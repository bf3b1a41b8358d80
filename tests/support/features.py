"""A feature network that needs no download."""

import torch


def write_dinov2(folder):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3)
    Dinov2Model(config).save_pretrained(folder)
    return folder
