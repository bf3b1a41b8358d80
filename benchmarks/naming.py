"""How many of a model's samples a classifier puts in the class that was asked for. It saves them, to look at too.

python -m benchmarks.naming RUN --data FOLDER --picture grid.png

The classifier is a vote among the nearest real images in DINOv2's features.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

import trainer
from benchmarks import contenders
from benchmarks.judge import read
from trainer.data.pictures import grid, save_picture
from trainer.evaluation.features import dinov2
from trainer.evaluation.tuning import vividness

REAL_IMAGES, VOTERS, COLUMNS = 500, 9, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    for name in ("data", "picture"):
        parser.add_argument(f"--{name}", type=contenders.path, required=True)
    parser.add_argument("--each", type=int, default=20, help="samples of each class")
    arguments = parser.parse_args()
    model = trainer.load(arguments.run)
    real = read(arguments.data, model.config.image_size, model.config.dataset.channels).spread(REAL_IMAGES)
    asked = np.repeat(np.arange(len(model.classes)), arguments.each)
    samples = model.pixels(range(len(asked)), label=[model.classes[index] for index in asked])
    save_picture(grid(samples, COLUMNS), arguments.picture)

    network, pixels, labels = dinov2(None, model.config.image_size, model.device), real.gather().numpy(), real.labels
    ours, theirs = (F.normalize(network.features(each)) for each in (samples, pixels))

    def named_rightly(similarities: torch.Tensor, truth: np.ndarray) -> float:
        votes = torch.from_numpy(labels)[similarities.topk(VOTERS).indices]
        return float(np.mean(votes.mode().values.numpy() == truth))

    figures = {
        "samples": named_rightly(ours @ theirs.T, asked),
        "real images": named_rightly((theirs @ theirs.T).fill_diagonal_(-1), labels),
    }
    print(contenders.shown(figures | dict(zip(("contrast", "colour"), vividness(samples, pixels), strict=True))))


if __name__ == "__main__":
    main()
