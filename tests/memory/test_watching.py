"""Watching breaks nothing that works without it, and the decorator watches only when that is worth its cost."""

import copy
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import oom_guard
from safetrain._torch import modes
from tests.memory.games import Tape, oom
from tests.memory.habits import assert_identical, memory_of, squeeze
from tests.step.tools import sgd


def is_watched():
    return modes.current_mode() is not None


def stack(depth=8):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(16, 16), nn.Tanh())))


def users_hooks(block, x):
    calls = []
    with saved_tensors_hooks(lambda t: calls.append(1) or t.detach().half(), lambda t: t.float()):
        x = block(x)
    assert calls
    return x


def per_sample_gradients(block, x):
    def loss(weights, row):
        return torch.func.functional_call(block, weights, row).sum()

    weights = dict(block.named_parameters())
    return x + torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x[:2])["0.bias"].sum(0)


def cond(block, x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (block(x),))


USES = {
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "hooks": users_hooks,
    "grad": per_sample_gradients,
    "jacrev": lambda block, x: x + torch.func.jacrev(block)(x[0]).sum(0),
    "jvp": lambda block, x: torch.func.jvp(block, (x,), (x,))[1],
    "cond": cond,
    "compile": lambda block, x: torch.compile(block, backend="aot_eager", fullgraph=True)(x),
    "compiled checkpoint": lambda b, x: checkpoint(
        torch.compile(b, backend="aot_eager"), x, use_reentrant=False
    ),
    "compiled grad": lambda b, x: (
        x + torch.compile(torch.func.grad(lambda x: x.sin().sum()), backend="eager")(x)
    ),
    "inference": lambda block, x: x + torch.inference_mode()(block)(x.detach()).clone(),
    "sparse": lambda block, x: torch.sparse.mm(torch.eye(len(x)).to_sparse(), block(x)),
    "numpy": lambda block, x: x * torch.from_numpy(block(x).detach().numpy() + 1),
    "complex": lambda block, x: torch.fft.ifft(torch.fft.fft(block(x)).conj().exp()).real,
    "script": lambda block, x: torch.jit.trace(block, x.detach(), check_trace=False)(x),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("rungs", [None, ["recompute"]])
def test_it_works_while_activations_move(name, rungs):
    def run(guard):
        torch.manual_seed(0)
        before, block, after, x = stack(4), stack(1), stack(4), torch.randn(128, 16)
        with guard:
            hidden = before(x)
            storage = weakref.ref(hidden.untyped_storage())
            loss = after(USES[name](block, before(hidden))).square().mean()
            del hidden
            squeeze()
            has_gone = storage() is None
            loss.backward()
        return has_gone, [p.grad for network in (before, block, after) for p in network.parameters()]

    torch.compiler.reset()
    has_gone, found = run(oom_guard(rungs=rungs))
    assert has_gone
    assert_identical(found, run(torch.enable_grad())[1])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiled_code_is_compiled_once_and_stays_so(first, fullgraph):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(is_watched()) or graph(*args)

    torch.compiler.reset()
    model = torch.compile(stack(2), backend=backend, fullgraph=fullgraph)
    for watched in first, not first, first:
        with oom_guard() if watched else torch.enable_grad():
            model(torch.ones(2, 16)).mean().backward()
            assert is_watched() == watched
    assert (len(graphs), runs) == (1, [first, not first, first])


def test_watching_goes_on_after_compiled_code_breaks_its_graph_or_raises():
    def function(x, fail):
        x = x.sin()
        torch._dynamo.graph_break()
        inner(x)
        if fail:
            raise KeyError
        return x.tolist()

    torch.compiler.reset()
    compiled, inner = (torch.compile(each, backend="eager") for each in (function, lambda x: x.cos()))
    with oom_guard():
        assert compiled(torch.zeros(1), False) == [0] and is_watched()
        with pytest.raises(KeyError):
            compiled(torch.zeros(1), True)
        assert is_watched()


def test_a_guard_inside_compiled_code_runs_its_function():
    network = stack(1)
    step = oom_guard(network)(lambda x: network(x))
    torch.compiler.reset()
    x = torch.ones(2, 16)
    assert_identical(torch.compile(lambda x: step(x) + 1, backend="eager")(x), network(x) + 1)


def test_a_shared_pass_through_compiled_code_that_reuses_its_buffers():
    G, D, x = stack(1), nn.Sequential(stack(1), nn.LayerNorm(16), stack(1)), torch.randn(64, 16)
    torch.compiler.reset()
    compiled = torch.compile(D, backend="aot_eager")
    compiled(G(x)).sum().backward()
    expected = G[0].weight - torch.autograd.grad(D(G(x)).cos().mean(), G[0].weight)[0]
    with oom_guard():
        score = compiled(G(x))
        safetrain.gan_step(D=(score.sin().mean(), sgd(D)), G=(score.cos().mean(), sgd(G)))
    torch.testing.assert_close(G[0].weight, expected)


def test_hooks_around_the_guard_keep_their_tensors():
    packed = []
    with saved_tensors_hooks(lambda t: packed.append(1) or t.detach(), lambda t: t), oom_guard():
        torch.ones(4096, requires_grad=True).exp()
    assert packed


class Asks(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.full((2**18,), is_watched())


def test_loader_workers_and_other_threads_are_not_watched():
    seen = []
    with oom_guard(memory_limit="1MiB"):
        assert not any(batch.any() for batch in torch.utils.data.DataLoader(Asks(), num_workers=1))
        (thread := threading.Thread(target=lambda: seen.append(is_watched()))).start()
        thread.join()
    assert seen == [False]


def test_nothing_is_left_behind():
    def footprint():
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

        return (
            torch._dynamo.eval_frame._maybe_set_eval_frame,
            getattr(torch._dynamo.eval_frame, "set_eval_frame", None),
            torch.autograd.graph.disable_saved_tensors_hooks,
            torch.autograd._engine_run_backward,
            dict(vars(saved_tensors_hooks)),
            dict(vars(torch.autograd.function.BackwardCFunction)),
            torch.UntypedStorage.resize_,
            dict(vars(torch.Tensor)),
            torch._C._autograd._saved_tensors_hooks_disable,
            torch._C._only_lift_cpu_tensors(),
            torch._C._len_torch_dispatch_stack(),
            len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks),
            torch.func.grad(torch.sin)(torch.zeros(())),
        )

    before, guard = footprint(), oom_guard()
    with pytest.raises(KeyboardInterrupt), guard, guard:
        raise KeyboardInterrupt
    assert footprint() == before


def test_the_decorator_watches_the_first_calls_larger_batches_and_those_after_a_failure():
    watched, failures = Tape(), Tape()

    @oom_guard(nn.Linear(1, 1))
    def step(x):
        watched.append(is_watched())
        if failures:
            raise failures.pop()

    def calls(*sizes):
        watched.clear()
        for size in sizes:
            step(torch.zeros(size))
        return watched

    assert calls(4, 4, 4, 4, 2, 5, 5) == [True, True, True, False, False, True, False]
    failures.append(oom())
    with pytest.raises(safetrain.OutOfMemoryError, match="wasn't watched"):
        calls(4)
    assert watched == [False]
    assert all(calls(*[4] * 30))


def test_a_guarded_function_inside_a_guarded_block_can_move_the_block_s_activations():
    outer, inner, x = stack(12), stack(1), torch.ones(128, 16)
    twin = copy.deepcopy(outer)
    twin(x).sum().backward()
    with memory_of("cpu", 16 * 2**13) as memory, oom_guard():
        loss = outer(x).sum()
        oom_guard(inner, rungs=["offload"])(lambda x: [x + n for n in range(8)])(x)
        loss.backward()
    assert memory.failures
    assert_identical(outer[0].weight.grad, twin[0].weight.grad)


@pytest.mark.sweep
def test_what_inductor_saved_is_moved_and_comes_back():
    torch.compiler.reset()
    network, x = torch.compile(stack(12)), torch.randn(512, 16)
    expected = torch.autograd.grad(network(x).square().mean(), list(network.parameters()))
    with oom_guard():
        loss = network(x).square().mean()
        squeeze()
        assert_identical(torch.autograd.grad(loss, list(network.parameters())), expected)
