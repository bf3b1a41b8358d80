"""A callback that logs a figure of its own, and keeps a state: python examples/contrast_callback.py photos/"""

import sys

import trainer


class Contrast(trainer.Callback):
    """How the contrast of the samples compares with that of the real images, and the closest that it has come."""

    def __init__(self, every: int) -> None:
        self.every, self.closest = every, 0.0

    def run(self, trainer: trainer.Trainer) -> dict[str, float]:
        samples = trainer.model.pixels(range(8), seed=0)  # (N, H, W, C) bytes, the same on every rank
        real = trainer.examples.spread(64).gather().numpy()
        contrast = float(samples.std() / real.std())
        self.closest = min(self.closest, contrast, key=lambda ratio: abs(ratio - 1))
        return {"contrast": contrast, "closest_contrast": self.closest}

    def state_dict(self) -> dict[str, float]:
        return {"closest": self.closest}


if __name__ == "__main__":
    trainer.fit(sys.argv[1], callbacks=[Contrast(every=200)], size=32, minutes=2, out="runs/contrast")
