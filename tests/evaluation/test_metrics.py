import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.distance import cdist

import trainer
from trainer.data.batches import Examples
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.held_out import denoising_error
from trainer.evaluation.scoring import distances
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
    search = CopySearch(examples(training), examples(unseen))
    found = search.find(samples)
    assert (found.rate, search.false_alarm_rate) == (pytest.approx(3 / 14), 0)
    assert [divmod(code, 2) for code in found.codes[:3]] == [(3, 0), (40, 1), (59, 0)]
    assert search.find(new).novelty == pytest.approx(1, abs=0.05) and search.find(copied).novelty < 0.3
    picture = np.asarray(search.picture(found)).astype(int)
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
        assert CopySearch(examples(training), examples(held_out)).find(samples).rate == 1


def test_blank_tiles_are_not_copies_of_each_other():
    random = np.random.default_rng(0)
    tiles = random.integers(6, 10, (200, 8, 8, 1), dtype=np.uint8)
    tiles[::2] = random.integers(0, 256, (100, 8, 8, 1))
    search = CopySearch(examples(tiles[:100]), examples(tiles[:0]))
    assert (search.find(tiles[100:]).rate, search.find(tiles[:100]).rate) == (0, 0.5)


@pytest.mark.parametrize(("count", "allowance"), [(50, 0), (1000, 0.2)])
def test_only_a_large_repetitive_set_is_allowed_more_copies(count, allowance):
    random = np.random.default_rng(0)
    pixels = random.integers(40, 216, (count, 4, 4, 3), dtype=np.uint8)
    pixels[: count // 10] = pixels[-count // 10 :] + random.integers(-25, 25, (count // 10, 4, 4, 3))
    search = CopySearch(examples(pixels), examples(pixels[:0]))
    assert (search.false_alarm_rate, search.allowance) == pytest.approx((0.2, allowance), abs=0.03)


def test_densely_lying_images_are_allowed_their_twins_but_second_saves_are_not():
    random, (y, x) = np.random.default_rng(0), np.mgrid[:16, :16]
    down, across, radius = random.uniform((5, 5, 3), (11, 11, 5), (2500, 3)).T[:, :, None, None]
    discs = (255 * np.clip(1 + radius - np.hypot(y - down, x - across), 0, 1)).astype(np.uint8)[..., None]
    search = CopySearch(examples(discs[:1500]), examples(discs[:0]))
    assert search.allowance == pytest.approx(search.find(discs[1500:]).rate, abs=0.06) and search.allowance > 0.1
    photos = random.integers(20, 236, (600, 8, 8, 3), dtype=np.uint8)
    assert CopySearch(examples(np.concatenate([photos, photos + 2])), examples(photos[:0])).allowance == 0


def test_a_set_too_large_for_memory_gives_the_same_scores(monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 40, 40, 3), dtype=np.uint8)
    held = CopySearch(examples(pixels[:40]), examples(pixels[:0])).find(pixels[35:])
    monkeypatch.setattr("trainer.evaluation.copies.MOST_IMAGES_IN_MEMORY", 10)
    streamed = CopySearch(examples(pixels[:40]), examples(pixels[:0])).find(pixels[35:])
    assert streamed.rate == 5 / 15 and streamed.scores == pytest.approx(held.scores)


def test_the_error_is_in_units_of_the_clean_image(trained):
    grey = examples(np.full((50, 8, 8, 3), 128, np.uint8))
    model = trainer.load(trained)
    model.denoiser.forward = lambda noisy, sigma, condition: noisy
    errors = denoising_error(model, grey, 0.05), denoising_error(model, grey, 0.12)
    assert errors == pytest.approx((0.05**2, 0.12**2), rel=0.05)


def test_verdicts():
    def rows(*errors, copy_rate=0.0):
        return [
            {"step": step, "held_out_error": error, "train_error": 1 / step, "copy_rate": copy_rate}
            for step, error in enumerate(errors, 1)
        ]

    assert "still falling" in verdict_of(rows(3, 2, 1))
    assert "levelled off" in verdict_of(rows(3, 2, 2.01)) and not warnings_of(rows(3, 2, 2.01))
    assert "50% above its best, at step 2" in verdict_of(rows(3, 2, 3))
    copying = verdict_of(rows(3, 2, copy_rate=0.03))
    assert "copies its training images" in copying and "3%" in copying and "longer" not in copying
    assert not warnings_of([row | {"basis": str(row["step"])} for row in rows(3, 2, 3)])
