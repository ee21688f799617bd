"""Retrying the operation that failed. The oracle is the same code with plenty of memory, compared bit for bit."""

import functools
import gc
import logging

import pytest
import torch
from torch import nn

import safetrain
from safetrain import oom_guard
from tests.memory.habits import DEVICES, Model, assert_identical, memory_of

every_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _no_garbage():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@functools.cache
def with_plenty(device, penalty=False):
    model = Model(device, penalty=penalty)
    with memory_of(device) as memory:
        model.train()
    return memory.peak, model.state()


@every_device
@pytest.mark.parametrize(("share", "penalty"), [(0.8, False), (0.15, False), (0.8, True), (0.36, True)])
def test_an_unedited_loop_ends_as_with_plenty_of_memory(device, share, penalty, caplog):
    peak, expected = with_plenty(device, penalty)
    model = Model(device, penalty=penalty)
    with memory_of(device, share * peak), oom_guard():
        model.train()
    assert_identical(model.state(), expected)
    assert "habits.py" in caplog.messages[0] and len(caplog.messages) < 3


@every_device
@pytest.mark.parametrize("share", [0.8, 0.15])
def test_so_does_a_decorated_method_which_then_plans_ahead(device, share):
    peak, _ = with_plenty(device)
    expected, model = Model(device).train(7).state(), Model(device)
    step, failures = oom_guard()(model.optimize_parameters), []
    with memory_of(device, share * peak) as memory:
        model.train(7, step=lambda: (step(), failures.append(memory.failures)))
    assert_identical(model.state(), expected)
    assert failures[-1] == failures[-2], f"the plan hasn't settled: {failures}"
    if share == 0.8:  # a step that is a little too large recomputes a little
        assert step.plan.recompute_bytes + (step.plan.offload_bytes or 0) < 0.4 * peak
    else:
        assert step.plan.offload


@every_device
def test_it_moves_no_more_than_it_takes_and_then_stops_failing(device):
    peak, _ = with_plenty(device)
    model, failures = Model(device), []
    with memory_of(device, 0.8 * peak) as memory, oom_guard():
        model.train(5, step=lambda: (model.optimize_parameters(), failures.append(memory.failures)))
    assert memory.peak > 0.77 * peak and failures[-1] == failures[-3]


@every_device
@pytest.mark.parametrize("penalty", [False, True])
def test_refusing_any_one_allocation_changes_nothing(device, penalty, stride):
    def run(fail_at):
        model = Model(device, depths=(1, 1), width=4, penalty=penalty)
        with memory_of(device, fail_at=fail_at) as memory, oom_guard():
            model.train(1, side=8)
        return memory.count, memory.failures, model.state()

    count, _, expected = run(0)
    for index in range(1, count + 1, stride(17 if penalty else 7)):
        _, failures, found = run(index)
        assert failures == 1
        assert_identical(found, expected)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, own: torch.randn(x.shape, generator=own) * x,
        lambda x, own: torch.multinomial(x.softmax(1), 2, generator=own),
        lambda x, own: nn.functional.rrelu(x, training=True),
        lambda x, own: nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
        lambda x, own: nn.functional.instance_norm(x[None], own.mean, own.var) + own.mean[:, None],
    ],
)
def test_a_failed_try_leaves_generators_and_statistics_as_they_were(draw):
    class Own(torch.Generator):
        pass

    def run(fail_at):
        torch.manual_seed(0)
        x, own = torch.randn(8, 8, requires_grad=True), Own().manual_seed(1)
        own.mean, own.var = torch.zeros(8), torch.ones(8)
        with memory_of("cpu", fail_at=fail_at) as memory, oom_guard():
            result = draw(x, own)
        return memory.count, (result, own.get_state(), torch.get_rng_state(), own.mean, own.var)

    count, expected = run(0)
    for index in range(1, count + 1):
        assert_identical(run(index)[1], expected)


@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}])
@pytest.mark.parametrize("what", ["weight", "activation"])
@pytest.mark.parametrize("budget", [None, 6 * 2**14])
def test_a_stale_graph_is_still_refused(what, options, budget):
    network = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.Tanh())))
    optimizer, x = torch.optim.SGD(network.parameters(), 0.1, **options), torch.ones(512, 8)
    network(x).sum().backward()
    with memory_of("cpu", budget), oom_guard():
        hidden = network[:2](x)
        if what == "activation":
            hidden.mul_(2)
        hidden = hidden + 1
        loss = network[2:](hidden).sum()
        if what == "weight":
            optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@every_device
def test_views_of_one_storage_move_together_and_come_back_as_they_were(device):
    def run(budget):
        torch.manual_seed(0)
        x = torch.randn(64, 64, device=device, requires_grad=True)
        with memory_of(device, budget) as memory, oom_guard():
            y = x
            for _ in range(12):
                y = y.tanh()
                y = y.T[1:].sin().sum(0) * y.view(torch.float32)[:, 3:4] + y.view(-1).cos().view(64, 64)
            loss = y.sum()
            del y
            first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
        return memory.peak, (first, second)

    peak, expected = run(None)
    assert_identical(run(0.5 * peak)[1], expected)


@every_device
def test_one_large_image_leaves_the_others_unmoved(device):
    model = Model(device)
    step = oom_guard()(model.optimize_parameters)
    with memory_of(device, 0.2 * with_plenty(device)[0]):
        model.train(1, step=step)
        assert step.plan.offload
        model.pool.images.clear()
        model.train(3, side=8, step=step)
    assert step.plan.describe() == "as written"


@every_device
def test_the_error_says_what_holds_the_memory(device):
    model = Model(device)
    with (
        pytest.raises(safetrain.OutOfMemoryError) as caught,
        memory_of(device, 0.1 * with_plenty(device)[0]),
        oom_guard(rungs=[]),
    ):
        model.train()
    assert model.runs == 1
    for part in ("habits.py", "weights: ", "saved activations: ", "(model.G.", "min_batch=1"):
        assert part in str(caught.value)
    assert "leak" not in str(caught.value)


def test_without_the_offload_rung_nothing_goes_to_the_disk(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    peak, expected = with_plenty("cpu")
    model = Model("cpu")
    with pytest.raises(safetrain.OutOfMemoryError, match="leaves out 'offload'"):  # noqa: SIM117
        with memory_of("cpu", 0.5 * peak), oom_guard(rungs=[]):
            model.train()
    model = Model("cpu")
    with memory_of("cpu", 0.6 * peak), oom_guard(rungs=["recompute"]):
        model.train()
    assert_identical(model.state(), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"rungs": ["split"]},
        {"state": [torch.Generator()]},
        {"batch_dim": 1},
        {"min_batch": 2},
        {"reduction": "sum"},
        {"min_resolution": 64},
    ],
)
def test_options_that_need_a_function_are_refused(options):
    with pytest.raises(safetrain.UsageError, match="never runs your code twice"), oom_guard(**options):
        pytest.fail("the block ran")


def test_other_errors_pass_through_once(caplog):
    with (
        pytest.raises(RuntimeError, match="must match the size") as caught,
        caplog.at_level(logging.INFO),
        oom_guard(),
    ):
        torch.ones(2) + torch.ones(3)
    assert type(caught.value) is RuntimeError and not caplog.messages
