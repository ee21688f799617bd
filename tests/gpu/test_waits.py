"""How often the host waits for the device. Each wait leaves a GPU idle until Python has queued more work."""

import pytest
import torch
from torch import nn

import safetrain
from tests.gpu.tools import CUDA, ConvGan, counting_waits, images
from tests.step.tools import SEES_PACKED, assert_weights, sgd, weights

pytestmark = pytest.mark.gpu


def test_the_count_sees_a_wait():
    with counting_waits() as waits:
        torch.ones(2, device=CUDA).sum().item()
    assert waits.count == 1


@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
@pytest.mark.parametrize("bad", [False, True])
@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({}, 1),
        ({"clip_norm": 1, "accumulate": 2}, 1),
        ({"scaler": True}, 1),
        ({"scaler": True, "clip_norm": 1, "accumulate": 2}, 1),
        ({"nonfinite": "ignore", "clip_norm": 1}, 0),
    ],
)
def test_a_phase_waits_at_most_once(options, each, bad):
    gan, (x, real) = ConvGan(depth=1), images()
    x *= torch.nan if bad else 1
    options = options | {"scaler": torch.amp.GradScaler("cuda")} if "scaler" in options else options
    for _ in range(3):
        with counting_waits() as waits:
            gan.step(x, real, **options)
        assert waits.count == 2 * each




@pytest.mark.parametrize("options", [{}, {"memory_limit": "10GiB"}])
def test_oom_guard_adds_none_while_memory_suffices(options):
    gan, (x, real) = ConvGan(width=2, depth=0, norm=nn.BatchNorm2d), images(2, 4)
    frozen = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(16))).to(CUDA).requires_grad_(False)
    step = safetrain.oom_guard(gan.G, gan.D, frozen, **options)(gan.step)
    for _ in range(102):  # The first calls are watched, and so is every hundredth.
        with counting_waits() as waits:
            step(x, real)
        assert waits.count == 2




def test_rolling_back_a_skipped_phase_waits_once():
    gan, (x, real) = ConvGan(depth=6, norm=nn.BatchNorm2d), images()
    buffers = [buffer.clone() for buffer in gan.G.buffers()]

    @safetrain.oom_guard(gan.G, gan.D)
    def step(x, real):
        fake = gan.G(x)
        return safetrain.gan_step(D=(gan.D(real).mean(), gan.opt_d), G=(lambda: fake.mean(), gan.opt_g))

    before, x = weights(gan.G), x * torch.nan
    with pytest.warns(safetrain.NonFiniteWarning):
        step(x, real)
    with counting_waits() as waits:
        assert step(x, real).skipped == ("G",)
    assert waits.count == 3
    assert_weights(before, gan.G)
    torch.testing.assert_close(list(gan.G.buffers()), buffers)


def test_mode_guard_and_device_guard_add_none():
    gan, (x, real) = ConvGan(depth=1, norm=nn.BatchNorm2d), images()
    with counting_waits() as waits, safetrain.mode_guard(gan.G, gan.D), safetrain.device_guard():
        gan.step(x, real)
    assert waits.count == 2


@pytest.mark.filterwarnings("ignore::safetrain.NonFiniteWarning")
@pytest.mark.parametrize("bad", [False, True])
@pytest.mark.parametrize(("nonfinite", "each"), [("skip", 1), ("ignore", 0)])
def test_terms_health_and_auto_add_none(nonfinite, each, bad):
    gan, (x, real) = ConvGan(depth=0), images(2, 4)
    x *= torch.nan if bad else 1
    for _ in range(3):
        with counting_waits() as waits:
            with torch.autocast("cuda", torch.float16):
                fake = gan.G(x)
                g_terms = {"mean": fake.mean(), "pixels": (fake - real).abs().mean()}
            d_terms = {"real": lambda: -gan.D(real).mean(), "fake": lambda f=fake: gan.D(f.float()).mean()}
            safetrain.gan_step(
                G=(g_terms, gan.opt_g), D=(d_terms, gan.opt_d), clip_norm="auto", nonfinite=nonfinite
            )
        assert waits.count == 2 * each


def test_an_overflow_of_float16_is_certain_from_the_second_turn():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)).to(CUDA)
    net[0].weight.data *= 3e4
    optimizer, x = sgd(net), 100 * torch.randn(8, 4).to(CUDA)
    for text in ("ran in float16", "overflowed float16" if SEES_PACKED else "float16"):
        with torch.autocast("cuda", torch.float16), pytest.raises(safetrain.NonFiniteError, match=text):
            safetrain.gan_step(net=(net(x).mean(), optimizer), nonfinite="raise")


def test_a_learning_rate_on_the_device_is_read_in_the_same_wait():
    gan, (x, real) = ConvGan(depth=0), images(2, 4)
    gan.opt_d.param_groups[0]["lr"] = torch.tensor(-1.0).to(CUDA)
    with counting_waits() as waits, pytest.raises(safetrain.UsageError, match="learning rate"):
        gan.step(x, real)
    assert waits.count == 1
