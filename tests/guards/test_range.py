import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from safetrain import RangeError, UsageError, check_labels, device_guard, range_guard
from safetrain._guards.base import watching
from safetrain._guards.calls import CallCheckMode
from tests.guards.support import footprint


def one_hot_map(labels):
    return labels.new_zeros(len(labels), 35, *labels.shape[2:]).scatter_(1, labels.long(), 1.0)


def test_rgb_values_used_as_labels():
    labels, colours = torch.randint(35, (2, 1, 8, 8)).float(), torch.randint(256, (2, 3, 8, 8)).float()
    with range_guard():
        assert one_hot_map(labels).sum() == labels.numel()
        with pytest.raises(RangeError, match=r"(?s)scatter_ .* at .*test_range.py:\d+.*from 0 to 34.*RGB"):
            one_hot_map(colours)
    check_labels(labels, 35)
    with pytest.raises(RangeError, match="RGB"):
        check_labels(colours, 35)


def test_raw_scores_going_to_bce():
    scores, ones = torch.tensor([0.3, -2.0, 4.0], requires_grad=True), torch.ones(3)
    with range_guard():
        F.binary_cross_entropy(scores.sigmoid(), ones).backward()
        F.binary_cross_entropy_with_logits(scores, ones).backward()
        with pytest.raises(RangeError, match=r"(?s)2 of 3 .* -2, 4\. The first is -2, at \[1\].*WithLogits"):
            nn.BCELoss()(scores, ones)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_nan_going_to_bce_is_reported_as_a_nan(dtype):
    values = torch.tensor([0.5, float("nan")], dtype=dtype)
    with range_guard(), pytest.raises(RangeError, match=r"got NaN in its inputs.*at \[1\]") as caught:
        F.binary_cross_entropy(values, torch.ones_like(values))
    assert "logits" not in str(caught.value)


def test_a_target_just_over_one_is_not_rounded_in_the_message():
    with range_guard(), pytest.raises(RangeError, match=r"targets .* 1\.0000001"):
        F.binary_cross_entropy(torch.rand(1), torch.tensor([1.0000001]))


def test_correct_code_raises_no_alarm():
    scores = torch.randn(3, 4, requires_grad=True)
    with range_guard():
        F.cross_entropy(scores, torch.tensor([0, -100, 3]))
        nn.CrossEntropyLoss(ignore_index=255)(scores, torch.tensor([0, 255, 3]))
        F.cross_entropy(scores, torch.rand(3, 4) * 7)
        assert torch.equal(scores[torch.tensor([-1, -3])], scores[[2, 0]])
        assert len(list(scores)) == 3
        scores.to("meta").gather(1, torch.full((3, 1), 9, device="meta"))
        scores.to_sparse().index_select(0, torch.tensor([-1]))


def test_nothing_is_written_before_the_error():
    x = torch.zeros(3)
    with range_guard(), pytest.raises(RangeError):
        x.index_add_(0, torch.tensor([0, 1, 5]), torch.ones(3))
    assert not x.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[7],
        lambda x: x.gather(5, torch.tensor([9])),
        lambda x: x.gather(0, torch.tensor([9.0])),
        lambda x: x[torch.tensor([9]), 0],
        lambda x: x[torch.tensor([9.0])],
        lambda x: x[1.5],
    ],
)
def test_other_mistakes_keep_torchs_error(call):
    with pytest.raises((IndexError, RuntimeError, TypeError)) as plain:
        call(torch.zeros(3))
    with range_guard(), pytest.raises(plain.type) as guarded:
        call(torch.zeros(3))
    assert str(guarded.value) == str(plain.value)


def test_under_vmap_and_grad():
    table = torch.randn(3, 2)
    rows = torch.func.vmap(torch.func.grad(lambda table, i: F.embedding(i, table).sum()), (None, 0))
    with range_guard():
        assert rows(table, torch.tensor([[0], [2]])).sum() == 4
        with pytest.raises(RangeError):
            rows(table, torch.tensor([[0], [3]]))


def test_a_watch_records_and_lets_torch_go_on():
    found = []
    with watching(CallCheckMode(found.append, ranges=True)), pytest.raises(IndexError):
        torch.zeros(2)[torch.tensor([2])]
    assert [type(finding) for finding in found] == [RangeError]


def checked_steps(guard, steps=12):
    @guard
    def step():
        with guard:  # Not a step of its own.
            return torch._C._len_torch_function_stack()

    return [number for number in range(1, steps + 1) if step() == 1]


@pytest.mark.parametrize("guard", [range_guard, device_guard])
@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, list(range(1, 13))),
        ({"first": 2}, [1, 2]),
        ({"first": 0}, []),
        ({"every": 5}, [1, 6, 11]),
        ({"first": 2, "every": 4}, [1, 2, 6, 10]),
    ],
)
def test_first_and_every(guard, limits, expected):
    assert checked_steps(pickle.loads(pickle.dumps(guard(**limits)))) == expected


def test_an_unchecked_step_gets_torchs_error_and_nothing_is_left_behind():
    before, guard = footprint(), range_guard(first=1)
    for error in RangeError, IndexError:
        with pytest.raises(error), guard:
            torch.zeros(2)[torch.tensor([2])]
    assert footprint() == before


@pytest.mark.parametrize("guard", [range_guard, device_guard])
def test_bad_arguments(guard):
    async def step():
        pass

    for limits in {"first": -1}, {"every": 0}, {"every": 1.5}, {"first": True}:
        with pytest.raises(UsageError, match="number of steps"):
            guard(**limits)
    with pytest.raises(UsageError, match=rf"@{guard.__name__}\(\)"):
        guard(lambda: None)
    with pytest.raises(UsageError, match="async"):
        guard()(step)


def test_check_labels_gives_values_count_and_first_position():
    with pytest.raises(RangeError) as caught:
        check_labels(torch.tensor([[0, 1, 255], [9, -2, 9]]), 3, ignore=255)
    assert str(caught.value).splitlines()[0] == (
        "Labels for 3 classes must be whole numbers from 0 to 2 or 255, but 3 of 6 in int64 [2, 3] are not: "
        "-2, 9. The first is 9, at [1, 0]."
    )


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (torch.arange(16.0).view(1, 4, 4) / 255, "dividing by 255"),
        (torch.linspace(-1, 1, 16).view(1, 4, 4), "normalised image"),
        (torch.tensor([[3.0, 4.5], [6.0, 6.0]]), "nearest"),
        (np.array([[[128, 64, 128], [0, 0, 142]]], dtype=np.uint8), "RGB"),
        ([0, 255], "ignore=255"),
        ([1, 20], "count from 1"),
        (torch.tensor([1.0, float("nan")]), "not: NaN"),
        (torch.tensor([float("inf")]), "not: inf"),
        (torch.tensor(77), "Correct the labels"),
    ],
)
def test_check_labels_says_what_the_values_look_like(labels, words):
    with pytest.raises(RangeError, match=words):
        check_labels(labels, 20)


@pytest.mark.parametrize(
    "dtype",
    [torch.uint8, torch.int8, torch.uint16, torch.int64, torch.float16, torch.bfloat16, torch.float64],
)
def test_check_labels_in_any_dtype(dtype):
    labels = torch.tensor([0, 100]).to(dtype)
    check_labels(labels, 300)
    check_labels(labels, np.int64(5), ignore=[7, 100])
    check_labels(labels, 5, ignore=torch.tensor(100))
    with pytest.raises(RangeError, match="not: 100"):
        check_labels(labels, 5, ignore=356)  # 356 wraps to 100 in eight bits.


def test_check_labels_takes_arrays_as_files_give_them():
    array = np.frombuffer(np.arange(6).astype(">u2").tobytes(), ">u2").reshape(2, 3)[:, ::-1]
    check_labels(array, 6)
    check_labels(torch.empty(0, 3), 1)
    check_labels(torch.tensor([True, False]), 2)
    with pytest.raises(RangeError, match=r"at \[1, 0\]"):
        check_labels(array, 5)


@pytest.mark.parametrize(
    "arguments", [(None, 3), (["cat"], 3), ([1j], 3), ([0], 0), ([0], 2.5), ([0], 3, "x"), ([0], 3, 0.5)]
)
def test_check_labels_bad_arguments(arguments):
    with pytest.raises(UsageError, match="check_labels"):
        check_labels(*arguments)


@pytest.mark.gpu
def test_cuda_still_works_after_a_caught_bad_label():
    scores, labels = torch.randn(2, 3, device="cuda"), torch.tensor([0, 3], device="cuda")
    calls = [
        lambda: F.cross_entropy(scores, labels),
        lambda: F.embedding(labels, scores),
        lambda: scores.scatter(1, labels[:, None], 1.0),
        lambda: scores[:, [0, 3]],
        lambda: F.binary_cross_entropy(scores + 9, torch.ones_like(scores)),
        lambda: check_labels(labels, 3),
    ]
    for call in calls:
        with range_guard(), pytest.raises(RangeError):
            call()
        torch.cuda.synchronize()
        assert F.cross_entropy(scores, labels.clamp(max=2)).isfinite()
