"""The last resorts. Whatever is parked or moved out stays right for every reader."""

import copy
import ctypes
import io
import threading
from contextlib import nullcontext
from operator import methodcaller

import pytest
import torch
from torch import nn

import safetrain
from safetrain import oom_guard
from tests.gpu.tools import limit_for, peak_of
from tests.memory.habits import assert_identical, squeeze

pytestmark = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch can't point a storage elsewhere"
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def address(tensor):
    """Unlike `tensor.data_ptr()`, this doesn't bring it back."""
    return tensor.untyped_storage().data_ptr()


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def on_another_thread(tensor):
    found = []
    (thread := threading.Thread(target=lambda: found.append(tensor.clone()))).start()
    thread.join()
    return found[0]


class Raw(torch.autograd.Function):
    """Takes a pointer, runs short, and only then reads through the pointer."""

    @staticmethod
    def forward(ctx, x):
        source = x.data_ptr()
        result = torch.empty_like(x)
        target = result.data_ptr()
        squeeze(x.device)
        ctypes.memmove(target, source, x.nbytes)
        return result


READERS = {
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "numpy": lambda tensor: torch.from_numpy(tensor.cpu().numpy().copy()),
    "list": lambda tensor: torch.tensor(tensor.tolist()),
    "view": lambda tensor: tensor.view(-1)[:].view_as(tensor),
    "thread": on_another_thread,
    "pointer": Raw.apply,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("when", ["away", "ended", "failed"])
@pytest.mark.parametrize("reader", READERS)
def test_a_parked_tensor_and_a_moved_state_are_right_for_every_reader(reader, when, device):
    if reader == "pointer" and device != "cpu":
        pytest.skip("the host can't read a device's pointer")

    def train(guard):
        torch.manual_seed(0)
        layer = nn.Linear(64, 64).to(device)
        optimizer = torch.optim.Adam(layer.parameters())
        with pytest.raises(RuntimeError) if when == "failed" else nullcontext(), guard:
            layer(torch.ones(64, 64, device=device)).square().sum().backward()
            optimizer.step()
            feature = layer(torch.ones(64, 64, device=device)).tanh()
            held = [feature.detach(), optimizer.state[layer.weight]["exp_avg"]]
            before = list(map(address, held))
            squeeze(device)
            moved = [now != then for now, then in zip(map(address, held), before, strict=True)]

            def read():
                state = optimizer.state_dict()["state"][0]["exp_avg"]
                return [READERS[reader](each).cpu() for each in (*held, state)]

            if when == "away":
                return moved, read()
            if when == "failed":
                torch.empty(2**60, dtype=torch.uint8, device=device)
        return moved, read()

    moved, found = train(oom_guard())
    assert moved == [True, True]
    assert_identical(found, train(nullcontext())[1])


@pytest.mark.parametrize("export", [methodcaller("numpy"), methodcaller("data_ptr"), torch.from_dlpack])
def test_what_has_been_exported_stays_where_it_is(export):
    with oom_guard():
        feature = torch.ones(4096, requires_grad=True).exp().detach()
        before, _held = address(feature), export(feature)
        squeeze()
        assert address(feature) == before


def test_weights_and_batches_are_never_parked_and_nothing_is_without_the_offload_rung():
    with oom_guard():
        layer, x = nn.Linear(64, 64), torch.ones(64, 64)
        before = address(layer.weight), address(x)
        squeeze()
        assert (address(layer.weight), address(x)) == before
    with oom_guard(rungs=["recompute"]):
        before = address(feature := layer(x))
        squeeze()
        assert address(feature) == before


def feature_matching(device, side):
    """Both passes keep every feature map in a list, as in HiFi-GAN and pix2pixHD."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(24)).to(device)
    maps = [], []
    for kept, x in zip(maps, torch.randn(2, side, 32).to(device), strict=True):
        for layer in layers:
            kept.append(x := layer(x).tanh())
    sum((one - other).abs().mean() for one, other in zip(*maps, strict=True)).backward()
    return [parameter.grad.cpu() for parameter in layers.parameters()]


@pytest.mark.gpu
def test_feature_maps_in_lists_fit_in_a_quarter_of_their_peak():
    from tests import standin

    side, found = 512 if standin.is_active() else 2**18, []
    peak = peak_of(lambda: found.append(feature_matching("cuda", side)))
    with oom_guard(memory_limit=limit_for(peak / 4)):
        assert_identical(feature_matching("cuda", side), found[0])
    with pytest.raises(safetrain.OutOfMemoryError), oom_guard(rungs=[], memory_limit=limit_for(peak / 4)):
        feature_matching("cuda", side)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"foreach": True}, {"foreach": False}])
def test_two_optimizers_step_with_room_for_only_one_of_their_states(options):
    from tests import standin

    width = 128 if standin.is_active() else 4096

    def train(guard):
        torch.manual_seed(0)
        networks = [nn.Sequential(*(nn.Linear(width, width) for _ in range(12))).cuda() for _ in range(2)]
        optimizers = [torch.optim.AdamW(each.parameters(), **options) for each in networks]
        with guard(sum(p.nbytes for p in networks[0].parameters())):
            for network, optimizer in [*zip(networks, optimizers, strict=True)] * 2:
                network(torch.ones(2, width, device="cuda")).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return [p.detach().cpu() for each in networks for p in each.parameters()]

    # One network's gradients and Adam's two moments take three times its size, and both states five.
    assert_identical(train(lambda size: oom_guard(memory_limit=limit_for(3.5 * size))), train(lambda _: nullcontext()))
