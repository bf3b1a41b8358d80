"""An upscaler beside bicubic enlargement, on its held-out images: KID on two networks, and how true both stay.

python -m benchmarks.upscaling RUN [--count 183] [--try steps=6,sampler=ddpm] [--sheet upscaling.png]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import trainer
from benchmarks.judge import resnet
from trainer.cli.compare import variant_of
from trainer.data.batches import to_signed
from trainer.data.degradation import shrunk
from trainer.data.sheets import sheet
from trainer.evaluation.features import dinov2
from trainer.evaluation.fidelity import input_levels, psnr, scores
from trainer.evaluation.kid import Kid
from trainer.evaluation.measuring import cached_features
from trainer.evaluation.tables import with_interval
from trainer.ranks import Ranks
from trainer.run.candidates import real_images, with_cases
from trainer.run.reference import Request
from trainer.storage.opening import open_model
from trainer.text import aligned

REFERENCE_IMAGES, SHOWN = 366, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--count", type=int, help="by default, all that are held out")
    parser.add_argument("--try", dest="variants", action="append", default=[], help="other sampling options")
    parser.add_argument("--sheet", type=Path, default=Path("upscaling.png"))
    arguments, ranks, request = parser.parse_args(), Ranks(), Request(None, {})
    data, _, reference = real_images(ranks, open_model(arguments.run), request)
    model = with_cases(ranks, trainer.load(arguments.run), data, request)
    indices = np.arange(len(model.steering.cases))[: arguments.count]
    truths, factor = model.steering.cases.gather(indices).numpy(), model.config.condition.upscale
    networks = dinov2(None, model.config.image_size, model.device), resnet(model.device)
    real = [cached_features(ranks, each, reference.images, reference.rows[:REFERENCE_IMAGES]).kept for each in networks]
    scales = 1, real[1].square().mean().sqrt()  # KID's kernel expects features of about unit size

    def figures(pixels: np.ndarray) -> list[str]:
        each = zip(networks, real, scales, strict=True)
        kids = [Kid.of(network.features(pixels) / scale, theirs / scale) for network, theirs, scale in each]
        small = [shrunk(to_signed(torch.from_numpy(images)), factor) / 2 for images in (pixels, truths)]
        near = [*scores(pixels, truths).mean(axis=0), psnr(*small).mean()]
        return [*(with_interval(kid.value, kid.error) for kid in kids), *(f"{value:.3g}" for value in near)]

    drawn = {"bicubic": input_levels(model, indices, is_smooth=True)}
    for text in ["", *arguments.variants]:
        drawn[text or "the model"] = model.levels(indices.tolist(), **variant_of(text) if text else {})
    heading = ["", "KID: DINOv2", "ResNet", "PSNR", "SSIM", "PSNR when shrunk again"]
    print("\n".join(aligned([heading, *([name, *figures(pixels)] for name, pixels in drawn.items())])))
    sheet(np.concatenate([pixels[:SHOWN] for pixels in (*drawn.values(), truths)]), SHOWN).save(arguments.sheet)


if __name__ == "__main__":
    main()
