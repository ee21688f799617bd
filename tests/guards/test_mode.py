import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from safetrain import ModeError, UsageError, evaluating, mode_guard
from safetrain._guards import pending
from safetrain._guards.mode_rules import ModeWatch
from tests.guards.support import assert_same, batch, footprint, net

LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm1d(4),
    "BatchNorm without weights": lambda: nn.BatchNorm1d(4, affine=False),
    "lazy BatchNorm": nn.LazyBatchNorm1d,
    "SyncBatchNorm": lambda: nn.SyncBatchNorm(4),
    "dropout": nn.Dropout,
    "alpha dropout": nn.AlphaDropout,
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "new spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
}


@pytest.fixture(autouse=True)
def _no_findings_from_other_tests():
    yield
    for each in list(pending._PENDING.values()):
        each.drop()
    pending.tidy()


@pytest.mark.parametrize("whole", [True, False], ids=["whole model", "one layer"])
@pytest.mark.parametrize("layer", LAYERS)
def test_training_in_eval_mode_raises_and_names_the_layer(layer, whole):
    model = net(LAYERS[layer]())
    with mode_guard(model):
        model(batch()).sum().backward()
        (model if whole else model[1]).eval()
        loss = model(batch()).sum()
        with pytest.raises(ModeError, match=r"Sequential\.1 \(\w+\) ran in eval mode at .*test_mode.py:\d+"):
            loss.backward()


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0), nn.BatchNorm1d(4, track_running_stats=False), nn.LayerNorm(4)], ids=repr
)
def test_layers_that_ignore_the_mode_are_no_fault(layer):
    model = net(layer).eval()
    with mode_guard(model):
        model(batch()).sum().backward()
    assert model[0].weight.grad is not None


def test_a_view_that_is_changed_in_place_keeps_its_mark():
    model = net(nn.InstanceNorm1d(4, track_running_stats=True)).eval()
    with mode_guard(model), pytest.raises(ModeError, match="InstanceNorm1d"):
        model(torch.randn(2, 4, 4)).sum().backward()


@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_dropout_on_plain_data(call):
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1)).eval()
    with mode_guard(model), pytest.raises(ModeError, match="dropped nothing"):
        getattr(model, call)(batch()).sum().backward()


@pytest.mark.parametrize("call", ["__call__", "forward"])
def test_dropout_counts_when_backward_stops_short_of_it(call):
    G, D = net(), nn.Sequential(nn.Dropout(), nn.ReLU(), nn.Linear(4, 1)).eval()
    with mode_guard(G, D), pytest.raises(ModeError, match="dropped nothing"):
        getattr(D, call)(G(batch())).sum().backward(inputs=list(D.parameters()))


class Keeping(nn.Module):
    def __init__(self, dropout_first, returned):
        super().__init__()
        self.first, self.second = (nn.Linear(4, 4), nn.Dropout())[:: -1 if dropout_first else 1]
        self.returned = returned

    def forward(self, x):
        self.fake = self.second(self.first(x))
        return self.returned(self.fake)


@pytest.mark.parametrize("dropout_first", [False, True])
@pytest.mark.parametrize(
    "returned",
    [lambda _: None, lambda fake: torch.distributions.Normal(fake, 1), torch.sum],
    ids=["nothing", "an object", "another tensor"],
)
def test_a_part_that_does_not_return_its_result_as_a_tensor(returned, dropout_first):
    model = Keeping(dropout_first, returned)
    with mode_guard(model):
        model.eval()(batch())
        evaluated = model.fake
        model.train()(batch())
        model.fake.sum().backward()
        with pytest.raises(ModeError, match="dropped nothing"):
            evaluated.sum().backward()


def test_a_first_dropout_does_not_taint_its_input():
    G, D = net(), nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
    with mode_guard(G, D):
        fake = G(batch())
        D.eval()(fake)
        D.train()(fake).sum().backward()
        torch.optim.SGD(D.parameters()).step()


def test_a_last_dropout_does_not_taint_the_next_pass():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    with mode_guard(model):
        model.eval().forward(batch())
        model.train().forward(batch()).sum().backward()
    assert model[0].weight.grad is not None


def test_the_mode_at_forward_time_counts_even_after_the_guard():
    model = net()
    with mode_guard(model):
        trained = model(batch()).sum()
        evaluated = model.eval()(batch()).sum()
    trained.backward()
    model.train()
    with pytest.raises(ModeError):
        evaluated.backward()


def test_model_left_in_eval_mode_after_validation():
    def run(validate):
        model = net()
        with mode_guard(model):
            validate(model)
            model(batch()).sum().backward()

    def careless(model):
        with torch.no_grad():
            model.eval()(batch())

    run(lambda model: evaluating(model)(lambda: model(batch()))())
    with pytest.raises(ModeError, match=r"safetrain\.evaluating"):
        run(careless)


def test_spectral_norm_whose_first_forward_is_in_eval_mode():
    layer = nn.utils.spectral_norm(nn.Linear(64, 64)).eval()
    with mode_guard(layer):
        output = layer(torch.randn(8, 64))
        assert torch.linalg.matrix_norm(layer.weight, 2) > 3
        with pytest.raises(ModeError, match="spectral norm"):
            output.sum().backward()
        layer.train()(torch.randn(8, 64)).sum().backward()
        assert torch.linalg.matrix_norm(layer.weight, 2) < 2


@pytest.mark.parametrize("layer", ["BatchNorm", "dropout", "new spectral norm"])
def test_a_frozen_backbone_is_no_fault_even_if_all_is_in_eval_mode(layer):
    backbone = net(LAYERS[layer]()).requires_grad_(False)
    model = nn.Sequential(nn.Linear(4, 4), backbone, nn.Linear(4, 1)).eval()
    with mode_guard(model):
        model(batch()).sum().backward()
    assert model[0].weight.grad is not None


def test_gradients_that_only_pass_through_are_no_fault():
    G, D = net(), net().eval()
    with mode_guard(G, D):
        loss = D(G(batch())).sum()
        loss.backward(inputs=list(G.parameters()), retain_graph=True)
        torch.autograd.grad(loss, list(D.parameters()), retain_graph=True)
        assert D[1].weight.grad is None
        with pytest.raises(ModeError):
            loss.backward(inputs=list(D.parameters()))


def test_an_unused_eval_pass_does_not_taint_a_train_pass():
    model = net()
    with mode_guard(model):
        unused = model.eval()(batch())
        model.train()(batch()).sum().backward()
    assert unused.requires_grad


def tutorial_loop(G, D, clear, closure=False):
    """D is in eval mode for G's update, and a plain backward fills D's gradients too."""
    opt_g, opt_d = torch.optim.SGD(G.parameters(), 0.1), torch.optim.SGD(D.parameters(), 0.1)

    def d_backward():
        clear(opt_d)
        D.train()(G(batch()).detach()).square().mean().backward()

    for _ in range(3):
        with mode_guard(G, D):
            opt_g.zero_grad()
            D.eval()(G(batch())).square().mean().backward()
            opt_g.step()
        with mode_guard(G, D):
            if closure:
                opt_d.step(d_backward)
            else:
                d_backward()
                opt_d.step()


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_d_in_eval_mode_during_gs_update_is_no_fault(set_to_none, closure):
    G, D = net(), net()
    before = footprint(G, D)
    tutorial_loop(G, D, lambda optimizer: optimizer.zero_grad(set_to_none), closure)
    assert footprint(G, D) == before


@pytest.mark.parametrize("closure", [False, True])
def test_unless_d_then_steps_with_that_gradient(closure):
    G, D = net(), net()
    weights = copy.deepcopy(list(D.parameters()))
    with pytest.raises(ModeError):
        tutorial_loop(G, D, lambda optimizer: None, closure)
    assert_same(list(D.parameters()), weights)


G_LOSSES = {
    "by keyword": lambda both: both[1](input=both[0](batch())),
    "relativistic": lambda both: both[1](both[0](batch())) - both[1](batch()).mean(),
    "real data first": lambda both: both[1](batch()).mean() - both[1](both[0](batch())),
    "through one parent": lambda both: both(batch()),
    "through a parent in eval mode": lambda both: (both.eval()[0].train(), both(batch()))[1],
    "for a latent code": lambda both: both[1](batch().requires_grad_()),
}


@pytest.mark.parametrize("cleared", [True, False])
@pytest.mark.parametrize("name", G_LOSSES)
def test_however_d_is_called_for_gs_update_only_its_step_can_be_at_fault(name, cleared):
    both = nn.Sequential(net(), nn.Sequential(net(), net(nn.Dropout())).eval())
    opt_d = torch.optim.SGD(both[1].parameters())
    with mode_guard(both):
        G_LOSSES[name](both).square().mean().backward()
        if cleared:
            opt_d.zero_grad()
        both[1].train()(batch()).square().mean().backward()
        with nullcontext() if cleared else pytest.raises(ModeError):
            opt_d.step()


def test_a_block_of_a_network_that_is_all_in_eval_mode_raises_in_backward():
    model = nn.Sequential(nn.Linear(4, 4), net()).eval()
    with mode_guard(model), pytest.raises(ModeError):
        model(batch()).sum().backward()


def test_train_thaws_a_batchnorm_unless_it_is_frozen():
    def running_mean(hold):
        model = net()
        model[1].eval()
        with mode_guard(model, frozen=[model[1]] if hold else []):
            model.train()
            assert model[1].training != hold and model[0].training
            model(batch()).sum().backward()
        assert model[1].weight.grad is not None
        return model[1].running_mean

    assert running_mean(hold=False).any()
    assert not running_mean(hold=True).any()


def test_frozen_holds_against_a_flag_set_by_hand():
    model = net(nn.utils.spectral_norm(nn.Linear(4, 4)))
    vector = model[1].weight_u.clone()
    with mode_guard(model, frozen=model[1]):
        model[1].training = True
        model(batch())
    assert_same(model[1].weight_u, vector)


def test_frozen_parts_get_their_flags_back():
    model = net()
    with mode_guard(model, frozen=model[1]):
        with mode_guard(model, frozen=model), evaluating(model):
            pass
        assert model.training and not model[1].training
    assert model[1].training
    with mode_guard(model, frozen=model[1]):
        model.eval()
    assert not model[1].training


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind_after_an_error_inside_a_layer(error):
    class Failing(nn.GRU):
        def forward(self, x):
            raise error

    model = nn.Sequential(net(), Failing(4, 4).eval())
    before = footprint(model)
    guard = mode_guard(model, frozen=model[0][1])
    with pytest.raises(error), guard, guard, mode_guard(model[0]):
        model(batch())
    assert footprint(model) == before


def test_an_inner_guard_leaves_the_outer_one_working():
    model = net().eval()
    guard = mode_guard(model)

    @guard
    def step():
        with guard, mode_guard(model):
            pass
        model(batch()).sum().backward()

    for _ in range(2):
        with pytest.raises(ModeError):
            step()
    model(batch()).sum().backward()


def test_hooks_that_the_user_adds_or_removes_meanwhile_are_respected():
    model, calls = net(), []
    early = model[1].register_forward_hook(lambda *_: calls.append("early"))
    with mode_guard(model):
        early.remove()
        model[1].register_forward_hook(lambda *_: calls.append("late"))
    model(batch())
    assert calls == ["late"]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"safetrain" not in file.getvalue()
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_guarded_model_pickles_and_copies_clean(duplicate):
    model = nn.ModuleList([net(), net(), nn.utils.spectral_norm(nn.Linear(4, 4)), nn.GRU(4, 4)])
    model[1].eval()
    clean = footprint(duplicate(model))
    with mode_guard(model, frozen=model[1]):
        twin = duplicate(model)
        twin[0].eval()(batch()).sum().backward()  # The copy isn't guarded.
        twin[0].train()
    assert footprint(twin) == clean


def test_an_entered_guard_pickles():
    model = net().eval()
    with mode_guard(model) as guard:
        twin, twins_guard = pickle.loads(pickle.dumps((model, guard)))
    with twins_guard, pytest.raises(ModeError):
        twin(batch()).sum().backward()


def test_on_a_method_the_guards_cover_self():
    class Model(nn.Sequential):
        @mode_guard()
        def step(self):
            self(batch()).sum().backward()

        @evaluating()
        def sample(self):
            return self.training, torch.is_grad_enabled()

    model = Model(net())
    assert model.sample() == (False, False)
    model.step()
    with pytest.raises(ModeError, match=r"Model\.0\.1"):
        model.eval().step()


def test_marks_keep_no_activations_alive():
    model = net().eval()
    gc.disable()
    try:
        with mode_guard(model):
            x = batch()
            alive = weakref.ref(x)
            model(x)
            del x
            assert alive() is None
    finally:
        gc.enable()


def test_a_watch_records_findings_for_modules_it_discovers():
    found = []
    watch = ModeWatch(found.append, at_step=True)
    model, features = net().eval(), net().eval()
    hooks = nn.modules.module
    with (
        hooks.register_module_forward_pre_hook(watch.before),
        hooks.register_module_forward_hook(lambda m, _, output: watch.after(m, output), always_call=True),
    ):
        (model(batch()) - features(batch())).sum().backward()
        assert not found
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert [str(finding).split(" ran")[0] for finding in found] == ["Sequential.1 (BatchNorm1d)"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: mode_guard(batch()),
        lambda: mode_guard(lambda: None),
        lambda: mode_guard(nn.Linear),
        lambda: mode_guard(net(), frozen="backbone"),
        lambda: mode_guard(net(), frozen=net().parameters()),
        lambda: mode_guard().__enter__(),
        lambda: mode_guard()(lambda: None)(),
        lambda: mode_guard(net())(net()),
        lambda: evaluating(None),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(UsageError, match=r"Write|Put"):
        call()


def test_evaluating_restores_each_flag_also_after_an_error():
    model, other = net(), net().eval()
    model[1].eval()
    other[3].train()
    before = footprint(model, other)
    with pytest.raises(KeyError), evaluating(model, other, model[0]):
        assert not any(module.training for module in (*model.modules(), *other.modules()))
        assert not model(batch()).requires_grad
        model.train()
        raise KeyError
    assert footprint(model, other) == before


def test_evaluating_goes_through_overridden_train_methods():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(4, 4))
    with evaluating(model):
        assert model[0].merged
    assert not model[0].merged


def test_evaluating_covers_a_generator_only_while_it_runs():
    model = net()

    @evaluating(model)
    def samples():
        for _ in range(2):
            yield model.training, torch.is_grad_enabled()

    assert [(inside, model.training) for inside in samples()] == [((False, False), True)] * 2
