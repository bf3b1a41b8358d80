import numpy as np

from trainer.config.dataset import DatasetConfig
from trainer.data.prepare import prepare
from trainer.data.sources import butterflies


def test_they_are_distinct_symmetric_and_their_classes_differ():
    images = prepare(None, (16, 16), DatasetConfig())
    pixels = images.pixels.astype(float)
    assert len(set(images.looks)) == len(set(images.ids)) == 2000
    assert abs(pixels - pixels[:, :, ::-1]).max() <= 1
    means = np.stack([pixels[images.labels == label].mean(axis=0) for label in range(6)])
    nearest = np.stack([((pixels - mean) ** 2).sum(axis=(1, 2, 3)) for mean in means]).argmin(axis=0)
    assert (nearest == images.labels).mean() > 0.95


def test_any_shape_holds_the_whole_butterfly(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path))
    monkeypatch.setattr(butterflies, "COUNT", 12)
    alpha = prepare(None, (24, 40), DatasetConfig(channels=4)).pixels[..., 3]
    assert not alpha[:, :, :8].any() and (alpha[:, 12, 20] > 250).all()
