"""gan_step on Fabric's and Accelerate's optimizers, in one process."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy

import safetrain
from safetrain.lightning import GANStep, OOMGuard
from tests.lightning.loops import train, with_accelerate, with_fabric
from tests.lightning.support import (
    GAN,
    ManualGAN,
    Regressor,
    Tight,
    assert_same,
    batches,
    by_hand,
    loader,
    networks,
    sgd,
    trainer,
    weights,
)


def scaler(init_scale=64.0):
    return torch.amp.GradScaler("cpu", init_scale=init_scale, growth_interval=2)


@pytest.mark.parametrize("room", [None, 3])
@pytest.mark.parametrize("name", ["lightning_fabric", "lightning.fabric"])
def test_fabric_with_a_scale_that_changes(name, room):
    package, steps, data = pytest.importorskip(name), [], batches(6)

    class Callback:
        def on_after_optimizer_step(self, strategy, optimizer):
            steps.append(optimizer)

    plugin = package.plugins.MixedPrecision("16-mixed", "cpu", scaler())
    fabric = package.Fabric(accelerator="cpu", plugins=plugin, callbacks=Callback())
    got = with_fabric(fabric, data, room and Tight(room, "backward"))
    assert_same(got, by_hand(data, alternate=True, cast=torch.float16), 1e-3)
    assert (plugin.scaler.get_scale(), len(steps)) == (512, 12)
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):  # its own check is back on
        fabric.setup_module(networks()[0])(data[0][0]).sum().backward()


def test_a_lightning_module_under_fabric():
    fabric, module, data = (
        pytest.importorskip("lightning_fabric").Fabric(accelerator="cpu"),
        ManualGAN(),
        batches(),
    )
    wrapped, *_ = fabric.setup(module, *module.configure_optimizers())
    for index, batch in enumerate(data):
        wrapped.training_step(batch, index)
    assert_same(weights(module), by_hand(data))


@pytest.fixture
def accelerate():
    package = pytest.importorskip("accelerate")
    yield package
    package.state.AcceleratorState._reset_state(reset_partial_state=True)
    package.state.GradientState._reset_state()


def test_accelerate_with_a_scale_that_changes(accelerate):
    accelerator, data = accelerate.Accelerator(cpu=True), batches(8)
    accelerator.scaler = scaler()  # it only makes one for a GPU
    got = with_accelerate(accelerator, data, Tight(3), accumulate=2, clip_norm=0.1)
    assert_same(got, by_hand(data, alternate=True, accumulate=2, clip=0.1))
    assert accelerator.scaler.get_scale() == 256


def test_accelerates_scheduler_waits_out_an_overflow(accelerate):
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = scaler(2.0**18)
    G, D = networks()
    opt_d = sgd(D)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt_d, 0.5)
    *parts, scheduler = accelerator.prepare(G, D, sgd(G), opt_d, scheduler)
    skipped = []

    def after():
        scheduler.step()
        skipped.append(parts[3].step_was_skipped)

    with torch.autocast("cpu", dtype=torch.float16):
        train(*parts, batches(6), after=after)
    assert set(skipped) == {True, False}
    assert opt_d.param_groups[0]["lr"] == 0.1 * 0.5 ** skipped.count(False)


def test_accelerates_own_accumulation_and_a_second_scaler_are_refused(accelerate):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(safetrain.UnsupportedError, match="accumulate=2"):
        with_accelerate(accelerator, batches())
    accelerator.gradient_accumulation_steps, accelerator.scaler = 1, scaler()
    with pytest.raises(safetrain.UsageError, match="Leave scaler= out"):
        with_accelerate(accelerator, batches(), scaler=scaler())


class DeepSpeedStrategy(SingleDeviceStrategy):
    """Only its name is the real one's."""


def test_a_strategy_that_runs_backward_itself():
    with pytest.raises(safetrain.UnsupportedError, match="DeepSpeedStrategy"):
        trainer(GANStep(G=0, D=1), strategy=DeepSpeedStrategy()).fit(GAN(), loader(batches()))
    with pytest.raises(safetrain.OutOfMemoryError):  # It is never run again, whatever is allowed.
        trainer(OOMGuard(min_batch=1), strategy=DeepSpeedStrategy()).fit(Regressor(Tight(4)), loader(batches()))


@pytest.mark.gpu
def test_float16_on_a_gpu():
    module, data = GAN(Tight(4), alternate=True), batches(6)
    plugin = pl.plugins.MixedPrecision(
        "16-mixed", "cuda", torch.amp.GradScaler(init_scale=64.0, growth_interval=2)
    )
    callbacks = GANStep(G=0, D=1), OOMGuard(rungs=["recompute", "split"])
    trainer(*callbacks, accelerator="cuda", devices=1, plugins=plugin).fit(module, loader(data))
    assert_same(weights(module).cpu(), by_hand(data, alternate=True), 5e-3)
