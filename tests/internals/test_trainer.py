"""The private parts of Lightning and torchmetrics that the callbacks use. tests/lightning checks their effects."""

import inspect

import pytest
import torch
import torchmetrics

from safetrain._torch import lightning as internals


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def package(request):
    return pytest.importorskip(request.param)


def test_what_is_shadowed_exists(package):
    """Shadowing a name that Lightning no longer reads would fail in silence."""
    trainer = package.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    loop = trainer.fit_loop.epoch_loop
    assert list(inspect.signature(loop._update_learning_rates).parameters) == [
        "interval",
        "update_plateau_schedulers",
    ]
    assert "_should_accumulate" in inspect.getsource(loop.on_advance_end)
    assert "update_train_step_metrics" in inspect.getsource(loop.advance)
    assert "lr_scheduler_configs" in vars(trainer.strategy)
    assert (internals.logger_step(trainer), internals.wrapped_optimizers(trainer)) == (0, [])
    trainer.training = True
    parameters = list(inspect.signature(internals.log_sink(trainer).log).parameters)
    assert parameters[:3] == ["fx", "name", "value"]
    assert {"sync_dist", "batch_size", "reduce_fx"} <= set(parameters)


def test_a_wrapped_optimizer_announces_its_step_first(package):
    trainer, calls = package.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False), []
    trainer.strategy.optimizers = [torch.optim.SGD([torch.ones(1, requires_grad=True)])]
    trainer.strategy.optimizer_step = lambda *args: calls.append("step")
    (wrapper,) = internals.wrapped_optimizers(trainer)
    with internals.around_steps(wrapper, lambda: calls.append("before")):
        wrapper.step()
    with internals.counting_once(trainer) as stepped:
        wrapper.step()
        wrapper.step()
    assert (calls, stepped, trainer.global_step) == (["before", "step", "step", "step"], {0}, 1)


def test_the_modules_flags(package):
    module = package.LightningModule()
    with internals.optimizing(module, automatic=False), internals.running_hook(module):
        assert not module.automatic_optimization
        module._current_fx_name = "on_after_backward"
    assert (module.automatic_optimization, module._current_fx_name) == (True, None)


def test_a_metrics_attributes_cover_what_an_update_changes():
    metric = torchmetrics.MeanMetric()
    before = {name: repr(value) for name, value in vars(metric).items()}
    metric(torch.ones(2))
    changed = {name for name, value in vars(metric).items() if repr(value) != before.get(name)}
    assert {"mean_value", "_update_count"} <= changed <= set(internals.metric_attributes(metric))


def test_gradient_hooks_can_be_held_back():
    parameter, calls = torch.ones(1, requires_grad=True), []
    parameter.register_hook(lambda gradient: calls.append("before"))
    parameter.register_post_accumulate_grad_hook(lambda parameter: calls.append("after"))
    with internals.without_gradient_hooks([parameter]):
        parameter.sum().backward()
    assert calls == []
    parameter.sum().backward()
    assert calls == ["before", "after"]
