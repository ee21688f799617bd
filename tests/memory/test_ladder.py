"""Going down the ladder and back up, saved state, and the final error."""

import copy
import io
import logging
import pickle
import random

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import safetrain
from safetrain import oom_guard
from tests.memory.games import Pair, Tape, batch, fits, limit_layer, oom


def probe(**options):
    """A guarded function that fits `room[0]` samples, and the sizes that it was called with."""
    room, calls = [1000], Tape()

    @oom_guard(nn.Linear(1, 1), **options)
    def step(x):
        calls.append(len(x))
        fits(room[0], x)
        return x

    return step, room, calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rungs": ["shrink"]}, "rungs must"),
        ({"rungs": ["split", "split"]}, "each once"),
        ({"rungs": ["resolution"]}, "needs a floor"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"state": [object()]}, "state_dict"),
        ({"batch_dim": None}, "batch_dim must"),
        ({"batch_dim": {"y": 0}}, "names 'y'"),
        ({"min_batch": 0}, "min_batch"),
        ({"batch_multiple": 1.5}, "batch_multiple"),
        ({"reduction": "none"}, "reduction"),
        ({"min_resolution": (1, 2, 3)}, "min_resolution"),
        ({"multiple_of": True}, "multiple_of"),
        ({"shrink": "pad"}, "shrink"),
    ],
)
def test_bad_arguments_fail_when_the_guard_is_made(options, message):
    with pytest.raises(safetrain.UsageError, match=message):
        probe(**options)


def test_forgotten_parentheses_and_generators():
    with pytest.raises(safetrain.UsageError, match=r"@oom_guard\(G, D\)"):
        oom_guard(lambda x: x)
    with pytest.raises(safetrain.UsageError, match="generator"):
        oom_guard()(lambda x: (yield x))


def test_from_128_to_a_fit_of_15(caplog):
    step, room, calls = probe(min_batch=1)
    room[0] = 15
    with pytest.warns(safetrain.SplitWarning, match="Nothing was seen to mix") as caught, caplog.at_level(logging.WARNING):
        step(torch.zeros(128))
        step(torch.zeros(128))
    assert [(warning.filename) for warning in caught] == [__file__]
    assert calls == [128, 64, 32, 19] + ([12] * 7 + [11] * 4) * 2
    assert step.plan.describe() == "12 samples at a time"
    assert "Tried to allocate 2.00 GiB" in caplog.messages[0]
    assert "11 pieces to fit in memory: x is cut along dimension 0" in str(caught[0].message)


def test_it_climbs_back_after_a_spike():
    step, room, _ = probe(rungs=["recompute", "split"])
    room[0] = 4
    step(torch.zeros(8))
    room[0], plans = 8, []
    for _ in range(210):
        step(torch.zeros(8))
        plans.append(step.plan.micro_batch)
    assert plans[98] == 4 and plans[99] is plans[-1] is None


def test_failed_climbs_get_rarer_and_close_in_on_the_fit():
    step, room, calls = probe(rungs=["split"])
    room[0] = 7
    step(torch.zeros(16))
    failures = []
    for index in range(1, 1300):
        calls.clear()
        step(torch.zeros(16))
        failures += [index for size in calls if size > 7]
    assert failures[0] == 100
    assert len(failures) <= 4
    assert step.plan.micro_batch in (6, 7)


def test_pieces_are_even_and_keep_groups_whole():
    step, room, calls = probe(rungs=["split"], batch_multiple=4, min_batch=5)
    room[0] = 12
    step(torch.zeros(36))
    assert calls[-3:] == [12, 12, 12]
    room[0] = 7
    with pytest.raises(safetrain.OutOfMemoryError):
        step(torch.zeros(36))
    assert min(calls) >= 8


def test_pieces_cover_any_batch_within_the_limits():
    rng = random.Random(0)
    for _ in range(150):
        count, group, least = rng.randint(1, 40), rng.choice([1, 1, 2, 4]), rng.choice([1, 1, 2, 5])
        step, room, calls = probe(rungs=["split"], batch_multiple=group, min_batch=least)
        room[0] = rng.randint(1, count)
        # The smallest that a piece can be, with the most that one may have to take on top.
        floor = -(-least // group) * group
        try:
            assert step(torch.arange(count)).tolist() == list(range(count))
        except safetrain.OutOfMemoryError:
            assert room[0] < 2 * floor
            assert room[0] < floor or count % floor
        assert all(size >= min(least, count) and size % group in (0, count % group) for size in calls)


def test_the_final_error():
    pair = Pair(coupled=True)
    limit_layer(pair.D[3], 0)
    before = copy.deepcopy((pair.G.state_dict(), pair.D.state_dict()))
    step = oom_guard(pair.G, pair.D, rungs=["recompute", "split"], min_batch=2)(pair.alternating)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        step(*batch())
    assert isinstance(caught.value, safetrain.SafeTrainError)
    assert (step.plan.micro_batch, step.plan.recompute) == (None, False)
    for part in (
        "games.py",
        "as written; 4 samples at a time",
        "2 samples at a time",
        "weights: ",
    ):
        assert part in str(caught.value)
    torch.testing.assert_close((pair.G.state_dict(), pair.D.state_dict()), before)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: device-side assert triggered"),
        ValueError("out of memory"),
        KeyboardInterrupt(),
    ],
)
def test_nothing_else_is_retried(error):
    network, calls, hooks = nn.BatchNorm1d(3), [], list(_global_optimizer_pre_hooks.values())

    @oom_guard(network, rungs=["split"])
    def step(x):
        calls.append(network(x))
        raise error

    with pytest.raises(type(error)):
        step(torch.randn(4, 3))
    assert len(calls) == 1
    assert network.num_batches_tracked == 0
    assert list(_global_optimizer_pre_hooks.values()) == hooks


def test_a_real_refusal_by_the_allocator():
    @oom_guard(rungs=["split"])
    def step(x):
        return x + torch.empty(2**60 if len(x) > 2 else 1, dtype=torch.uint8).numel()

    assert step(torch.zeros(4)).tolist() == [1] * 4


def test_state_survives_a_checkpoint():
    step, room, _ = probe(rungs=["recompute", "split"])
    room[0] = 2
    step(torch.zeros(8))
    torch.save(step.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    again, _, calls = probe(rungs=["recompute", "split"])
    again.load_state_dict(state)
    again(torch.zeros(8))
    assert (again.plan, calls) == (step.plan, [2] * 4)

    stricter, _, _ = probe(rungs=["recompute"])
    stricter.load_state_dict(state)
    assert (stricter.plan.micro_batch, stricter.plan.recompute) == (None, False)


FORMAT_1 = {
    "format": 1,
    "plans": [
        {"micro_batch": None, "recompute": False, "offload": False, "resolution": None},
        {"micro_batch": 2, "recompute": True, "offload": False, "resolution": (48, 64)},
    ],
    "clean": 7,
    "pause": 200,
    "climbed": False,
    "too_large": 4,
    "windows": 31,
    "dropped": 3,
}


def test_format_1_opens_whole():
    step, _, _ = probe(min_batch=1, min_resolution=32)
    step.load_state_dict(FORMAT_1)
    plans = [
        {**plan, "recompute_bytes": None, "offload_bytes": None, "tile": None} for plan in FORMAT_1["plans"]
    ]
    assert step.state_dict() == {**FORMAT_1, "format": 2, "plans": plans, "size": 0, "other_sizes": [], "dropped": 0}


@pytest.mark.parametrize(
    "state",
    [
        None,
        {},
        {**FORMAT_1, "format": 2},
        {**FORMAT_1, "format": 3},
        {**FORMAT_1, "pause": 0},
        {**FORMAT_1, "clean": -1},
        {**FORMAT_1, "plans": [{"recompute": True, "recompute_bytes": -5}]},
        {**FORMAT_1, "plans": [{"micro_batch": 0}]},
        {**FORMAT_1, "windows": "x"},
    ],
)
def test_foreign_state_is_refused_and_changes_nothing(state):
    step, _, _ = probe(min_resolution=32)
    before = step.state_dict()
    with pytest.raises(safetrain.UsageError):
        step.load_state_dict(state)
    assert step.state_dict() == before


class Model(nn.Module):
    def __init__(self, room):
        super().__init__()
        self.room, self.norm = room, nn.BatchNorm1d(3)

    @oom_guard(rungs=["split"])
    def step(self, x):
        """Documented."""
        y = self.norm(x)
        fits(self.room, x)
        return y

    @torch.no_grad()
    @oom_guard(rungs=["split"])
    def sample(self, x):
        fits(self.room, x)
        return x


def test_a_method_has_a_plan_for_each_instance():
    small, large, x = Model(2), Model(8), torch.randn(8, 3)
    small.step(x)
    Model.step(large, x=x)
    assert (small.step.plan.micro_batch, large.step.plan.micro_batch) == (2, None)
    assert (small.norm.num_batches_tracked, large.norm.num_batches_tracked) == (4, 1)
    assert torch.equal(small.sample(x), x)
    assert (small.step.__name__, small.step.__doc__) == ("step", "Documented.")
    assert pickle.loads(pickle.dumps(small)).step.plan.micro_batch is None


def test_a_failure_inside_the_optimizer_is_not_retried():
    pair, calls = Pair(coupled=False), []

    def fail(*_):
        calls.append(1)
        raise oom()

    pair.opt_g.register_step_pre_hook(fail)
    with pytest.raises(safetrain.OutOfMemoryError, match="inside an optimizer's step") as caught:
        oom_guard(pair.G, pair.D)(pair.alternating)(*batch())
    assert (len(calls), caught.value.report.stepped) == (1, ("D",))
