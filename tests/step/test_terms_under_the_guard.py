"""Terms and health when oom_guard splits a batch, retries it, or rehearses."""

import math
import warnings

import pytest
import torch
from torch.nn import functional as F

import safetrain
from benchmarks.allocations import Allocations
from safetrain import StepState, gan_step, oom_guard
from tests.memory.games import Pair, batch, fits
from tests.step.tools import assert_weights, each_form, mlp, sgd, weights


def step_of(pair, form, most=8, **options):
    def step(x, real):
        fake = pair.fake(x)
        d_terms = {
            "fake": lambda: F.softplus(pair.D(fake)).mean(),
            "real": lambda: F.softplus(-pair.D(real)).mean(),
        }
        g_terms = {
            "fool": lambda: F.softplus(-pair.D(fake)).mean(),
            "pixels": lambda: fits(most, x) or F.l1_loss(fake, real),
        }
        return gan_step(D=(form(d_terms), pair.opt_d), G=(g_terms, pair.opt_g), **options)

    return step


@each_form
def test_a_split_in_the_last_term_gives_the_whole_batchs_result(form):
    pair, plain = Pair(coupled=False), Pair(coupled=False)
    step = oom_guard(pair.G, pair.D, rungs=["split"])(step_of(pair, form, most=3))
    for seed in range(2):
        report, expected = step(*batch(seed=seed)), step_of(plain, form)(*batch(seed=seed))
        torch.testing.assert_close((report.terms, report.losses), (expected.terms, expected.losses))
    assert step.plan.micro_batch <= 3
    assert_weights(weights(plain.G, plain.D), pair.G, pair.D)


def test_a_split_names_the_term_that_is_a_sum():
    net = mlp(3)
    optimizer = sgd(net)

    @oom_guard(net, rungs=["split"])
    def step(x, real):
        terms = {"mean": lambda: F.l1_loss(net(x), real), "total": lambda: fits(4, x) or net(x).sin().sum()}
        gan_step(G=(terms, optimizer))

    with pytest.warns(safetrain.SplitWarning, match="'G/total'"):
        step(*batch())


def remembered(*optimizers):
    state = StepState(*optimizers).state_dict()
    for each in state["health"].values():
        each["norms"] = {kind: [round(n, 9) for n in norms.tolist()] for kind, norms in each["norms"].items()}
    for each in state["windows"].values():
        each["gradients"] = [gradient.tolist() for gradient in each["gradients"].values()]
    return state


@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
@pytest.mark.parametrize("size", [1.0, 0.0, math.nan])
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.sweep)])
def test_a_retry_counts_a_turn_once(size, stride):
    def run(fail_at=()):
        torch.manual_seed(0)
        net, other = torch.nn.Sequential(mlp(3), torch.nn.BatchNorm1d(4).double()), mlp(3)
        optimizers = sgd(net), sgd(other)

        @oom_guard(net, other)
        def step(x, real):
            terms = {"a": lambda: size * net(x).sin().mean() + 1, "b": lambda: size * net(x).cos().mean()}
            gan_step(G=(terms, optimizers[0]), D=(lambda: other(x).mean(), optimizers[1]), clip_norm="auto")

        arguments = batch()
        with Allocations(fail_at=fail_at) as memory, warnings.catch_warnings(action="ignore"):
            try:
                step(*arguments)
            except safetrain.OutOfMemoryError:  # inside optimizer.step
                return None, 0
        return remembered(*optimizers), memory.count

    expected, count = run()
    found = [run([at])[0] for at in range(count, 0, -stride)]
    assert sum(each is not None for each in found) > 0.7 * len(found)
    assert all(each in (None, expected) for each in found)


def test_a_rehearsal_leaves_no_trace():
    pair = Pair(coupled=False)
    step = oom_guard(pair.G, pair.D)(step_of(pair, lambda terms: terms, clip_norm="auto", accumulate=2))
    for _ in range(3):
        step(*batch())
    before = remembered(pair.opt_g, pair.opt_d)
    rehearsal = step.rehearse(*batch())
    assert all(result.exact for result in rehearsal.rungs.values()), str(rehearsal)
    assert remembered(pair.opt_g, pair.opt_d) == before
