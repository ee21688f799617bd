import gc
import weakref

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.allocations import Allocations
from safetrain.lightning import GANStep, OOMGuard, guards
from tests.lightning.support import (
    GAN,
    SPLIT,
    ClassicGAN,
    ManualGAN,
    Regressor,
    Rows,
    Tight,
    assert_same,
    batches,
    by_hand,
    d_loss,
    g_loss,
    loader,
    scaled,
    sgd,
    trainer,
    weights,
)

WHERE = pytest.mark.parametrize("where", ["forward", "backward"])


def fit(module, *callbacks, data=None, **options):
    rows = Rows()
    run = trainer(*callbacks, logger=rows, **options)
    run.fit(module, loader(data or batches(5, size=7)))
    return run, rows


@WHERE
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (dict, 1e-6),
        (lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}, 1e-6),
        (lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "plugins": scaled()}, 5e-4),
        (lambda: {"precision": "64-true"}, 1e-12),
        (lambda: {"precision": "bf16-mixed"}, 5e-3),
    ],
    ids=["plain", "accumulate", "scaler", "64", "bf16"],
)
def test_automatic_optimization_matches_an_unguarded_run(where, options, tolerance):
    plain, tight, guard = Regressor(), Regressor(Tight(3, where, start=1)), OOMGuard(**SPLIT)
    (first, wanted), (second, got) = fit(plain, **options()), fit(tight, guard, **options())
    assert guard.plan.micro_batch == 2
    assert_same(weights(tight), weights(plain), tolerance)
    assert second.global_step == first.global_step
    assert second.precision_plugin.state_dict() == first.precision_plugin.state_dict()
    for key in ("loss_step", "loss_epoch"):
        assert got.steps(key) == wanted.steps(key)
        assert got.values(key) == pytest.approx(wanted.values(key), abs=max(tolerance * 4, 1e-6))


def test_a_run_that_fits_is_unchanged_to_the_bit():
    plain, guarded = Regressor(), Regressor()
    fit(plain, plugins=scaled(2.0**18), accumulate_grad_batches=2)
    fit(guarded, OOMGuard(), plugins=scaled(2.0**18), accumulate_grad_batches=2)
    assert torch.equal(weights(guarded), weights(plain))






class Odd(Regressor):
    """A parameter that the module doesn't hold, one with a hook, a sparse one, an unused one and a checkpoint."""

    def __init__(self, tight=None):
        super().__init__(tight)
        self.outside = [torch.ones(4, requires_grad=True)]
        self.table, self.unused = nn.Embedding(2, 4, sparse=True), nn.Linear(1, 1)
        self.net[0].weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02) * 3)

    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), *self.outside], lr=0.1)

    def training_step(self, batch):
        hidden = self.net[:3](batch[0])
        out = checkpoint(self.net[3], hidden, use_reentrant=True) + self.table((batch[0][:, 0] > 0).long())
        return {"loss": F.mse_loss(out * self.outside[0], batch[1]).reshape(1), "out": out}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["out"].shape == (7, 4)
        assert self.unused.weight.grad is None


def test_automatic_optimization_with_unusual_parameters():
    plain, tight = Odd(), Odd(Tight(1))
    fit(plain)
    fit(tight, OOMGuard(**SPLIT))
    assert_same(weights(tight), weights(plain))
    assert_same(tight.outside[0], plain.outside[0])


def test_lbfgs_runs_its_closure_under_the_guard():
    class Module(Regressor):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    plain, tight = Module(), Module(Tight(4))
    fit(plain, precision="64-true")
    fit(tight, OOMGuard(**SPLIT), precision="64-true")
    assert_same(weights(tight), weights(plain), 1e-9)


def test_a_second_derivative_in_backward_is_refused():
    class Module(Regressor):
        def backward(self, loss):
            loss.backward(create_graph=True)

    with (
        pytest.raises(safetrain.UnsupportedError, match="create_graph"),
        pytest.warns(UserWarning, match="cycle"),
    ):
        fit(Module(), OOMGuard(**SPLIT))


class Talkative(ManualGAN):
    """It logs before, between and after its phases, and steps a scheduler."""

    def configure_optimizers(self):
        optimizers = list(super().configure_optimizers())
        return optimizers, [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]

    def training_step(self, batch, batch_idx):
        (z, real), (opt_g, opt_d), (sch_g, sch_d) = batch, self.optimizers(), self.lr_schedulers()
        self.log("score", self.D(real).mean(), on_epoch=True, batch_size=len(z))
        self.log("samples", float(len(z)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("peak", real.max(), reduce_fx=torch.max)
        report = safetrain.gan_step(D=(d_loss(self.D, real, self.G[0](z)[:, :4].detach()), opt_d))
        sch_d.step()
        self.log_dict({"d": report.losses["D"], "later": self.D(real).mean()})
        report = safetrain.gan_step(G=(g_loss(self.D, self.G(z)), opt_g))
        sch_g.step()
        self.log("g", report.losses["G"], on_epoch=True, batch_size=100)


@WHERE
def test_logs_and_schedulers_count_a_batch_once(where):
    plain, tight = Talkative(), Talkative(Tight(3, where, start=1))
    (first, wanted), (second, got) = fit(plain), fit(tight, OOMGuard(**SPLIT))
    assert tight.G[2].failures
    assert_same(weights(tight), weights(plain))
    assert second.global_step == first.global_step == 10
    assert [o.param_groups[0]["lr"] for o in second.optimizers] == [0.1 / 32] * 2
    assert got.values("samples") == [35]
    for key in {key for _, row in wanted.rows for key in row} - {"epoch"}:
        assert got.values(key) == pytest.approx(wanted.values(key), abs=1e-5), key


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "on_before_zero_grad"])
def test_what_an_optimizers_hook_logs_is_kept(hook):
    def count(self, optimizer):
        self.log("steps", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")

    module = type("Module", (ManualGAN,), {hook: count})(Tight(3, "backward"), alternate=True)
    assert fit(module, OOMGuard(**SPLIT))[1].values("steps") == [10]


@WHERE
@pytest.mark.parametrize("alternate", [False, True])
def test_gan_step_callback_under_the_guard(where, alternate):
    module, data, seen = GAN(Tight(3, where, start=1), alternate=alternate), batches(4, size=7), {}
    run, rows = fit(module, OOMGuard(**SPLIT), GANStep(G=0, D=1, accumulate=2, clip_norm=0.1), data=data)
    assert_same(weights(module), by_hand(data, alternate=alternate, accumulate=2, clip=0.1, seen=seen))
    assert run.global_step == 2
    for name in "GD":
        assert rows.values(f"loss/{name}") == pytest.approx(seen[name][1::2], abs=1e-5)


@pytest.mark.parametrize("scaler", [False, True])
def test_a_module_that_steps_itself_gets_smaller_real_steps(scaler):
    module, data, guard = ClassicGAN(Tight(4)), batches(3), OOMGuard(**SPLIT)
    with pytest.warns(safetrain.SplitWarning, match="real step"):
        run, _ = fit(module, guard, data=data, profiler="simple", plugins=scaled() if scaler else None)
    halves = [[tensor[part] for tensor in batch] for batch in data for part in (slice(4), slice(4, 8))]
    assert_same(weights(module), by_hand(halves, alternate=True), 2e-3 if scaler else 1e-5)
    assert run.global_step == 12
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_a_second_real_step_sees_the_first_under_a_caching_autocast():
    module, data, plugin = ClassicGAN(Tight(4)), batches(3), scaled()
    plugin.autocast_context_manager = lambda: torch.autocast(
        "cpu", dtype=torch.float16
    )  # as Lightning 2.5.0 has it
    with pytest.warns(safetrain.SplitWarning, match="real step"):
        fit(module, OOMGuard(**SPLIT), data=data, plugins=plugin)
    halves = [[tensor[part] for tensor in batch] for batch in data for part in (slice(4), slice(4, 8))]
    assert_same(weights(module), by_hand(halves, alternate=True, cast=torch.float16), 5e-4)


def test_what_fails_after_a_real_step_raises():
    with pytest.raises(safetrain.OutOfMemoryError, match="It had applied 1 call of optimizer"):
        fit(ClassicGAN(Tight(4, "backward")), OOMGuard(**SPLIT), data=batches(3))


class Evaluated(Regressor):
    def __init__(self, tight=None):
        super().__init__(tight)
        self.total = torchmetrics.SumMetric()
        self.all = torchmetrics.CatMetric()
        self.group = torchmetrics.MetricCollection(
            [torchmetrics.classification.BinaryStatScores(), torchmetrics.classification.BinaryRecall()]
        )

    def validation_step(self, batch, batch_idx):
        self.total(batch[1])
        self.all.update(batch[1][:, 0])
        self.group.update(batch[1][:, 0] > 0, batch[1][:, 1] > 0)
        self.log_dict({"total": self.total, "target": batch[1].mean()})
        self.log("error", F.mse_loss(self(batch), batch[1]))

    test_step = validation_step


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_counts_each_sample_once(stage):
    data, guard = batches(3, size=7), OOMGuard(**SPLIT)
    plain, tight = Evaluated(), Evaluated(Tight(3, start=1))
    wanted = getattr(trainer(), stage)(plain, loader(data), verbose=False)
    got = getattr(trainer(guard), stage)(tight, loader(data), verbose=False)
    assert got[0] == pytest.approx(wanted[0], abs=1e-5)
    assert torch.equal(tight.all.compute(), plain.all.compute())
    torch.testing.assert_close(tight.group.compute(), plain.group.compute())
    assert [plan.micro_batch for plan in guard.plans.values()].count(2) == 1


def test_a_metric_that_was_rolled_back_in_inference_mode_still_trains():
    module = Evaluated(Tight(3))
    module.spare = torchmetrics.SumMetric()
    module.forward = lambda batch: (module.spare.update(1.0), module.net(batch[0]))[1]
    trainer(OOMGuard(**SPLIT)).validate(module, loader(batches(1)), verbose=False)
    module.net[2].room = None
    fit(module, OOMGuard())
    assert module.spare.compute() == 4 + 5


def test_a_compiled_module_is_compiled_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Module(Evaluated):
        def __init__(self):
            super().__init__(nn.Identity())

        def training_step(self, batch, batch_idx):
            self.total.update(batch[1])
            return F.mse_loss(self(batch), batch[1])

        def on_train_batch_end(self, *args):
            counts.append(len(graphs))

    counts, module, plain = [], Module(), Regressor()
    fit(torch.compile(module, backend=backend), *guards())
    fit(plain)
    assert_same(weights(module), weights(plain))
    assert 0 < counts[1] == counts[-1]


def test_predictions_are_whole():
    data = batches(2, size=7)
    got = trainer(OOMGuard(**SPLIT)).predict(Regressor(Tight(3)), loader(data))
    assert_same(got, [Regressor()(batch).detach() for batch in data])


def test_the_plan_is_logged_and_survives_a_checkpoint(tmp_path):
    run, rows = fit(
        Regressor(Tight(4, start=2)), OOMGuard(rungs=["recompute", "split"]), log_every_n_steps=50
    )
    assert rows.steps("oom_guard/training/micro_batch") == [0, 2]
    assert rows.values("oom_guard/training/micro_batch") == [0, 4]
    run.save_checkpoint(path := tmp_path / "last.ckpt")
    torch.load(path, weights_only=True)
    module, guard = Regressor(Tight(4)), OOMGuard(rungs=["recompute", "split"])
    trainer(guard, max_epochs=2).fit(module, loader(batches()), ckpt_path=path)
    assert (guard.plan.micro_batch, module.net[2].failures) == (4, 0)


def test_state_is_found_by_name():
    class Count:
        samples = 0

        def state_dict(self):
            return {"samples": self.samples}

        def load_state_dict(self, state):
            self.samples = state["samples"]

    class Module(Regressor):
        def training_step(self, batch, batch_idx):
            self.pool.samples += len(batch[0])
            return super().training_step(batch, batch_idx)

    module = Module(Tight(3))
    module.pool = Count()
    fit(module, OOMGuard(state=["pool"], **SPLIT))
    assert module.pool.samples == 35
    with pytest.raises(safetrain.UsageError, match="'poll', which is neither an attribute"):
        fit(module, OOMGuard(state=["poll"]))


def test_giving_up_changes_nothing():
    module = Regressor(Tight(0, "backward"))
    with pytest.raises(safetrain.OutOfMemoryError, match="training_step ran out of memory"):
        fit(module, OOMGuard(**SPLIT))
    assert torch.equal(weights(module), weights(Regressor()))
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_guard_on_the_method_defers():
    class Module(ManualGAN):
        training_step = safetrain.oom_guard(**SPLIT)(ManualGAN.training_step)

    data = batches()
    for callbacks in [], [OOMGuard(**SPLIT)]:
        module = Module(Tight(4))
        fit(module, *callbacks, data=data)
        assert_same(weights(module), by_hand(data))


def test_a_step_that_draws_its_own_batches_is_never_run_again():
    class Module(Regressor):
        def training_step(self, dataloader_iter):
            batch = next(dataloader_iter)[0]
            return F.mse_loss(self(batch), batch[1])

    assert fit(Module(), OOMGuard(**SPLIT))[0].global_step == 5
    with pytest.raises(safetrain.OutOfMemoryError):
        fit(Module(Tight(4)), OOMGuard(**SPLIT))


def test_no_batch_waits_for_the_garbage_collector():
    alive = []

    class Module(Regressor):
        def configure_optimizers(self):
            return sgd(self)

        def on_after_batch_transfer(self, batch, index):
            batch = [tensor.clone() for tensor in batch]
            alive.append(weakref.ref(batch[0]))
            return batch

        def on_train_batch_end(self, *args):
            assert all(reference() is None for reference in alive[1:-1])

    gc.disable()
    try:
        fit(Module(), OOMGuard())
    finally:
        gc.enable()
    assert len(alive) == 5


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_module_that_holds_torchscript():
    module, data = GAN(Tight(4), alternate=True), batches()
    module.D = torch.jit.script(module.D)
    fit(module, GANStep(G=0, D=1), OOMGuard(rungs=["recompute", "split"]), data=data)
    assert_same(weights(module), by_hand(data, alternate=True))


class Counting(torch.optim.SGD):
    """It keeps its count of steps in param_groups, as Prodigy and apex's optimizers do."""

    def add_param_group(self, group):
        super().add_param_group({**group, "steps": 0})

    def step(self, closure=None):
        self.param_groups[0]["steps"] += 1
        return super().step(closure)


class Averaged:
    def configure_optimizers(self):
        optimizers = [Counting(network.parameters(), lr=0.1, momentum=0.5) for network in (self.G, self.D)]
        return optimizers, [lr_scheduler.StepLR(optimizers[0], 100)]


def test_what_a_step_and_its_hooks_change_survives_a_later_phase():
    class Module(Averaged, GAN):
        def on_before_zero_grad(self, optimizer):
            if optimizer is self.trainer.optimizers[1]:
                self.ema.lerp_(weights(self.D), 0.1)

    module, data = Module(Tight(4), alternate=True), batches()
    module.register_buffer("ema", weights(module.D))
    ema = module.ema.clone()

    def average(name, optimizer):
        if name == "D":
            ema.lerp_(torch.cat([p.detach().flatten() for p in optimizer.param_groups[0]["params"]]), 0.1)

    run, _ = fit(module, GANStep(G=0, D=1), OOMGuard(**SPLIT), data=data)
    assert_same(weights(module), by_hand(data, alternate=True, after_step=average))
    assert_same(module.ema, ema)
    assert [optimizer.param_groups[0]["steps"] for optimizer in run.optimizers] == [4, 4]




@pytest.mark.parametrize("how", ["log", "metric"])
@pytest.mark.parametrize("late", [False, True])
def test_a_score_from_before_a_step_that_is_logged_after_it(how, late):
    class Module(ManualGAN):
        def training_step(self, batch, batch_idx):
            score = self.D(batch[1]).detach()
            keep = (
                self.score.update if how == "metric" else lambda value: self.log("score", value.mean().item())
            )
            if not late:
                keep(score)
            super().training_step(batch, batch_idx)
            if late:
                keep(score)

    def scores(tight, *callbacks):
        module = Module(tight, alternate=True)
        module.score = torchmetrics.MeanMetric()
        rows = fit(module, *callbacks)[1]
        return [module.score.compute().item()] if how == "metric" else rows.values("score")

    assert scores(Tight(4), OOMGuard(**SPLIT)) == pytest.approx(scores(None), abs=1e-5)


@pytest.mark.parametrize("alternate", [False, True])
def test_values_logged_from_the_report_are_the_whole_batchs(alternate):
    class Module(ManualGAN):
        def after(self, report):
            self.log_dict({"norm": report.grad_norms["G"], "number": report.grad_norms["D"].item()})
            self.log("loss", report.losses["G"])

    plain, tight = (Module(each, alternate=alternate, accumulate=2) for each in (None, Tight(3)))
    wanted, got = fit(plain)[1], fit(tight, OOMGuard(**SPLIT))[1]
    for key in "norm", "number", "loss":
        assert got.values(key) == pytest.approx(wanted.values(key), abs=1e-5), key


@pytest.mark.parametrize("kind", ["automatic", "manual", "GANStep"])
def test_a_refused_allocation_is_retried_in_place_in_the_optimizer_too(kind):
    def run(fail_at):
        class Module({"automatic": Regressor, "manual": ManualGAN, "GANStep": GAN}[kind]):
            def on_train_batch_start(self, *_):
                memory.__enter__()

            def on_train_batch_end(self, *_):
                memory.__exit__(None, None, None)

            def training_step(self, batch, batch_idx):
                runs.append(batch_idx)
                return super().training_step(batch, batch_idx)

        runs, memory, module = [], Allocations(fail_at=fail_at), Module()
        callbacks = [GANStep(G=0, D=1)] * (kind == "GANStep")
        trainer(OOMGuard(), *callbacks, max_epochs=1).fit(module, loader(batches(1)))
        assert runs == [0] and memory.failures == len(fail_at)
        return memory.count, weights(module)

    count, expected = run(())
    for index in {*range(5, count, 9), count - 3}:
        assert torch.equal(run({index})[1], expected), index
