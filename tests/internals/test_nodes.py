"""The private torch APIs under gan_step. DDP's and FSDP's are exercised on two ranks in tests/ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from safetrain._torch import nodes, parallel, shortcuts


def leaf():
    return torch.randn(3, requires_grad=True)


def test_ages_count_up():
    first = leaf().sin()
    between = nodes.now()
    assert nodes.age(first.grad_fn) < between <= nodes.age(first.cos().grad_fn)
    assert type(first.grad_fn.next_functions[0][0]) is nodes.Leaf


def test_torchs_wording_for_a_freed_graph():
    y = leaf().sin().sum()
    y.backward()
    with pytest.raises(RuntimeError, match=nodes.FREED):
        y.backward()


@pytest.mark.parametrize(
    "build", [lambda x: x.sin(), lambda x: x[[0, 2]], lambda x: (x * 2)[1:].sin_()._base]
)
def test_release_frees_a_node(build):
    y = build(leaf())
    assert nodes.holds_state(y.grad_fn)
    nodes.release([y.grad_fn])
    nodes.release([y.grad_fn])
    with pytest.raises(RuntimeError, match=nodes.FREED):
        y.sum().backward()


@pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="needs a newer torch")
def test_release_frees_a_checkpoint():
    y = checkpoint(torch.sin, leaf(), use_reentrant=False)
    assert nodes.checkpoint_of(y.grad_fn) is not None
    nodes.release([y.grad_fn])
    with pytest.raises(RuntimeError, match=nodes.FREED):
        y.sum().backward()


def test_a_reentrant_checkpoint_shows_and_can_be_allowed():
    x = leaf()
    y = checkpoint(torch.sin, x, use_reentrant=True)
    assert nodes.code_kept(y.grad_fn) == [torch.sin]
    assert nodes.is_torchs_checkpoint(y.grad_fn)
    with nodes.REENTRANT_ALLOWED:
        y.sum().backward(inputs=[x], retain_graph=True)
    torch.testing.assert_close(x.grad, x.cos())
    with pytest.raises(RuntimeError):
        y.sum().backward(inputs=[x])


def test_hooks_that_step_in_backward_show():
    x = leaf()
    assert not nodes.steps_in_backward(x)
    x.register_post_accumulate_grad_hook(lambda _: None)
    assert nodes.steps_in_backward(x)


def test_short_cuts():
    tensors = [torch.ones(4), torch.ones(3, 3)]
    shortcuts.multiply_(tensors, torch.tensor(2.0))
    assert list(shortcuts.norms(tensors, dtype=None)) == [4, 6]
    assert shortcuts.flatten(tensors).tolist() == [2] * 13


def test_wrappers_are_found_as_they_come_and_go():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = len(parallel.wrappers())
        wrapper = DistributedDataParallel(nn.Linear(1, 1))
        assert wrapper in parallel.wrappers()
        assert len(list(parallel.parameters_of(wrapper))) == 2
        assert parallel.obstacle(wrapper) is None
        census = parallel._census
        parallel.wrappers()
        assert parallel._census is census  # the collector wasn't asked again
        del wrapper
        assert len(parallel.wrappers()) == before
    finally:
        dist.destroy_process_group()
