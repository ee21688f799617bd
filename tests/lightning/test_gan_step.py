import copy
import itertools
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn import functional as F
from torch.optim import lr_scheduler

import safetrain
from safetrain.lightning import GANStep, OOMGuard, guards
from tests.lightning.support import (
    GAN,
    SPLIT,
    ManualGAN,
    Players,
    Rows,
    Tight,
    assert_same,
    batches,
    by_hand,
    loader,
    scaled,
    sgd,
    trainer,
    weights,
)


def fit(module, data, *callbacks, ckpt_path=None, **options):
    run = trainer(*callbacks, **options)
    run.fit(module, loader(data), ckpt_path=ckpt_path)
    return run


@pytest.mark.parametrize("alternate", [False, True])
@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (2, 0.05), (3, None)])
def test_matches_a_plain_loop(alternate, accumulate, clip):
    module, data = GAN(alternate=alternate), batches(4)
    run = fit(module, data, GANStep(G=0, D=1, accumulate=accumulate, clip_norm=clip), max_epochs=3)
    assert_same(weights(module), by_hand(data * 3, alternate=alternate, accumulate=accumulate, clip=clip))
    assert run.global_step == 12 // accumulate


def test_a_loss_that_is_left_out_does_not_step():
    module, data = GAN(g_every=3), batches(6)
    assert fit(module, data, GANStep(G=0, D=1)).global_step == 6
    assert_same(weights(module), by_hand(data, g_every=3))


def test_one_loss_can_have_several_optimizers():
    class Three(GAN):
        def configure_optimizers(self):
            return sgd(self.G[0]), sgd(self.D), sgd(self.G[3])

    module, data = Three(), batches()
    fit(module, data, GANStep({"G": [0, 2], "D": 1}, clip_norm=0.05))
    assert_same(weights(module), by_hand(data, clip=0.05))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("name", ["pytorch_lightning", "lightning.pytorch"])
def test_serves_both_packages(name, bare):
    package = pytest.importorskip(name)

    class Module(Players, package.LightningModule):
        def configure_optimizers(self):
            optimizers = list(super().configure_optimizers())
            return optimizers, [lr_scheduler.ExponentialLR(optimizers[0], 0.5)]

    module, data, step = Module(), batches(), GANStep(G=0, D=1)
    run = trainer(package=package, callbacks=step if bare else [*guards(), step])
    run.fit(module, loader(data))
    assert_same(weights(module), by_hand(data))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.05


def test_imports_stay_optional():
    code = (
        "import sys, safetrain; safetrain.gan_step, safetrain.oom_guard\n"
        "assert not {'lightning', 'pytorch_lightning'} & set(sys.modules)\n"
        "sys.modules['lightning'] = None\n"
        "import safetrain.lightning, pytorch_lightning\n"
        "assert isinstance(safetrain.lightning.OOMGuard(), pytorch_lightning.Callback)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_order_of_callbacks_does_not_matter():
    data = batches(1)
    for order in itertools.permutations(range(3)):
        groups = [[GANStep(G=0, D=1)], [OOMGuard(**SPLIT)], guards()[1:]]
        module = GAN(Tight(3), alternate=True)
        fit(module, data, *(callback for index in order for callback in groups[index]))
        assert_same(weights(module), by_hand(data, alternate=True))


@pytest.mark.filterwarnings("error:Using ModelCheckpoint with manual")
def test_max_steps_checkpoints_and_logger_agree(tmp_path):
    rows, seen = Rows(), {}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"max_steps": 4, "max_epochs": -1, "logger": rows, "enable_checkpointing": True}
    module, data = GAN(), batches(5)
    run = fit(module, data, GANStep(G=0, D=1, accumulate=2), saver, **options)
    assert_same(weights(module), by_hand((data * 2)[:8], accumulate=2, seen=seen))
    assert run.global_step == 4
    assert sorted(path.name for path in tmp_path.glob("*.ckpt")) == ["step=2.ckpt", "step=4.ckpt"]
    assert rows.steps("loss/G") == rows.steps("grad_norm/D") == [0, 1, 2, 3]
    assert rows.values("loss/D") == pytest.approx(seen["D"][1::2], abs=1e-5)


def test_checkpoints_by_time(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", train_time_interval=timedelta(microseconds=1), save_top_k=-1)
    fit(GAN(), batches(3), GANStep(G=0, D=1), saver, enable_checkpointing=True)
    assert torch.load(tmp_path / "step=2.ckpt", weights_only=True)["global_step"] == 2


def test_its_logging_leaves_the_modules_own_alone():
    class Module(GAN):
        def training_step(self, batch, batch_idx):
            self.log("loss/G", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(batch, batch_idx)

        def on_before_optimizer_step(self, optimizer):
            self.log("other", 1.0)

    fit(Module(), batches(3), GANStep(G=0, D=1), logger=(rows := Rows()))
    assert rows.values("loss/G")[-1] == 3


def test_global_step_holds_still_within_a_batch():
    seen = []

    class Module(GAN):
        def on_before_optimizer_step(self, optimizer):
            seen.append(self.global_step)

    fit(Module(alternate=True), batches(3), GANStep(G=0, D=1))
    assert seen == [0, 0, 1, 1, 2, 2]


class Scheduled(GAN):
    def configure_optimizers(self):
        opt_g, opt_d = super().configure_optimizers()
        self.by_step = {"scheduler": lr_scheduler.ExponentialLR(opt_g, 0.5), "interval": "step"}
        return [opt_g, opt_d], [self.by_step, lr_scheduler.ExponentialLR(opt_d, 0.1)]


def test_a_scheduler_follows_its_own_optimizer():
    def halve(name, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.5 if name == "G" else 1

    module, data = Scheduled(g_every=3), batches(6)
    run = fit(module, data, GANStep(G=0, D=1))
    assert_same(weights(module), by_hand(data, g_every=3, after_step=halve))
    assert [o.param_groups[0]["lr"] for o in run.optimizers] == pytest.approx([0.025, 0.01])


def test_schedulers_keep_their_frequency_and_monitor():
    class Module(GAN):
        def configure_optimizers(self):
            opt_g, opt_d = super().configure_optimizers()
            every_other = {
                "scheduler": lr_scheduler.ExponentialLR(opt_g, 0.5),
                "interval": "step",
                "frequency": 2,
            }
            plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(opt_d, patience=0), "monitor": "flat"}
            return {"optimizer": opt_g, "lr_scheduler": every_other}, {
                "optimizer": opt_d,
                "lr_scheduler": plateau,
            }

        def validation_step(self, batch, batch_idx):
            self.log("flat", 1.0)

    run = trainer(GANStep(G=0, D=1), max_epochs=3)
    run.fit(Module(g_every=3), loader(batches(4)), loader(batches(1)))
    assert [o.param_groups[0]["lr"] for o in run.optimizers] == pytest.approx([0.1 / 8, 0.001])


@pytest.mark.parametrize("alternate", [False, True])
@pytest.mark.parametrize(
    ("precision", "oracle", "tolerance"),
    [("64-true", {"dtype": torch.float64}, 1e-12), ("bf16-mixed", {"cast": torch.bfloat16}, 1e-3)],
)
def test_precisions(precision, oracle, tolerance, alternate):
    module, data = GAN(alternate=alternate), batches()
    fit(module, data, GANStep(G=0, D=1), *guards(), precision=precision)
    assert_same(weights(module), by_hand(data, alternate=alternate, **oracle), tolerance)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("callback", [False, True])
def test_a_scale_that_changes(callback, accumulate):
    data, plugin = batches(8), scaled()
    module = GAN(alternate=True) if callback else ManualGAN(alternate=True, accumulate=accumulate)
    fit(module, data, *[GANStep(G=0, D=1, accumulate=accumulate)] * callback, plugins=plugin)
    assert_same(
        weights(module), by_hand(data, alternate=True, accumulate=accumulate, cast=torch.float16), 5e-4
    )
    assert plugin.scaler.get_scale() == 64 * 2 ** (4 // accumulate)


def test_an_overflow_is_no_step():
    module, plugin, step = Scheduled(), scaled(2.0**40), GANStep(G=0, D=1)
    before = weights(module)
    run = fit(module, batches(4), step, plugins=plugin, limit_train_batches=4, max_steps=1)
    assert torch.equal(weights(module), before)
    assert (run.global_step, plugin.scaler.get_scale(), step.report.skipped) == (0, 2.0**36, ("D", "G"))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.1


def test_a_nan_batch_is_skipped_and_counted():
    module, data, rows = GAN(), batches(), Rows()
    data[1][1][0, 0] = torch.nan
    with pytest.warns(safetrain.NonFiniteWarning):
        run = fit(module, data, GANStep(G=0, D=1), logger=rows)
    assert_same(weights(module), by_hand(data[:1] + data[2:]))
    assert run.global_step == 3
    assert rows.values("skipped/G") == [1, 1]


def test_hooks_fire_and_see_unscaled_gradients():
    calls = []

    class Module(GAN):
        def on_before_backward(self, loss):
            calls.append("before")

        def on_after_backward(self):
            calls.append("after")

        def on_before_optimizer_step(self, optimizer):
            calls.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]).norm())

        def on_before_zero_grad(self, optimizer):
            calls.append("zero")

    step = GANStep(G=0, D=1)
    fit(Module(alternate=True), batches(1), step, plugins=scaled())
    norms = [pytest.approx(step.report.grad_norms[name].item()) for name in "DG"]
    assert calls == [call for norm in norms for call in ("before", "after", norm, "zero")]


def test_other_values_reach_on_train_batch_end():
    outputs = []

    class Module(GAN):
        def training_step(self, batch, batch_idx):
            return (
                {**super().training_step(batch, batch_idx), "fake": self.G(batch[0])} if batch_idx else None
            )

        def on_train_batch_end(self, output, batch, batch_idx):
            outputs.append(output)

    run = fit(Module(Tight(4)), batches(2), GANStep(G=0, D=1), OOMGuard(**SPLIT))
    assert (run.global_step, outputs[0], set(outputs[1])) == (1, {}, {"fake", "G", "D"})
    assert outputs[1]["fake"].shape == (8, 4)
    assert not any(value.requires_grad for value in outputs[1].values())


@pytest.mark.parametrize("make", [Scheduled, lambda: ManualGAN(accumulate=3)], ids=["GANStep", "manual"])
def test_a_resumed_run_matches_with_a_window_open(make, tmp_path, caplog):
    def run(epochs, ckpt_path=None):
        module, plugin, rows = make(), scaled(), Rows()
        step = [GANStep(G=0, D=1, accumulate=3)] * module.automatic_optimization
        options = {"max_epochs": epochs, "plugins": plugin, "logger": rows, "ckpt_path": ckpt_path}
        done = fit(module, batches(4), *step, OOMGuard(), **options)
        return done, weights(module), plugin.scaler.state_dict(), rows.steps("loss/G")

    whole, first = run(3), run(1)
    assert "1 accumulated gradient(s) of 'D' not yet applied" in caplog.text
    first[0].save_checkpoint(path := tmp_path / "one.ckpt")
    assert len(torch.load(path, weights_only=True)["safetrain"]["windows"]) == 2
    resumed = run(3, path)
    assert torch.equal(resumed[1], whole[1])
    assert (resumed[0].global_step, resumed[2]) == (whole[0].global_step, whole[2])
    assert first[3] + resumed[3] == whole[3]


def test_resuming_within_an_epoch(tmp_path):
    data, rows = batches(1) * 8, Rows()  # a plain loader starts over, so its batches are all the same
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    whole, resumed = Scheduled(g_every=2), Scheduled(g_every=2)
    fit(whole, data, GANStep(G=0, D=1, accumulate=2), saver, enable_checkpointing=True)
    run = fit(resumed, data, GANStep(G=0, D=1, accumulate=2), ckpt_path=tmp_path / "step=1.ckpt", logger=rows)
    assert torch.equal(weights(resumed), weights(whole))
    assert run.global_step == 1 + len(rows.steps("loss/D"))
    assert rows.steps("loss/D") == list(range(1, run.global_step))


class Failing(GAN):
    def on_train_batch_end(self, *args):
        self.twin = [pickle.dumps(self.G), copy.deepcopy(self)][1].training_step.__self__ is not self

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            raise KeyError("the user's own")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("count", [2, 3])
def test_the_module_is_left_as_it_was(count):
    module, callbacks = Failing(Tight(4)), [GANStep(G=0, D=1), OOMGuard(**SPLIT), *guards()[1:]]
    names, run = set(vars(module)), trainer(*callbacks)
    strategy = set(vars(run.strategy))
    if count == 3:
        with pytest.raises(KeyError, match="own"):
            run.fit(module, loader(batches(count)))
    else:
        run.fit(module, loader(batches(count)))
    assert module.twin
    assert module.automatic_optimization
    assert set(vars(module)) - {"_hparams"} == names | {"twin"}
    assert not {name for name in set(vars(run.strategy)) - strategy if callable(getattr(run.strategy, name))}
    assert run.global_step == 2
    assert torch.equal(weights(pickle.loads(pickle.dumps(module))), weights(module))
    assert pickle.loads(pickle.dumps(callbacks))[1].plan.micro_batch == 4


def test_one_trainer_fits_twice():
    module = GAN()
    run = fit(module, batches(), GANStep(G=0, D=1), *guards())
    run.fit_loop.max_epochs = 2
    run.fit(module, loader(batches()))
    assert run.global_step == 8


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: GANStep(), "no update"),
        (lambda: GANStep([0, 1]), "by name"),
        (lambda: GANStep(G=0, acumulate=1.5), "neither an optimizer's index"),
        (lambda: GANStep(G=[]), "neither"),
        (lambda: GANStep(G=-1), "is -1"),
        (lambda: GANStep({"G": 0}, G=1), "both"),
        (lambda: GANStep(G=0, accumulate=0), "accumulate must"),
        (lambda: GANStep(G=0, clip_norm={"g": 1}), "clip_norm names 'g'"),
        (lambda: OOMGuard(rungs=["spilt"]), "rungs must"),
    ],
)
def test_bad_arguments_fail_at_once(make, words):
    with pytest.raises(safetrain.UsageError, match=words):
        make()


@pytest.mark.parametrize(
    ("updates", "options", "words"),
    [
        ({"G": 0, "D": 2}, {}, "returned 2"),
        ({"G": 0, "D": 0}, {}, "optimizer 1 .* never step"),
        ({"G": 0, "critic": 1}, {}, "loss named 'D'"),
        ({"G": 0, "D": 1}, {"gradient_clip_val": 0.5}, "clip_norm=0.5"),
        ({"G": 0, "D": 1}, {"accumulate_grad_batches": 2}, "accumulate=2"),
    ],
)
def test_a_mismatch_changes_nothing(updates, options, words):
    module = GAN()
    with pytest.raises(safetrain.UsageError, match=words):
        fit(module, batches(), GANStep(updates), **options)
    assert module.automatic_optimization
    assert torch.equal(weights(module), weights(GAN()))


def test_a_bare_loss_and_a_decorated_step_are_refused():
    class Bare(GAN):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["D"]

    class Decorated(GAN):
        training_step = safetrain.oom_guard()(GAN.training_step)

    for module, words in (Bare(), "Return {'G': ..., 'D': ...}"), (Decorated(), "OOMGuard"):
        with pytest.raises(safetrain.UsageError, match=words):
            fit(module, batches(), GANStep(G=0, D=1))


def test_a_module_can_bring_its_callbacks_and_be_manual_already():
    class Module(GAN):
        automatic_optimization = False

        def configure_callbacks(self):
            return [GANStep(G=0, D=1), *guards()]

    module, data = Module(), batches()
    run = pl.Trainer(accelerator="cpu", barebones=True, max_steps=4)
    run.fit(module, loader(data))
    assert_same(weights(module), by_hand(data))
    assert not module.automatic_optimization


class Termed(GAN):
    spike_at = None

    def training_step(self, batch, batch_idx):
        z, real = batch
        fake, size = self.G(z), 1e6 if self.global_step == self.spike_at else 1
        return {
            "D": {
                "real": lambda: F.softplus(-self.D(real)).mean(),
                "fake": lambda: F.softplus(self.D(fake)).mean(),
            },
            "G": lambda: {"fool": size * F.softplus(-self.D(fake)).mean(), "absent": None},
        }


@pytest.mark.parametrize("room", [None, 3])
def test_terms_are_applied_and_logged(room):
    module, rows, seen = Termed(Tight(room)), Rows(), {}
    fit(module, batches(2), GANStep(G=0, D=1), *[OOMGuard(**SPLIT)] * bool(room), logger=rows)
    assert_same(weights(module), by_hand(batches(2), alternate=True, seen=seen))
    assert rows.values("loss/G/fool") == pytest.approx(seen["G"], abs=1e-5)
    total = torch.tensor([rows.values("loss/D/real"), rows.values("loss/D/fake")]).sum(0)
    assert total.tolist() == pytest.approx(seen["D"], abs=1e-5)
    assert not rows.values("loss/G/absent")


def test_terms_under_a_name_with_no_optimizer_are_refused():
    with pytest.raises(safetrain.UsageError, match="loss named 'D'"):
        fit(Termed(), batches(1), GANStep(G=0, critic=1))


def test_auto_clips_a_spike_just_after_a_resume(tmp_path):
    def run(epochs, ckpt_path=None):
        module = Termed()
        module.spike_at = 2
        step = GANStep(G=0, D=1, clip_norm="auto")
        return fit(module, batches(2), step, max_epochs=epochs, ckpt_path=ckpt_path), weights(module)

    run(1)[0].save_checkpoint(path := tmp_path / "one.ckpt")
    assert torch.equal(resumed := run(2, path)[1], run(2)[1])
    assert resumed.abs().max() < 1


def test_a_spike_that_a_hook_clips_is_quiet():
    class Clipping(Termed):
        spike_at = 1

        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)

    module = Clipping()
    fit(module, batches(2), GANStep(G=0, D=1))
    assert weights(module).abs().max() < 1


@pytest.mark.parametrize(("raw", "used", "steps"), [("GD", "GD", 24), ("D", "GD", 12), ("G", "G", 2)])
def test_raw_optimizers_move_global_step_unless_another_does(raw, used, steps):
    class Raw(GAN):
        def training_step(self, batch, batch_idx):
            both = zip("GD", self.trainer.optimizers, self.optimizers(), strict=True)
            given = {name: inner if name in raw else wrapper for name, inner, wrapper in both}
            losses = super().training_step(batch, batch_idx)
            safetrain.gan_step({name: (losses[name], given[name]) for name in used})

    module = Raw()
    module.automatic_optimization = False
    assert fit(module, batches(12)).global_step == steps
    if used == "GD":
        assert_same(weights(module), by_hand(batches(12)))
