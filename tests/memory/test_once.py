"""By default a guarded function runs once, and its arguments, results and Python objects are left alone."""

import copy
import gc

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step, oom_guard
from tests.memory.games import Pair, Tape, batch, fits, limit_layer, oom
from tests.memory.habits import assert_identical, memory_of
from tests.step.tools import Game, data, descend, mlp


@pytest.mark.parametrize(
    "options", [{}, {"batch_dim": 0}, {"batch_multiple": 2}, {"reduction": "sum"}, {"rungs": ["offload"]}]
)
def test_nothing_but_opting_in_lets_it_run_again(options):
    runs = []
    step = oom_guard(**options)(lambda x: runs.append(len(x)) or fits(2, x))
    with pytest.raises(safetrain.OutOfMemoryError, match="min_batch=1 to run the 8 samples in pieces"):
        step(data(8))
    assert runs == [8]


@pytest.mark.parametrize(
    ("options", "shape"), [({"min_batch": 1}, (1, 1, 16, 16)), ({"min_resolution": 4}, (4, 1, 6, 6))]
)
@pytest.mark.filterwarnings("ignore::safetrain.SplitWarning")
def test_each_option_allows_only_its_own_adaptation(options, shape):
    shapes = Tape()

    @oom_guard(**options)
    def step(x):
        shapes.append(x.shape)
        if x.numel() > 256:
            raise oom()

    step(torch.zeros(4, 1, 16, 16))
    assert shapes[-1] == shape


def test_a_decorated_forward_pass_keeps_its_graph():
    network, x = mlp(), data()
    expected = torch.autograd.grad(network(x).sum(), list(network.parameters()))
    forward = oom_guard()(network.forward)
    for _ in range(5):
        assert_identical(torch.autograd.grad(forward(x).sum(), list(network.parameters())), expected)


def test_arguments_and_results_are_the_same_objects():
    given = {"x": [data()], "other": object()}
    assert oom_guard()(lambda value: value)(given) is given


def test_it_does_not_look_into_the_users_objects():
    class Touchy:
        def __getattribute__(self, name):
            if name != "__class__":
                pytest.fail(f"it read {name}")
            return Touchy

    touchy, network = Touchy(), nn.Sequential(*(nn.Tanh() for _ in range(12)))
    step = oom_guard()(lambda x: (touchy, network(x).sum().backward())[1])
    with memory_of("cpu", 6 * 2**14) as memory:
        step(torch.ones(2**12, requires_grad=True))
    assert memory.failures


def test_the_error_says_what_was_applied_and_puts_back_what_was_not():
    pair, right = Pair(coupled=True), Pair(coupled=True)
    before = copy.deepcopy(right.G.state_dict())
    hook = limit_layer(pair.D[3], 0)
    with pytest.raises(safetrain.OutOfMemoryError, match=r"(?s)No update was applied.*BatchNorm in"):
        oom_guard(pair.G, pair.D)(pair.alternating)(*batch())
    assert_identical(pair.G.state_dict(), before)
    hook.remove()

    game = Game()
    twin = game.twin()
    descend(twin.d_loss(twin.G(twin.x)), twin.D)

    @oom_guard()
    def step(x):
        gan_step(D=(game.d_loss(game.G(x)), game.opt_d), G=(lambda: fits(0, x), game.opt_g))

    with pytest.raises(safetrain.OutOfMemoryError, match="It had applied the update of 'D'"):
        step(game.x)
    game.check(twin.weights())


@pytest.mark.parametrize(
    ("grad", "offered", "other"), [(True, "min_resolution=8", "tile"), (False, "tile", "crop")]
)
def test_it_offers_crops_for_training_and_tiles_for_inference(grad, offered, other):
    with torch.set_grad_enabled(grad), pytest.raises(safetrain.OutOfMemoryError, match=offered) as caught:
        oom_guard()(lambda x: fits(0, x))(torch.zeros(1, 3, 16, 16))
    assert other not in str(caught.value).partition("What holds")[0].partition("To go on")[2]


@pytest.mark.filterwarnings("ignore::safetrain.SplitWarning")
def test_pieces_that_are_planned_ahead_never_leave_batch_norm_one_sample():
    network = nn.Sequential(
        *(layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.BatchNorm1d(256)))
    )
    step = oom_guard(rungs=["split", "offload"])(lambda x: network(x).mean().item())
    for _ in range(3):
        with memory_of("cpu", 70 * 1024):
            step(torch.randn(5, 256))
    assert step.plan.micro_batch == 3


@pytest.mark.parametrize("options", [{}, {"rungs": ["recompute"]}, {"rungs": ["recompute", "split"]}])
def test_the_last_error_is_ours_and_frees_the_failed_call_without_the_collector(options):
    network = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU())))

    @oom_guard(**options)
    def step(x):
        loss = network(x).mean()
        memory.budget = 1
        return loss + torch.ones(2**20)

    gc.disable()
    try:
        with memory_of("cpu") as memory:
            try:
                step(torch.ones(1, 64, 64))
            except safetrain.OutOfMemoryError:
                assert memory.live
            assert not memory.live
    finally:
        gc.enable()
