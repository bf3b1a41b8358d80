import os

import diffusers
import numpy as np

from tests.support.runs import losses, train
from trainer.run import latents


def test_of_two_jobs_that_encode_together_the_slower_uses_the_file_of_the_quicker(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path / "cache"))
    diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4).save_pretrained(tmp_path / "vae")
    network, more = f"--model.autoencoder {tmp_path / 'vae'} --model.widths 8", ("--steps", 3)
    train(shapes, tmp_path / "first", *more, network=network)
    # Unlike what encoding gives, so that the losses show whose file was used.
    files = list(tmp_path.glob("cache/imago-latents/*"))
    for file in files:
        (np.fromfile(file, np.float16) + 1).tofile(file)
    quicker = train(shapes, tmp_path / "quicker", *more, network=network)
    mapped = [file.stat() for file in files]

    largest = max(files, key=lambda file: file.stat().st_size)
    aside = largest.rename(tmp_path / "aside")
    monkeypatch.setattr(latents, "require_space", lambda *arguments: aside.rename(largest))  # once it was found missing
    slower = train(shapes, tmp_path / "slower", *more, network=network)
    assert losses(slower) == losses(quicker) != losses(tmp_path / "first")
    assert all(os.path.samestat(status, file.stat()) for status, file in zip(mapped, files, strict=True))
    assert set(tmp_path.glob("cache/imago-latents/*")) == set(files)
