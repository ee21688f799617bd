"""No update is applied twice, and each sample counts once."""

import copy

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import Pair, Tape, batch, fits, limit_layer, oom, seed_all
from tests.step.tools import Game, assert_weights, data, descend, mlp, sgd, weights


@pytest.mark.parametrize("schedule", ["simultaneous", "alternating", "two_calls"])
def test_a_batch_of_8_that_fits_2_ends_with_the_same_weights(schedule):
    right, pair = Pair(coupled=False), Pair(coupled=False)
    limit_layer(pair.D[3], 2)
    step = oom_guard(pair.G, pair.D, rungs=["recompute", "split"])(getattr(pair, schedule))
    for seed in range(3):
        right.by_hand(schedule, *batch(seed=seed))
        step(*batch(seed=seed))
    torch.testing.assert_close(pair.state()[:3], right.state()[:3])


def test_only_the_later_phase_is_split():
    game = Game()
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)), right.G)

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fake = game.G(x)
        return gan_step(
            D=(game.d_loss(fake), game.opt_d), G=(lambda: fits(2, x) or game.g_loss(fake), game.opt_g)
        )

    assert step(game.x).stepped == ("D", "G")
    game.check(right.weights())


def test_running_statistics_count_each_sample_once_and_pieces_keep_their_noise():
    pair, noise = Pair(coupled=True), Tape()
    limit_layer(pair.G, 4)
    pair.G.register_forward_hook(lambda _, args, out: noise.append(out.detach().clone()))
    oom_guard(pair.G, pair.D, rungs=["split"])(pair.alternating)(*batch())
    assert (pair.G[1].num_batches_tracked, pair.D[1].num_batches_tracked) == (2, 6)
    torch.testing.assert_close(noise[:2], noise[2:])


@pytest.mark.parametrize("split", [False, True])
def test_a_replay_sees_the_weights_from_before_the_step(split):
    game, failures = Game(), Tape([1])
    right = game.twin()
    fake = right.G(right.x)
    descend(right.g_loss(fake), right.G)
    descend(right.d_loss(fake.detach()), right.D)

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        fake = game.G(x)
        gan_step(G=(game.g_loss(fake), game.opt_g))
        if len(x) > 3 if split else failures and failures.pop():
            raise oom()
        gan_step(D=(game.d_loss(fake.detach().clone()), game.opt_d))

    step(game.x)
    game.check(right.weights())


class Pool:
    def __init__(self):
        self.images = []

    def state_dict(self):
        return {"images": self.images}

    def load_state_dict(self, state):
        self.images = state["images"]


def test_state_objects_see_each_sample_once():
    game, pool, source = Game(), Pool(), torch.Generator().manual_seed(3)
    draws = Tape()

    @oom_guard(game.G, game.D, rungs=["split"], state=[pool, source])
    def step(x):
        fake = game.G(x)
        pool.images.extend(x)
        draws.append(torch.rand((), generator=source))
        fits(2, x)
        gan_step(D=(game.d_loss(fake), game.opt_d), G=(lambda: game.g_loss(fake), game.opt_g))

    step(game.x)
    assert torch.equal(torch.stack(pool.images), game.x)
    assert draws[0] == draws[1] == draws[2] != draws[3]


@pytest.mark.parametrize("schedule", ["simultaneous", "alternating"])
@pytest.mark.parametrize("room", [8, 4])
def test_a_nan_batch_leaves_the_buffers_clean(schedule, room):
    pair = Pair(coupled=True)
    limit_layer(pair.G, room)
    before, (x, real) = pair.state()[:3], batch()
    x[1, 0] = torch.nan
    step = oom_guard(pair.G, pair.D, rungs=["split"])(getattr(pair, schedule))
    seed_all()
    draw = torch.get_rng_state()
    with pytest.warns(safetrain.NonFiniteWarning):
        assert step(x, real).skipped == ("D", "G")
    torch.testing.assert_close(pair.state()[:3], before)
    assert not torch.equal(draw, torch.get_rng_state())


def own_loop(network, optimizer, x, after=lambda x: None):
    optimizer.zero_grad()
    loss = network(x).sin().mean()
    loss.backward()
    optimizer.step()
    after(x)
    return loss


def test_a_function_that_steps_itself_gets_smaller_real_steps():
    network, x = mlp(), data(8)
    right = copy.deepcopy(network)
    for piece in x.split(2):
        descend(right(piece).sin().mean(), right)
    limit_layer(network, 2)
    optimizer = sgd(network)
    step = oom_guard(network, rungs=["split"])(lambda x: own_loop(network, optimizer, x))
    with pytest.warns(safetrain.SplitWarning, match="real step on a smaller batch"):
        step(x)
    assert_weights(weights(right), network)


def test_a_call_that_fails_after_its_own_step_raises_and_the_next_is_split():
    network, x = mlp(), data(4)
    right = copy.deepcopy(network)
    for piece in (x, *x.split(2)):
        descend(right(piece).sin().mean(), right)
    optimizer = sgd(network)
    step = oom_guard(network, rungs=["split"])(
        lambda x: own_loop(network, optimizer, x, lambda x: fits(2, x))
    )
    with pytest.raises(safetrain.OutOfMemoryError, match="can't run again for this batch"):
        step(x)
    with pytest.warns(safetrain.SplitWarning, match="real step"):
        step(x)
    assert_weights(weights(right), network)


def test_gan_step_beside_an_own_step_applies_each_piece_once():
    a, b, x = mlp(), mlp(), data(4)
    right_a, right_b = copy.deepcopy((a, b))
    for piece in x.split(2):
        descend(right_a(piece).mean(), right_a)
        descend(right_b(piece).sin().mean(), right_b)
    opt_a, opt_b = sgd(a), sgd(b)

    @oom_guard(a, b, rungs=["split"])
    def step(x):
        fits(2, x)
        gan_step(a=(a(x).mean(), opt_a))
        own_loop(b, opt_b, x)

    with pytest.warns(safetrain.SplitWarning):
        step(x)
    assert_weights(weights(right_a, right_b), a, b)


def test_sampling_inside_a_guarded_step_has_its_own_plan():
    game = Game()
    expected = game.expected()
    sample = oom_guard(game.G, rungs=["split"])(lambda x: fits(2, x) or game.G(x))
    inner = oom_guard(game.G, game.D)(lambda x: gan_step(game.updates()))

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(x):
        with torch.no_grad():
            assert len(sample(x)) == 5
        return inner(x)

    step(game.x)
    game.check(expected)
    assert (sample.plan.micro_batch, step.plan.micro_batch) == (2, None)


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum"},
        {"state": [nn.Identity()]},
        {"min_batch": 2},
        {"batch_multiple": 2},
    ],
)
def test_an_outer_guard_must_have_the_inner_ones_options(options):
    game = Game()
    expected = game.expected()
    options = {"min_batch": 1} | options
    inner = oom_guard(game.G, game.D, **options)(lambda: gan_step(game.updates()))
    with pytest.raises(safetrain.UsageError, match=f"would ignore its {list(options)[-1]}"):
        oom_guard(game.G, game.D, min_batch=1)(lambda: inner())()
    oom_guard(game.G, game.D, **options)(lambda: inner())()
    game.check(expected)


def cropping(room, **options):
    @oom_guard(nn.Identity(), rungs=["resolution"], min_resolution=8, multiple_of=4, **options)
    def step(image, labels, history=None):
        if image.shape[-1] > room[0]:
            raise oom()
        assert history is None or history.shape == image.shape
        return image, labels

    return step


IMAGE = torch.arange(1024.0).view(1, 1, 32, 32)


def test_crops_line_up_and_move_from_call_to_call():
    step, corners = cropping([16]), set()
    for _ in range(6):
        image, labels = step(IMAGE, IMAGE[:, 0].long())
        assert image.shape[-2:] == step.plan.resolution == (16, 16)
        assert torch.equal(image[:, 0].long(), labels)
        corners.add(image.min().item())
    assert len(corners) > 1


def test_the_floor_holds():
    with pytest.raises(safetrain.OutOfMemoryError, match="at 8x8"):
        cropping([4])(IMAGE, IMAGE)


def test_differing_sizes_need_a_callable():
    step = cropping([24])
    with pytest.raises(safetrain.UsageError, match="shrink="):
        step(IMAGE, IMAGE[..., :8, :8])
    assert step.plan.resolution is None

    def shrink(args, size):
        return args[0][..., : size[0], : size[1]], args[1][..., : size[0] // 4, : size[1] // 4]

    image, small = cropping([24], shrink=shrink)(IMAGE, labels=IMAGE[..., :8, :8])
    assert (image.shape[-1], small.shape[-1]) == (24, 6)


def test_hold_fixes_size_and_window_until_the_next_hold():
    room = [24]
    step = cropping(room)
    step(IMAGE, IMAGE)
    with step.hold():
        first, _ = step(IMAGE, IMAGE)
        assert torch.equal(step(IMAGE, IMAGE, history=first)[0], first)
        room[0] = 16
        for _ in range(2):
            with pytest.raises(safetrain.OutOfMemoryError, match=r"next hold\(\)"):
                step(IMAGE, IMAGE)
        assert step.plan.resolution == (24, 24)
    with step.hold():
        room[0] = 32
        assert {step(IMAGE, IMAGE)[0].shape[-1] for _ in range(110)} == {16}
    with step.hold():
        assert step(IMAGE, IMAGE)[0].shape[-1] == 24


def test_a_failure_in_backward_leaves_no_branch_of_the_graph_alive():
    network, live = mlp(), Tape()
    optimizer, x = sgd(network), data(1000)

    def fail(_):
        if len(live) == 1:
            raise oom()

    @oom_guard(network, rungs=["split"])
    def step(x):
        live.append(meter[0].live)
        first, second = network(x), network(x)
        second.register_hook(fail)
        gan_step(net=(first.sin().mean() + second.sin().mean(), optimizer))

    meter = Tape([Allocations()])
    with meter[0]:
        step(x)
    assert live[:2] == [0, 0]
