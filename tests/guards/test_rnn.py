"""The founding case: an RNN runs in eval mode, train mode is restored, and then comes backward."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from safetrain import mode_guard
from tests.guards.support import REFUSAL, LikeCudnn, assert_same, footprint

KINDS = {
    "RNN": nn.RNN,
    "ReLU RNN": partial(nn.RNN, nonlinearity="relu"),
    "GRU": nn.GRU,
    "LSTM": nn.LSTM,
    "two-way LSTM without bias": partial(nn.LSTM, bidirectional=True, bias=False, batch_first=True),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
packed_or_not = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


def sample_and_differentiate(rnn, x, packed):
    rnn.eval()
    output, _ = rnn(pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False) if packed else x)
    rnn.train()
    output = output.data if packed else output
    inputs = [x, *(p for p in rnn.parameters() if p.requires_grad)]
    return output, torch.autograd.grad(output.square().sum(), inputs), torch.get_rng_state()


@every_kind
@packed_or_not
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "passed through"])
def test_eval_mode_rnn_is_differentiable_with_the_same_numbers(kind, packed, frozen):
    rnn = KINDS[kind](4, 5, num_layers=2, dropout=0.5).requires_grad_(not frozen)
    x = torch.randn(3, 3, 4, requires_grad=True)
    expected = sample_and_differentiate(rnn, x, packed)
    with LikeCudnn():
        with pytest.raises(RuntimeError, match=REFUSAL):
            sample_and_differentiate(rnn, x, packed)
        with mode_guard(rnn):
            assert_same(sample_and_differentiate(rnn, x, packed), expected)
    assert rnn.dropout == 0.5


def test_train_mode_keeps_its_dropout():
    rnn, x = nn.GRU(4, 5, num_layers=2, dropout=0.5), torch.randn(3, 3, 4)
    outputs = []
    for context in nullcontext(), mode_guard(rnn):
        torch.manual_seed(1)
        with context:
            outputs.append(rnn(x)[0])
    assert_same(*outputs)
    assert not torch.equal(outputs[0], rnn.eval()(x)[0])


def test_a_subclass_still_sees_eval_mode():
    class Noisy(nn.GRU):
        def forward(self, x):
            return super().forward(nn.functional.dropout(x, 0.5, self.training))

    rnn, x = Noisy(4, 5).eval(), torch.randn(3, 3, 4)
    expected = rnn(x)[0]
    with LikeCudnn(), mode_guard(rnn):
        output = rnn(x)[0]
        output.sum().backward()
    assert_same(output, expected)


def test_a_frozen_rnn_is_cured_too():
    rnn = nn.LSTM(4, 5)
    with LikeCudnn(), mode_guard(rnn, frozen=rnn):
        rnn.train()(torch.randn(3, 3, 4))[0].sum().backward()
    assert rnn.weight_hh_l0.grad.any()


@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward after"])
def test_recomputation_calls_the_kernel_as_the_forward_pass_did(monkeypatch, inside):
    rnn, seen = nn.GRU(4, 5, num_layers=2, dropout=0.5).eval(), []

    def gru(*args):  # The spy must sit below the guard, and in backward too.
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        try:
            with Spy():
                return modes[0].__torch_function__(torch.gru, (), args) if modes else torch.gru(*args)
        finally:
            for mode in modes:
                torch._C._push_on_torch_function_stack(mode)

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(args[5:7])
            return func(*args)

    monkeypatch.setattr(torch._VF, "gru", gru, raising=False)
    before = footprint(rnn)
    with mode_guard(rnn):
        loss = checkpoint(lambda x: rnn(x)[0].square().sum(), torch.randn(3, 3, 4), use_reentrant=False)
        if inside:
            loss.backward()
    if not inside:
        rnn(torch.randn(3, 3, 4))
        assert seen.pop() == (0.5, False)  # Outside the guard, a new call is left alone.
        loss.backward()
    assert seen == [(0.0, True)] * 2
    del loss
    gc.collect()
    assert footprint(rnn) == before


@pytest.mark.gpu(real="cuDNN")
@every_kind
@packed_or_not
def test_cudnn_really_refuses_and_the_guard_cures_it(kind, packed):
    rnn = KINDS[kind](4, 5, num_layers=2, dropout=0.5).double()
    x = torch.randn(3, 3, 4, dtype=torch.float64, requires_grad=True)
    expected = sample_and_differentiate(rnn, x, packed)[:2]
    rnn, x = rnn.cuda(), x.detach().cuda().requires_grad_()
    with pytest.raises(RuntimeError, match="can only be called in training mode"):
        sample_and_differentiate(rnn, x, packed)
    with mode_guard(rnn):
        torch.testing.assert_close(sample_and_differentiate(rnn, x, packed)[:2], expected, check_device=False)
