"""Tiles give what the untiled function gives, or a warning or an error says why not."""

import copy
import logging
import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from safetrain import SplitWarning, oom_guard
from tests.memory.games import Tape, oom


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def tiled(function, most, *, sizes=None, rungs=("tile",), **options):
    """The function under a guard, on a device with room for images of `most` pixels a side."""

    def step(x, *args, **kwargs):
        if max(x.shape[-2:]) > most:
            raise oom()
        if sizes is not None:
            sizes.append(tuple(x.shape[-2:]))
        return function(x, *args, **kwargs)

    return oom_guard(rungs=rungs, **options)(step)


def convolutions(*middle, depth=2):
    layers = [nn.Conv2d(2, 2, 3, padding=1) for _ in range(depth)]
    return nn.Sequential(layers[0], *middle, nn.Tanh(), *layers[1:]).eval()


def random_network(pick):
    """Halves its input up to twice, and doubles or trebles it up to twice."""

    def convolution(stride):
        kernel, dilation = pick.choice([(1, 1), (3, 1), (3, 1), (3, 2), (5, 1)])
        padding = pick.choice([1, 1, 1, 0]) * (kernel // 2) * dilation
        mode = pick.choice(["zeros", "reflect", "replicate"])
        return nn.Conv2d(2, 2, kernel, stride, padding, dilation, padding_mode=mode)

    layers = [convolution(1)]
    for _ in range(pick.randint(0, 2)):
        layers += [pick.choice([convolution(2), nn.MaxPool2d(2), nn.AvgPool2d(2, ceil_mode=True)]), nn.Tanh()]
    layers += [convolution(1), nn.BatchNorm2d(2)]
    for _ in range(pick.randint(0, 2)):
        ways = [
            nn.ConvTranspose2d(2, 2, 4, 2, 1),
            nn.Upsample(scale_factor=3),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Sequential(nn.Conv2d(2, 8, 1), nn.PixelShuffle(2)),
        ]
        layers.append(pick.choice(ways))
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(16, 400))]
)
def test_any_network_of_convolutions_gives_the_untiled_result(seed):
    pick = random.Random(seed)
    network = random_network(pick)
    x = torch.randn(pick.randint(1, 2), 2, pick.randint(40, 150), pick.randint(111, 150))
    x = x.mT if pick.random() < 0.5 else x
    step = tiled(network, 110)
    torch.testing.assert_close(step(x), network(x))
    assert step.plan.tile <= 110


@pytest.mark.parametrize("stride", [3, 6, 16, 32])
def test_the_stride_is_found(stride):
    network = nn.Sequential(nn.Conv2d(2, 2, stride, stride), nn.ConvTranspose2d(2, 2, stride, stride))
    x = torch.randn(1, 2, 165, 147)
    torch.testing.assert_close(tiled(network, 120)(x), network(x))
    torch.testing.assert_close(tiled(network[0], 120)(x), network[0](x))


def test_a_stride_that_is_not_found_is_given_as_multiple_of():
    def blocks(x):
        return x - F.interpolate(F.avg_pool2d(x, 7), scale_factor=7)  # Other sizes raise.

    x = torch.randn(1, 2, 70, 63)
    with pytest.raises(RuntimeError, match="multiple_of"):
        tiled(blocks, 50)(x)
    torch.testing.assert_close(tiled(blocks, 50, multiple_of=7)(x), blocks(x))


def test_tiles_have_the_remainder_that_the_image_has():
    def needs_one_over(x):
        assert x.shape[-1] % 4 == x.shape[-2] % 4 == 1
        return x.sin()

    x = torch.randn(1, 1, 65, 49)
    torch.testing.assert_close(tiled(needs_one_over, 40)(x), x.sin())


@dataclass
class Result:
    image: torch.Tensor
    others: dict
    name: str


def test_several_inputs_and_outputs():
    network = convolutions()

    def paint(x, mask, guide, *, code, kernel, name):
        y = network(x * mask + F.interpolate(guide["half"], scale_factor=2) + code)
        y = F.conv2d(y, kernel, padding=1)
        others = {"classes": y.argmax(1), "small": F.avg_pool2d(y, 4), "code": code, "nothing": None}
        return Result(y, others, name)

    args = torch.randn(2, 2, 60, 90), torch.rand(60, 90) > 0.5, {"half": torch.randn(2, 1, 30, 45)}
    kwargs = {"code": torch.randn(2, 2, 1, 1), "kernel": torch.randn(2, 2, 3, 3), "name": "cat"}
    found, expected = tiled(paint, 48)(*args, **kwargs), paint(*args, **kwargs)
    assert found.name == "cat"
    torch.testing.assert_close((found.image, found.others), (expected.image, expected.others))


def test_batch_dim_passes_another_image_whole():
    def stylise(x, style):
        return x * style.std((2, 3), keepdim=True)

    x = torch.randn(1, 2, 40, 40)
    for style in (torch.randn(1, 2, 20, 20), torch.randn(1, 2, 80, 80)):
        step = oom_guard(rungs=["tile"], batch_dim={"style": None})(
            lambda x, style: stylise(x, style) if x.shape[-1] < 30 else (_ for _ in ()).throw(oom())
        )
        torch.testing.assert_close(step(x, style), stylise(x, style))


@pytest.mark.parametrize("shape", [(2, 50, 41), (1, 3, 2, 50, 41), (1, 2, 1, 200), (1, 2, 90, 7)])
def test_single_images_videos_and_strips(shape):
    def smooth(x):
        return F.avg_pool2d(x.flatten(0, -3), 3, 1, 1).view(x.shape)

    x = torch.randn(shape)
    torch.testing.assert_close(tiled(smooth, 30)(x), smooth(x))


def test_the_overlap_grows_until_neighbours_agree_and_is_remembered():
    network, sizes = partial(F.conv2d, weight=torch.randn(2, 2, 3, 3), padding=13, dilation=13), Tape()
    x = torch.randn(1, 2, 130, 130)
    x[..., :80, :] = 0  # The first neighbours agree at any overlap.
    step = tiled(network, 64, sizes=sizes)
    torch.testing.assert_close(step(x), network(x))
    searched = len(sizes)
    sizes.clear()
    torch.testing.assert_close(step(x), network(x))
    assert len(sizes) < searched


@pytest.mark.parametrize("left", range(36, 66, 6))
def test_a_small_hole_beside_a_seam_is_painted_as_in_the_whole(left):
    network, x, mask = nn.Conv2d(2, 2, 25, padding=12), torch.randn(1, 2, 8, 130), torch.zeros(8, 130)
    mask[:, left : left + 2] = 1

    def inpaint(x, mask):
        return torch.where(mask > 0, network(x), x)

    torch.testing.assert_close(tiled(inpaint, 64)(x, mask), inpaint(x, mask))


def test_a_given_overlap_is_kept_and_checked():
    network, x = convolutions(depth=6), torch.randn(1, 2, 70, 70)
    torch.testing.assert_close(tiled(network, 40, overlap=12)(x), network(x))
    wide = nn.Conv2d(2, 2, 25, padding=12)
    with pytest.warns(SplitWarning, match="neighbouring tiles differ.*Raise overlap="):
        assert tiled(wide, 40, overlap=2)(x).shape == x.shape


@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(2), nn.GroupNorm(1, 2)])
def test_a_norm_over_the_image_is_named_once(norm):
    network, x = convolutions(norm), torch.randn(1, 2, 80, 80)
    step = tiled(network, 60)
    with pytest.warns(SplitWarning, match=f"blended.*{type(norm).__name__} takes statistics") as caught:
        found, _ = step(x), step(x)
    assert [each.filename for each in caught] == [__file__]
    assert 0 < (found - network(x)).abs().mean() < 0.1 * network(x).std()


def test_a_norm_is_named_where_a_mask_hides_it_from_the_seams():
    network, x, mask = convolutions(nn.InstanceNorm2d(2)), torch.randn(1, 2, 60, 60), torch.zeros(60, 60)
    mask[:4, :4] = 1
    with pytest.warns(SplitWarning, match="InstanceNorm2d"):
        found = tiled(lambda x, mask: torch.where(mask > 0, network(x), x), 45)(x, mask)
    assert torch.equal(found[..., 4:, :], x[..., 4:, :])


def test_batch_norm_is_exact_only_in_eval_mode():
    network, x = convolutions(nn.BatchNorm2d(2)), torch.randn(1, 2, 50, 50)
    torch.testing.assert_close(tiled(network, 40)(x), network(x))
    with pytest.warns(SplitWarning, match=r"BatchNorm2d.*\.eval\(\)"):
        tiled(network.train(), 40)(x)


def test_a_norm_that_sees_only_another_image_raises_no_alarm():
    encoder = nn.Sequential(nn.InstanceNorm2d(2), nn.AdaptiveMaxPool2d(1))
    x, style = torch.randn(1, 2, 50, 50), torch.randn(1, 2, 9, 11)
    torch.testing.assert_close(tiled(lambda x, s: x * encoder(s), 40)(x, style), x * encoder(style))


def test_blending_leaves_no_seam():
    ramp = torch.linspace(0, 1, 100)
    x = (ramp + ramp[:, None])[None, None]
    with pytest.warns(SplitWarning, match="whole image's statistics"):
        found = tiled(lambda x: x.mean().expand(x.shape), 50)(x)
    assert found.max() - found.min() > 0.8
    assert max(found.diff(dim=dim).abs().max() for dim in (2, 3)) < 0.05


@pytest.mark.parametrize("function", [torch.randn_like, lambda x: x.flip(-1), lambda x: x.cumsum(-2)])
def test_what_is_not_local_warns(function):
    with pytest.warns(SplitWarning, match="neighbouring tiles differ"):
        tiled(function, 30)(torch.randn(1, 1, 40, 40))


def test_nan_and_infinity_stay_where_they_are():
    x = torch.randn(1, 1, 40, 40).relu() - (torch.rand(40, 40) < 0.2).float()
    torch.testing.assert_close(tiled(torch.log, 30)(x), x.log(), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.mean(), r"shape \[\]"),
        (lambda x: x.mean((2, 3)), r"shape \[1, 2\]"),
        (lambda x: x.mean().item(), "a float"),
        (lambda x: {"image": x, "error": x.abs().mean()}, r"result\['error'\]"),
        (lambda x: F.interpolate(x, (16, 16)), "not an image"),
        (lambda x: x.permute(0, 2, 3, 1), "not an image"),
        (lambda x: None, "no image"),
    ],
)
def test_what_is_not_an_image_is_refused(function, words):
    step = tiled(function, 30)
    with pytest.raises(safetrain.OutOfMemoryError, match=f"can't run in tiles.*{words}"):
        step(torch.randn(1, 2, 40, 40))
    assert step.plan.tile is None


@pytest.mark.parametrize("how", ["forward", "gan_step", "by hand", "nothing saved"])
def test_gradients_are_refused_and_nothing_changes(how):
    network = convolutions()
    optimizer, before = torch.optim.SGD(network.parameters(), 1), copy.deepcopy(network.state_dict())

    def train(x):
        y = x + network[0].bias[:, None, None] if how == "nothing saved" else network(x)
        if how == "gan_step":
            safetrain.gan_step(G=(y.mean(), optimizer))
        elif how != "forward":
            y.sum().backward()
            optimizer.step()
        return y.detach()

    with torch.enable_grad(), pytest.raises(safetrain.OutOfMemoryError, match=r"gradients are on.*no_grad"):
        tiled(train, 30)(torch.randn(1, 2, 40, 40))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in network.parameters())


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_turned_off_inside_or_outside(off):
    network, x = convolutions(), torch.randn(1, 2, 40, 40)
    with torch.enable_grad():
        inside = tiled(off()(network), 30)(x)
        with off():
            outside = tiled(network, 30)(x.clone())
    torch.testing.assert_close([inside, outside], [network(x)] * 2)


def test_the_next_rung_follows_a_refusal():
    step = tiled(lambda x: x.mean(), 30, rungs=["tile", "resolution"], min_resolution=8)
    assert step(torch.ones(1, 1, 40, 40)) == 1
    assert (step.plan.tile, step.plan.resolution) == (None, (30, 30))


def test_a_batch_is_split_and_then_tiled():
    network, x = convolutions(), torch.randn(3, 2, 40, 40)
    step = tiled(network, 30, rungs=["split", "tile"])
    torch.testing.assert_close(step(x), network(x))
    assert step.plan.describe() == "1 sample at a time, in tiles of up to 28 pixels"


def test_state_that_each_tile_changes_is_named():
    class Model(nn.Module):
        def forward(self, x):
            self.fake = x.mul_(2)
            return self.fake

    x = torch.randn(1, 1, 40, 40)
    with pytest.warns(SplitWarning, match=r"each tile changes `function\.fake`, an argument"):
        torch.testing.assert_close(tiled(Model(), 30)(x.clone()), 2 * x)


def test_spectral_norm_raises_no_alarm():
    network, x = nn.utils.spectral_norm(nn.Conv2d(2, 2, 3)).eval(), torch.randn(1, 2, 40, 40)
    torch.testing.assert_close(tiled(network, 30)(x), network(x))


def test_it_is_never_a_default_but_the_error_offers_it():
    with pytest.raises(safetrain.OutOfMemoryError, match="add 'tile' to rungs"):
        tiled(torch.sin, 30, rungs=None)(torch.randn(1, 1, 40, 40))


def test_when_no_tile_fits():
    with pytest.raises(safetrain.OutOfMemoryError, match="in tiles of up to 8 pixels"):
        tiled(torch.sin, 0)(torch.randn(1, 1, 20, 20))


def test_small_images_run_whole_and_the_plan_is_saved(caplog):
    sizes, x = Tape(), torch.randn(1, 1, 40, 40)
    step = tiled(torch.sin, 30, sizes=sizes)
    step(x)
    sizes.clear()
    step(x[..., :30, :30])
    assert sizes == [(30, 30)]
    again, without = tiled(torch.sin, 30), tiled(torch.sin, 30, rungs=None)
    again.load_state_dict(step.state_dict())
    without.load_state_dict(step.state_dict())
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        torch.testing.assert_close(again(x), x.sin())
    without(x[..., :30, :30].repeat(2, 1, 1, 1))
    assert not caplog.records
    assert (again.plan.tile, without.plan.tile) == (28, None)


def test_a_rehearsal_compares_tiles():
    x = torch.randn(1, 2, 64, 64)

    def rehearse(function):
        return tiled(function, 64).rehearse(x).rungs

    rungs = rehearse(convolutions(nn.Conv2d(2, 32, 1), nn.Conv2d(32, 2, 1)))
    assert rungs["tile"].exact
    assert rungs["tile"].peak < 0.8 * rungs["plain"].peak
    assert "InstanceNorm2d" in rehearse(convolutions(nn.InstanceNorm2d(2)))["tile"].differences[0]
    assert "can't run in tiles" in rehearse(torch.mean)["tile"].differences[0]


@pytest.mark.parametrize("overlap", [-1, 1.5, True, "8"])
def test_a_bad_overlap(overlap):
    with pytest.raises(safetrain.UsageError, match="overlap must be"):
        oom_guard(rungs=["tile"], overlap=overlap)


def test_overlap_needs_tiles_and_tiles_need_a_function():
    with pytest.raises(safetrain.UsageError, match=r"rungs=\['tile'\]"):
        oom_guard(overlap=8)
    with pytest.raises(safetrain.UsageError, match="'tile' rung"), oom_guard(rungs=["tile"]):
        pass


@pytest.mark.gpu
def test_on_a_gpu():
    network, x = convolutions().cuda(), torch.randn(1, 2, 40, 40, device="cuda")
    torch.testing.assert_close(tiled(network, 30)(x), network(x), atol=1e-2, rtol=0)  # It may use TF32.
    with pytest.warns(SplitWarning, match="blended"):
        assert tiled(lambda x: x - x.mean(), 30)(x).is_cuda
