import torch

from safetrain._torch.shortcuts import version, viewed


def test_version_is_shared_by_views_and_survives_a_change_of_data():
    x = torch.zeros(4)
    witness = x.detach()
    witness.data = torch.empty(0)
    before = version(x)
    x[:2].add_(1)
    assert version(x) == version(witness) == before + 1


def test_viewed():
    weight = torch.nn.Parameter(torch.zeros(2, 3), requires_grad=False)
    assert viewed(weight.t()[0]) is weight
    assert viewed(weight) is weight
