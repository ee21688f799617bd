"""On a GPU, backward runs on autograd's device thread, which has its own stack and numbers its own nodes."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import gan_step
from safetrain._threads import Inherited
from safetrain._torch import nodes
from tests.gpu.tools import CUDA
from tests.guards.support import footprint
from tests.memory.games import Tape, oom
from tests.step.tools import after_step, assert_weights, sgd, weights

pytestmark = pytest.mark.gpu


def on_device_thread(action):
    results, leaf = [], torch.ones((), device=CUDA, requires_grad=True)
    leaf.register_hook(lambda _: results.append(action()))
    leaf.neg().backward()
    return results[0]


def test_backward_is_on_another_thread_which_inherits_our_state():
    value = Inherited("unset")
    assert on_device_thread(threading.get_ident) != threading.get_ident()
    with value.holding("outer"), value.holding("inner"):
        assert on_device_thread(value.get) == "inner"
    assert on_device_thread(value.get) == value.get() == "unset"


def test_two_callers_share_the_device_thread_and_not_their_state():
    value = Inherited(None)

    def ask(number):
        with value.holding(number) if number else nullcontext():
            return {on_device_thread(value.get) for _ in range(200)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, [None, 1, 2])) == [{None}, {1}, {2}]


def put_ahead(thread):
    """Make nodes until that thread's numbers are far beyond the other's."""

    def count_up(goal):
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            while nodes.now() < goal:
                leaf.neg()

    goal = max(nodes.now(), on_device_thread(nodes.now)) + 1000
    count_up(goal) if thread == "caller" else on_device_thread(lambda: count_up(goal))


def critic():
    layers = nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(CUDA)


def autocast(D, x):
    with torch.autocast("cuda", torch.bfloat16):
        return D(x).float()


def hooked(D, x):
    with save_on_cpu():
        return D(x)


def data_parallel(D, x):
    with torch.autocast("cuda", torch.bfloat16):
        return nn.parallel.data_parallel(D, x, [0, torch.cuda.device_count() - 1]).float()


class Reentrant(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


# Each of these hides a stale graph from torch's own check.
PASSES = {
    "autocast": autocast,
    "hooked": hooked,
    "checkpoint": lambda D, x: checkpoint(D, x, use_reentrant=False),
    "data_parallel": data_parallel,
    "reentrant": lambda D, x: checkpoint(lambda x, D=D: D(x), x, use_reentrant=True),
    "reentrant_in_data_parallel": lambda D, x: data_parallel(Reentrant(*D), x),
}
CASES = [(name, False) for name in PASSES] + [(name, True) for name in PASSES if "reentrant" not in name]


def critic_loss(name, D, penalised):
    x = torch.linspace(-1, 1, 32, device=CUDA).view(8, 4).requires_grad_()
    score = PASSES[name](D, x)
    if not penalised:
        return score.square().mean()
    with save_on_cpu() if name == "hooked" else nullcontext():
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return score.square().mean() + slope.square().mean()


@pytest.mark.parametrize("ahead", ["caller", "device"])
@pytest.mark.parametrize(("name", "penalised"), CASES)
def test_a_stale_graph_is_refused(name, penalised, ahead):
    D = critic()
    optimizer = sgd(D)
    put_ahead(ahead)
    stale = critic_loss(name, D, penalised)
    gan_step(D=(critic_loss(name, D, penalised), optimizer))
    before = weights(D)
    with pytest.raises(safetrain.StaleGraphError, match="the weights of 'D' were stepped"):
        gan_step(D=(stale, optimizer))
    assert_weights(before, D)


@pytest.mark.parametrize("ahead", ["caller", "device"])
@pytest.mark.parametrize(("name", "penalised"), CASES)
def test_a_fresh_graph_is_not(name, penalised, ahead):
    D = critic()
    twin, optimizer = copy.deepcopy(D), sgd(D)
    put_ahead(ahead)
    for _ in range(3):
        critic_loss(name, twin, penalised).backward()
        sgd(twin).step()
        twin.zero_grad()
        gan_step(D=(critic_loss(name, D, penalised), optimizer))
    assert_weights(weights(twin), D, rtol=1e-4, atol=1e-5)


def test_a_stale_rival_inside_a_reentrant_checkpoint():
    G, D = nn.Linear(4, 4).to(CUDA), critic()
    fake = G(torch.randn(8, 4, device=CUDA))
    loss, before = PASSES["reentrant"](D, fake).mean(), weights(G)
    gan_step(D=(D(fake.detach()).mean(), opt_d := sgd(D)))
    with pytest.raises(safetrain.StaleGraphError):
        gan_step(G=(loss, sgd(G)))
    assert_weights(before, G)
    fake = G(torch.randn(8, 4, device=CUDA))
    expected = after_step(D(fake).mean(), G)
    gan_step(D=(None, opt_d), G=(PASSES["reentrant"](D, fake).mean(), sgd(G)))
    assert_weights(expected, G, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"min_batch": 1}])
def test_an_optimizer_that_steps_in_backward_never_steps_twice(options):
    network = critic()
    optimizers = {p: torch.optim.Adam([p]) for p in network.parameters()}

    def step_at_once(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def fail(_):
        raise oom()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step_at_once)

    @safetrain.oom_guard(network, **options)
    def step(x):
        hidden = network[:4](x)
        hidden.register_hook(fail)
        network[4](hidden).mean().backward()

    with pytest.raises(safetrain.OutOfMemoryError, match="It had applied 2 calls"):
        step(torch.randn(8, 4, device=CUDA))
    assert [int(o.state[p].get("step", 0)) for p, o in optimizers.items()] == [0, 0, 0, 0, 1, 1]


def test_a_failed_backward_pass_is_let_go_before_the_retry():
    """The error reaches the caller while the device thread still holds the graph's other branches."""
    layer, kept, alive = nn.Linear(4, 4).to(CUDA), Tape(), Tape()

    def fail(_):
        raise oom()

    @safetrain.oom_guard(layer, rungs=["split"])
    def step(x):
        alive.append(sum(storage() is not None for storage in kept))
        branches = [layer(x).tanh() for _ in range(300)]
        for branch in branches:
            kept.append(weakref.ref(branch.untyped_storage()))
        if len(alive) == 1:
            branches[-1].register_hook(fail)
        torch.stack(branches).mean().backward()

    step(torch.randn(8, 4, device=CUDA))
    assert alive[:2] == [0, 0]


def test_a_finding_in_a_checkpoint_s_second_run_points_at_the_user_s_line():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(CUDA).eval()
    x = torch.randn(8, 4, device=CUDA, requires_grad=True)
    with (
        safetrain.mode_guard(model),
        pytest.raises(safetrain.ModeError, match=r"at .*test_device_thread.py:\d+"),
    ):
        checkpoint(model, x, use_reentrant=True).sum().backward()
        sgd(model).step()


def test_a_checkpoint_s_second_run_leaves_nothing_on_the_device_thread():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).to(CUDA)
    before, watched = footprint(model), weakref.ref(model)
    with safetrain.mode_guard(model, frozen=model[1]):
        checkpoint(model, torch.randn(8, 4, device=CUDA), use_reentrant=False).sum().backward()
    gc.collect()
    assert footprint(model) == before
    del model
    gc.collect()
    assert watched() is None


def test_a_checkpoint_s_second_run_is_not_a_step_of_a_guard():
    table, guard = nn.Embedding(4, 4).to(CUDA), safetrain.range_guard(first=2)
    look_up = guard(lambda labels: table(labels).sin())
    checkpoint(look_up, torch.tensor([1], device=CUDA), use_reentrant=False).sum().backward()
    with pytest.raises(safetrain.RangeError):
        look_up(torch.tensor([4], device=CUDA))
