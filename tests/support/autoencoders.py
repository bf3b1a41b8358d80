import diffusers
import torch


def write_autoencoder(folder, seed=0, **settings):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    settings = {"block_out_channels": (8, 8), "norm_num_groups": 4, "scaling_factor": 3, **blocks, **settings}
    diffusers.AutoencoderKL(**settings).save_pretrained(folder)
    return folder
