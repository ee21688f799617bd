import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

from safetrain import DeviceError, device_guard
from safetrain._guards.base import watching
from safetrain._guards.calls import CallCheckMode
from safetrain._guards.device_rules import device_fault

JOINS = ["cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack", "row_stack", "column_stack"]
CALLS = {
    **{name: lambda a, b, name=name: getattr(torch, name)([a, b]) for name in JOINS},
    "cat by keyword": lambda a, b: torch.cat(tensors=(a, b), dim=1),
    "cat with out": lambda a, b: torch.cat([a, a], out=b.new_empty(0)),
    "stack of scalars": lambda a, b: torch.stack([a.sum(), b.sum()]),
    "operator": lambda a, b: a * b,
    "keyword": lambda a, b: torch.add(a, other=b),
    "out": lambda a, b: torch.neg(a, out=b),
    "in place": lambda a, b: a.mul_(b),
    "linear": lambda a, b: F.linear(a, b),
    "convolution": lambda a, b: F.conv1d(a[None], b[..., None]),
    "loss": lambda a, b: F.mse_loss(a, b),
    "einsum": lambda a, b: torch.einsum("ij,jk", a, b),
    "aten": lambda a, b: torch.ops.aten.add.Tensor(a, b),
}


@pytest.mark.parametrize("name", CALLS)
def test_cpu_against_meta(name):
    with device_guard():
        CALLS[name](torch.ones(2, 2, device="meta"), torch.ones(2, 2, device="meta"))
        with pytest.raises(DeviceError, match=r"(?s)at .*test_device.py:\d+.*cpu .*<- not on meta"):
            CALLS[name](torch.ones(2, 2, device="meta"), torch.ones(2, 2))


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("name", [*JOINS, "cat by keyword", "operator", "out", "in place", "linear"])
def test_a_gpu_against_the_cpu_or_another_gpu(name, other):
    with FakeTensorMode(), device_guard():
        a, b = torch.empty(2, 2, device="cuda:0"), torch.empty(2, 2, device=other)
        with pytest.raises(DeviceError, match=rf"{other} .*<- not on cuda:0"):
            CALLS[name](a, b)


def test_names_the_layer_and_what_stayed_behind():
    model = nn.Sequential(nn.Linear(2, 2, device="meta"), nn.Sequential(nn.Linear(2, 2)))
    with device_guard():
        with pytest.raises(
            DeviceError, match=r"(?s)in Sequential.1.0 \(Linear\).*weight +cpu.*Move the layer"
        ):
            model(torch.ones(2, device="meta"))
        with pytest.raises(
            DeviceError, match=r"(?s)in Sequential.0 \(Linear\).*argument 1 +cpu .*<- not on meta"
        ):
            model(torch.ones(2))


def test_what_torch_allows_raises_no_alarm():
    there, here, index = torch.ones(2, 2, device="meta"), torch.ones(2, 2), torch.tensor([0, 1])
    with device_guard():
        results = [
            there * torch.tensor(2.0),
            torch.tensor(2.0) * there,
            there.add_(torch.tensor(2.0)),
            torch.where(there > 0, there, torch.tensor(0.0)),
            there[index],
            there[here > 0],
            here.to(there),
            here.type_as(there),
            there.copy_(here),
            there.view_as(here),
            there.expand_as(here),
            there.new_tensor(here.tolist()),
            there.view(torch.tensor([4])),
            there.tensor_split(index)[0],
            torch.broadcast_tensors(there, here)[0],
            nn.Linear(2, 2).to("meta")(there),
        ]
        there[0] = here[0]
        assert there.is_same_size(here)
        torch._foreach_add_([there, here], [there, here])
    assert {result.device.type for result in results} == {"meta"}


def test_torchs_own_layers_and_optimizers_raise_no_alarm():
    with torch.device("meta"):
        attention, convolution = nn.TransformerEncoderLayer(4, 2, 8), nn.Sequential(nn.Conv1d(4, 4, 1))
        model, x = nn.ModuleList([attention, convolution.append(nn.BatchNorm1d(4))]), torch.ones(2, 4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    with device_guard():
        F.mse_loss(F.interpolate(convolution(attention(x)), scale_factor=2)[..., :4], x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert len(optimizer.state) == len(list(model.parameters()))


@pytest.mark.parametrize(
    ("func", "args", "fault"),
    [
        (torch.Tensor.__getitem__, lambda t: (t("cpu", 3), t("cuda:0", 2).long()), True),
        (torch.Tensor.__getitem__, lambda t: (t("cuda:1", 3), (t("cuda:0", 2).long(),)), True),
        (torch.Tensor.__getitem__, lambda t: (t("cpu", 3), t("cuda:0").long()), False),
        (torch.Tensor.__setitem__, lambda t: (t("cpu", 3), 0, t("cuda:0")), False),
        (torch.Tensor.add_, lambda t: (t("cpu"), t("cuda:0")), True),
        (torch.Tensor.__iadd__, lambda t: (t("cuda:0"), t("cpu")), False),
        (torch.add, lambda t: (t("cuda:0"), t("cuda:1")), True),
        (torch.add, lambda t: (t("cpu", 3), t("cuda:1")), True),
        (torch.Tensor.narrow, lambda t: (t("cpu", 3), 0, 0, t("cuda:0").long()), False),
        (torch.Tensor.backward, lambda t: (t("cuda:1"), [t("cuda:0", 3)]), False),
        (torch.gru, lambda t: (t("cuda:0", 3), t("cpu", 3).long(), t("cuda:0", 3)), False),
        (torch.gru, lambda t: (t("cuda:0", 3), t("cpu", 3)), True),
        (F.ctc_loss, lambda t: (t("cuda:0", 3), t("cpu", 3).long()), False),
        (torch.distributed.all_gather, lambda t: ([t("cuda:0", 3)], t("cuda:1", 3)), False),
        (lambda a, b: None, lambda t: (t("cuda:0", 3), t("cpu", 3)), False),
    ],
)
def test_rules_for_gpus(func, args, fault):
    with FakeTensorMode():
        operands = args(lambda device, *shape: torch.empty(shape, device=device))
        assert (device_fault(func, operands, {}) is not None) == fault


def test_a_watch_records_and_torchs_error_gains_a_note():
    found = []
    with watching(CallCheckMode(found.append)), pytest.raises(RuntimeError) as caught:
        torch.cat([torch.ones(2), torch.ones(2, device="meta")])
    assert [type(finding) for finding in found] == [DeviceError]
    assert not isinstance(caught.value, DeviceError) and "tensors[1]  meta" in caught.value.__notes__[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_cpu_against_a_real_gpu(name):
    with device_guard():
        CALLS[name](torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device="cuda"))
        with pytest.raises(DeviceError, match="not on cuda:0"):
            CALLS[name](torch.ones(2, 2, device="cuda"), torch.ones(2, 2))
