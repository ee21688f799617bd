import pytest
import torch

from benchmarks.allocations import Allocations


def test_counts_storages_not_views_or_older_tensors():
    old = torch.zeros(1000)
    with Allocations() as memory:
        new = old + 1
        view = new[:10]
        old.add_(1).view(10, 100)
        assert (memory.live, memory.count) == (4000, 1)
        del new
        assert memory.live == 4000
        del view
        assert (memory.live, memory.peak) == (0, 4000)


def test_sees_what_only_the_graph_holds():
    x = torch.zeros(1000, requires_grad=True)
    with Allocations() as memory:
        loss = x.exp().sum()
        assert memory.live == 4004
        loss.backward()
        assert memory.live == 4004  # the gradient, in place of the saved result


def test_the_budget_can_change_and_a_refused_tensor_is_not_kept():
    with Allocations(budget=100) as memory:
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(26)
        assert (memory.live, memory.failures) == (0, 1)
        memory.budget = 104
        torch.zeros(26)


def test_fails_in_forward_backward_and_the_optimizer():
    def stage_that_fails(n):
        layer = torch.nn.Linear(3, 3)
        optimizer, x, stage = torch.optim.Adam(layer.parameters()), torch.ones(2, 3), "forward"
        try:
            with Allocations(fail_at={n}):
                loss = layer(x).sum()
                stage = "backward"
                loss.backward()
                stage = "optimizer"
                optimizer.step()
        except torch.OutOfMemoryError:
            return stage
        return None

    assert {stage_that_fails(n) for n in range(1, 40)} == {"forward", "backward", "optimizer", None}
