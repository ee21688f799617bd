"""A run that is dying says so, an ordinary one doesn't, and what gan_step remembers can be saved."""

import copy
import io
import math
import warnings

import pytest
import torch
from torch import nn

import safetrain
from benchmarks import health
from safetrain import StepState, gan_step
from tests.step.tools import SEES_PACKED, Game, data, mlp, sgd


class Dial:
    """One weight, whose gradient is whatever a turn asks for. With SGD, it moves by the gradient that was applied."""

    def __init__(self, optimizer=torch.optim.SGD, dtype=torch.float32, size=1, **options):
        self.weight = nn.Parameter(torch.zeros(size, dtype=dtype))
        self.optimizer, self.options = optimizer([self.weight], 1.0), options
        if dtype is torch.float16:
            self.optimizer.param_groups[0]["eps"] = 1e-4

    def loss(self, gradient, value=1.0):
        return (self.weight * gradient).float().sum() + value

    def turn(self, gradient, value=1.0, name="G", loss=None):
        self.weight.data.zero_()
        self.report = gan_step({name: (loss or self.loss(gradient, value), self.optimizer)}, **self.options)
        return -self.weight[0].item()

    def turns(self, *gradients):
        return [self.turn(gradient) for gradient in gradients]


ORDINARY = [1.0, 4.0, 0.5, 2.0] * 3


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"clip_norm": 1e9}, {"scaler": True}], ids=str)
def test_a_spike_is_skipped(options):
    dial = Dial(**options | ({"scaler": torch.amp.GradScaler("cpu")} if "scaler" in options else {}))
    dial.turns(*ORDINARY, *ORDINARY, 500.0, 1.0, 1.0)
    with pytest.warns(safetrain.GradientSpikeWarning, match=r"'G' didn't step.*clip_norm='auto'") as caught:
        for _ in range(5):  # Spikes with ordinary steps between them never become the level.
            assert (dial.turn(2e6), dial.report.skipped) == (0, ("G",))
            assert dial.turns(1.0, 1.0, 1.0)[1] == 1
    assert [each.filename for each in caught] == [__file__] * 5


@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
def test_a_rise_that_lasts_is_accepted_on_its_fourth_step(nonfinite):
    dial = Dial(nonfinite=nonfinite)
    dial.turns(*ORDINARY)
    with pytest.warns(safetrain.GradientSpikeWarning) as caught:
        assert dial.turns(*[1e5] * 6) == [0, 0, 0, 1e5, 1e5, 1e5]
    assert len(caught) == 1


def test_a_term_that_starts_late_and_runs_lazily_is_accepted_too():
    dial, applied = Dial(), []
    with pytest.warns(safetrain.GradientSpikeWarning):
        for _ in range(5):
            assert dial.turns(*ORDINARY) == ORDINARY
            applied.append(dial.turn(None, loss={"main": dial.loss(1.0), "late": dial.loss(1e6)}) > 1e6)
    assert applied == [False, False, False, True, True]


def test_a_spike_stops_its_whole_phase_and_leaves_adam_as_it_was():
    calm, wild = Dial(), Dial(torch.optim.Adam)
    for size in ORDINARY:
        gan_step(calm=(calm.loss(1.0), calm.optimizer), wild=(wild.loss(size), wild.optimizer))
    before = copy.deepcopy([calm.weight, wild.weight, wild.optimizer.state_dict()["state"]])
    with pytest.warns(safetrain.GradientSpikeWarning, match="'wild': .*'calm' and 'wild' didn't step"):
        gan_step(calm=(calm.loss(1.0), calm.optimizer), wild=(wild.loss(1e6), wild.optimizer))
    torch.testing.assert_close([calm.weight, wild.weight, wild.optimizer.state_dict()["state"]], before)


@pytest.mark.parametrize(
    "options", [{"clip_norm": 5}, {"clip_norm": "auto"}, {"nonfinite": "ignore"}], ids=str
)
def test_a_spike_that_is_clipped_or_ignored_is_quiet(options):
    applied = Dial(**options).turns(*ORDINARY, 1e6)[-1]
    assert applied == pytest.approx({5: 5, "auto": 1, None: 1e6}[options.get("clip_norm")])


@pytest.mark.parametrize("options", [{}, {"nonfinite": "ignore"}, {"clip_norm": {"G": "auto"}}], ids=str)
def test_auto_brings_spikes_to_a_usual_norm_and_leaves_the_rest(options):
    dial = Dial(**{"clip_norm": "auto"} | options)
    swings = [*ORDINARY, 60.0, 0.0, 1e-6, *ORDINARY * 4]
    assert dial.turns(*swings) == pytest.approx(swings)
    assert dial.turns(1e5, 1.0, 1e5, 1e5, 2.0) == pytest.approx([2, 1, 2, 2, 2], rel=0.6)
    assert dial.report.grad_norms["G"] == 2


@pytest.mark.parametrize("clip_norm", [None, "auto"])
def test_a_return_to_an_earlier_level_is_no_spike(clip_norm, monkeypatch):
    monkeypatch.setattr("safetrain._step.health.NORMS_KEPT", 12)
    monkeypatch.setattr("safetrain._step.health.FORGETTING", 0.1)
    assert Dial(clip_norm=clip_norm).turns(*ORDINARY, *[1e-6] * 12, 5.0)[-1] == 5


def test_auto_accepts_a_lasting_rise():
    applied = Dial(clip_norm="auto").turns(*ORDINARY * 9, *[1000.0] * 7)[-7:]
    assert max(applied[:-1]) <= 2
    assert applied[-1] == 1000


@pytest.mark.parametrize("clip_norm", [None, "auto"])
@pytest.mark.parametrize("how", ["term", "name", "sum", "shared"])
def test_a_lazy_regulariser_is_measured_against_itself(how, clip_norm):
    dial = Dial(clip_norm=clip_norm)

    def lazy(size):
        main, extra = dial.loss(1.0), (dial.weight.sin() * (size - 1)).sum()
        if how == "shared":
            dial.weight.data.zero_()
            gan_step(G=(main, dial.optimizer), R1=(extra, dial.optimizer), **dial.options)
            return -dial.weight.item()
        loss = {"main": main, "r1": extra} if how == "term" else main + extra
        return dial.turn(None, name="R1" if how == "name" else "G", loss=loss)

    for _ in range(2):
        dial.turns(*[1.0] * 11)
        dial.weight.data.zero_()
        assert lazy(3000.0) == 3000
    if clip_norm:  # and it doesn't hide a spike in the other turns
        assert dial.turn(3000.0) == 1


def test_a_spike_in_the_first_steps_or_in_a_new_kind_of_graph():
    dial = Dial(clip_norm="auto")
    assert dial.turns(1.0, 1e5) == [1, 1]
    dial = Dial(clip_norm="auto")
    dial.turns(*ORDINARY)
    assert dial.turn(None, loss=lambda: (1e5 * dial.weight).exp().sum()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "gradient"),
    [
        (torch.optim.Adam, torch.float32, 1e24),
        (torch.optim.RMSprop, torch.float32, 1e21),
        (torch.optim.Adagrad, torch.bfloat16, 1e20),
        (torch.optim.Adam, torch.float64, 1e160),
        (torch.optim.Adam, torch.float16, 2e4),
    ],
)
def test_a_gradient_that_would_overflow_the_state_is_skipped(optimizer, dtype, gradient):
    by_hand, dial = Dial(optimizer, dtype), Dial(optimizer, dtype)
    by_hand.loss(gradient).backward()
    by_hand.optimizer.step()
    assert any(value.isinf().any() for value in by_hand.optimizer.state[by_hand.weight].values())

    with pytest.warns(safetrain.NonFiniteWarning, match=f"is finite.*state of {optimizer.__name__}"):
        assert dial.turn(gradient) == 0
    assert dial.report.skipped == ("G",)
    assert not any(value.any() for value in dial.optimizer.state[dial.weight].values())
    dial.options["clip_norm"] = 1.0
    dial.turn(gradient)
    assert dial.report.stepped == ("G",)


def test_gradients_that_the_state_can_hold_are_applied():
    assert Dial().turn(1e24) == pytest.approx(1e24)
    assert Dial(torch.optim.Adam, torch.float64).turn(1e24) == pytest.approx(1)
    assert Dial(torch.optim.Adam, torch.float16, size=400).turn(1000.0) == pytest.approx(1, rel=0.01)
    dial = Dial(torch.optim.Adam, clip_norm="auto")
    assert dial.turns(*[1.0] * 3, 1e24) == pytest.approx([1] * 4, rel=1e-4)


@pytest.mark.parametrize("accumulate", [1, 4])
def test_25_zero_gradients_warn(accumulate):
    dial = Dial(accumulate=accumulate)
    dial.turns(*[0.0] * 24, 1.0, *[0.0] * (24 + accumulate - 1))
    with pytest.warns(safetrain.ZeroGradientWarning, match="'G' has stopped learning.*sigmoid") as caught:
        dial.turns(*[0.0] * 3)
    assert len(caught) == 1


def test_zero_gradients_of_a_zero_loss_or_unchecked_are_quiet():
    hinge, unchecked = Dial(), Dial(nonfinite="ignore")
    for _ in range(26):
        hinge.turn(0.0, value=0.0)
        unchecked.turn(0.0)
    assert hinge.report.stepped == unchecked.report.stepped == ("G",)


@pytest.mark.parametrize("how", ["name", "term"])
def test_a_regulariser_that_is_always_nan_raises_on_its_own_25th_turn(how):
    dial = Dial()

    def both():
        dial.turn(1.0, loss={"main": dial.loss(1.0)})
        if how == "name":
            dial.turn(math.nan, name="path")
        else:
            dial.turn(None, loss={"main": dial.loss(1.0), "path": (dial.weight * 0).sqrt().sum()})

    with pytest.warns(safetrain.NonFiniteWarning) as caught:
        for _ in range(24):
            both()
    assert len(caught) == 1
    with pytest.raises(safetrain.NonFiniteError, match=r"'path'.*25 times in a row"):
        both()


def test_windows_that_a_nan_always_drops_raise_and_others_do_not():
    stalled, shared = Dial(accumulate=3), Dial(accumulate=2)
    with pytest.warns(safetrain.NonFiniteWarning), pytest.raises(safetrain.NonFiniteError):
        stalled.turns(*[1.0, math.nan] * 25)
    with pytest.warns(safetrain.NonFiniteWarning):
        for _ in range(26):  # "path" never closes a window, but is in those that "G" closes
            shared.turn(math.nan, name="path")
            shared.turn(1.0, name="path")
            assert shared.turn(1.0) == 1


def test_mostly_non_finite_turns_warn_once():
    def count(pattern, times):
        with warnings.catch_warnings(record=True, action="always") as caught:
            Dial().turns(*pattern * times)
        return sum("most of its last 200" in str(each.message) for each in caught)

    assert count([*[math.nan] * 9, 1.0], 13) == 1
    assert count([math.nan, 1.0], 103) == 0


def test_a_scalers_overflows_count_for_nothing():
    dial = Dial(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**127), clip_norm="auto")
    assert dial.turns(*[2.0**28] * 29)[-3:] == [0, 0, 2.0**28]


@pytest.mark.parametrize(
    ("fault", "text"),
    [("weights", "overflowed float16"), ("batch", "Check the batch"), ("last layer", "ran in float16")],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float16_is_blamed_only_where_it_may_be_at_fault(fault, text, dtype):
    net, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), 100 * torch.randn(8, 4)
    optimizer = torch.optim.SGD(net.parameters(), 0.0)
    with torch.autocast("cpu", torch.bfloat16):  # the same shape of graph, in another dtype
        gan_step(net=(net(x).mean(), optimizer))
    if fault == "batch" or dtype is torch.bfloat16:
        x[0] = torch.nan
    else:
        net[0 if fault == "weights" else 2].weight.data *= 3e4
        assert net(x).isfinite().all()
    with torch.autocast("cpu", dtype), pytest.raises(safetrain.NonFiniteError) as caught:
        gan_step(net=(net(x).mean(), optimizer), nonfinite="raise")
    if dtype is torch.bfloat16 or SEES_PACKED:
        assert ("float16" in str(caught.value)) == (dtype is torch.float16 and fault != "batch")
    if dtype is torch.float16:
        assert (text if SEES_PACKED else "ran in float16") in str(caught.value)


class Resumable:
    def __init__(self):
        torch.manual_seed(0)
        self.game = game = Game()
        game.opt_g, game.opt_d = (torch.optim.Adam(net.parameters(), 0.01) for net in (game.G, game.D))
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=1)
        self.parts = [game.G, game.D, game.opt_g, game.opt_d, self.scaler]
        self.state = StepState(game.opt_g, game.opt_d, scaler=self.scaler)

    def run(self, steps):
        game = self.game
        for step in steps:
            fake, size = game.G(game.x + step / 10), 1e6 if step == 10 else 1.0
            d_loss = {
                "all": size * game.d_loss(fake),
                "extra": game.D(fake).sin().mean() if step % 3 else None,
            }
            g_loss = size * game.g_loss(fake) if step else None  # so the windows are out of step
            gan_step(
                D=(d_loss, game.opt_d),
                G=(g_loss, game.opt_g),
                accumulate=2,
                clip_norm="auto",
                scaler=self.scaler,
            )
        return game.weights(), self.scaler.state_dict()


@pytest.mark.parametrize("stop", [8, 9])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_plain_loop_resumes_to_the_weights_of_an_unbroken_run(stop, has_state):
    first, second, file = Resumable(), Resumable(), io.BytesIO()
    first.run(range(stop))
    torch.save([part.state_dict() for part in (*first.parts, first.state)], file)
    file.seek(0)
    for part, state in zip(
        second.parts + [second.state] * has_state, torch.load(file, weights_only=True), strict=False
    ):
        part.load_state_dict(state)
    (got, scale), (wanted, right) = (each.run(range(stop, 13)) for each in (second, first))
    assert all(map(torch.equal, got, wanted)) == has_state
    assert scale == right or not has_state


def test_loading_replaces_what_is_remembered():
    dial = Dial(accumulate=2)
    state = StepState(dial.optimizer)
    empty = state.state_dict()
    dial.turn(4.0)
    held = state.state_dict()
    for saved, expected in [(held, [3, 0]), (held, [3, 0]), (empty, [0, 2])]:
        state.load_state_dict(saved)
        assert dial.turns(2.0, 2.0) == expected


def test_a_state_that_does_not_fit_is_refused():
    game = Game()
    gan_step(game.updates(), accumulate=2)
    state = StepState(game.opt_g, game.opt_d)
    saved = copy.deepcopy(state.state_dict())
    for target, given, text in [
        (StepState(game.opt_d, game.opt_g), saved, "don't fit"),
        (StepState(game.opt_g), saved, "only 1"),
        (state, game.opt_g.state_dict(), "isn't what"),
        (state, saved | {"format": 2}, "Upgrade"),
    ]:
        with pytest.raises(safetrain.UsageError, match=text):
            target.load_state_dict(given)
    for arguments in [(), ([game.opt_g],), (game.G,)]:
        with pytest.raises(safetrain.UsageError, match=r"StepState\(opt_g"):
            StepState(*arguments)
    expected = game.expected()
    gan_step(game.updates(), accumulate=2)
    game.check(expected)


def _damaged(state):
    """The state with each entry, at any depth, replaced in turn by something else."""
    for key, value in state.items():
        for wrong in -1, object(), *(_damaged(value) if isinstance(value, dict) else ()):
            yield state | {key: wrong}
        if isinstance(key, int):
            yield {str(key): value}


@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
def test_a_damaged_state_is_refused_and_changes_nothing():
    dial = Dial(accumulate=2, clip_norm="auto")
    dial.turns(1.0, 1.0, math.nan, 4.0)
    state = StepState(dial.optimizer)
    saved = state.state_dict()
    damaged = [*_damaged(saved), saved | {"windows": {0: {"name": "G", "gradients": {}}}}]
    assert len(damaged) > 40
    for given in damaged:
        with pytest.raises(safetrain.UsageError):
            state.load_state_dict(given)
        assert repr(state.state_dict()) == repr(saved)
    assert dial.turn(2.0) == 3


@pytest.mark.parametrize("clip_norm", ["Auto", "", {"G": "on"}])
def test_another_word_for_clip_norm_is_refused(clip_norm):
    net = mlp()
    with pytest.raises(safetrain.UsageError, match="'auto'"):
        gan_step(G=(net(data()).mean(), sgd(net)), clip_norm=clip_norm)


@pytest.mark.sweep
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", health.SEEDS)
@pytest.mark.parametrize("name", health.RUNS)
def test_a_long_ordinary_run_raises_no_alarm_and_would_not_be_clipped(name, seed):
    trial = health.Trial().run(name, seed)
    assert not trial.warned
    clipped = sum(sum(health.by_auto(norms)) for norms in trial.norms.values())
    assert clipped <= (
        40 if name == "d_wins" else 0
    )  # a collapsed D's gradient does jump by 10,000 times and more


@pytest.mark.sweep
@pytest.mark.parametrize("name", health.RECIPES)
def test_a_recipe_goes_on_learning_after_a_spike(name):
    plain, applied, skipped, clipped = health.spike_trials(name, 0).values()
    assert "GradientSpikeWarning" in skipped.warned[0]
    assert not clipped.warned
    for trial in skipped, clipped:
        assert sum(trial.errors[-10:]) < 1.25 * sum(plain.errors[-10:]) < sum(applied.errors[-10:])


def test_a_short_run_with_a_spike():
    plain, spiked = (health.Trial(14, spike_at=at).run("dcgan", 0) for at in (None, 14))
    assert (len(plain.warned), len(spiked.warned)) == (0, 2)
