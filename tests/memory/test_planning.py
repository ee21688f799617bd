"""Plans that come from measuring, one for each size of batch, and the error that names a leak."""

import copy
import io

import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import Tape, oom
from tests.step.tools import sgd


class Net:
    def __init__(self, depth=12):
        torch.manual_seed(0)
        self.net = nn.Sequential(
            *(part for _ in range(depth) for part in (nn.Linear(8, 8), nn.GELU()))
        ).double()
        self.optimizer, self.sizes = sgd(self.net), Tape()

    def step(self, x):
        self.sizes.append(len(x))
        return gan_step(net=((self.net(x) - x).square().mean(), self.optimizer))

    def by_hand(self, x):
        (self.net(x) - x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def data(count, length=64):
    return torch.linspace(-1, 1, count * length * 8, dtype=torch.float64).view(count, length, 8)


def peak_of(x, depth=12):
    net = Net(depth)
    with Allocations() as memory:
        net.step(x)
    return memory.peak


def compare(net, *batches, depth=12):
    right = Net(depth)
    for x in batches:
        right.by_hand(x)
    torch.testing.assert_close(net.net.state_dict(), right.net.state_dict())


@pytest.mark.parametrize(("fit", "least"), [(15, 12), (100, 64), (40, 32), (3, 2)])
def test_the_pieces_end_up_near_the_fit(fit, least):
    net, x = Net(), data(128)
    step = oom_guard(net.net, rungs=["split"])(net.step)
    with Allocations((peak_of(data(fit)) + peak_of(data(fit + 1))) // 2):
        for _ in range(3):
            step(x)
    assert least <= step.plan.micro_batch <= fit
    compare(net, x, x, x)


def test_with_split_listed_first_the_call_goes_on_in_place_and_the_next_is_split():
    net, x = Net(), data(32)
    step = oom_guard(net.net, rungs=["split", "offload"])(net.step)
    with Allocations(peak_of(data(9))):
        for _ in range(3):
            step(x)
    assert net.sizes[0] == 32 and 6 <= step.plan.micro_batch <= 9 and not step.plan.offload
    compare(net, x, x, x)


def test_recomputing_alone_is_turned_down_to_what_is_needed():
    net, x, peak = Net(40), data(8), peak_of(data(8), 40)
    step = oom_guard(net.net, rungs=["recompute"])(net.step)
    with Allocations(int(0.85 * peak)):
        for _ in range(3):
            step(x)
    assert len(net.sizes) == 3 and step.plan.recompute_bytes < 0.4 * peak
    compare(net, x, x, x, depth=40)


def test_a_plan_belongs_to_a_size_of_batch_and_is_saved_so():
    def make():
        @oom_guard(rungs=["split"])
        def step(x):
            sizes.append(len(x))
            if x.numel() > 64:
                raise oom()

        return step

    sizes, step = Tape(), make()
    for side in [32, *[8] * 149] * 2:
        sizes.clear()
        step(torch.zeros(8, side))
        assert side == 32 or sizes == [8]
    torch.save(step.state_dict(), file := io.BytesIO())
    (again := make()).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert again.state_dict() == step.state_dict()
    sizes.clear()
    for side in 32, 8:
        again(torch.zeros(8, side))
    assert sizes == [2, 2, 2, 2, 8]


def test_it_stops_making_room_when_there_is_room_again():
    net, x = Net(4), data(2)
    step = oom_guard(net.net)(net.step)
    with Allocations(int(0.8 * peak_of(x, 4))):
        step(x)
    assert step.plan.describe() != "as written"
    for _ in range(101):
        step(x)
    assert step.plan.describe() == "as written"


class Trainer:
    def __init__(self):
        self.history = []


@pytest.mark.parametrize(
    ("keep", "cure"), [(lambda y: y, "detach()"), (lambda y: y.detach().repeat(4, 1, 1), "Keep fewer")]
)
@pytest.mark.parametrize("form", ["decorator", "with"])
def test_a_leak_is_named_first(keep, cure, form):
    net, x, trainer = Net(4), data(2), Trainer()

    def leaking(x):
        net.step(x)
        return keep(net.net(x[:1, :16]))

    step = oom_guard(rungs=[])(leaking) if form == "decorator" else leaking
    with (
        pytest.raises(safetrain.OutOfMemoryError) as caught,
        Allocations(4 * peak_of(x, 4)),
        oom_guard(rungs=[]) if form == "with" else torch.enable_grad(),
    ):
        for _ in range(200):
            trainer.history.append(step(x))
    first = str(caught.value).splitlines()[0]
    assert "leak: `trainer.history` " in first and cure in first


def test_data_that_was_always_there_is_no_leak():
    net, dataset = Net(), [data(8) for _ in range(20)]
    before = copy.deepcopy(net.net.state_dict())
    with pytest.raises(safetrain.OutOfMemoryError) as caught, Allocations(2**13):
        oom_guard(net.net, rungs=["offload"])(net.step)(dataset[0])
    assert "leak" not in str(caught.value) and "(dataset 608.0 KiB" in str(caught.value)
    torch.testing.assert_close(net.net.state_dict(), before)
