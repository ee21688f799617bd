import random

import pytest
import torch
from torch.nn import functional as F

import safetrain
from safetrain._adapt.resolution import shrink, smaller, spatial_size


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(2, 3, 32, 48), (2,)], (32, 48)),
        ([(2, 5, 3, 32, 48), (2, 5, 1, 16, 24)], (32, 48)),
        ([(2, 77, 768), (2, 3, 32, 32)], (32, 32)),
        ([(2, 100, 1, 1), (2, 100)], None),
        ([], None),
    ],
)
def test_spatial_size(shapes, expected):
    assert spatial_size([torch.empty(shape) for shape in shapes]) == expected


def sizes_below(size, floor, multiple):
    while (size := smaller(size, floor, multiple)) is not None:
        yield size


def test_sizes_keep_their_proportions_until_a_side_reaches_its_floor():
    assert list(sizes_below((256, 512), 128, 8))[:3] == [(192, 384), (144, 288), (128, 216)]
    assert list(sizes_below((512, 1024), (256, 512), 64))[-1] == (256, 512)
    assert smaller((20, 20), 24, 4) is None


def test_sizes_fall_by_whole_multiples_to_the_floor():
    pick = random.Random(0)
    for _ in range(500):
        multiple, floor = pick.choice([1, 4, 64]), pick.randint(1, 200)
        lowest = -(-floor // multiple) * multiple
        size = (lowest + pick.randint(1, 900), lowest + pick.randint(1, 900))
        for height, width in sizes_below(size, floor, multiple):
            assert height % multiple == width % multiple == 0
            assert height <= size[0] and width <= size[1] and (height, width) != size
            size = height, width
        assert size == (lowest, lowest)


@pytest.mark.parametrize(
    ("window", "top", "left"), [((0, 0), 0, 0), ((0.5, 0.3), 2, 2), ((0.999, 0.999), 4, 6)]
)
def test_a_crop_takes_one_window_from_everything_aligned(window, top, left):
    aligned = [torch.randn(2, 3, 8, 12), torch.randint(9, (2, 8, 12)), torch.randn(2, 5, 2, 8, 12)]
    others = [torch.randn(2, 100, 1, 1), torch.randn(2, 7, 16), torch.randn(8, 12), torch.tensor(3)]
    result = shrink(aligned + others, (4, 6), "crop", window)
    for before, after in zip(aligned, result, strict=False):
        assert torch.equal(after, before[..., top : top + 4, left : left + 6])
        assert after.is_contiguous()
    assert all(after is before for before, after in zip(others, result[3:], strict=True))


@pytest.mark.parametrize("how", ["crop", "resize"])
def test_a_small_batch_is_not_enlarged(how):
    image = torch.randn(1, 3, 8, 20)
    assert shrink([image], (32, 32), how, (0.5, 0.5))[0] is image
    assert shrink([image], (16, 16), how, (0.5, 0.5))[0].shape == (1, 3, 8, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_images_and_videos_are_blended(dtype):
    video = torch.rand(2, 3, 3, 16, 24).to(dtype)
    (result,) = shrink([video], (12, 10), "resize", (0, 0))
    expected = F.interpolate(video.double().flatten(0, 1), (12, 10), mode="bilinear", antialias=True)
    torch.testing.assert_close(result, expected.to(dtype).view(2, 3, 3, 12, 10))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float32])
@pytest.mark.parametrize("classes", [2, 35])
def test_labels_and_masks_stay_discrete(dtype, classes):
    labels = torch.randint(classes, (2, 16, 24)).to(dtype)
    _, result = shrink([torch.rand(2, 3, 16, 24), labels], (12, 10), "resize", (0, 0))
    expected = F.interpolate(labels[:, None].double(), (12, 10), mode="nearest-exact")[:, 0]
    assert result.dtype == dtype
    assert torch.equal(result.double(), expected)


def test_probabilities_stay_probabilities():
    soft = torch.ones(1, 1, 97, 89)
    soft[..., 0, 0] = 0.5
    assert all(shrink([soft], (side, side), "resize", (0, 0))[0].max() <= 1 for side in range(20, 80))


@pytest.mark.parametrize("how", ["crop", "resize"])
@pytest.mark.parametrize("shape", [(2, 3, 8, 8), (2, 8, 8)])
def test_differing_sizes_ask_for_a_function(how, shape):
    with pytest.raises(safetrain.UsageError, match=r"32x32 images.*8, 8\].*shrink=lambda args, size"):
        shrink([torch.rand(2, 3, 32, 32), torch.rand(shape)], (16, 16), how, (0, 0))
