"""After opting in, what torch owns moves once a batch. Other Python state goes on, and is named or listed."""

import copy
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

import safetrain
from safetrain import gan_step, oom_guard
from tests.memory.games import fits, once
from tests.step.tools import Game, assert_weights, data, descend, mlp, sgd, weights

TOTAL = 0


class Busy:
    def __init__(self):
        self.count, self.seen, self.pool, self.array = 0, 0, [], np.zeros(200_000)

    def step(self, x):
        global TOTAL
        TOTAL += 1
        self.count += 1
        self.seen += len(x)
        self.pool.extend(x)
        self.array += len(x)
        fits(2, x)


def test_state_that_is_listed_by_name_counts_each_batch_or_sample_once():
    busy, before, x = Busy(), TOTAL, data(8)
    step = oom_guard(rungs=["split"], state=["count", "seen", "self.pool", "array", "TOTAL"])(busy.step)
    for _ in range(2):
        step(x)
    assert (busy.count, busy.seen, TOTAL - before, set(busy.array)) == (2, 16, 2, {16})
    assert torch.equal(torch.stack(busy.pool), torch.cat([x, x]))


def test_state_that_is_not_listed_is_named():
    with pytest.warns(safetrain.SplitWarning, match="state=") as caught:
        oom_guard(rungs=["split"], state=["count"])(Busy().step)(data(8))
    said = " ".join(str(each.message) for each in caught)
    assert all(f"`{name}`" in said for name in ("TOTAL", "self.seen", "self.pool", "self.array"))
    assert "self.count" not in said


def test_a_name_that_does_not_exist_is_refused():
    with pytest.raises(safetrain.UsageError, match="'cuont'"):
        oom_guard(min_batch=1, state=["cuont"])(Busy().step)(data(2))


@pytest.mark.parametrize("source", [(i for i in range(99)), range(99), DataLoader(range(99))])
def test_an_iterator_is_named(source):
    source = iter(source)
    with pytest.warns(safetrain.SplitWarning, match="`source` is an iterator"):
        oom_guard(rungs=["split"])(lambda x: (next(source), fits(3, x))[1])(data())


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


class Trainer(Game):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.ema, self.steps, self.ready = habit, copy.deepcopy(self.G), 0, False
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt_g, 0.5)

    @oom_guard(rungs=["split"], state=["steps"])
    def step(self, x):
        fits(2, x)
        self.habit(self, x)
        gan_step(G=(self.g_loss(self.G(x)), self.opt_g))
        self.steps += 1
        self.scheduler.step()
        for mean, weight in zip(self.ema.parameters(), self.G.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)


def test_under_a_split_schedulers_counters_and_an_ema_move_once_a_batch():
    trainer = Trainer(lambda self, x: None)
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
        (lambda self, x: setattr(self, "logs", {"a": x.mean().item()}), "`self.logs` changes in every run"),
        (lambda self, x: self.real.add_(x.mean()), "`self.real` is updated by each piece"),
        (set_from_data, "`self.G.0.bias` is updated by each piece"),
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

    @oom_guard(rungs=["split"])
    def step(x):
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
            step(data())
    else:
        assert step(data()) == "done"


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
