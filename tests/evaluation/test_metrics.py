import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image
from scipy.spatial.distance import cdist

import trainer
from benchmarks import detection
from benchmarks.fake_cuda import fake_cuda
from tests.support.runs import tiles
from trainer.data.batches import Examples
from trainer.evaluation.copies import CopySearch
from trainer.evaluation.held_out import denoising_error
from trainer.evaluation.kid import Kid
from trainer.evaluation.remarks import remarks_on
from trainer.evaluation.scoring import Features, distances, figures
from trainer.evaluation.verdict import verdict_of, warnings_of, would_longer_help


def examples(pixels, labels=None):
    return Examples(pixels, np.arange(len(pixels)), np.full(len(pixels), -1) if labels is None else labels)


def clouds(count, seed=0, side=32):
    """Smooth pictures, no two alike."""
    cells = np.random.default_rng(seed).integers(0, 256, (count, 6, 6, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(each).resize((side, side), Image.BICUBIC) for each in cells])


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
    assert ours["kid"] == pytest.approx(whole) and 0 < ours["kid_std"] < whole / 5

    def covered(points, manifold):
        return (cdist(points, manifold) <= np.sort(cdist(manifold, manifold))[:, 3]).any(axis=1).mean()

    assert (ours["precision"], ours["recall"]) == pytest.approx((covered(fake, real), covered(real, fake)))
    assert ours["precision"] > 0.9 > 0.5 > ours["recall"]


@pytest.mark.parametrize("held_out", [20, 0])
def test_copies_are_found_mirrored_and_noisy_but_new_and_blurry_images_are_not(monkeypatch, held_out, tmp_path):
    monkeypatch.setattr("trainer.data.neighbours.BYTES_PER_CHUNK", 16 * 768)
    random = np.random.default_rng(0)
    pixels = random.integers(20, 236, (100, 4, 4, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    training, unseen, new = pixels[:60], pixels[60 : 60 + held_out], pixels[90:]
    copied = (training[[3, 40, 59]] + random.integers(-20, 20, (3, 16, 16, 3))).astype(np.uint8)
    copied[1] = copied[1, :, ::-1]
    samples = np.concatenate([copied, new, training.mean(0, keepdims=True).astype(np.uint8)])
    search = CopySearch(examples(training), examples(unseen))
    found = search.find(samples)
    assert (found.rate, search.false_alarms()) == (pytest.approx(3 / 14), (0, 60 + held_out))
    assert [divmod(code, 2) for code in found.codes[:3]] == [(3, 0), (40, 1), (59, 0)]
    assert search.find(new).novelty == pytest.approx(1, abs=0.05) and search.find(copied).novelty < 0.3
    search.picture(found).save(tmp_path / "pairs.png")
    pairs = tiles(tmp_path / "pairs.png", 16)[0]
    assert np.abs(pairs[0:6:2] - pairs[1:6:2]).max() <= 20 < np.abs(pairs[6] - pairs[7]).max()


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
    assert (np.divide(*search.false_alarms()), search.allowance(-1)) == pytest.approx((0.2, allowance), abs=0.03)


def test_densely_lying_images_are_allowed_their_twins_but_second_saves_are_not():
    random, (y, x) = np.random.default_rng(0), np.mgrid[:16, :16]
    down, across, radius = random.uniform((5, 5, 3), (11, 11, 5), (2500, 3)).T[:, :, None, None]
    discs = (255 * np.clip(1 + radius - np.hypot(y - down, x - across), 0, 1)).astype(np.uint8)[..., None]
    search = CopySearch(examples(discs[:1500]), examples(discs[:0]))
    rate = search.find(discs[1500:]).rate
    assert (search.allowance(-1), np.divide(*search.false_alarms())) == pytest.approx(
        (rate, rate), abs=0.06
    ) and rate > 0.1
    photos = random.integers(20, 236, (600, 8, 8, 3), dtype=np.uint8)
    assert CopySearch(examples(np.concatenate([photos, photos + 2])), examples(photos[:0])).allowance(-1) == 0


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

    assert "fell at every evaluation. Imago cannot tell" in verdict_of(rows(3, 2, 1.999))
    assert verdict_of(rows(3, 2, 2.01)).startswith("Imago cannot tell") and not warnings_of(rows(3, 2, 2.01))
    assert "50% above its best, at step 2" in verdict_of(rows(3, 2, 3))
    copying = verdict_of(rows(3, 2, copy_rate=0.03))
    assert "copies its training images" in copying and "3%" in copying and "longer" not in copying
    assert not warnings_of([row | {"basis": str(row["step"])} for row in rows(3, 2, 3)])


@pytest.mark.parametrize(
    ("kids", "answer"),
    [
        ((9, 6, 5, 4), True),
        ((9, 4, 5, 6), False),
        ((9, 4.5, 4.2, 4), None),
        ((9, 3, 1, 0.2), None),
        ((4,), None),
        ((90, 50, 47, 44), None),
    ],
)
def test_longer_is_said_to_help_only_where_the_kid_moved_by_more_than_chance(kids, answer):
    rows = [
        {"step": step, "kid": kid, "kid_error": 0.3, "kid_basis": "one", "held_out_error": 1, "train_error": 1}
        for step, kid in enumerate(kids, 1)
    ]
    assert would_longer_help(rows)[0] is answer and ("cannot tell" in verdict_of(rows)) == (answer is None)
    assert would_longer_help([row | {"kid_basis": str(row["step"])} for row in rows])[0] is None
    assert would_longer_help([*rows, {"step": 12}])[0] is None  # it has been trained on since
    for sign in ({"regularization": 1 / 16}, {"copy_rate": 0, "novelty": 0.93}):
        assert would_longer_help([*rows[:-1], rows[-1] | sign])[0] is not True


def test_kids_intervals_hold_the_truth_and_equal_seeds_narrow_a_difference():
    torch.manual_seed(0)
    found = [Kid.of(torch.randn(100, 8) + 0.5, torch.randn(100, 8)) for _ in range(300)]
    values = np.array([kid.value for kid in found])
    assert 0.9 < np.mean([abs(kid.value - values.mean()) < 1.96 * kid.error for kid in found]) < 0.99
    samples, real = torch.randn(100, 8), torch.randn(100, 8)
    near, far = (Kid.of(samples + shift, real) for shift in (0.5, 0.55))
    assert 0 < 2 * (far - near).error < (far - near).value < np.hypot(far.error, near.error)


def test_the_fd_takes_in_every_image_though_few_are_kept(monkeypatch):
    torch.manual_seed(0)
    ours, real = torch.randn(300, 8) + torch.linspace(0, 2, 300)[:, None], torch.randn(500, 8)
    whole, streamed = distances(ours, real), Features()
    monkeypatch.setattr("trainer.evaluation.scoring.MOST_KEPT", 50)
    for part in ours.split(32):
        streamed.add(part)
    found = figures(streamed, Features.from_tensors(Features.of(real).tensors()))
    assert (len(streamed.kept), found["count"], found["reference_count"]) == (50, 300, 500)
    assert found["fd"] == pytest.approx(whole["fd"]) and found["kid"] < whole["kid"] / 2


def test_mush_that_outscores_real_images_in_precision_gets_a_remark():
    torch.manual_seed(0)
    real, other, fresh = torch.randn(3, 200, 32)
    floor = {"features": "", "real": distances(other, real), "has_given_statistics": False}
    mush, good = (distances(samples, real) | floor for samples in (0.4 * fresh, fresh))
    assert mush["precision"] > floor["real"]["precision"]
    assert "high precision" in remarks_on(mush)[0] and remarks_on(good) == []


@pytest.mark.parametrize(("count", "is_streamed"), [(5, False), (300, False), (300, True)])
def test_shifted_zoomed_and_recoloured_copies_are_traced_to_their_image(count, is_streamed, monkeypatch):
    if is_streamed:
        monkeypatch.setattr("trainer.evaluation.copies.MOST_IMAGES_IN_MEMORY", 10)
        monkeypatch.setattr("trainer.data.neighbours.BYTES_PER_CHUNK", 70 * 3072)
        monkeypatch.setattr("trainer.evaluation.alignment.SKETCHES_AT_ONCE", 2)
    random, training = np.random.default_rng(0), clouds(count)
    changes = [[detection.shifted], [detection.zoomed], [detection.shifted, detection.zoomed], []]
    copies = [detection.altered(training[index], each, random) for index, each in enumerate(changes)]
    copies[2], copies[3] = copies[2][:, ::-1] // 2, 40 + copies[3][..., [1, 2, 0]] // 2
    search = CopySearch(examples(training), examples(training[:0]))
    found = search.find(np.concatenate([copies, clouds(40, seed=1)]))
    assert np.flatnonzero(found.is_copy).tolist() == [0, 1, 2, 3] and found.codes[:4].tolist() == [0, 2, 5, 6]
    assert (found.unaligned_scores[2:4] > 0.5).all() and search.false_alarms()[0] == 0


def test_every_kind_of_search_runs_on_a_gpu():
    pixels, labels = clouds(40, side=16), np.repeat([0, 1], [32, 8])
    with fake_cuda() as counting:
        search = CopySearch(examples(pixels, labels), examples(pixels[:0]), "cuda")
        assert len(search.find(pixels[-3:], labels[-3:]).scores) == 3 and search.false_alarms()[1] == 40
    assert search.within(1) and counting.eager["grid_sampler_2d"]


@pytest.mark.parametrize("blank_share", [0.3, 0.8])
def test_shaded_empty_tiles_are_no_copies_and_count_among_the_real_images(blank_share):
    random, (y, x) = np.random.default_rng(0), np.mgrid[-1:1:16j, -1:1:16j]
    tiles = (150 - 60 * (x**2 + y**2) + random.normal(0, 2, (300, 16, 16)))[..., None].astype(np.uint8)
    has_content = random.random(300) > blank_share
    tiles[has_content] = clouds(has_content.sum(), side=16)[..., :1]
    search = CopySearch(examples(tiles[:200]), examples(tiles[:0]))
    assert (search.find(tiles[200:]).rate, search.false_alarms()) == (0, (0, 200))
    assert search.find(tiles[:200]).is_copy.tolist() == has_content[:200].tolist()


def test_a_rare_class_is_judged_as_it_would_be_alone_and_shares_no_allowance():
    random = np.random.default_rng(0)
    rare, common = random.integers(0, 256, (12, 4, 4, 3)), random.integers(100, 156, (1100, 4, 4, 3))
    common[:100] = common[-100:] + random.integers(-8, 8, (100, 4, 4, 3))
    loose = (0.65 * rare + 0.35 * 128).astype(np.uint8)  # on the way to the common class, whose images crowd in
    pixels, labels = np.concatenate([common, rare]).astype(np.uint8), np.repeat([0, 1], [1100, 12])
    search = CopySearch(examples(pixels, labels), examples(pixels[:0]))
    found = search.find(loose, np.ones(12, int))
    assert search.find(loose).rate < 0.2 and found.rate == 1 and (found.codes // 2 == 1100 + np.arange(12)).all()
    assert search.allowance(0) > 0.1 and search.allowance(1) == 0
