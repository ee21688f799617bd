import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from safetrain.lightning import DeviceGuard, GANStep, ModeGuard, OOMGuard, RangeGuard, guards
from tests.lightning.support import GAN, ClassicGAN, Regressor, batches, loader, sgd, trainer, weights


def fit(module, *callbacks):
    run = trainer(*callbacks)
    run.fit(module, loader(batches(3)))
    return run


def with_norm(kind):
    """A module whose trained network ends in a BatchNorm that was left in eval mode, and the callbacks it needs."""
    module = kind()
    network = module.net if kind is Regressor else module.D
    network.append(nn.BatchNorm1d(network[-1].out_features).eval())
    return module, network[-1], [GANStep(G=0, D=1)] * (kind is GAN)


KINDS = pytest.mark.parametrize("kind", [Regressor, GAN, ClassicGAN])
OTHERS = pytest.mark.parametrize("others", [list, lambda: [OOMGuard()]], ids=["alone", "OOMGuard"])


@KINDS
@OTHERS
def test_training_in_eval_mode_raises_before_any_step(kind, others):
    module, _, needed = with_norm(kind)
    before = weights(module)
    with pytest.raises(safetrain.ModeError, match="BatchNorm1d"):
        fit(module, ModeGuard(), *needed, *others())
    assert torch.equal(weights(module), before)


@KINDS
def test_frozen_parts_stay_in_eval_mode(kind):
    module, norm, needed = with_norm(kind)
    norm.train()
    fit(module, ModeGuard(frozen=["net.4" if kind is Regressor else "D.3"]), OOMGuard(), *needed)
    assert norm.num_batches_tracked == 0
    assert norm.training


class Judged(Regressor):
    def __init__(self, trained):
        super().__init__()
        self.judge, self.trained = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), trained

    def configure_optimizers(self):
        return sgd(self if self.trained else self.net)

    def forward(self, batch):
        return self.judge(self.net(batch[0]))


@OTHERS
def test_an_eval_mode_network_is_a_fault_only_if_the_optimizer_holds_it(others):
    assert fit(Judged(trained=False), ModeGuard(), *others()).global_step == 3
    with pytest.raises(safetrain.ModeError, match="judge"):
        fit(Judged(trained=True), ModeGuard(), *others())


class Classifier(Regressor):
    def __init__(self, bad_batch):
        super().__init__()
        self.bad_batch = bad_batch

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch), torch.full((8,), 4 if batch_idx == self.bad_batch else 3))

    validation_step = training_step


def test_range_guard_checks_the_steps_that_are_due():
    assert fit(Classifier(None), RangeGuard()).global_step == 3
    with pytest.raises(safetrain.RangeError):
        fit(Classifier(2), RangeGuard())
    with pytest.raises(safetrain.RangeError):
        trainer(*guards()).validate(Classifier(2), loader(batches(3)))
    with pytest.raises(IndexError):
        fit(Classifier(2), RangeGuard(first=2))


def test_device_guard_names_the_line():
    class Module(Regressor):
        def forward(self, batch):
            return self.net(batch[0]) + torch.zeros(4, device="meta")

    with pytest.raises(safetrain.DeviceError, match=r"test_checks\.py"):
        fit(Module(), *guards())


def test_layers_in_a_plain_list_are_found_unless_declared():
    module = Regressor()
    module.teachers = [nn.Linear(1, 1)]
    with pytest.raises(safetrain.DeviceError, match=r"(?s)teachers.*DeviceGuard\(hidden="):
        fit(module, DeviceGuard())
    assert fit(module, DeviceGuard(hidden="teachers")).global_step == 3


def test_guards_change_no_number():
    plain, guarded = Regressor(), Regressor()
    fit(plain)
    fit(guarded, *guards())
    assert torch.equal(weights(guarded), weights(plain))
