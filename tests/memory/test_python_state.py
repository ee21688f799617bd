"""The Python state that a function reaches is put back before it runs again, or named."""

import collections
import copy
import dataclasses
import gc
import io
import queue
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

import safetrain
from safetrain import gan_step, oom_guard
from safetrain._torch.modes import current_mode
from tests.memory.games import Tape, fits, once, oom
from tests.step.tools import Game, assert_weights, data, descend, mlp, sgd, weights


TOTAL = 0


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Busy:
    instances_stepped = 0

    def __init__(self):
        self.count, self.slotted, self.nested = 0, Slotted(), {"a": [[]]}
        self.recent, self.seen, self.table = collections.deque([0, 1], 2), set(), collections.UserDict()
        self.array, self.tensor, self.norm = np.zeros(2), torch.zeros(2), nn.BatchNorm1d(4).double()
        self.long, self.python, self.numpy = [0] * 20_000, random.Random(0), np.random.default_rng(0)
        self.optimizer = sgd(self.norm)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.5**step)

    def step(self, x, fail):
        global TOTAL
        TOTAL += 1
        Busy.instances_stepped += 1
        self.count += 1
        self.slotted.count += 1
        self.nested["a"][0].append(self.python.random() + self.numpy.random())
        self.recent.append(self.recent[-1] + 1)
        self.seen.add(len(self.seen))
        self.table[len(self.table)] = self.new = not hasattr(self, "new")
        self.array += 1
        self.tensor.add_(1)
        self.long.append(1)
        gan_step(norm=(self.norm(x).sin().mean(), self.optimizer))
        self.scheduler.step()
        fail()

    def state(self):
        tables = self.nested, self.recent, self.seen, self.table, self.array.tolist(), self.tensor.tolist()
        rate, batches = self.optimizer.param_groups[0]["lr"], self.norm.num_batches_tracked.item()
        return self.count, self.slotted, self.new, len(self.long), tables, rate, batches


@pytest.mark.parametrize("call", [0, 5], ids=["watched", "unwatched"])
def test_every_kind_of_state_moves_once(call):
    right, busy, x, fail = Busy(), Busy(), data(), once()
    step = oom_guard()(busy.step)
    for _ in range(6):
        right.step(x, int)
    before = TOTAL, Busy.instances_stepped
    for index in range(6):
        step(x, fail if index == call else int)
    assert busy.state() == right.state()
    assert (TOTAL - before[0], Busy.instances_stepped - before[1]) == (6, 6)


def consuming(kind):
    if kind == "file":
        return io.StringIO("a\n" * 99), lambda source: source.readline()
    if kind == "queue":
        source = queue.Queue()
        for item in range(99):
            source.put(item)
        return source, lambda source: source.get()
    if kind == "list":
        return list(range(99)), lambda source: source.pop()
    sources = {"generator": (i for i in range(99)), "iterator": range(99), "loader": DataLoader(range(99))}
    return iter(sources[kind]), lambda source: next(source)


@pytest.mark.parametrize("uses", [True, False])
@pytest.mark.parametrize("kind", ["generator", "iterator", "loader", "file", "queue", "list"])
def test_what_is_used_up_is_watched_and_named(kind, uses):
    (source, take), fail, watched = consuming(kind), once(), Tape()

    @oom_guard()
    def step(x, fails=False):
        if uses:
            take(source)
        watched.append(current_mode() is not None)
        if fails:
            fail()
        return x.sin()

    for _ in range(5):
        step(x := data())
    assert watched[-1] == uses
    if uses:
        with pytest.warns(safetrain.SplitWarning, match="can't put back `source`"):
            step(x, fails=True)
    else:
        step(x, fails=True)


def test_a_failed_graph_on_self_is_freed_before_the_next_attempt():
    class Model:
        @oom_guard()
        def step(self, x):
            alive.append([each() is not None for each in kept])
            self.fake = network(x)
            kept.append(weakref.ref(self.fake))
            fail()

    network, fail, kept, alive = mlp(), once(), Tape(), Tape()
    Model().step(data())
    assert alive == [[], [False]]


def test_a_call_leaves_no_cycle_that_holds_its_batch():
    game = Game()
    step = oom_guard(rungs=["split"])(
        lambda x: fits(3, x) or (gan_step(G=(game.g_loss(game.G(x)), game.opt_g)) and None)
    )
    step(data())
    gc.disable()
    try:
        for count in [5] * 25 + [3] * 5:
            batch = weakref.ref(x := data(count))
            step(x)
            del x
            assert batch() is None
    finally:
        gc.enable()


def test_a_walk_that_reaches_its_bound_says_so(monkeypatch):
    monkeypatch.setattr("safetrain._memory.reach.MOST_OBJECTS", 50)
    fail, many = once(), [[] for _ in range(100)]
    with pytest.warns(safetrain.SplitWarning, match="more objects than the guard walks"):
        oom_guard()(lambda: fail() or (many and None))()


class Trainer(Game):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.ema, self.steps, self.ready = habit, copy.deepcopy(self.G), 0, False
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt_g, 0.5)

    @oom_guard(rungs=["split"])
    def step(self, x):
        fits(2, x)
        self.habit(self, x)
        gan_step(G=(self.g_loss(self.G(x)), self.opt_g))
        self.steps += 1
        self.scheduler.step()
        for mean, weight in zip(self.ema.parameters(), self.G.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)


def test_under_a_split_schedulers_counters_and_an_ema_move_once_a_batch():
    trainer = Trainer(lambda self, x: setattr(self, "options", {"size": 4, "mask": torch.ones(3)}))
    right, x = copy.deepcopy(trainer.G), data(8)
    ema = weights(right)
    for rate in 1, 0.5:
        trainer.step(x)
        descend(rate * trainer.g_loss(right(x)), right)
        torch._foreach_lerp_(ema, weights(right), 0.1)
    assert_weights(weights(right) + ema, trainer.G, trainer.ema)
    assert (trainer.steps, trainer.scheduler.last_epoch) == (2, 2)


def set_from_data(self, x):
    if not self.ready:
        self.G[0].bias.data.fill_(x.mean())
        self.ready = True


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        (lambda self, x: setattr(self, "fake_B", self.G(x)), "`self.fake_B` holds the last 2 of 8 samples"),
        (lambda self, x: setattr(self, "loss", x.mean()), "`self.loss` holds the last piece's"),
        (lambda self, x: setattr(self, "logs", {"a": x.mean().item()}), "`self.logs` holds the last piece's"),
        (
            lambda self, x: vars(self).setdefault("first", x.mean().item()),
            "`self.first` was set by the first",
        ),
        (lambda self, x: self.real.mul_(0.5), "`self.real` moves once a piece"),
        (set_from_data, r"`self.G.0.bias` is set differently"),
    ],
)
def test_other_state_under_a_split_is_named_before_any_weight_changes(habit, words):
    trainer = Trainer(habit)
    before = weights(trainer.G[2])
    with pytest.raises(safetrain.SplitWarning, match=words):  # the tests make warnings errors
        trainer.step(data(8))
    assert_weights(before, trainer.G[2])


@pytest.mark.parametrize("how", ["from", "during", "unrelated"])
def test_a_shortage_that_the_function_turned_into_another_error(how):
    fail = once()

    @oom_guard()
    def step():
        try:
            fail()
        except RuntimeError as error:
            if how == "from":
                raise ValueError("no gradient") from error
            if how == "during":
                raise AssertionError  # noqa: B904
        else:
            return "done"
        raise KeyError

    if how == "unrelated":
        with pytest.raises(KeyError):
            step()
    else:
        assert step() == "done"


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
@pytest.mark.parametrize("is_split", [False, True])
def test_an_errors_report_has_what_was_applied(error, is_split):
    game = Game()
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)

    def fail():
        raise error

    @oom_guard(rungs=["split"])
    def step(x):
        fits(3 if is_split else 5, x)
        gan_step(D=(game.d_loss(game.G(x)), game.opt_d))
        gan_step(G=(fail, game.opt_g))

    with pytest.raises(error) as caught:
        step(game.x)
    assert caught.value.report.stepped == ("D",)
    game.check(right.weights())


def test_another_threads_optimizer_steps_undisturbed():
    other, x, stop, errors = mlp(), data(), threading.Event(), []
    optimizer = sgd(other)

    def train():
        try:
            while not stop.is_set():
                optimizer.step()
        except BaseException as error:
            errors.append(error)

    # It hands the interpreter over while it is going through torch's table of hooks.
    with register_optimizer_step_pre_hook(lambda *_: time.sleep(1e-4)):
        thread = threading.Thread(target=train)
        thread.start()
        step = oom_guard(rungs=["split"])(lambda x: fits(3, x) or x)
        try:
            for _ in range(200):
                assert torch.equal(step(x), x)
        finally:
            stop.set()
            thread.join()
    assert not errors


def test_a_replay_with_no_room_for_the_old_weights_says_so(monkeypatch):
    def refuse(*_, **__):
        raise oom()

    monkeypatch.setattr("safetrain._memory.snapshot.OldWeights.copy", refuse)
    game, fail = Game(), once()

    @oom_guard()
    def step(x):
        fake = game.G(x)
        gan_step(
            G=(game.g_loss(fake), game.opt_g), D=(lambda: fail() or game.d_loss(fake.detach()), game.opt_d)
        )

    with pytest.warns(safetrain.SplitWarning, match="the weights of 'G'"):
        step(game.x)
