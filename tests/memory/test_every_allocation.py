"""A failure at each allocation of a step ends as the undisturbed step does."""

import pytest
import torch

import safetrain
from benchmarks.allocations import Allocations
from tests.memory.games import Pair, batch, seed_all

SCHEDULES = ["simultaneous", "alternating", "two_calls"]


def guarded(schedule, *, coupled, plan):
    pair = Pair(coupled=coupled)
    step = safetrain.oom_guard(pair.G, pair.D, rungs=["recompute", "split"])(getattr(pair, schedule))
    step.load_state_dict({**step.state_dict(), "plans": [plan]})
    seed_all()
    return pair, step


def by_hand(schedule, *, coupled):
    pair = Pair(coupled=coupled)
    seed_all()
    pair.by_hand(schedule, *batch())
    return pair.state()


def fail_in_turn(schedule, expected, *, coupled, plan, stride=1, again=False):
    pair, step = guarded(schedule, coupled=coupled, plan=plan)
    data = batch()
    with Allocations() as undisturbed:
        step(*data)
    expected = expected or pair.state()
    for index in range(1, undisturbed.count + 1, stride):
        pair, step = guarded(schedule, coupled=coupled, plan=plan)
        with Allocations(fail_at={index, index + 40} if again else {index}) as allocations:
            step(*data)
        assert allocations.failures
        torch.testing.assert_close(
            pair.state(), expected, rtol=1e-10, atol=1e-12, msg=lambda m, i=index: f"{i}: {m}"
        )
        assert all(p.grad is None for p in (*pair.G.parameters(), *pair.D.parameters()))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_failure(schedule, stride):
    fail_in_turn(schedule, by_hand(schedule, coupled=True), coupled=True, plan={}, stride=stride(13))


@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_two_failures(schedule, stride):
    fail_in_turn(
        schedule, by_hand(schedule, coupled=True), coupled=True, plan={}, stride=stride(31), again=True
    )


@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_while_recomputing(schedule, stride):
    fail_in_turn(
        schedule, by_hand(schedule, coupled=True), coupled=True, plan={"recompute": True}, stride=stride(41)
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_while_split(schedule, stride):
    fail_in_turn(
        schedule, by_hand(schedule, coupled=False), coupled=False, plan={"micro_batch": 3}, stride=stride(101)
    )


@pytest.mark.parametrize("schedule", SCHEDULES[:2])
def test_while_split_with_coupled_samples(schedule, stride):
    """The numbers differ from the whole batch's, but not from the split batch's without a failure."""
    fail_in_turn(schedule, None, coupled=True, plan={"micro_batch": 4}, stride=stride(83))
