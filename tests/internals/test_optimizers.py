"""torch's wrapper around `step` is skipped only when nobody could tell."""

import pytest
import torch
from torch.optim import optimizer as base

from safetrain._internals import optimizers


def ready():
    parameter = torch.zeros(2, requires_grad=True)
    parameter.grad = torch.ones(2)
    return torch.optim.SGD([parameter], 1.0), parameter


def test_the_wrapper_does_nothing_but_label_and_run_hooks():
    labels = {
        "__class__",
        "__name__",
        "torch",
        "autograd",
        "profiler",
        "record_function",
        "_optimizer_step_code",
    }
    hooks = {name for name in optimizers._WRAPPER.co_names if name.endswith("_hooks")}
    plumbing = {"cast", "Optimizer", "chain", "values", "isinstance", "tuple", "len", "RuntimeError"}
    assert set(optimizers._WRAPPER.co_names) <= labels | hooks | plumbing
    assert len(hooks) == 4


def test_an_idle_wrapper_is_skipped(monkeypatch):
    optimizer, parameter = ready()
    monkeypatch.setattr(torch.autograd.profiler, "record_function", None)
    optimizers.step(optimizer)
    assert parameter.tolist() == [-1, -1]


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: base.register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: base.register_optimizer_step_post_hook(hook),
    ],
)
def test_hooks_run(register):
    optimizer, parameter = ready()
    seen = []
    with register(optimizer, lambda *args: seen.append(args[0])):
        optimizers.step(optimizer)
    assert seen == [optimizer]
    assert parameter.tolist() == [-1, -1]


def test_a_profiler_sees_the_step():
    optimizer, _ = ready()
    with torch.autograd.profiler.profile() as profile:
        optimizers.step(optimizer)
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.function_events}


@pytest.mark.filterwarnings("error")
def test_a_scheduler_knows_that_the_optimizer_stepped():
    optimizer, _ = ready()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizers.step(optimizer)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


def test_a_step_borrowed_from_another_optimizer_steps_that_one():
    (outer, untouched), (inner, parameter) = ready(), ready()
    outer.step = inner.step
    optimizers.step(outer)
    assert (untouched.tolist(), parameter.tolist()) == ([0, 0], [-1, -1])
