import torch

from safetrain._internals.activations import gradient_bytes, graphs_compiled, version, viewed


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


def test_gradient_bytes():
    x = torch.zeros(5, 3, dtype=torch.float64, requires_grad=True)
    node = x.split([1, 4])[0].grad_fn
    assert [gradient_bytes(node, 0), gradient_bytes(node, 1)] == [24, 96]
    assert gradient_bytes(*node.next_functions[0]) == 120


def test_graphs_compiled():
    function = torch.compile(lambda x: x + 1, backend="eager")
    before = graphs_compiled()
    function(torch.ones(2))
    function(torch.ones(2))
    assert graphs_compiled() == before + 1
