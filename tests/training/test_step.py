import math

import pytest
import torch
from torch import nn

from trainer.config.precedence import new_config
from trainer.training.average import WeightAverage
from trainer.training.dropout import set_dropout_rate, use_keyed_dropout
from trainer.training.optimizer import MuonAdamW
from trainer.training.schedule import Schedule


@pytest.mark.parametrize("shape", [(64, 32), (32, 64), (32, 32, 3, 3)])
def test_muon_follows_torchs_own(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours = nn.ParameterList([start.clone(), start.clone()])
    ours = ours.to(memory_format=torch.channels_last)
    theirs = nn.Parameter(start.flatten(1).clone())
    optimizers = (
        MuonAdamW(dict(ours.named_parameters()), ours, torch.float32, lr=0.1, betas=(0.9, 0.99), weight_decay=0.1),
        torch.optim.Muon([theirs], lr=0.1, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        gradient = torch.randn(shape)
        ours[0].grad, ours[1].grad, theirs.grad = -gradient, gradient.clone(), gradient.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    moved = (theirs - start.flatten(1)).norm()
    assert (ours[1].flatten(1) - theirs).norm() < 0.03 * moved  # torch iterates in bf16


def planned(steps, warmup=3, decay=0.4):
    return new_config({"steps": steps, "optimizer.warmup": warmup, "optimizer.decay": decay})


def test_learning_rate_rises_holds_and_falls():
    factors = [Schedule().factor(planned(10), step) for step in range(10)]
    assert factors == pytest.approx([0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert {Schedule().factor(planned(10, warmup=0, decay=0), step) for step in range(10)} == {1}


@pytest.mark.parametrize(
    ("step", "end", "expected"),
    [(8, 12, [0.5, 0.375, 0.25, 0.125]), (4, 6, [1, 0.5]), (4, 8, [1, 0.9375, 0.625, 0.3125])],
)
def test_a_moved_end_makes_no_jump_in_the_learning_rate(step, end, expected):
    schedule = Schedule()
    schedule.move_end(planned(10), planned(end), step)
    assert [schedule.factor(planned(end), each) for each in range(step, end)] == pytest.approx(expected)


def test_the_dropout_rate_can_change_and_at_zero_drops_nothing():
    network, x = nn.ModuleList([nn.Dropout(0.5)]), torch.ones(64, 64, 8, 8)
    use_keyed_dropout(network).current = torch.arange(64)
    for rate in (0.125, 0):
        set_dropout_rate(network, rate)
        assert ((network[0](x) == 0).float().mean(), network[0](x).mean()) == pytest.approx((rate, 1), abs=0.01)
    assert torch.equal(network[0](x), x)


def test_ema_has_the_width_that_was_asked_for():
    """Of a weight equal to the step, the average is the profile's mean; of its square, the second moment."""
    model, steps = nn.ParameterList([torch.zeros(2)]), 2000
    ema = WeightAverage(model, 0.1)
    for step in range(1, steps + 1):
        model[0].data = torch.tensor([step / steps, (step / steps) ** 2])
        ema.update()
    mean, second = ema.ema_model[0].tolist()
    assert math.sqrt(second - mean**2) == pytest.approx(0.1, rel=0.02)
    assert mean == pytest.approx(7.94 / 8.94, rel=0.01)  # (γ + 1) / (γ + 2), at the paper's γ of 6.94


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_depends_on_the_images_key_alone(layout):
    network = nn.ModuleList([nn.Dropout(0.25), nn.Dropout(0.25)])
    keys, x = use_keyed_dropout(network), torch.ones(64, 64, 8, 8).contiguous(memory_format=layout)
    keys.current = torch.arange(64)
    first, second = network[0](x), network[1](x)
    keys.current = torch.arange(64)[5:7]
    assert torch.equal(network[0](x[5:7].contiguous()), first[5:7])
    assert first.mean() == pytest.approx(1, abs=0.01)
    dropped = first == 0
    others = (second == 0, dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(1, 3))
    assert [(dropped & other).float().mean() for other in others] == pytest.approx([0.25**2] * 4, abs=0.006)
    assert torch.equal(network.eval()[0](x), x)
