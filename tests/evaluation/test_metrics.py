import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist

import trainer
from trainer.data.batches import Examples
from trainer.evaluation import copies
from trainer.evaluation.distances import distances
from trainer.evaluation.held_out import denoising_errors
from trainer.evaluation.verdict import verdict_of, warnings_of


def examples(pixels):
    return Examples(pixels, np.arange(len(pixels)), np.full(len(pixels), -1))


def test_the_figures_agree_with_the_papers_formulas():
    random = np.random.default_rng(0)
    real, fake = random.normal(size=(400, 8)), 0.5 + 0.6 * random.normal(size=(400, 8))
    ours = distances(torch.from_numpy(fake), torch.from_numpy(real))

    first, second = np.cov(real.T), np.cov(fake.T)
    root = scipy.linalg.sqrtm(first @ second).real
    assert ours["fid"] == pytest.approx(
        np.sum((real.mean(0) - fake.mean(0)) ** 2) + np.trace(first + second - 2 * root)
    )

    def kernel_mean(a, b):
        kernel = (a @ b.T / 8 + 1) ** 3
        return kernel[~np.eye(400, dtype=bool)].mean() if a is b else kernel.mean()

    whole = kernel_mean(real, real) + kernel_mean(fake, fake) - 2 * kernel_mean(real, fake)
    assert ours["kid"] == pytest.approx(whole, rel=0.02) and 0 < ours["kid_std"] < whole / 5

    def covered(points, manifold):
        return (cdist(points, manifold) <= np.sort(cdist(manifold, manifold))[:, 3]).any(axis=1).mean()

    assert (ours["precision"], ours["recall"]) == pytest.approx((covered(fake, real), covered(real, fake)))
    assert ours["precision"] > 0.9 > 0.5 > ours["recall"]


@pytest.mark.parametrize("held_out", [20, 0])
def test_copies_are_found_mirrored_and_noisy_but_new_and_blurry_images_are_not(monkeypatch, held_out):
    monkeypatch.setattr("trainer.data.neighbours.BYTES_PER_CHUNK", 16 * 768)
    random = np.random.default_rng(0)
    pixels = random.integers(20, 236, (100, 4, 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    training, unseen, new = pixels[:60], pixels[60 : 60 + held_out], pixels[90:]
    copied = (training[[3, 40, 59]] + random.integers(-20, 20, (3, 16, 16, 3))).astype(np.uint8)
    copied[1] = copied[1, :, ::-1]
    samples = np.concatenate([copied, new, training.mean(0, keepdims=True).astype(np.uint8)])
    found = copies.find_copies(samples, examples(training), examples(unseen))
    assert (found.rate, found.false_alarm_rate) == (pytest.approx(3 / 14), 0)
    assert (found.neighbours[:3].tolist(), found.mirrored[:3].tolist()) == ([3, 40, 59], [0, 1, 0])
    picture = np.asarray(found.picture(samples, examples(training))).astype(int)
    assert all(
        np.abs(picture[:16, left:][:, :16] - picture[:16, left + 18 :][:, :16]).max() <= 20 for left in (0, 36, 72)
    )


def test_twins_among_the_training_images_hide_no_copy():
    random = np.random.default_rng(0)
    originals = random.integers(20, 236, (30, 8, 8, 3), dtype=np.uint8)
    training = np.concatenate(
        [originals + shift for shift in range(3)] + [originals[:1] + shift for shift in range(12)]
    )
    samples = (originals + random.integers(-9, 9, originals.shape)).astype(np.uint8)
    for held_out in (originals[:0], originals[:10] + 3):
        assert copies.find_copies(samples, examples(training), examples(held_out)).rate == 1


def test_the_error_is_in_units_of_the_clean_image(trained):
    grey = examples(np.full((50, 8, 8, 3), 128, np.uint8))
    errors = denoising_errors(trainer.load(trained), grey, lambda noisy, sigma, condition: noisy)
    assert (errors[0.05], errors[0.12]) == pytest.approx((0.05**2, 0.12**2), rel=0.05)


def test_verdicts():
    def rows(*errors, copy_rate=0.0):
        return [
            {"step": step, "held_out_error": error, "train_error": 1 / step, "copy_rate": copy_rate}
            for step, error in enumerate(errors, 1)
        ]

    assert "still falling" in verdict_of(rows(3, 2, 1))
    assert "levelled off" in verdict_of(rows(3, 2, 2.01)) and not warnings_of(rows(3, 2, 2.01))
    assert "50% above its best, at step 2" in verdict_of(rows(3, 2, 3))
    assert "copies its training images. 40%" in verdict_of(rows(3, 2, copy_rate=0.4))
