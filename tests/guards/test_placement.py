from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence

from safetrain import DeviceError, UsageError, check_devices
from tests.guards.support import batch, net


def stepped(kind, model):
    optimizer = kind(model.parameters())
    model(batch()).sum().backward()
    optimizer.step()
    return optimizer


def move_in_place(model):
    """What `.to` does between the CPU and a GPU: the parameters stay the same objects."""
    model.zero_grad()
    for tensor in (*model.parameters(), *model.buffers()):
        moved = tensor.detach().to("meta")
        torch.utils.swap_tensors(tensor, nn.Parameter(moved) if isinstance(tensor, nn.Parameter) else moved)


def test_stray_parameter_and_buffer():
    model = net().to("meta")
    check_devices(model)
    model[3] = nn.Linear(4, 4)
    model[1].running_mean = torch.zeros(4)
    with pytest.raises(
        DeviceError, match=r"(?s)3 of 9 .* not on meta.*\.3\.weight +cpu.*\.1\.running_mean +cpu"
    ):
        check_devices(model)


def test_a_batch_follows_the_model_however_it_is_nested():
    @dataclass
    class Batch:
        maps: dict
        path: str

    model, there = nn.Linear(4, 4, device="meta"), batch().to("meta")
    packed = PackedSequence(there, torch.tensor([8]))
    check_devices(model, [Batch({"image": there, "weight": torch.tensor(1.0)}, "a.png"), packed, None])
    with pytest.raises(DeviceError, match=r"argument 2\[0\].maps\['labels'\] +cpu"):
        check_devices(model, [Batch({"labels": batch()}, "a.png"), batch(), batch(), batch()])


@pytest.mark.parametrize(
    ("plain", "proper"),
    [
        (lambda: [nn.ReLU(), nn.Linear(4, 4)], nn.ModuleList),
        (lambda: (nn.BatchNorm1d(4, affine=False),), nn.ModuleList),
        (lambda: {"head": nn.Linear(4, 4)}, nn.ModuleDict),
        (lambda: [nn.Parameter(torch.ones(1))], nn.ParameterList),
    ],
)
def test_layers_in_a_plain_list_or_dict(plain, proper):
    model = nn.Sequential(net())
    model[0].extra = plain()
    with pytest.raises(DeviceError, match=r"(?s)Sequential\.0\.extra\[.*nn\.ModuleList"):
        check_devices(model)
    check_devices(model, model[0].extra)
    model[0].extra = proper(plain())
    check_devices(model)


def test_harmless_lists_raise_no_alarm():
    model = nn.ModuleList([net(), nn.LSTM(4, 4), nn.LazyLinear(3), nn.utils.spectral_norm(nn.Linear(4, 4))])
    model.aliases, model.activations, model[0].parent = [model[1]], {"relu": nn.ReLU()}, [model]
    model.aliases.append(model.aliases)
    for thing in model, model[0], nn.DataParallel(model.cpu()).cpu(), model.parameters():
        assert check_devices(thing) is None


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam, torch.optim.RMSprop])
def test_optimizer_state_left_on_the_cpu(kind):
    model = net()
    optimizer = stepped(kind, model)
    check_devices(model, optimizer)
    move_in_place(model)
    for things in (model, optimizer), (optimizer,):
        with pytest.raises(DeviceError, match=r"(?s)state\['\w+_avg'\] +cpu.*load_state_dict") as caught:
            check_devices(*things)
        assert "['step']" not in str(caught.value)
    optimizer.load_state_dict(optimizer.state_dict())
    check_devices(model, optimizer)


def test_optimizer_holds_replaced_parameters():
    model, latent = net(), torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), latent])
    check_devices(model, optimizer, latent)
    model[3] = nn.Linear(4, 4)
    with pytest.raises(DeviceError, match=r"2 of the 7 parameters of SGD \(argument 2\) are in none"):
        check_devices(model, optimizer, latent)


def test_a_model_split_on_purpose_can_be_declared():
    with FakeTensorMode():
        model = nn.Sequential(nn.Module(), nn.Module())
        for number, layer in enumerate(model):
            layer.register_buffer("weight", torch.empty(4, device=f"cuda:{number}"))
        check_devices(model, devices=["cuda:0", "cuda:1"])
        check_devices(model, devices="cuda")
        with pytest.raises(DeviceError, match=r"(?s)1\.weight +cuda:1.*devices=\["):
            check_devices(model)
        with pytest.raises(DeviceError, match=r"0\.weight +cuda:0"):
            check_devices(model, devices=["cpu", "cuda:1"])
        model[0].register_buffer("bias", model[1].weight)
        with pytest.raises(DeviceError, match=r"The layer Sequential\.0 is on several devices"):
            check_devices(model, devices=["cuda:0", "cuda:1"])


@pytest.mark.parametrize(
    "call",
    [
        check_devices,
        lambda: check_devices("cuda"),
        lambda: check_devices(net(), devices="gpu"),
        lambda: check_devices(net(), devices=[]),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(UsageError, match="check_devices"):
        call()
