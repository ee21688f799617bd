"""Each recipe, taken from its page, against the hand-written loop."""

import copy
import random
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import safetrain
from benchmarks.allocations import Allocations
from tests.docs import by_hand, pages

STEPS, BATCH, SIDE = 4, 8, 4


@pytest.fixture(autouse=True)
def _double_precision():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def convs(inputs, outputs, *middle):
    return nn.Sequential(
        nn.Conv2d(inputs, 4, 3, padding=1), *middle, nn.Tanh(), nn.Conv2d(4, outputs, 3, padding=1)
    )


def from_noise(*middle):
    seed = nn.Linear(100, 2), nn.Linear(2, SIDE**2), nn.Unflatten(1, (1, SIDE, SIDE))
    return nn.Sequential(*seed, convs(1, 3, *middle))


class Styled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(100, 2 * SIDE**2), nn.Tanh(), nn.Unflatten(1, (2, SIDE**2)))
        self.synthesis = nn.Sequential(nn.Unflatten(2, (SIDE, SIDE)), convs(2, 3))

    def forward(self, z):
        return self.synthesis(self.mapping(z))


class GroupDeviation(nn.Module):
    def forward(self, x):
        groups = x.unflatten(0, (-1, 4))
        return (groups + groups.std(1, keepdim=True)).flatten(0, 1)


def adam(*networks):
    # The wide epsilon stops Adam from blowing up the rounding in gradients that should be zero.
    return torch.optim.Adam(nn.ModuleList(networks).parameters(), 0.01, (0.5, 0.99), eps=1e-4)


def images():
    return list(torch.randn(STEPS, BATCH, 3, SIDE, SIDE))


def pairs():
    return list(zip(images(), images(), strict=True))


def dcgan(coupled):
    G, D = from_noise(nn.BatchNorm2d(4)), convs(3, 1, nn.BatchNorm2d(4))
    return G, D, adam(G), adam(D), images()


def pix2pix(coupled):
    G = convs(3, 3, *([nn.BatchNorm2d(4), nn.Dropout()] if coupled else []))
    D = convs(6, 1, *([nn.BatchNorm2d(4)] if coupled else []))
    return G, D, adam(G), adam(D), pairs()


def cyclegan(coupled):
    networks = [convs(3, outputs, nn.InstanceNorm2d(4)) for outputs in (3, 3, 1, 1)]
    return *networks, adam(*networks[:2]), adam(*networks[2:]), pairs(), 5


def wgan_gp(coupled):
    G, D = from_noise(), convs(3, 1, nn.GroupNorm(1, 4))
    return G, D, adam(G), adam(D), images(), 2


def stylegan2(coupled):
    G, D = Styled(), convs(3, 1, GroupDeviation())
    return G, D, copy.deepcopy(G), adam(G), adam(D), images(), 3, 2


def with_ema(coupled):
    G, D = from_noise(*([nn.BatchNorm2d(4)] if coupled else [])), convs(3, 1)
    return G, D, copy.deepcopy(G), adam(G), adam(D), images()


GUARDED = [pix2pix, cyclegan, wgan_gp, stylegan2, with_ema]


def trained(loop, make, coupled=True):
    """All that the loop leaves: weights, buffers and optimizer state."""
    torch.manual_seed(0)
    random.seed(0)
    arguments = make(coupled)
    loop(*arguments)
    networks = [each.state_dict() for each in arguments if isinstance(each, nn.Module)]
    return networks, [each.state_dict()["state"] for each in arguments if hasattr(each, "param_groups")]


def recipe(make, wrap=lambda step: step, **changes):
    """The page's function. `wrap` stands between each guard and the loop that calls it."""
    names = pages.run(pages.ROOT / "docs/recipes.md", {"__name__": "recipes"})

    def oom_guard(*modules, **options):
        return lambda function: wrap(safetrain.oom_guard(*modules, **options | changes)(function))

    names["oom_guard"] = oom_guard
    return names[f"train_{make.__name__}"]


def assert_like_the_hand_written_loop(loop, make, coupled=True):
    expected = trained(getattr(by_hand, make.__name__), make, coupled)
    torch.testing.assert_close(trained(loop, make, coupled), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("make", [dcgan, *GUARDED])
def test_a_recipe_trains_as_the_hand_written_loop_does(make):
    assert_like_the_hand_written_loop(recipe(make), make)


def short_of_memory(shortages, failures, fraction):
    """Each call's first `failures` attempts run out, `fraction` of the way to the first optimizer step."""

    def wrap(step):
        needed = None

        def call(*batch):
            nonlocal needed
            allocations, before_steps = Allocations(), []
            if needed:
                at = int(needed * fraction)
                allocations.fail_at = [at * (attempt + 1) for attempt in range(failures)]
            with (
                allocations,
                register_optimizer_step_pre_hook(lambda *_: before_steps.append(allocations.count)),
            ):
                result = step(*batch)
            needed = needed or before_steps[0]
            shortages.append(allocations.failures)
            return result

        return call

    return wrap


@pytest.mark.parametrize("fraction", [0.3, 0.8])
@pytest.mark.parametrize("make", GUARDED)
def test_a_passing_shortage_changes_nothing(make, fraction):
    shortages = []
    assert_like_the_hand_written_loop(recipe(make, short_of_memory(shortages, 1, fraction)), make)
    assert sum(shortages) >= STEPS - 1


@pytest.mark.parametrize("make", [cyclegan, with_ema])
def test_nor_does_running_the_step_again(make):
    assert_like_the_hand_written_loop(recipe(make, short_of_memory([], 1, 0.8)), make)


def test_a_model_class_under_the_with_form():
    names, memory = pages.run(pages.ROOT / "docs/recipes.md", {"__name__": "recipes"}), []

    def loop(budget, G, D, opt_g, opt_d, loader):
        with Allocations(budget) as allocations:
            names["train_model"](names["Pix2Pix"](G, D, opt_g, opt_d), loader)
        memory.append(allocations)

    trained(partial(loop, None), pix2pix)
    assert_like_the_hand_written_loop(partial(loop, int(0.9 * memory[0].peak)), pix2pix)
    assert memory[1].failures


def test_a_model_class_that_is_split():
    names = pages.run(pages.ROOT / "docs/recipes.md", {"__name__": "recipes"})

    def loop(G, D, opt_g, opt_d, loader):
        model = names["Pix2Pix"](G, D, opt_g, opt_d)
        model.step.load_state_dict({**model.step.state_dict(), "plans": [{"micro_batch": 4}]})
        assert [len(model.step(batch)) for batch in loader] == [BATCH] * STEPS

    assert_like_the_hand_written_loop(names["train_split_model"], pix2pix)
    with pytest.warns(safetrain.SplitWarning) as caught:
        assert_like_the_hand_written_loop(loop, pix2pix, coupled=False)
    assert any("`self.fake` holds the last 4 of 8" in str(each.message) for each in caught)


def planned(plan, spare=()):
    def wrap(step):
        if step.__name__ not in spare:
            step.load_state_dict({**step.state_dict(), "plans": [plan]})
        return step

    return wrap


@pytest.mark.parametrize("make", [pix2pix, cyclegan, stylegan2])
def test_recomputing_changes_nothing(make):
    assert_like_the_hand_written_loop(recipe(make, planned({"recompute": True})), make)


@pytest.mark.parametrize("make", GUARDED)
def test_splitting_changes_nothing_unless_samples_are_coupled(make):
    loop = recipe(make, planned({"micro_batch": 4}, spare=["path_step"]), rungs=["split"])
    assert_like_the_hand_written_loop(loop, make, coupled=False)


def test_wgan_gp_finds_its_own_way_into_a_smaller_memory():
    peaks, plans = [], []

    def within(budget):
        def wrap(step):
            def call(*batch):
                with Allocations(budget) as allocations:
                    step(*batch)
                peaks.append(allocations.peak)
                plans.append(step.plan)

            return call

        return wrap

    trained(recipe(wgan_gp, within(None)), wgan_gp)
    assert_like_the_hand_written_loop(recipe(wgan_gp, within(int(0.8 * peaks[-1]))), wgan_gp)
    assert plans[-1].micro_batch < BATCH


def test_the_ema_waits_when_g_is_skipped():
    G, D, G_ema, opt_g, opt_d, loader, *_ = stylegan2(True)
    G.register_forward_hook(lambda module, args, images: images * torch.nan)
    before = copy.deepcopy(G_ema.state_dict())
    with warnings.catch_warnings(action="ignore", category=safetrain.NonFiniteWarning):
        recipe(stylegan2)(G, D, G_ema, opt_g, opt_d, loader)
    assert not torch.equal(G.mapping[0].weight, before["mapping.0.weight"])  # The regulariser did move G.
    torch.testing.assert_close(G_ema.state_dict(), before, rtol=0, atol=0)


def test_a_skipped_batch_leaves_no_nan_in_the_pools():
    *networks, loader, size = cyclegan(True)
    loader[0][0].fill_(torch.nan)
    with pytest.warns(safetrain.NonFiniteWarning) as caught:
        recipe(cyclegan)(*networks, loader, size)
    assert len(caught) == 1 and all(state["step"] == STEPS - 1 for state in networks[-1].state.values())
