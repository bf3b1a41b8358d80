import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from trainer.config.model import KINDS
from trainer.models.network import hidden_matrices
from trainer.models.networks.blog import BlogUNet, StandardisedConv
from trainer.models.networks.dit import Transformer
from trainer.models.networks.unet import UNet
from trainer.models.registry import NetworkType


def awakened(network):
    torch.manual_seed(0)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return network


def test_blog_network_has_the_posts_size_and_cost():
    with torch.device("meta"):
        network = BlogUNet(3, 3, 0, (64, 128, 256, 512), 0.0)
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, 3, 64, 64), torch.zeros(1), torch.zeros(1, 0)).sum().backward()
    assert sum(parameter.numel() for parameter in network.parameters()) == 35_705_347
    assert counter.get_total_flops() == pytest.approx(43.6e9, rel=0.01)


def test_standardised_convolution_ignores_the_scale_and_offset_of_its_filters():
    convolution, x = StandardisedConv(4, 2, 3), torch.randn(1, 4, 5, 5)
    before = convolution(x)
    convolution.weight.data.mul_(3).add_(1)
    torch.testing.assert_close(convolution(x), before, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: UNet(2, 1, 3, (8, 16, 16), 1, 2, 0.0, 2), (28, 28)),
        (lambda: UNet(2, 1, 3, (8, 16), 2, 2, 0.0, 1), (7, 10)),
        (lambda: BlogUNet(2, 1, 3, (8, 16), 0.0), (6, 10)),
        (lambda: Transformer(2, 1, 3, (18,), 2, 2, 0.0, False), (6, 10)),
    ],
)
def test_output_has_the_images_size_and_every_input_and_weight_reaches_it(make, size):
    network = awakened(make())
    inputs = [torch.randn(2, 2, *size), torch.rand(2) * 100, torch.randn(2, 3)]
    output = network(*(each.requires_grad_() for each in inputs))
    output[0].square().sum().backward()
    assert output.shape == (2, 1, *size)
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert all(each.grad[0].any() and not each.grad[1].any() for each in inputs)


def test_checkpointing_stores_less_and_gives_the_same_gradients():
    def gradients_and_stored(checkpointing):
        network, stored = awakened(Transformer(3, 3, 0, (16,), 3, 2, 0.0, checkpointing)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: stored.append(x.numel()) or x, lambda x: x):
            loss = network(torch.randn(2, 3, 16, 16), torch.ones(2), torch.zeros(2, 0)).square().sum()
        return torch.autograd.grad(loss, list(network.parameters())), sum(stored)

    (plain, plain_stored), (recomputed, stored) = gradients_and_stored(False), gradients_and_stored(True)
    torch.testing.assert_close(recomputed, plain)
    assert stored < plain_stored / 4


def muon_names(network):
    matrices = set(hidden_matrices(network))
    return {name for name, parameter in network.named_parameters() if parameter in matrices}


@pytest.mark.parametrize("kind", KINDS)
def test_muon_gets_the_hidden_matrices_and_no_class_table(kind):
    network_type = NetworkType.named(kind, None, False)
    options = {**network_type.rules.sizes(32, 32, {})[0].options, "dropout": 0.0, "checkpointing": False}
    with torch.device("meta"):
        network = network_type.build({"inputs": 8, "outputs": 40, "conditions": 100}, options, {})
    for_muon = muon_names(network)
    assert not [name for name in for_muon if {"condition", "stem", "head", "conv_in", "conv_out"} & {*name.split(".")}]
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    assert sum(sizes[name] for name in for_muon) > 0.6 * sum(sizes.values())


def test_a_plain_module_is_split_by_its_layers_and_not_by_their_names():
    layers = {"first": torch.nn.Linear(32, 32), "multihead_attn": torch.nn.MultiheadAttention(32, 2)}
    layers |= {"classes": torch.nn.Embedding(40, 32), "last": torch.nn.Linear(32, 32)}
    assert muon_names(torch.nn.ModuleDict(layers)) == {
        "multihead_attn.in_proj_weight",
        "multihead_attn.out_proj.weight",
    }
