"""Recomputing and copying out. The oracle is the same code with plenty of memory, compared bit for bit."""

import gc
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.allocations import Allocations
from safetrain import oom_guard
from tests.memory.habits import assert_identical, squeeze, starved
from tests.memory.models import AWKWARD, ORDINARY, Layers, conv, stack, stateful

MODELS = ORDINARY | AWKWARD
RUNGS = [("recompute",), ("offload",), ("recompute", "offload")]


@pytest.fixture(autouse=True)
def _no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def batch():
    return torch.randn(2, 4, 16, 16)


def outcome(make, scenario, context):
    torch.manual_seed(0)
    random.seed(0)
    model = make()
    extra = scenario(model, context)
    gradients = [parameter.grad for parameter in model.parameters()]
    assert any(gradient is not None and gradient.any() for gradient in gradients)
    flags = [module.training for module in model.modules()]
    return gradients, model.state_dict(), torch.get_rng_state(), random.random(), flags, extra


def assert_exact(make, scenario, device="cpu"):
    expected = outcome(make, scenario, nullcontext())
    for rungs in RUNGS:
        assert_identical(outcome(make, scenario, starved(*rungs, device=device)), expected)


def once(model, context):
    with context:
        model(batch()).square().mean().backward()


def three_passes_then_leave(model, context):
    with context:
        loss = sum(model(batch()).square().mean() for _ in range(3))
    torch.rand(3)
    loss.backward()


def retained(model, context):
    with context:
        out = model(batch())
        out.mean().backward(retain_graph=True)
        out.square().mean().backward(retain_graph=True)
        out.abs().mean().backward()


def some_inputs(model, context):
    parameters = list(model.parameters())
    with context:
        loss = model(batch()).square().mean()
        loss.backward(inputs=parameters[-2:], retain_graph=True)
        loss.backward(inputs=parameters[:1])


def penalty(model, context):
    x = batch().requires_grad_()
    with context:
        score = model(x).square().mean()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()
    return x.grad


def flags_change(model, context):
    with context:
        loss = model(batch()).mean()
        model.requires_grad_(False)
        loss = loss + model(batch().requires_grad_()).mean()
        model.eval().requires_grad_(True)
        loss = loss + model(batch()).square().mean()
        model.train()
        next(model.parameters()).requires_grad_(False)
        loss.backward()


def mixed_precision(model, context):
    with context:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(batch()).float().square().mean() + model(batch()).float().mean()
        loss.backward()


def backward_under_autocast(model, context):
    with context:
        loss = model(batch()).square().mean()
        with torch.autocast("cpu", torch.bfloat16):
            loss.backward()


def checkpointed_from_outside(model, context):
    with context:
        loss = checkpoint(lambda x: model(x.sin()).sin(), batch(), use_reentrant=False).mean()
    loss.backward()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "scenario",
    [retained, *(pytest.param(each, marks=pytest.mark.sweep) for each in (once, three_passes_then_leave))],
)
def test_every_model_is_exact(name, scenario):
    assert_exact(MODELS[name], scenario)


@pytest.mark.parametrize(
    "name",
    [
        "residual",
        *(pytest.param(each, marks=pytest.mark.sweep) for each in ("stateful", "unet", "attention")),
    ],
)
@pytest.mark.parametrize(
    "scenario",
    [
        three_passes_then_leave,
        some_inputs,
        penalty,
        flags_change,
        mixed_precision,
        backward_under_autocast,
        checkpointed_from_outside,
    ],
)
def test_every_way_of_training_is_exact(name, scenario):
    assert_exact(MODELS[name], scenario)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(10, 200))]
)
def test_random_programs_are_exact(seed):
    moves = [
        lambda layer, a, b: layer(a),
        lambda layer, a, b: layer(a) + b,
        lambda layer, a, b: a * b.sigmoid(),
        lambda layer, a, b: (a + 1).relu_(),
        lambda layer, a, b: layer(b).add_(a),
        lambda layer, a, b: nn.functional.dropout(a),
        lambda layer, a, b: a.transpose(2, 3),
        lambda layer, a, b: a.detach() + b,
        lambda layer, a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
        lambda layer, a, b: a.max(1, keepdim=True).values.expand_as(a).tanh(),
        lambda layer, a, b: torch.where(a > 0, a, b),
        lambda layer, a, b: torch.zeros_like(a).copy_(b).sin(),
        lambda layer, a, b: a @ b / 16,
    ]

    def scenario(layers, context):
        pick = random.Random(seed)
        with context:
            pool = [layers[0](batch()), batch()]
            for _ in range(60):
                pool.append(pick.choice(moves)(pick.choice(layers), pool[-1], pick.choice(pool)))
                if len(pool) > 4:
                    del pool[pick.randrange(1, 4)]
            losses = [tensor.sin().mean() for tensor in pool if tensor.requires_grad]
            del pool
            for loss in losses:
                loss.backward(retain_graph=True)

    assert_exact(lambda: nn.ModuleList(conv() for _ in range(4)), scenario)


def held(make, context):
    model, x = make(), torch.randn(32, 4, 16, 16)
    with Allocations() as memory, context:
        loss = model(x).mean()
        squeeze()
        return memory.live + 0 * loss.item()


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_keep_far_less_with_no_network_named_and_nothing_copied(name, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    # Dropout's masks stay, since random numbers are never drawn again.
    assert held(ORDINARY[name], oom_guard(rungs=["recompute"])) < 0.5 * held(ORDINARY[name], nullcontext())


def test_hooks_run_once_and_their_effects_are_kept():
    def scenario(model, context):
        seen, slopes = [], []
        model[0].register_forward_hook(lambda module, args, out: seen.append(out.square().mean()))
        model[3].register_forward_pre_hook(lambda module, args: args[0] * len(seen))
        model[7].register_full_backward_hook(lambda module, inputs, outputs: slopes.append(outputs[0].sum()))
        with context:
            (model(batch()).mean() + model(batch()).mean() + sum(seen)).backward()
        return seen, slopes

    assert_exact(stateful, scenario)


@pytest.mark.parametrize("ending", ["backward", "dropped"])
def test_memory_goes_without_the_garbage_collector(ending):
    model = ORDINARY["residual"]()
    with Allocations() as memory, starved():
        loss = model(batch()).mean()
        if ending == "backward":
            loss.backward()
            model.zero_grad()
        if ending != "backward":
            del loss
        assert memory.live <= 4


def test_gan_step_frees_a_shared_graph_while_the_losses_are_held():
    G, D = ORDINARY["sequential"](), ORDINARY["functional"]()
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 0.01) for net in (G, D))
    with Allocations() as memory, starved():
        score = D(G(batch())).mean((1, 2, 3))
        d_loss, g_loss = score.square().mean(), (1 - score).square().mean()
        safetrain.gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g))
        assert memory.live < 1000
        with pytest.raises(RuntimeError, match="second time"):
            d_loss.backward()


def test_a_failure_anywhere_in_a_replay_changes_nothing(stride):
    def scenario(model, context, fail_at=None):
        with Allocations() as memory, context:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch()).float().square().mean()
            squeeze()
            memory.count, memory.fail_at = 0, {fail_at}
            loss.backward()
        counts.append(memory.count)

    def recomputed(fail_at):
        return outcome(
            lambda: stateful(1), lambda *given: scenario(*given, fail_at), oom_guard(rungs=["recompute"])
        )

    counts = []
    expected = outcome(lambda: stateful(1), scenario, nullcontext())
    recomputed(None)
    assert counts[1] > counts[0]
    for index in range(1, counts[1] + 1, stride(3)):
        assert_identical(recomputed(index), expected)


@pytest.mark.parametrize("what", ["noise", "bias"])
def test_a_change_after_the_guard_has_ended_leaves_its_graph_right(what):
    def scenario(model, context):
        noise = batch()
        with context:
            loss = model(batch() + noise).add(noise).sin().sin().mean()
        (noise if what == "noise" else model[0].bias.data).add_(1)
        loss.backward()

    assert_exact(lambda: stack(lambda: [conv(), nn.GELU()], 2), scenario)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("what", ["input", "output", "weight"])
def test_assigning_to_a_saved_tensors_data_counts_as_it_does_without_the_guard(what, when):
    def scenario(model, context):
        with context:
            hidden = model[0](batch())
            output = hidden.sin().exp()
            loss = model[1](output + 1).square().mean()
            if when == "after":
                squeeze()
            tensor = {"input": hidden, "output": output, "weight": model[1].weight}[what]
            tensor.data = tensor.data * 2
            del hidden, output, tensor
            squeeze()
            loss.backward()

    assert_exact(lambda: nn.Sequential(conv(), conv()), scenario)


@pytest.mark.parametrize("what", ["input", "weight", "another's activation"])
def test_a_change_that_autograd_would_refuse_raises(what):
    model, x = stack(lambda: [conv(), nn.GELU()], 2), batch()
    with starved():
        other = batch().requires_grad_().exp()
        loss = model(x).mean() + other.mean()
        with torch.no_grad():
            {"input": x, "weight": model[2].weight}.get(what, other).add_(1)
        with pytest.raises(safetrain.StaleGraphError):
            loss.backward()


def test_a_rebuilt_view_of_a_weight_is_checked_too():
    layer, x = nn.Linear(16, 16), batch().requires_grad_()
    with starved():
        loss = (x * layer.weight.t()).sum()
    loss.backward(retain_graph=True)
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(safetrain.StaleGraphError):
        loss.backward()


def test_a_change_that_autograd_would_allow_is_exact():
    def scenario(model, context):
        noise = batch()
        with context:
            loss = (model(batch()) + noise).sin().mean()
            noise.normal_()
            model[0].bias.data.add_(1)
            loss.backward()

    assert_exact(stateful, scenario)


def test_the_generator_may_step_before_the_discriminators_backward():
    def scenario(pair, context):
        G, D = pair
        with context:
            score = D(G(batch()))
            losses = score.mean(), score.square().mean()
            losses[0].backward(inputs=list(G.parameters()), retain_graph=True)
            torch.optim.Adam(G.parameters(), 0.1).step()
            losses[1].backward(inputs=list(D.parameters()))

    assert_exact(lambda: nn.ModuleList(stack(lambda: [conv(), nn.GELU()], 2) for _ in "GD"), scenario)


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_exact(lambda: nn.parallel.DistributedDataParallel(stateful(1)), once)
    finally:
        torch.distributed.destroy_process_group()


def test_sampling_is_unaffected():
    model, x = Layers(lambda layer, x: layer(x).relu_()), batch()
    expected = model(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with starved(), mode():
            assert torch.equal(model(x), expected)


@pytest.mark.parametrize("steps", [300, pytest.param(10_000, marks=pytest.mark.sweep)])
def test_a_long_run_under_a_cap_leaves_the_record_flat(steps):
    """The state that it carries from step to step is what could chain one step's record to the next."""
    cell = nn.Sequential(
        *(layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()))
    )
    optimizer, state, sizes = torch.optim.SGD(cell.parameters(), 1e-3), torch.ones(128, 32), []
    with Allocations(7 * state.nbytes) as memory, oom_guard():
        try:
            for index in range(steps):
                if index == 20:
                    tracemalloc.start()
                state = cell(state.detach())
                state.square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if index in (steps // 2, steps - 1):
                    sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert memory.failures and sizes[1] - sizes[0] < 100_000


@pytest.mark.gpu
def test_dropout_and_autocast_on_cuda():
    def scenario(model, context):
        with context, torch.autocast("cuda"):
            loss = model(batch().cuda()).float().square().mean()
        loss.backward()
        return torch.cuda.get_rng_state()

    def make():
        return stateful().cuda()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_exact(make, scenario, "cuda")


@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_a_write_on_another_thread_is_never_read_by_a_replay(is_dropped_first):
    def scenario(model, context):
        offset = torch.ones(16)
        with context:
            loss = (model(batch()) + offset).sin().cos().mean()
            if is_dropped_first:
                squeeze()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(offset.add_, 1).result()
            squeeze()
            loss.backward()

    expected = outcome(conv, scenario, nullcontext())
    with (
        pytest.raises(safetrain.StaleGraphError, match="another thread")
        if is_dropped_first
        else nullcontext()
    ):
        assert_identical(outcome(conv, scenario, oom_guard(rungs=["recompute"])), expected)


@pytest.mark.sweep
def test_a_write_by_inductor_is_never_read_by_a_replay():
    update = torch.compile(lambda mean, x: mean.lerp_(x.mean((0, 1, 2)), 0.5))

    def scenario(model, context):
        mean = torch.zeros(16)
        with context:
            loss = (model(x := batch()) - mean).sin().cos().mean()
            squeeze()
            update(mean, x)
            loss.backward()

    assert_identical(
        outcome(conv, scenario, oom_guard(rungs=["recompute"])), outcome(conv, scenario, nullcontext())
    )


def test_a_loop_without_an_optimizer_leaves_the_record_flat():
    layer, z, sizes = conv().requires_grad_(False), batch(), []
    with Allocations() as memory, oom_guard(rungs=["recompute"]):
        for _ in range(30):
            (slope,) = torch.autograd.grad(layer(z := z.detach().requires_grad_()).sin().mean(), z)
            z = z - slope + torch.randn(16)
            sizes.append(memory.live)
    assert max(sizes[20:]) <= max(sizes[:10])


def test_a_custom_function_gets_back_the_very_weight_that_it_saved():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            weight.main_grad += gradient * x
            return None, None

    weight = nn.Parameter(torch.ones(512))
    weight.main_grad = torch.zeros(512)
    with starved():
        Fused.apply(torch.full((512,), 3.0), weight).sum().backward()
    assert weight.main_grad.eq(3).all()
