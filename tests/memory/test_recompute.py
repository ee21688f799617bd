"""The oracle throughout is the same code run without recomputing, compared bit for bit."""

import copy
import gc
import pickle
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.allocations import Allocations
from safetrain._memory.recompute import can_recompute, recomputing
from tests.memory.recompute_models import AWKWARD, ORDINARY, Layers, conv, stack, stateful

MODELS = ORDINARY | AWKWARD


@pytest.fixture(autouse=True)
def _no_garbage_collector():
    gc.disable()
    yield
    gc.enable()


def batch():
    return torch.randn(2, 4, 16, 16)


def outcome(make, scenario, recompute):
    torch.manual_seed(0)
    random.seed(0)
    model = make()
    extra = scenario(model, recomputing([model]) if recompute else nullcontext())
    gradients = [parameter.grad for parameter in model.parameters()]
    assert any(gradient is not None and gradient.any() for gradient in gradients)
    flags = [module.training for module in model.modules()]
    return gradients, model.state_dict(), torch.get_rng_state(), random.random(), flags, extra


def assert_exact(make, scenario):
    torch.testing.assert_close(outcome(make, scenario, True), outcome(make, scenario, False), rtol=0, atol=0)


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
@pytest.mark.parametrize("scenario", [once, three_passes_then_leave, retained])
def test_every_model_is_exact(name, scenario):
    assert_exact(MODELS[name], scenario)


@pytest.mark.parametrize("name", ["stateful", "pix2pix", "residual", "attention"])
@pytest.mark.parametrize(
    "scenario",
    [some_inputs, penalty, flags_change, mixed_precision, backward_under_autocast, checkpointed_from_outside],
)
def test_every_way_of_training_is_exact(name, scenario):
    if (name, scenario) == ("pix2pix", penalty):
        name = "unet"
    assert_exact(MODELS[name], scenario)


@pytest.mark.parametrize("seed", range(40))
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


def held_and_peak(make, recompute):
    model, x = make(), torch.randn(32, 4, 16, 16)
    with Allocations() as memory, recomputing([model]) if recompute else nullcontext():
        loss = model(x).mean()
        held = memory.live
        loss.backward()
    return held, memory.peak


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_keep_far_less(name):
    plain, recomputed = held_and_peak(ORDINARY[name], False), held_and_peak(ORDINARY[name], True)
    assert recomputed[0] < 0.3 * plain[0]
    assert recomputed[1] < (0.95 if name in ("attention", "pix2pix") else 0.65) * plain[1]


def test_memory_grows_with_the_square_root_of_depth():
    _, peak = held_and_peak(lambda: stack(lambda: [conv(), nn.GELU()], 128), True)
    assert peak < 3 * 256**0.5 * torch.empty(32, 4, 16, 16).nbytes


def test_layers_called_one_by_one_count_as_the_model():
    model, x = ORDINARY["sequential"](), batch()
    with Allocations() as memory, recomputing([model]):
        for layer in model:
            x = layer(x)
        assert memory.live < 5 * x.nbytes


def test_other_modules_cost_what_they_always_did():
    named, other, x = conv(), ORDINARY["sequential"](), batch()
    held = []
    for context in (nullcontext(), recomputing([named])):
        with Allocations() as memory, context:
            loss = other(named(x)).mean()
            held.append(memory.live)
            del loss
    assert held[0] == held[1]


def test_a_retained_graph_does_not_keep_what_was_rebuilt():
    model = stack(lambda: [conv(), nn.GELU()], 20)
    x = torch.randn(32, 4, 16, 16)
    with Allocations() as memory, recomputing([model]):
        loss = model(x).mean()
        held = memory.live
        loss.backward(retain_graph=True)
        assert memory.live < held + 2 * x.nbytes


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


def test_the_model_is_never_touched():
    model = ORDINARY["sequential"]().eval()
    before = pickle.dumps(model)
    with recomputing([model]):
        loss = model(batch()).mean()
        assert pickle.dumps(model) == before
        twin = copy.deepcopy(model)
    del loss
    assert pickle.dumps(model) == before
    assert twin.state_dict().keys() == model.state_dict().keys()


@pytest.mark.parametrize("ending", ["backward", "dropped", "error"])
def test_memory_goes_without_the_garbage_collector(ending):
    model = ORDINARY["residual"]()
    with Allocations() as memory, recomputing([model]):
        loss = model(batch()).mean()
        if ending == "backward":
            loss.backward()
            model.zero_grad()
        elif ending == "error":
            memory.fail_at = {memory.count + 9}
            with pytest.raises(torch.OutOfMemoryError):
                loss.backward()
            model.zero_grad()
        if ending != "backward":
            del loss
        assert memory.live <= 4


def test_gan_step_frees_a_shared_graph_while_the_losses_are_held():
    G, D = ORDINARY["sequential"](), ORDINARY["functional"]()
    opt_g, opt_d = (torch.optim.SGD(net.parameters(), 0.01) for net in (G, D))
    with Allocations() as memory, recomputing([G, D]):
        score = D(G(batch())).mean((1, 2, 3))
        d_loss, g_loss = score.square().mean(), (1 - score).square().mean()
        safetrain.gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g))
        assert memory.live < 100
        with pytest.raises(RuntimeError, match="second time"):
            d_loss.backward()


def test_a_failure_anywhere_in_a_replay_leaves_no_trace():
    def scenario(model, context, fail_at=None):
        with context, torch.autocast("cpu", torch.bfloat16):
            loss = model(batch()).float().square().mean()
        with Allocations(fail_at={fail_at}) as memory:
            try:
                torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            except torch.OutOfMemoryError:
                assert not torch.is_autocast_enabled("cpu")
        counts.append(memory.count)
        loss.backward()

    counts = []
    expected = outcome(lambda: stateful(1), scenario, False)
    outcome(lambda: stateful(1), scenario, True)
    assert counts[1] > counts[0]
    for n in range(1, counts[1] + 1):
        found = outcome(lambda: stateful(1), lambda *given, n=n: scenario(*given, n), True)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("what", ["input", "weight", "bias"])
def test_a_change_that_it_cannot_see_raises(what):
    model, x = stack(lambda: [conv(), nn.GELU()], 2), batch()
    with recomputing([model]):
        loss = model(x).mean()
    with torch.no_grad():
        (x if what == "input" else getattr(model[0], what)).add_(1)
    with pytest.raises(safetrain.StaleGraphError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("what", ["input", "weight", "another's activation"])
def test_a_change_that_autograd_would_refuse_raises(what):
    model, x = stack(lambda: [conv(), nn.GELU()], 2), batch()
    with recomputing([model]):
        other = batch().requires_grad_().exp()
        loss = model(x).mean() + other.mean()
        with torch.no_grad():
            {"input": x, "weight": model[2].weight}.get(what, other).add_(1)
        with pytest.raises(safetrain.StaleGraphError):
            loss.backward()


def test_a_rebuilt_view_of_a_weight_is_checked_too():
    layer, x = nn.Linear(16, 16), batch().requires_grad_()
    with recomputing([layer]):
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


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_is_recomputed_and_stays_compiled(in_place):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    def make():
        model = ORDINARY["sequential"]()
        if in_place:
            model.compile(backend=backend)
            return model
        return torch.compile(model, backend=backend)

    torch.compiler.reset()
    assert_exact(make, once)
    assert held_and_peak(make, True)[0] < 0.3 * held_and_peak(ORDINARY["sequential"], False)[0]
    runs.clear()
    torch.compile(conv(), backend=backend)(batch())
    assert runs


def test_ddp_is_recomputed_and_fsdp_is_not(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:

        def make():
            return nn.parallel.DistributedDataParallel(stateful())

        assert_exact(make, once)
        assert held_and_peak(make, True)[0] < 0.3 * held_and_peak(make, False)[0]
        if not hasattr(torch.cpu.Stream, "record_event"):
            pytest.skip("this torch's FSDP2 needs a GPU")
        sharded = fully_shard(conv(), mesh=init_device_mesh("cpu", (1,)))
        sharded.unshard()
        assert not can_recompute([nn.Sequential(sharded)])
    finally:
        torch.distributed.destroy_process_group()


def test_sampling_is_unaffected():
    model, x = Layers(lambda layer, x: layer(x).relu_()), batch()
    expected = model(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with recomputing([model]), mode():
            assert torch.equal(model(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_can_recompute():
    assert can_recompute([nn.ReLU(), conv()])
    assert can_recompute([nn.LazyLinear(3)])
    assert not can_recompute([])
    assert not can_recompute([nn.ReLU()])
    assert not can_recompute([torch.jit.trace(conv(), batch())])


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
        assert_exact(make, scenario)
