import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from safetrain import DeviceError, ShapeError, UsageError, cat
from tests.guards.support import assert_same


def test_takes_sequences_dicts_and_generators_and_skips_none():
    a, b = torch.randn(2, 3), torch.randn(2, 1)
    for tensors in [a, None, b], (a, b), {"a": a, "none": None, "b": b}, iter([a, b]):
        assert_same(cat(tensors, -1), torch.cat([a, b], 1))


def test_image_and_labels_on_different_devices():
    image, labels = torch.zeros(2, 3, 4, 4, device="meta"), torch.zeros(2, 1, 4, 4, dtype=torch.long)
    with pytest.raises(DeviceError) as caught:
        cat({"labels": labels, "image": image}, dim=1)
    assert str(caught.value) == (
        "cat got operands on different devices:\n"
        "  'labels'  cpu   int64 [2, 1, 4, 4]    <- not on meta\n"
        "  'image'   meta  float32 [2, 3, 4, 4]\n"
        "Create 'labels' on meta, or pass device=\"meta\" to move the operands there."
    )
    assert cat({"labels": labels, "image": image}, dim=1, device="meta").shape == (2, 4, 4, 4)


def test_two_gpus():
    with FakeTensorMode():
        first, second = torch.empty(2, device="cuda:0"), torch.empty(2, device="cuda:1")
        assert cat([second, second]).device == second.device
        with pytest.raises(DeviceError, match=r"tensors\[2\] +cuda:0 .* <- not on cuda:1"):
            cat([second, None, first, second])


def test_a_long_list_shows_the_odd_one():
    tensors = [torch.zeros(2, 3)] * 500
    tensors[321] = torch.zeros(2, 4)
    with pytest.raises(ShapeError, match=r"tensors\[321\] .* <- not \[\*, 3\]\n  and 488 more"):
        cat(tensors)


def test_shape_errors_come_exactly_when_torch_raises():
    draw, refusals = random.Random(0), 0
    for _ in range(500):
        rank = draw.randint(0, 3)
        shapes = [
            [draw.choice([2, 2, 2, 2, 1, 0]) for _ in range(draw.choice([rank] * 5 + [1]))] for _ in range(3)
        ]
        tensors, dim = [torch.randn(shape) for shape in shapes], draw.randint(-2, 2)
        try:
            expected = torch.cat(tensors, dim)
        except (RuntimeError, IndexError):
            refusals += 1
            with pytest.raises(ShapeError, match=r"tensors\[2\] +cpu +float32"):
                cat(tensors, dim)
        else:
            assert_same(cat(tensors, dim), expected)
    assert 50 < refusals < 450


def test_running_out_of_memory_keeps_its_type():
    huge = torch.zeros(1, dtype=torch.uint8).expand(2**60)
    with pytest.raises(RuntimeError, match="allocate") as caught:
        cat([huge, huge])
    assert not isinstance(caught.value, ShapeError)


@pytest.mark.parametrize("tensors", [[], [None], {}, torch.zeros(2, 2), None, [torch.zeros(1), [1.0]], "ab"])
def test_bad_arguments(tensors):
    with pytest.raises(UsageError, match="Call it as"):
        cat(tensors)
