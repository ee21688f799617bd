"""The guards with each other, gan_step, oom_guard, checkpointing, torch.compile, DataParallel and DDP."""

import copy
import gc
import importlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import permutations

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import DeviceError, ModeError, RangeError, device_guard, mode_guard, range_guard
from tests.guards.support import LikeCudnn, assert_same, batch, footprint, net

LABELS = torch.tensor([0, 1, 2, 3, 0, 1, 2, 3])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_mode_error_comes_before_any_player_of_the_phase_steps(accumulate):
    G, D, x = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), torch.randn(8, 4)
    opt_g, opt_d = (torch.optim.SGD(network.parameters(), 1.0) for network in (G, D))
    before = copy.deepcopy([G.state_dict(), D.state_dict()])
    with mode_guard(G, D), pytest.raises(ModeError):
        fake = G(x)
        updates = {"G": (D(fake).sin().mean(), opt_g), "D": (D(fake.detach()).cos().mean(), opt_d)}
        safetrain.gan_step(updates, accumulate=accumulate)
    torch.testing.assert_close([G.state_dict(), D.state_dict()], before)


class Conditional(nn.Module):
    def __init__(self, rnn=False):
        super().__init__()
        self.table, self.body = nn.Embedding(4, 4), net()
        self.rnn = nn.GRU(4, 4, num_layers=2, dropout=0.5).eval() if rnn else None

    def forward(self, x, labels):
        x = self.body(safetrain.cat([x[:, :2], None, self.table(labels)[:, :2]], 1))
        return x if self.rnn is None else self.rnn(x[None])[0][0]


@contextmanager
def all_guards(*modules, order=(0, 1, 2), **options):
    guards = mode_guard(*modules, **options), device_guard(), range_guard()
    with ExitStack() as stack:
        for position in order:
            stack.enter_context(guards[position])
        yield


class Pair:
    def __init__(self, rnn=False):
        torch.manual_seed(1)
        self.G, self.D = Conditional(rnn), net(outputs=1)
        self.opt_g, self.opt_d = (torch.optim.SGD(m.parameters(), 0.1) for m in (self.G, self.D))

    def step(self, real, labels=LABELS, judge=None):
        def bce(score, target):
            return F.binary_cross_entropy(score.sigmoid(), torch.full_like(score, target))

        fake = self.G(real.flip(0), labels)
        score = self.D(fake)
        return safetrain.gan_step(
            D=(bce(self.D(real), 1) + bce(score, 0), self.opt_d),
            G=(bce(score if judge is None else judge(fake), 1), self.opt_g),
        )

    def weights(self):
        return copy.deepcopy([*self.G.parameters(), *self.D.parameters()])


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_with_gan_step_in_any_order_the_numbers_are_unchanged(order):
    plain, guarded, real = Pair(rnn=True), Pair(rnn=True), batch()
    before = footprint(guarded.G, guarded.D)
    for _ in range(2):
        plain.step(real)
        with LikeCudnn(), all_guards(guarded.G, guarded.D, order=order):
            guarded.step(real)
    assert_same(guarded.weights(), plain.weights())
    assert footprint(guarded.G, guarded.D) == before


@pytest.mark.parametrize("network", ["G", "D"])
def test_gan_step_changes_nothing_when_a_network_ran_in_eval_mode(network):
    pair = Pair()
    weights = pair.weights()
    getattr(pair, network).eval()
    with all_guards(pair.G, pair.D), pytest.raises(ModeError, match="BatchNorm1d"):
        pair.step(batch())
    assert_same(pair.weights(), weights)
    assert all(p.grad is None for p in (*pair.G.parameters(), *pair.D.parameters()))


@pytest.mark.parametrize(
    "reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant checkpoint"]
)
def test_d_in_eval_mode_for_gs_loss_is_no_fault_in_gan_step(reentrant):
    pair = Pair()

    def evaluate(fake):
        try:
            return pair.D.eval()(fake)
        finally:
            pair.D.train()

    def judge(fake):
        return evaluate(fake) if reentrant is None else checkpoint(evaluate, fake, use_reentrant=reentrant)

    before = footprint(pair.G, pair.D)
    for _ in range(2):
        with all_guards(pair.G, pair.D):
            assert set(pair.step(batch(), judge=judge).stepped) == {"G", "D"}
    assert footprint(pair.G, pair.D) == before


def test_without_the_guard_gan_step_names_the_cure():
    with LikeCudnn(), pytest.raises(ModeError, match="mode_guard"):
        Pair(rnn=True).step(batch())


@pytest.mark.parametrize("guards_outside", [True, False], ids=["guards outside", "guards inside"])
def test_with_oom_guards_recomputation(guards_outside):
    plain, guarded, real = Pair(rnn=True), Pair(rnn=True), batch()
    plain.G.body[1].eval()
    plain.step(real)

    def guards(wanted):
        return all_guards(guarded.G, guarded.D, frozen=guarded.G.body[1]) if wanted else nullcontext()

    @safetrain.oom_guard(guarded.G, guarded.D, rungs=["recompute"])
    def step(real, labels):
        with guards(not guards_outside):
            return guarded.step(real, labels)

    step.load_state_dict({**step.state_dict(), "plans": [{"recompute": True}]})
    before = footprint(guarded.G, guarded.D)
    with LikeCudnn(), guards(guards_outside):
        step(real, LABELS)
        assert_same(guarded.weights(), plain.weights())
        with pytest.raises(RangeError):
            step(real, LABELS + 1)
        guarded.D.eval()
        with pytest.raises(ModeError):
            step(real, LABELS)
        guarded.D.train()
        step(real, LABELS)  # torch holds a failed backward pass's nodes until the next one.
    gc.collect()
    assert step.plan.recompute and footprint(guarded.G, guarded.D) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_inside_a_checkpoint_is_found(reentrant):
    model, x = net(), batch().requires_grad_()
    with mode_guard(model):
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
        model.zero_grad()
        with pytest.raises(ModeError):
            checkpoint(model.eval(), x, use_reentrant=reentrant).sum().backward()
            torch.optim.SGD(model.parameters()).step()


def test_modes_that_changed_before_the_recomputation_are_not_judged():
    model = net(nn.BatchNorm1d(4, affine=False))
    model.append(parametrized := nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    with mode_guard(model):
        loss = checkpoint(model, batch(), use_reentrant=False).sum()
        parametrized.eval()
        loss.backward()
    assert model[0].weight.grad is not None


def test_a_frozen_part_is_recomputed_in_eval_mode_after_the_guard():
    model, x = net(), batch()
    reference = copy.deepcopy(model).eval()
    reference(x).square().sum().backward()
    before = footprint(model)
    with mode_guard(model, frozen=model[1]):
        loss = checkpoint(model, x, use_reentrant=False).square().sum()
    assert model[1].training
    loss.backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    del loss
    gc.collect()
    assert footprint(model) == before


@pytest.fixture
def compiler():
    torch._dynamo.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()


def test_compiled_code_stays_one_graph_and_is_still_checked(compiler):
    model, x = Conditional(), batch()
    expected = torch.autograd.grad(model(x, LABELS).sum(), list(model.parameters()))
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for _ in range(3):
        with all_guards(compiled):
            actual = torch.autograd.grad(compiled(x, LABELS).sum(), list(model.parameters()))
    torch.testing.assert_close(actual, expected)
    assert compiler.frame_count == 1
    with all_guards(compiled):
        with pytest.raises(RangeError, match=r"embedding .* at .*test_compose.py"):
            compiled(x, LABELS + 1)
        with pytest.raises(ModeError, match=r"Conditional\.body\.1 \(BatchNorm1d\)"):
            compiled.eval()(x, LABELS).sum().backward()


def test_compiled_with_graph_breaks_and_guarded_by_the_inner_module(compiler):
    model, x = Conditional(rnn=True), batch()
    expected = model(x, LABELS)
    compiled = torch.compile(model, backend=compiler)
    with LikeCudnn(), all_guards(model):
        output = compiled(x, LABELS)
        output.sum().backward()
        torch.testing.assert_close(output, expected)
        with pytest.raises(ModeError):
            compiled.eval()(x, LABELS).sum().backward()


def test_devices_in_compiled_code(compiler):
    there, here = torch.ones(3, device="meta"), torch.ones(3)
    with device_guard():
        allowed = torch.compile(lambda a, b: b.to(a)[b.long()] * b.sum(), backend=compiler, fullgraph=True)
        assert allowed(there, here).is_meta
        with pytest.raises(DeviceError, match="not on meta"):
            torch.compile(lambda a, b: torch.cat([a, b]), backend=compiler)(there, here)


def assert_all_faults_are_found(wrapper, x, labels):
    before = footprint(wrapper)
    with all_guards(wrapper):
        wrapper(x, labels).sum().backward()
        with pytest.raises(RangeError):
            wrapper(x, labels + 1)
        with pytest.raises(ModeError, match=r"module\.body\.1 \(BatchNorm1d\)"):
            wrapper.eval()(x, labels).sum().backward()
    wrapper.train()
    assert footprint(wrapper) == before


def test_data_parallel_replicas_on_their_own_threads(monkeypatch):
    """DataParallel scatters only to GPUs. Its steps are redone here on the CPU, around the real replica method."""

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: child and replicate(child) for name, child in module._modules.items()}
        vars(replica).update({name: p.clone() for name, p in module.named_parameters(recurse=False)})
        replica._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
        return replica

    def parallel_apply(replicas, inputs, *_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda replica, args: replica(*args), replicas, inputs))

    class OnThreads(nn.DataParallel):
        def forward(self, x, labels):
            inputs = list(zip(x.chunk(2), labels.chunk(2), strict=True))
            return torch.cat(self.parallel_apply([replicate(self.module) for _ in inputs], inputs, None))

    monkeypatch.setattr(
        importlib.import_module("torch.nn.parallel.data_parallel"), "parallel_apply", parallel_apply
    )
    assert_all_faults_are_found(OnThreads(Conditional()).cpu(), batch(), LABELS)


@pytest.mark.gpu
def test_data_parallel_on_gpus():
    wrapper = nn.DataParallel(Conditional(rnn=False).cuda(), [0, torch.cuda.device_count() - 1])
    assert_all_faults_are_found(wrapper, batch().cuda(), LABELS.cuda())


def test_ddp(tmp_path):
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(Conditional())
        safetrain.check_devices(wrapper, torch.optim.SGD(wrapper.parameters()))
        assert_all_faults_are_found(wrapper, batch(), LABELS)
    finally:
        distributed.destroy_process_group()


def test_one_guard_object_on_two_threads():
    model, ranges = net().eval(), range_guard()
    modes = mode_guard(model)

    @modes
    @ranges
    def step(_):
        with pytest.raises(RangeError):
            batch()[[8]]
        with pytest.raises(ModeError):
            model(batch()).sum().backward()

    before = footprint(model)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(step, range(40)))
    assert footprint(model) == before
