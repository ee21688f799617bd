"""The advice in each of the guards' errors works. Each program takes `mended`, and differs by just what that says."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain as st
from tests.guards.support import batch, net

PROGRAMS = []
OTHER = "meta"  # a second device that every machine has


def advises(kind, advice, cures=(True,)):
    def register(program):
        for cure in cures:
            name = program.__name__ if cure is True else f"{program.__name__}: {cure}"
            PROGRAMS.append(pytest.param(program, kind, advice, cure, id=name))

    return register


@advises(
    st.ModeError,
    r"Call .train\(\).*evaluating.*frozen=.*requires_grad_",
    ["train", "evaluating", "frozen", "off"],
)
def left_in_eval_mode(mended):
    model = net()
    with st.evaluating(model) if mended == "evaluating" else nullcontext():
        model.eval()(batch())
    if mended == "train":
        model.train()
    model[1].requires_grad_(mended != "off")
    with st.mode_guard(model, frozen=[model[1]] if mended == "frozen" else ()):
        model(batch()).sum().backward()
    assert model[0].weight.grad.any()


@advises(st.UsageError, r"`with mode_guard\(G, D\):`")
def no_modules(mended):
    with st.mode_guard(*[net()] if mended else []):
        pass


@advises(st.UsageError, r"`@range_guard\(\)`")
def decorator_without_brackets(mended):
    (st.range_guard() if mended else st.range_guard)(batch)()


@advises(st.UsageError, r"Put the call inside `with device_guard\(...\):`")
def decorates_a_module(mended):
    with st.device_guard() if mended else nullcontext():
        (net() if mended else st.device_guard()(net()))(batch())


@advises(st.UsageError, r"Call it as cat\(\[image, labels\], dim=1\)")
def cat_of_one_tensor(mended):
    st.cat([batch(), batch()] if mended else batch(), dim=1)


@advises(st.DeviceError, "Create tensors.1. on meta, or pass device=", ["create", "device="])
def cat_across_devices(mended):
    labels = torch.zeros(8, 4, device=OTHER if mended == "create" else "cpu")
    st.cat([batch().to(OTHER), labels], device=OTHER if mended == "device=" else None)


@advises(st.ShapeError, r"give each a dimension with \[None\]")
def cat_of_scalars(mended):
    st.cat([each[None] if mended else each for each in torch.ones(2)])


@advises(st.ShapeError, "with unsqueeze, then expand")
def cat_of_other_ranks(mended):
    labels = torch.ones(8)
    st.cat([batch(), batch(), labels.unsqueeze(1).expand(8, 4) if mended else labels], 1)


@advises(st.ShapeError, "Pass a dim from -2 to 1")
def cat_along_a_missing_dim(mended):
    st.cat([batch(), batch()], 1 if mended else 2)


@advises(st.ShapeError, "crop or expand the odd one")
def cat_of_other_sizes(mended):
    st.cat([batch(), batch(), torch.ones(9, 4)[: 8 if mended else 9]], 1)


@advises(st.DeviceError, r'move it with .to\("meta"\)')
def an_input_left_behind(mended):
    with st.device_guard():
        net().to(OTHER)(batch().to(OTHER if mended else "cpu"))


@advises(st.DeviceError, r'Move the layer with .to\("meta"\)')
def a_layer_left_behind(mended):
    with st.device_guard():
        nn.Linear(4, 4).to(OTHER if mended else "cpu")(batch().to(OTHER))


@advises(st.DeviceError, r"after its last layer is added.*devices=", ["move", "declare"])
def a_late_layer(mended):
    model = net().to(OTHER).append(nn.Linear(4, 1))
    st.check_devices(
        model.to(OTHER) if mended == "move" else model,
        devices=["cpu", OTHER] if mended == "declare" else None,
    )


@advises(st.DeviceError, "Move it whole")
def half_a_layer(mended):
    layer = nn.Linear(4, 4)
    layer.bias = nn.Parameter(layer.bias.to(OTHER))
    st.check_devices(layer.to(OTHER) if mended else layer, devices=["cpu", OTHER])


@advises(st.DeviceError, "Use nn.ModuleList.*pass it to check_devices", ["ModuleList", "pass it"])
def layers_in_a_list(mended):
    model = net()
    model.heads = (nn.ModuleList if mended == "ModuleList" else list)([nn.Linear(4, 1)])
    st.check_devices(model, model.heads if mended == "pass it" else [])


@advises(st.DeviceError, "Build the optimizer after replacing layers")
def a_replaced_layer(mended):
    model = net()
    early = torch.optim.Adam(model.parameters())
    model[0] = nn.Linear(4, 4)
    st.check_devices(model, torch.optim.Adam(model.parameters()) if mended else early)


@advises(st.DeviceError, r"optimizer.load_state_dict\(optimizer.state_dict\(\)\)")
def state_left_behind(mended):
    weight = nn.Parameter(torch.ones(2, device=OTHER))
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    optimizer.state[weight]["momentum_buffer"] = torch.ones(2)
    if mended:
        optimizer.load_state_dict(optimizer.state_dict())
    st.check_devices(optimizer)


@advises(st.RangeError, "pass ignore=255")
def a_void_label(mended):
    st.check_labels(torch.tensor([0, 255]), 3, ignore=255 if mended else None)


@advises(st.RangeError, "subtract 1.*make room", ["subtract", "room"])
def classes_from_one(mended):
    st.check_labels(torch.tensor([1, 2, 3]) - int(mended == "subtract"), 4 if mended == "room" else 3)


@advises(st.RangeError, "Load label maps unscaled")
def labels_from_to_tensor(mended):
    st.check_labels(torch.arange(3) / (1 if mended else 255), 3)


@advises(st.RangeError, "Leave Normalize and ToTensor out")
def normalised_labels(mended):
    st.check_labels(torch.arange(3) if mended else torch.arange(3) / 255 * 2 - 1, 3)


@advises(st.RangeError, 'with mode="nearest"')
def interpolated_labels(mended):
    st.check_labels(F.interpolate(torch.tensor([[[0.0, 5.0]]]), 5, mode="nearest" if mended else "linear"), 6)


@advises(st.RangeError, "Map each colour to its class")
def colours_as_labels(mended):
    colours = torch.tensor([[128, 64, 128], [220, 20, 60]])
    st.check_labels((colours.unique(dim=0, return_inverse=True)[1] if mended else colours)[None], 2)


@advises(st.RangeError, "pass ignore_index=255")
def a_void_target(mended):
    with st.range_guard():
        F.cross_entropy(batch(), torch.tensor([255, *[0] * 7]), ignore_index=255 if mended else -100)


@advises(st.RangeError, "raise num_embeddings")
def a_small_table(mended):
    with st.range_guard():
        nn.Embedding(10 if mended else 5, 2)(torch.tensor([7, 9]))


@advises(st.RangeError, "Use binary_cross_entropy_with_logits.*sigmoid", ["logits", "sigmoid"])
def scores_as_probabilities(mended):
    bce = F.binary_cross_entropy_with_logits if mended == "logits" else F.binary_cross_entropy
    with st.range_guard():
        bce(batch().sigmoid() if mended == "sigmoid" else batch(), torch.ones(8, 4))


@advises(st.RangeError, r"clamp\(0, 1\)")
def noisy_targets(mended):
    targets = 1 + 0.1 * batch()
    with st.range_guard():
        F.binary_cross_entropy(batch().sigmoid(), targets.clamp(0, 1) if mended else targets)


@pytest.mark.parametrize(("program", "kind", "advice", "cure"), PROGRAMS)
def test_the_advice_works(program, kind, advice, cure):
    with pytest.raises(kind, match=advice):
        program(False)
    program(cure)
