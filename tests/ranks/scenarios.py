"""Run on each of two ranks by test_two_ranks.py. Each scenario is compared with one process on the whole batch."""

import contextlib
import copy
import datetime
import json
import sys
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from safetrain._step.gradients import whole
from tests.memory.games import Pair, batch, once, oom
from tests.step.tools import after_step, assert_weights, data, descend, gradient, mlp, sgd, weights

SCENARIOS = {}
SCHEDULES = ("simultaneous", "alternating", "two_calls")


def scenario(*variants):
    def register(function):
        for variant in variants or [()]:
            args = variant if isinstance(variant, tuple) else (variant,)
            SCENARIOS["-".join([function.__name__, *map(str, args)])] = lambda args=args: function(*args)

    return register


def mine(*tensors):
    return [tensor.chunk(2)[dist.get_rank()] for tensor in tensors]


def second():
    return dist.get_rank() == 1


def wrapped(*, coupled=False, **options):
    pair = Pair(coupled=coupled)
    # Old torch's buffer broadcast spoils the graph of a network that runs twice.
    options.setdefault("broadcast_buffers", hasattr(DDP, "broadcast_buffers"))
    pair.G, pair.D = DDP(pair.G, **options), DDP(pair.D, **options)
    return pair


def assert_replicas_equal(*networks):
    flat = torch.cat([t.flatten().double() for network in networks for t in network.state_dict().values()])
    both = [torch.empty_like(flat) for _ in range(2)]
    dist.all_gather(both, flat)
    assert torch.equal(*both)


def train_and_compare(pair, step, schedule, steps=3):
    right = Pair(coupled=False)
    for seed in range(steps):
        right.by_hand(schedule, *batch(seed=seed))
        step(*mine(*batch(seed=seed)))
    assert_weights(weights(right.G, right.D), pair.G, pair.D)


@scenario(
    *(
        (s, o)
        for s in SCHEDULES
        for o in ("bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view")
    )
)
def a_wrapper_for_each_network(schedule, option):
    pair = wrapped(**{option: True})
    train_and_compare(pair, getattr(pair, schedule), schedule)


@scenario(False, True)
def one_wrapper_around_both(find_unused):
    pair = Pair(coupled=False)

    class Both(nn.ModuleList):
        def forward(self, x, real):
            fake = pair.fake(x)
            score = pair.D(fake)
            return pair.d_loss(real, score), pair.g_loss(real, fake, score)

    both = DDP(Both([pair.G, pair.D]), find_unused_parameters=find_unused)

    def step(x, real):
        d_loss, g_loss = both(x, real)
        gan_step(D=(d_loss, pair.opt_d), G=(g_loss, pair.opt_g))

    train_and_compare(pair, step, "simultaneous")


@scenario()
def wrapped_after_the_first_step():
    network, x = mlp(), data(8)
    optimizer = sgd(network)
    gan_step(net=(network(x).mean(), optimizer))
    expected, wrapper = after_step(network(x).sin().mean(), network), DDP(network)
    gan_step(net=(wrapper(*mine(x)).sin().mean(), optimizer))
    assert_weights(expected, network)


@scenario()
def clipping_accumulation_a_scaler_and_a_reentrant_checkpoint():
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=True)

    network, x = Net(mlp(), mlp()), data(16)
    right = copy.deepcopy(network)
    right(x).sin().mean().backward()
    norm = nn.utils.clip_grad_norm_(right.parameters(), 0.01)
    sgd(right).step()
    wrapper, optimizer, scaler = DDP(network), sgd(network), torch.amp.GradScaler("cpu")
    for half in x.chunk(2):
        loss = wrapper(*mine(half)).sin().mean()
        report = gan_step(net=(loss, optimizer), accumulate=2, clip_norm=0.01, scaler=scaler)
    torch.testing.assert_close(report.grad_norms["net"], norm)
    assert_weights(weights(right), network)


@scenario()
def a_branch_that_one_rank_uses_and_sparse_rows():
    parts = nn.ModuleList([mlp(), mlp(), nn.Embedding(5, 4, sparse=True).double(), mlp()])
    x = data()

    def loss(rank):
        return parts[rank](x).mean() + parts[2](torch.tensor([rank, 3])).sin().mean()

    expected = [w.to_dense() for w in after_step((loss(0) + loss(1)) / 2, parts)]
    wrapper = DDP(parts)
    gan_step(net=(loss(dist.get_rank()), sgd(wrapper)))
    assert_weights(expected, parts)


@scenario()
def gradients_travel_in_buckets():
    network = DDP(nn.Sequential(*(mlp() for _ in range(20))))
    x, optimizer = data(8), sgd(network)
    for room, most in ((2**20, 4), (1024, 16)):
        expected = after_step(network.module(x).mean(), network)
        with (
            mock.patch("safetrain._step.ranks.BUCKET_BYTES", room),
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy,
        ):
            gan_step(net=(network(*mine(x)).mean(), optimizer))
        assert spy.call_count <= most
        assert_weights(expected, network)


@scenario("gradient", "loss")
def one_rank_meets_a_nan(where):
    network = DDP(mlp())
    before, loss = weights(network), network(data()).mean()
    if second():
        loss = loss + torch.nan if where == "loss" else loss + (network.module[0].bias * 0).sqrt().sum()
    with pytest.warns(safetrain.NonFiniteWarning, match="on some rank"):
        assert gan_step(net=(loss, sgd(network))).skipped == ("net",)
    assert_weights(before, network)


@scenario("error", "none")
def one_rank_fails_or_disagrees(how):
    network, x = DDP(mlp()), data(8)
    before, optimizer = weights(network), sgd(network)
    loss = network(x).mean()
    if second():
        loss = loss.detach() if how == "error" else None
    with pytest.raises(safetrain.LossError if second() and how == "error" else safetrain.RankError):
        gan_step(net=(loss, optimizer))
    assert_weights(before, network)
    expected = after_step(network.module(x).sin().mean(), network)
    gan_step(net=(network(*mine(x)).sin().mean(), optimizer))
    assert_weights(expected, network)


@scenario("clipping", "callable", "backward", "first_step")
def one_rank_fails_with_batch_norm(where):
    """Nobody steps in that phase, the error comes at once, and the ranks can go on."""
    pair, (x, real) = wrapped(coupled=True), mine(*batch())
    failed = []

    def fail(*_):
        if second() and not failed:
            failed.append(time.monotonic())
            raise oom()

    def g_loss():
        fake = pair.G(x)
        if where == "callable":
            fail()
        if not second():
            time.sleep(1)  # the failed rank must not wait for this one
        if where == "backward":
            fake.register_hook(fail)
        return pair.D(fake).sin().mean()

    before, clamp = weights(pair.G), torch.Tensor.clamp
    updates = {"D": (pair.D(real).sin().mean(), pair.opt_d), "G": (g_loss, pair.opt_g)}
    with contextlib.ExitStack() as stack:
        if where == "clipping":
            stack.enter_context(
                mock.patch.object(torch.Tensor, "clamp", lambda *a, **k: fail() or clamp(*a, **k))
            )
        if where == "first_step":
            stack.enter_context(pair.opt_d.register_step_post_hook(fail))
        with pytest.raises(torch.OutOfMemoryError if second() else safetrain.RankError):
            gan_step(updates, clip_norm={"G": 1.0})
    assert not failed or time.monotonic() - failed[0] < 0.5
    assert_weights(before, pair.G)
    pair.two_calls(x, real)
    assert_replicas_equal(*(nn.ParameterList(network.parameters()) for network in (pair.G, pair.D)))


@scenario()
def a_step_that_fails_last_is_told_in_the_next_call():
    """The others have left gan_step by then, and their next collective may be anything."""
    network, x = DDP(mlp()), data()
    optimizer = sgd(network)
    with (
        optimizer.register_step_pre_hook(once() if second() else lambda *_: None),
        pytest.raises(torch.OutOfMemoryError) if second() else contextlib.nullcontext(),
    ):
        gan_step(net=(network(x).mean(), optimizer))
    dist.all_reduce(total := torch.ones(3))
    assert total.tolist() == [2, 2, 2]
    with pytest.raises(safetrain.RankError, match="weights differ"):
        gan_step(net=(network(x).mean(), optimizer))


@scenario()
def a_failure_is_never_paired_with_the_user_s_collective():
    network, x = DDP(mlp()), data()
    optimizer, totals = sgd(network), []

    def loss(fails):
        if fails:
            raise oom()
        dist.all_reduce(total := torch.ones(3))
        totals.append(total.tolist())
        return network(x).mean()

    gan_step(net=(lambda: loss(False), optimizer))
    if second():
        with pytest.raises(torch.OutOfMemoryError):
            gan_step(net=(lambda: loss(True), optimizer))
    gan_step(net=(lambda: loss(False), optimizer))
    assert totals == [[2, 2, 2]] * 2


@scenario()
def callables_see_the_first_rank_s_buffers():
    pair, (x, real) = wrapped(coupled=True, broadcast_buffers=True), mine(*batch())

    def g_loss():
        assert_replicas_equal(pair.D)
        return pair.D(pair.G(x)).mean()

    gan_step(D=(pair.D(real).sin().mean(), pair.opt_d), G=(g_loss, pair.opt_g))
    assert_replicas_equal(pair.G)
    assert pair.G.broadcast_buffers and pair.D.broadcast_buffers


@scenario()
def a_parameter_outside_the_wrapper_is_clipped_alike():
    network, x, own = DDP(mlp()), data(), nn.Parameter(torch.zeros((), dtype=torch.float64))
    shared = torch.cat([g.flatten() for g in gradient(network.module(x).mean(), network)]).norm()
    optimizer = torch.optim.SGD([*network.parameters(), own], 1.0)
    report = gan_step(net=(network(x).mean() + own * (1 + 6 * second()), optimizer), clip_norm=1.0)
    norm = (shared**2 + (1 + 7**2) / 2).sqrt()
    torch.testing.assert_close(report.grad_norms["net"], norm)
    torch.testing.assert_close(own.detach(), -(1 + 6 * second()) / (norm + 1e-6))
    assert_replicas_equal(network)


@scenario()
def one_rank_s_gradient_is_finite_but_its_square_is_not():
    network = DDP(nn.Linear(2, 1, bias=False))
    before, x = network.module.weight.detach().clone(), torch.tensor([3.0, 4.0]) * (2e30 if second() else 0)
    report = gan_step(net=(network(x).sum(), sgd(network)), clip_norm=1.0)
    torch.testing.assert_close(report.grad_norms["net"], torch.tensor(5e30))
    torch.testing.assert_close(before - network.module.weight, torch.tensor([[0.6, 0.8]]))


@scenario()
def more_parameters_than_one_header_has_room_for():
    network, x = DDP(nn.Sequential(*(mlp() for _ in range(6)))), data(8)
    expected = after_step(network.module(x).mean(), network)
    with mock.patch("safetrain._step.ranks.HEADER_LENGTH", 12):
        gan_step(net=(network(*mine(x)).mean(), sgd(network)))
    assert_weights(expected, network)


@scenario("static_graph", "hook")
def a_wrapper_that_cannot_be_served(how):
    network = DDP(mlp(), static_graph=how == "static_graph")
    if how == "hook":
        network.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(safetrain.UnsupportedError, match=how):
        gan_step(net=(network(data()).mean(), sgd(network)))


def starve(layer, where, from_call, most):
    """On the second rank, fail on more than `most` samples."""
    calls = [0]

    def fail(_):
        raise oom()

    def hook(_, args, output):
        calls[0] += 1
        if second() and calls[0] > from_call and len(output) > most:
            output.register_hook(fail) if where == "backward" else fail(None)

    layer.register_forward_hook(hook)


@scenario(*((s, w, c) for s in SCHEDULES[:2] for w in ("forward", "backward") for c in (0, 1)))
def one_rank_runs_out_of_memory(schedule, where, from_call):
    pair = wrapped(broadcast_buffers=True)
    starve(pair.G.module[0], where, from_call, 1)
    step = oom_guard(pair.G, pair.D, rungs=["recompute", "split"])(getattr(pair, schedule))
    train_and_compare(pair, step, schedule)
    assert step.plan.micro_batch == (1 if second() else None)


@scenario()
def buffers_stay_equal():
    pair = wrapped(coupled=True, broadcast_buffers=True)
    starve(pair.D.module[3], "forward", 2, 2)
    step = oom_guard(pair.G, pair.D, rungs=["split"])(pair.alternating)
    for seed in range(2):
        step(*mine(*batch(seed=seed)))
        assert_replicas_equal(pair.G, pair.D)
    assert pair.G.broadcast_buffers


@scenario(("forward", 0), ("backward", 0), ("forward", 1), ("after", 0))
def one_rank_gives_up(where, from_call):
    pair = wrapped(broadcast_buffers=True)
    if where != "after":
        starve(pair.G.module[0], where, from_call, 0)

    @oom_guard(pair.G, pair.D, rungs=["split"])
    def step(x, real):
        pair.alternating(x, real)
        if where == "after" and second():
            raise oom()

    with pytest.raises(safetrain.OutOfMemoryError if second() else safetrain.RankError):
        for _ in range(from_call + 1):
            step(*mine(*batch()))
    assert_replicas_equal(*(nn.ParameterList(network.parameters()) for network in (pair.G, pair.D)))


@scenario()
def one_rank_samples_alone():
    pair = wrapped(coupled=True, broadcast_buffers=True)
    starve(pair.G.module[0], "forward", 0, 2)
    if second():
        with torch.no_grad():
            assert len(oom_guard(pair.G, rungs=["split"])(pair.fake)(batch()[0])) == 8
    assert_replicas_equal(pair.D)


@scenario("SyncBatchNorm", "FSDP2", "backward")
def running_again_is_refused_where_it_would_hang(why):
    network = mlp()
    if why == "SyncBatchNorm":
        network.append(nn.SyncBatchNorm(4))
    network = shard(network) if why == "FSDP2" else DDP(network) if why == "backward" else network

    @oom_guard(network, min_batch=1)
    def step(x):
        if why == "backward":
            network(x).mean().backward()
        raise oom()

    with pytest.raises(safetrain.OutOfMemoryError, match="can't run again on this rank alone"):
        step(data())


def communicating(pair, where):
    def step(x, real):
        def g_loss():
            if where == "callable":
                dist.all_reduce(torch.ones(1))
            return pair.g_loss(real, fake, pair.D(fake))

        fake = pair.fake(x)
        if where == "before":
            dist.all_reduce(torch.ones(1))
        gan_step(D=(pair.d_loss(real, pair.D(fake)), pair.opt_d), G=(g_loss, pair.opt_g))
        if where == "after":
            dist.all_reduce(torch.ones(1))

    return oom_guard(pair.G, pair.D, rungs=["split"])(step)


@scenario("before", "callable", "after")
def a_step_that_communicates_trains_as_written(where):
    pair = wrapped()
    train_and_compare(pair, communicating(pair, where), "alternating")


SHOWS_COLLECTIVES = "has_torch_function" in vars(dist.distributed_c10d)


@scenario("before", *["after"] * SHOWS_COLLECTIVES)
def a_piece_that_communicates_stops_every_rank(where):
    pair = wrapped()
    starve(pair.G.module[0], "forward", 0, 2)
    with pytest.raises(safetrain.UnsupportedError if second() else safetrain.RankError):
        communicating(pair, where)(*mine(*batch()))
    assert_replicas_equal(pair.G, pair.D)


def shard(network):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(network[0], mesh=mesh)
    fully_shard(network, mesh=mesh)
    return network


@scenario(*((s, c) for s in SCHEDULES for c in (None, 0.01)))
def fsdp2(schedule, limit):
    right_g, right_d = mlp(), mlp(4, 1)
    G, D = (shard(copy.deepcopy(network)) for network in (right_g, right_d))
    opt_g, opt_d = sgd(G), sgd(D)

    def by_hand(loss, network):
        loss.backward(inputs=[*network.parameters()], retain_graph=True)
        nn.utils.clip_grad_norm_(network.parameters(), limit or 1e9)

    for _ in range(3):
        x, real = data(8), data(8)
        fake = right_g(x)
        by_hand(right_d(fake).sin().mean() - right_d(real).mean(), right_d)
        if schedule != "simultaneous":
            sgd(right_d).step()
            right_d.zero_grad()
        by_hand(right_d(fake).cos().mean(), right_g)
        sgd(right_g, right_d).step()
        sgd(right_g, right_d).zero_grad()

        x, real = mine(x, real)
        fake = G(x)
        score = D(fake)
        d_update = score.sin().mean() - D(real).mean(), opt_d
        if schedule == "two_calls":
            gan_step(D=d_update, clip_norm=limit)
            gan_step(G=(D(fake).cos().mean(), opt_g), clip_norm=limit)
        else:
            g_loss = (
                score.cos().mean() if schedule == "simultaneous" else lambda fake=fake: D(fake).cos().mean()
            )
            gan_step(D=d_update, G=(g_loss, opt_g), clip_norm=limit)
    assert_weights([p.full_tensor() for network in (G, D) for p in network.parameters()], right_g, right_d)


@scenario(*((w, h) for w in ("ddp", "fsdp2") for h in ("gan_step", "backward", "with")))
def one_rank_recovers_alone_in_place(wrapper, how):
    """The function runs once and calls a collective, so no rank could have run it again."""
    layers = [part for _ in range(12) for part in (nn.Linear(4, 4), nn.Tanh())]
    right, x, runs = nn.Sequential(*layers).double(), data(1024), []
    network = (shard if wrapper == "fsdp2" else DDP)(copy.deepcopy(right))
    optimizer = sgd(network)

    def step(x):
        loss = network(x).square().mean()
        dist.all_reduce(total := torch.ones(()))
        runs.append(total.item())
        if how == "gan_step":
            gan_step(net=(loss, optimizer))
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    guarded = oom_guard(network)(step) if how != "with" else step
    with (
        Allocations(7 * 2**14 if second() else None) as memory,
        oom_guard() if how == "with" else torch.enable_grad(),
    ):
        for _ in range(5):
            guarded(*mine(x))
    assert runs == [2] * 5 and bool(memory.failures) == second()
    for _ in range(5):
        descend(right(x).square().mean(), right)
    assert_weights([whole(p).detach() for p in network.parameters()], right)


@scenario()
def fsdp2_s_own_allocation_that_never_fits_raises():
    network = shard(mlp())
    step = oom_guard(network)(lambda x: network(x))
    with (
        mock.patch.object(torch.UntypedStorage, "resize_", side_effect=oom()),
        pytest.raises(safetrain.OutOfMemoryError, match="Nothing was left to move"),
    ):
        step(data())


@scenario("nan", "stale", "no_sync")
def fsdp2_changes_nothing(fault):
    G, D = shard(mlp()), shard(mlp(4, 1))
    opt_g, x = sgd(G), data()
    before = [p.full_tensor() for p in G.parameters()]
    loss = D(G(x)).mean()
    if fault == "nan":
        with pytest.warns(safetrain.NonFiniteWarning):
            gan_step(G=(loss * (torch.nan if second() else 1), opt_g))
    elif fault == "stale":
        with pytest.raises(safetrain.StaleGraphError):
            gan_step(D=(D(x).mean(), sgd_of_shards(D)), G=(lambda: loss, opt_g))
    else:
        G.set_requires_gradient_sync(False)
        with pytest.raises(safetrain.LostGradientError):
            gan_step(G=(loss, opt_g))
    torch.testing.assert_close([p.full_tensor() for p in opt_g.param_groups[0]["params"]], before)


@scenario("ddp", "fsdp2")
def callable_terms(wrapper):
    right, x = mlp(), data(8)
    network = (DDP if wrapper == "ddp" else shard)(copy.deepcopy(right))
    optimizer = sgd(network)
    for _ in range(2):
        descend(right(x).sin().mean() + right(-x).cos().mean(), right)
        (half,) = mine(x)
        terms = {"a": lambda h=half: network(h).sin().mean(), "b": lambda h=half: network(-h).cos().mean()}
        gan_step(net=(terms, optimizer))
    assert_weights([whole(p) for p in optimizer.param_groups[0]["params"]], right)


@scenario()
def auto_clips_alike_when_the_ranks_terms_differ():
    network, x = mlp(), data(8)
    right, wrapper = copy.deepcopy(network), DDP(network)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (network, right)]
    for step in range(14):
        size, has_extra = 1e5 if step == 13 else 1, step % 4 == 2
        out = wrapper(*mine(x))
        terms = {"main": out.sin().mean() * (size if second() else 1)}
        terms["extra"] = 2 * out.cos().mean() if has_extra and second() else None
        gan_step(net=(terms, optimizers[0]), clip_norm="auto")
        one, two = right(x).chunk(2)
        terms = {"main": (one.sin().mean() + size * two.sin().mean()) / 2}
        gan_step(
            net=(terms | {"extra": two.cos().mean() if has_extra else None}, optimizers[1]), clip_norm="auto"
        )
    assert_replicas_equal(network)
    assert_weights(weights(right), network)
    assert max(w.abs().max() for w in weights(network)) < 1


@scenario("spike", "overflow", "nan", "zero")
def every_rank_hears_of_bad_health(fault):
    network, x = mlp().float(), data(8).float()
    wrapper, optimizer = DDP(network), torch.optim.Adam(network.parameters())

    def turn(size):
        out = wrapper(*mine(x))
        return gan_step(net=({"a": 1 + size * out.mean(), "b": 0 * out.mean()}, optimizer))

    for _ in range(24):  # one rank without a gradient is no fault
        turn(0 if fault == "zero" or second() else 1)
    before = weights(network)
    size, warning, text = {
        "spike": (1e5, safetrain.GradientSpikeWarning, "auto"),
        "overflow": (1e24, safetrain.NonFiniteWarning, "state of Adam"),
        "nan": (torch.nan, safetrain.NonFiniteWarning, "term 'a'" if second() else "on some rank, so"),
        "zero": (0, safetrain.ZeroGradientWarning, "stopped learning"),
    }[fault]
    with pytest.warns(warning, match=text):
        turn(size if second() else 0)
    assert all(map(torch.equal, before, weights(network)))
    assert_replicas_equal(network)


def sgd_of_shards(network):
    """Between forward and backward, the root module shows its gathered parameters."""
    network.reshard()
    return sgd(network)


def main(folder, rank, only=""):
    timeout = datetime.timedelta(seconds=30)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, int(rank))
    warnings.simplefilter("error", safetrain.SafeTrainWarning)
    results = {}
    for name, run in SCENARIOS.items():
        if only in name:
            torch.manual_seed(0)
            try:
                run()
                results[name] = ""
            except (Exception, pytest.fail.Exception):
                results[name] = traceback.format_exc()
            Path(folder, f"{rank}.json").write_text(json.dumps(results))
            with contextlib.suppress(RuntimeError):
                dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
