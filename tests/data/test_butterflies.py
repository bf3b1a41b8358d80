import numpy as np
from PIL import Image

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


def test_their_cells_are_true_of_their_pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGO_CACHE", str(tmp_path))
    monkeypatch.setattr(butterflies, "COUNT", 120)
    images = prepare(None, (32, 32), DatasetConfig(channels=4, labels=False))
    assert images.columns == ("colour", "shape", "size", "caption") and not images.classes and not images.summary()
    colours, shapes, sizes, captions = (np.array(images.column(name)) for name in images.columns)
    is_wing = images.pixels[..., 3] > 127

    hues = {"red": 0, "orange": 25, "yellow": 48, "green": 125, "blue": 210, "purple": 280}
    assert set(colours) == {*hues, None}
    for pixels, mask, colour in zip(images.pixels, is_wing, colours, strict=True):
        hue = Image.fromarray(pixels[None, mask, :3].mean(axis=1, keepdims=True).astype(np.uint8)).convert("HSV")
        degrees = hue.getpixel((0, 0))[0] * 360 / 255
        assert colour in (None, min(hues, key=lambda word: abs((degrees - hues[word] + 180) % 360 - 180)))

    top, lower_area = is_wing[:, :, :8].any(axis=2).argmax(axis=1), is_wing[:, 20:].sum(axis=(1, 2))
    tall, short, broad = (shapes == word for word in ("tall", "short", "broad"))
    assert top[tall].max() < top[short | broad].min() and lower_area[short].max() < lower_area[broad].min()
    assert abs(is_wing.any(axis=1).sum(axis=1) - 32 * sizes.astype(float)).max() < 2

    for caption, colour, shape in zip(captions, colours, shapes, strict=True):
        words = set(caption.replace(",", "").split())
        assert words & {*hues, "tall", "short", "broad", "None"} == {colour, shape} - {None}
