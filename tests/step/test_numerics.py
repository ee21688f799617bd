"""Accumulation, clipping, non-finite gradients, the scaler, and unusual gradients."""

import copy

import pytest
import torch
from torch import nn

import safetrain
from safetrain import gan_step
from tests.step.tools import Game, after_step, assert_weights, data, gradient, mlp, sgd, weights

LOOSE = {"rtol": 1e-4, "atol": 1e-5}


def norm(gradients):
    return torch.cat([g.flatten() for g in gradients]).norm()


def nan_gradient(network):
    """A finite loss."""
    return (network[0].weight * 0).sqrt().sum()


def test_the_report():
    game = Game()
    updates = game.updates()
    norms = {"D": norm(gradient(updates["D"][0], game.D)), "G": norm(gradient(updates["G"][0], game.G))}
    report = gan_step(updates, absent=(None, sgd(mlp())), later=(lambda: None, game.opt_g), clip_norm=1e-3)
    torch.testing.assert_close(report.grad_norms, norms)
    torch.testing.assert_close(report.losses, {name: loss.detach() for name, (loss, _) in updates.items()})
    assert (report.stepped, report.skipped) == (("D", "G"), ())


def test_clipping_by_name():
    game = Game()
    right = game.twin()
    for name, network in (("D", right.D), ("G", right.G)):
        right.updates()[name][0].backward(inputs=[*network.parameters()])
    nn.utils.clip_grad_norm_(right.D.parameters(), 0.01)
    right.opt_d.step()
    right.opt_g.step()
    gan_step(game.updates(), clip_norm={"D": 0.01})
    game.check(right.weights())


def test_accumulation_takes_the_mean_whatever_happens_to_grad():
    network, batches = mlp(), [data() for _ in range(3)]
    optimizer, before = sgd(network), weights(network)
    mean = gradient(sum(network(x).sin().mean() for x in batches) / 3, network)
    for x in (batches[0], None, batches[1]):
        report = gan_step(net=(None if x is None else network(x).sin().mean(), optimizer), accumulate=3)
        assert report.stepped == report.skipped == ()
        assert_weights(before, network)
        network(data()).sum().backward()
        optimizer.zero_grad()
    report = gan_step(net=(network(batches[2]).sin().mean(), optimizer), accumulate=3, clip_norm=0.01)
    torch.testing.assert_close(report.grad_norms["net"], norm(mean))
    assert_weights([w - g * 0.01 / (norm(mean) + 1e-6) for w, g in zip(before, mean, strict=True)], network)


def test_a_nan_drops_the_window():
    network, x = mlp(), data()
    optimizer, expected = sgd(network), after_step(network(x).mean(), network)
    gan_step(net=(network(x).sum(), optimizer), accumulate=2)
    with pytest.warns(safetrain.NonFiniteWarning, match="gradient of 'net'.*loss is finite"):
        gan_step(net=(nan_gradient(network), optimizer), accumulate=2)
    assert not gan_step(net=(network(x).mean(), optimizer), accumulate=2).stepped
    gan_step(net=(network(x).mean(), optimizer), accumulate=2)
    assert_weights(expected, network)


def test_a_nan_skips_its_phase_and_no_other():
    game, third = Game(momentum=0.9), mlp()
    before = game.weights()
    with pytest.warns(safetrain.NonFiniteWarning):
        report = gan_step(
            D=game.updates()["D"],
            G=(nan_gradient(game.G), game.opt_g),
            third=(lambda: third(game.x).mean(), sgd(third)),
        )
    assert (report.stepped, report.skipped) == (("third",), ("D", "G"))
    game.check(before)
    assert not game.opt_d.state


def test_25_skips_in_a_row_raise():
    network = mlp()
    optimizer = sgd(network)
    for _ in range(2):
        gan_step(net=(network(data()).mean(), optimizer))
        with pytest.warns(safetrain.NonFiniteWarning) as caught:
            for _ in range(24):
                gan_step(net=(nan_gradient(network), optimizer))
        assert len(caught) == 1
    with pytest.raises(safetrain.NonFiniteError, match="25 times in a row"):
        gan_step(net=(nan_gradient(network), optimizer))


def test_raise_and_ignore():
    network = mlp()
    before = weights(network)
    with pytest.raises(safetrain.NonFiniteError):
        gan_step(net=(nan_gradient(network), sgd(network)), nonfinite="raise")
    assert_weights(before, network)
    gan_step(net=(nan_gradient(network), sgd(network)), nonfinite="ignore")
    assert network[0].weight.isnan().all()


def test_a_finite_gradient_whose_norm_overflows_is_clipped():
    layer = nn.Linear(4, 1, bias=False)
    expected = [layer.weight.detach() - 0.5]
    gan_step(net=(layer.weight.sum() * 1e25, sgd(layer)), clip_norm=1.0)
    assert_weights(expected, layer, **LOOSE)


class Embeddings(nn.Module):
    """torch gives these two parameters gradients in one storage."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(data()), nn.Parameter(data())

    def forward(self):
        return (torch.ones(3, 5, 4) + (self.a[None] + self.b[None])).sin().mean()


@pytest.mark.parametrize("how", ["sum", "accumulate", "clip", "scaler", "optimizer"])
def test_gradients_that_share_their_memory(how):
    net = Embeddings()
    opt, loss = sgd(net), net()
    if how == "clip":
        loss = loss * 0.01 / torch.stack(gradient(loss, net)).norm()
    expected = after_step(loss * (2 if how == "sum" else 1), net)
    if how == "sum":
        gan_step(one=(net(), opt), two=(net(), opt))
    elif how == "accumulate":
        for _ in range(3):
            gan_step(net=(net(), opt), accumulate=3)
    elif how == "optimizer":  # which changes its gradients in place
        expected = after_step(loss * 1.5, net)
        gan_step(net=(net(), sgd(net, momentum=0.5, nesterov=True, foreach=True)))
    elif how == "clip":
        gan_step(net=(net(), opt), clip_norm=0.01)
    else:
        gan_step(net=(net(), opt), scaler=torch.amp.GradScaler("cpu", init_scale=16.0))
    assert_weights(expected, net, rtol=0, atol=1e-7)


def test_the_report_keeps_its_own_copy_of_a_loss():
    net = mlp()
    loss = net(data()).sum()
    value, report = loss.item(), gan_step(net=(loss, sgd(net)))
    loss /= 4
    assert report.losses["net"] == value


@pytest.mark.gpu
def test_ignore_never_synchronises_a_gpu():
    network, x = mlp().cuda(), data().cuda()
    optimizer = sgd(network)
    expected = after_step(network(x).mean(), network)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gan_step(net=(network(x).mean(), optimizer), nonfinite="ignore", clip_norm=1e9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_weights(expected, network)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fused", [False, True])
def test_float16_matches_a_hand_written_scaler_loop(device, fused):
    ours = [mlp().float().to(device), mlp(4, 1).float().to(device)]
    theirs = copy.deepcopy(ours)
    opts = [[torch.optim.Adam(n.parameters(), 0.01, fused=fused) for n in side] for side in (ours, theirs)]
    scalers = [torch.amp.GradScaler(device, init_scale=2.0**22, growth_interval=3) for _ in range(2)]

    def losses(G, D, x):
        with torch.autocast(device, torch.float16):
            score = D(G(x)).float()
        return score.square().mean() * 0.1, score.sin().mean()

    skips = 0
    for _ in range(16):
        x = data().float().to(device)
        g_loss, d_loss = losses(*ours, x)
        skips += len(gan_step(G=(g_loss, opts[0][0]), D=(d_loss, opts[0][1]), scaler=scalers[0]).skipped)
        for loss, network in zip(losses(*theirs, x), theirs, strict=True):
            network.zero_grad()
            scalers[1].scale(loss).backward(inputs=[*network.parameters()], retain_graph=True)
        for optimizer in opts[1]:
            scalers[1].step(optimizer)
        scalers[1].update()
        assert scalers[0].state_dict() == scalers[1].state_dict()
    assert 4 < skips < 28
    assert_weights(weights(*theirs), *ours, **LOOSE)


def test_a_nan_loss_leaves_the_scale_alone():
    network, scaler = mlp().float(), torch.amp.GradScaler("cpu")
    optimizer = sgd(network)
    with pytest.warns(safetrain.NonFiniteWarning):
        for _ in range(20):
            gan_step(net=(network(data().float()).mean() * torch.nan, optimizer), scaler=scaler)
    assert scaler.get_scale() == 65536


def test_a_nan_gradient_at_every_scale_is_not_routine():
    network, scaler = mlp().float(), torch.amp.GradScaler("cpu")
    optimizer = sgd(network)
    with pytest.warns(safetrain.NonFiniteWarning), pytest.raises(safetrain.NonFiniteError):
        for _ in range(60):
            gan_step(net=(nan_gradient(network), optimizer), scaler=scaler)
    assert scaler.get_scale() > 0


def test_the_scale_updates_once_a_call_and_waits_for_held_gradients():
    a, b, x = mlp().float(), mlp().float(), data().float()
    opt_a, opt_b = sgd(a), sgd(b)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
    expected = after_step(a(x).mean(), a) + after_step(b(x).mean(), b)
    scales = []
    for with_a, with_b in [(True, False), (True, True), (False, True)]:
        updates = {
            "a": (a(x).mean() if with_a else None, opt_a),
            "b": (lambda w=with_b: b(x).mean() if w else None, opt_b),
        }
        gan_step(updates, accumulate=2, scaler=scaler)
        scales.append(scaler.get_scale())
    assert scales == [4, 4, 8]
    assert_weights(expected, a, b, **LOOSE)


def test_an_overflow_spoils_its_whole_window_and_the_windows_stay_in_step():
    a, b, x = mlp().float(), mlp().float(), data().float()
    opt_a, opt_b, before = sgd(a), sgd(b), weights(a)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    seen = []
    for call in range(4):
        if call == 2:
            assert_weights(before, a)
            expected = after_step(a(x).mean(), a)
        report = gan_step(
            a=(a(x).mean() * (1e30 if call == 0 else 1), opt_a),
            b=(b(x).mean(), opt_b),
            accumulate=2,
            scaler=scaler,
        )
        seen.append((report.stepped, report.skipped, scaler.get_scale() / 2**39))
    assert seen == [((), (), 2), (("b",), ("a",), 1), ((), (), 1), (("a", "b"), (), 1)]
    assert_weights(expected, a, **LOOSE)


def test_a_disabled_scaler_and_float16_parameters():
    network = nn.Linear(4, 1).half()
    x = data().half()
    assert gan_step(
        net=(network(x).mean(), sgd(network)), scaler=torch.amp.GradScaler("cpu", enabled=False)
    ).stepped
    with pytest.raises(safetrain.UnsupportedError, match="float32"):
        gan_step(net=(network(x).mean(), sgd(network)), scaler=torch.amp.GradScaler("cpu"))


@pytest.mark.parametrize("scaled", [False, True])
def test_sparse_gradients(scaled):
    table, head = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)
    dense, twin = (
        nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False),
        copy.deepcopy(head),
    )
    batches = torch.tensor([[1, 1, 3], [3, 8, 1]])
    twin(dense(batches)).sin().mean().backward()
    expected_norm = nn.utils.clip_grad_norm_([*dense.parameters(), *twin.parameters()], 0.1)
    sgd(dense, twin).step()

    optimizers, scaler = [sgd(table), sgd(head)], torch.amp.GradScaler("cpu", enabled=scaled)
    for rows in batches:
        report = gan_step(
            net=(head(table(rows)).sin().mean(), optimizers), accumulate=2, clip_norm=0.1, scaler=scaler
        )
    torch.testing.assert_close(report.grad_norms["net"], expected_norm)
    assert_weights(weights(dense, twin), table, head, **LOOSE)


def test_sparse_gradients_for_adam_are_refused_before_anything_steps():
    table, head = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1)
    before = weights(table, head)
    with pytest.raises(safetrain.UnsupportedError, match="SparseAdam"):
        gan_step(
            net=(head(table(torch.tensor([1]))).mean(), [sgd(head), torch.optim.Adam(table.parameters())])
        )
    assert_weights(before, table, head)


def test_complex_and_mixed_dtypes():
    networks = nn.Linear(4, 2, dtype=torch.complex128), mlp(), nn.Linear(4, 2, dtype=torch.bfloat16)
    loss = sum(n(data().to(next(n.parameters()).dtype)).abs().mean() for n in networks)
    found, expected = gradient(loss, *networks), after_step(loss, *networks)
    report = gan_step(net=(loss, sgd(*networks)), clip_norm=1e6)
    assert report.grad_norms["net"].item() == pytest.approx(
        norm([g.abs().double() for g in found]).item(), rel=1e-3
    )
    assert_weights(expected, *networks)


def test_a_loss_of_shape_one_under_no_grad_and_a_scheduler(recwarn):
    network = mlp(4, 1)
    optimizer = sgd(network)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loss = network(data()).mean(0)
    expected = after_step(loss, network)
    with torch.no_grad():
        gan_step(net=(loss, optimizer))
    scheduler.step()
    assert_weights(expected, network)
    assert not recwarn.list
