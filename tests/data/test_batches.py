from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from trainer.data.augmentation import AUGMENTATIONS, augmented, whole_shifts
from trainer.data.batches import Examples, to_pixels, to_signed
from trainer.data.order import images_at
from trainer.data.stream import Stream

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def numbered(count):
    pixels = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1) * np.array([1, 0], np.uint8).reshape(1, 2, 1)
    return Examples(pixels, np.arange(count), np.arange(count), {"square": np.arange(count) ** 2})


def draws_at(step, examples, batch, share=slice(None), **options):
    return next(Stream(examples, batch, torch.device("cpu"), share, **options).from_step(step))


@quick
@given(seed=st.integers(0, 2**62), count=st.integers(1, 50), start=st.integers(0, 100))
def test_each_epoch_holds_every_image_once_from_wherever_it_is_read(seed, count, start):
    stream = images_at(seed, np.arange(3 * count + 100), count)
    assert all(sorted(stream[epoch * count :][:count]) == list(range(count)) for epoch in range(3))
    assert images_at(seed, np.arange(start, start + 3), count).tolist() == stream[start : start + 3].tolist()


def test_epochs_and_seeds_differ_in_order():
    orders = {tuple(images_at(seed, np.arange(50) + 50 * epoch, 50)) for seed in (0, 1) for epoch in (0, 1)}
    assert len(orders) == 4


@quick
@given(count=st.integers(1, 40), ranks=st.integers(1, 4), each=st.integers(1, 5), step=st.integers(0, 10**9))
@pytest.mark.slow
def test_the_parts_of_a_batch_add_up_to_it(count, ranks, each, step):
    drawn = partial(draws_at, step, numbered(count), ranks * each, seed=1, label_dropout=0.3)
    parts = [drawn(slice(rank * each, (rank + 1) * each)) for rank in range(ranks)]
    assert_close(tree_map(lambda *pieces: torch.cat(pieces), *parts), drawn(), rtol=0, atol=0)


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_step_is_the_same_wherever_it_lies_in_a_block_and_wherever_the_images_are_kept(is_resident):
    examples = numbered(50).subset(np.arange(49, 20, -2))
    stream = Stream(examples, 6, torch.device("cpu"), slice(None))
    stream.resident = examples.gather() if is_resident else None
    for step, draws in zip(range(3, 200, 7), islice(stream.from_step(3), 0, None, 7), strict=False):
        assert_close(draws, draws_at(step, examples, 6), rtol=0, atol=0)


def test_draws_have_their_rates_and_labels_stay_with_their_images():
    examples = numbered(200)
    batch = draws_at(0, examples, 4000, label_dropout=0.1)
    rates = [each.float().mean() for each in (batch.flip, batch.hides_label, batch.amount_draws < 0.2)]
    assert rates == pytest.approx([0.5, 0.1, 0.2], abs=0.02)
    assert torch.allclose(batch.quantile.sort().values, torch.linspace(0, 1, 4000), atol=1 / 3000)
    seen = to_pixels(examples.clean(batch.columns["image"], batch.flip))[np.arange(4000), 0, batch.flip.long(), 0]
    assert (seen == batch.columns["label"].numpy()).all()
    assert torch.equal(batch.columns["square"], batch.columns["label"] ** 2)
    assert not draws_at(0, examples, 100, flip=False).flip.any()


def test_bytes_survive_scaling():
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    assert (to_signed(pixels).min(), to_signed(pixels).max()) == (-1, 1)
    assert np.array_equal(to_pixels(to_signed(pixels)), pixels)


def test_each_augmentation_shows_and_none_leaks_into_a_plain_image():
    images = torch.randn(1, 3, 8, 12).expand(AUGMENTATIONS + 1, -1, -1, -1)
    *changed, plain = augmented(images, torch.eye(AUGMENTATIONS + 1, AUGMENTATIONS))
    assert torch.equal(plain, images[0])
    assert all((image - plain).std() > 0.3 for image in changed)
    torch.testing.assert_close(changed[-1], plain.flip(1), atol=1e-4, rtol=0)


def test_latents_are_only_moved_by_whole_cells():
    latents = torch.randn(1, 4, 16, 20)
    moved = augmented(latents, whole_shifts(torch.tensor([[1, -1, 1, 1.4, -1.1, 1]]), 16, 20))
    torch.testing.assert_close(moved[:, :, 2:, :-3], latents[:, :, :-2, 3:], atol=1e-4, rtol=0)
