import math

import pytest
import torch
from torch import nn

from trainer.config.precedence import new_config
from trainer.config.training import OptimizerPlan
from trainer.training.average import WeightAverage
from trainer.training.dropout import set_dropout_rate, use_keyed_dropout
from trainer.training.optimizer import MuonAdamW
from trainer.training.schedule import Schedule


def optimizer_of(weights, matrices, clip=0, **more):
    options = OptimizerPlan(lr=0.1, weight_decay=0.1, warmup=0, ema_length=0.1, clip=clip)
    optimizer = MuonAdamW(dict(weights.named_parameters()), matrices, options, **more)
    optimizer.rate.fill_(0.1)
    return optimizer


def descend(optimizer, gradients, divisor=1.0):
    for weight, gradient in zip(optimizer.trained.values(), gradients, strict=True):
        weight.grad = gradient
    return optimizer.step(*optimizer.take_gradient(), torch.tensor(divisor))


@pytest.mark.parametrize("launch_flops", [0, 1e12])
def test_muon_follows_torchs_own_whether_or_not_shapes_share_their_products(launch_flops):
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(64, 32), (32, 64), (32, 64), (40, 32, 3, 3), (48, 48), (96, 8, 4)]]
    ours = nn.ParameterList([start.clone() for start in starts]).to(memory_format=torch.channels_last)
    theirs = [nn.Parameter(start.flatten(1).clone()) for start in starts]
    optimizer = optimizer_of(ours, ours, launch_flops=launch_flops)
    reference = torch.optim.Muon(theirs, lr=0.1, momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    assert len(optimizer.batches) == (1 if launch_flops else 5)
    for _ in range(3):
        gradients = [torch.randn_like(start) for start in starts]
        descend(optimizer, gradients)
        for weight, gradient in zip(theirs, gradients, strict=True):
            weight.grad = gradient.flatten(1)
        reference.step()
    for start, our, their in zip(starts, ours, theirs, strict=True):
        assert (our.flatten(1) - their).norm() < 0.03 * (their - start.flatten(1)).norm()  # torch iterates in bf16


def test_adamw_with_clipping_follows_torchs_own_and_keeps_its_moments():
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(), (5,), (4, 3), (4, 3, 2, 2), (7,)]]
    ours, theirs = (nn.ParameterList([start.clone() for start in starts]) for _ in range(2))
    optimizer = optimizer_of(ours, [], clip=1)
    reference = torch.optim.AdamW(theirs, lr=0.1, betas=(0.9, 0.99), weight_decay=0.1)
    for size in (0.01, 1, torch.inf, 0.05, 3):
        gradients = [size * torch.randn_like(start) for start in starts[:-1]]  # the last weight is not in use
        norm = descend(optimizer, [*(8 * gradient for gradient in gradients), None], divisor=8.0)
        for weight, gradient in zip(theirs, gradients, strict=False):
            weight.grad = gradient
        assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(theirs, 1).item())
        if norm.isfinite():
            reference.step()
    torch.testing.assert_close(list(ours), list(theirs))
    assert torch.equal(ours[-1], starts[-1])
    expected = {f"{index}.{key}": each for index in range(4) for key, each in reference.state[theirs[index]].items()}
    torch.testing.assert_close({name: optimizer.moments()[name] for name in expected}, expected)


def test_a_weight_without_a_gradient_keeps_its_moments():
    weights = nn.ParameterList([torch.ones(32, 32), torch.ones(3), torch.ones(2)])
    optimizer = optimizer_of(weights, [weights[0]])
    descend(optimizer, [torch.ones_like(weight) for weight in weights])
    before = {name: moment.clone() for name, moment in optimizer.moments().items()}
    descend(optimizer, [None, None, torch.ones(2)])
    changed = {name for name, moment in optimizer.moments().items() if not torch.equal(moment, before[name])}
    assert changed == {"2.exp_avg", "2.exp_avg_sq", "1.step", "2.step"}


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
        ema.update(torch.tensor(True))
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
