"""Each error and warning, and that it comes before anything changes."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import gan_step
from tests.step.tools import SEES_PACKED, Game, after_step, assert_weights, data, differ, mlp, sgd, weights


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda loss, opt: gan_step(), "no update"),
        (lambda loss, opt: gan_step(loss), "by name, not a Tensor"),
        (lambda loss, opt: gan_step(loss, opt), "by name, not a Tensor"),
        (lambda loss, opt: gan_step((loss, opt), (loss, opt)), "by name, not a tuple"),
        (lambda loss, opt: gan_step(G=loss), "neither an update"),
        (lambda loss, opt: gan_step(G=(loss, opt, opt)), "a tuple of 3"),
        (lambda loss, opt: gan_step(G=(opt, loss)), "a SGD where its loss belongs"),
        (lambda loss, opt: gan_step(G=(loss, mlp())), "a Sequential where its optimizer belongs"),
        (lambda loss, opt: gan_step(G=(loss, [])), "lists no optimizer"),
        (lambda loss, opt: gan_step({0: (loss, opt)}), "must be a string"),
        (lambda loss, opt: gan_step({"G": (loss, opt)}, G=(loss, opt)), "both in the mapping and by keyword"),
        (lambda loss, opt: gan_step(G=(loss, opt), clip_grad=1.0), "options accumulate, clip_norm"),
        (lambda loss, opt: gan_step(D=(lambda: loss, opt), G=(loss, opt)), "written after the callable 'D'"),
        (lambda loss, opt: gan_step(G=(loss, opt), accumulate=0), "accumulate must"),
        (lambda loss, opt: gan_step(G=(loss, opt), accumulate=2.0), "accumulate must"),
        (lambda loss, opt: gan_step(G=(loss, opt), clip_norm=float("nan")), "positive number"),
        (lambda loss, opt: gan_step(G=(loss, opt), clip_norm={"g": 1}), "clip_norm names 'g'"),
        (lambda loss, opt: gan_step(G=(loss, opt), nonfinite="warn"), "nonfinite must"),
        (lambda loss, opt: gan_step(G=(loss, opt), scaler=True), "GradScaler"),
    ],
)
def test_a_call_of_the_wrong_shape(call, message):
    game = Game()
    before = game.weights()
    with pytest.raises(safetrain.UsageError, match=message):
        call(*game.updates()["G"])
    game.check(before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda game, loss: loss.item(), "a float, not a tensor"),
        (lambda game, loss: loss.detach(), "has no graph"),
        (lambda game, loss: loss.expand(3), r"shape \(3,\)"),
        (lambda game, loss: loss * 1j, "complex"),
        (lambda game, loss: game.g_loss(game.real), "reaches none"),
        (lambda game, loss: game.g_loss(game.G.requires_grad_(False)(game.x)), "all frozen"),
    ],
)
def test_a_bad_loss_stops_its_whole_phase(spoil, message):
    game = Game(momentum=0.9)
    before, updates = game.weights(), game.updates()
    with pytest.raises(safetrain.LossError, match=f"'G'.*{message}"):
        gan_step(D=updates["D"], G=(spoil(game, updates["G"][0]), game.opt_g))
    game.check(before)
    assert not game.opt_d.state


def test_lbfgs_is_refused():
    game = Game()
    with pytest.raises(safetrain.UnsupportedError, match="LBFGS needs a closure"):
        gan_step(G=(game.g_loss(game.G(game.x)), torch.optim.LBFGS(game.G.parameters())))


def test_a_freed_graph():
    game = Game(momentum=0.9)
    before, fake = game.weights(), game.G(game.x)
    torch.autograd.grad(fake.sum(), [*game.G.parameters()])
    with pytest.raises(safetrain.FreedGraphError, match="'G': an earlier backward pass freed"):
        gan_step(D=(game.d_loss(fake), game.opt_d), G=(game.g_loss(fake), game.opt_g))
    game.check(before)
    assert all(p.grad is None for p in (*game.G.parameters(), *game.D.parameters()))
    assert gan_step(D=(game.d_loss(fake), game.opt_d)).stepped == ("D",)  # D doesn't need the freed part


def saved_on_cpu(network, x):
    with torch.autograd.graph.save_on_cpu():
        return network(x)


def under_autocast(network, x):
    with torch.autocast("cpu", torch.bfloat16):
        return network(x).float()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "run",
    [
        lambda network, x: network(x),
        under_autocast,
        lambda network, x: checkpoint(network, x, use_reentrant=False),
        lambda network, x: checkpoint(network, x, use_reentrant=True),
        saved_on_cpu,
    ],
    ids=["plain", "autocast", "checkpoint", "reentrant", "hooks"],
)
def test_a_stale_graph(run, bias):
    G = nn.Linear(4, 4)
    D = nn.Sequential(nn.Linear(4, 4, bias=bias), nn.Tanh(), nn.Linear(4, 1, bias=bias))
    opt_g, opt_d, x = sgd(G), sgd(D, fused=True), data().float()
    early = run(D, G(x))
    before = weights(G)
    with pytest.raises(safetrain.StaleGraphError, match="weights of 'D' were stepped") as caught:
        gan_step(D=(D(x).mean(), opt_d), G=(lambda: early.mean(), opt_g))
    assert caught.value.report.stepped == ("D",)
    assert_weights(before, G)
    assert gan_step(D=(D(x).mean(), opt_d), G=(lambda: run(D, G(x)).mean(), opt_g)).stepped == ("D", "G")


@pytest.mark.parametrize(
    "norm", [nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm]
)
@pytest.mark.parametrize(
    "layer", [lambda: nn.Linear(4, 2, bias=False), lambda: nn.Conv1d(5, 2, 1, bias=False)]
)
def test_a_stale_graph_through_a_normalised_weight(norm, layer):
    game = Game()
    game.D = norm(layer().double())
    game.opt_d = sgd(game.D)
    updates = game.updates()
    gan_step(D=updates["D"])
    with pytest.raises(safetrain.StaleGraphError):
        gan_step(G=updates["G"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", [lambda D: D, lambda D: D.forward, lambda D: lambda x: D(x)])
def test_a_checkpoint_of_a_network_that_was_frozen_and_then_stepped(wrap, reentrant):
    if not (reentrant or SEES_PACKED):
        pytest.skip("this torch doesn't show a saved tensor's hooks")
    game = Game()

    def g_loss(judge):
        judge.requires_grad_(False)
        loss = checkpoint(wrap(judge), game.G(game.x), use_reentrant=reentrant).mean()
        judge.requires_grad_(True)
        return loss

    other = mlp()
    stale, sound = g_loss(game.D), g_loss(other)
    expected = after_step(other(game.G(game.x)).mean(), game.G)
    gan_step(D=(game.d_loss(game.real), game.opt_d))
    game.D.requires_grad_(False), other.requires_grad_(False)
    with pytest.raises(safetrain.StaleGraphError, match="weights of 'D' were stepped"):
        gan_step(G=(stale, game.opt_g))
    gan_step(G=(sound, game.opt_g))
    assert_weights(expected, game.G)


def test_a_step_is_remembered_after_one_of_other_parameters():
    G, first, second, x = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1), data().float()
    opt_d, loss = sgd(first, second), under_autocast(first, G(x)).mean()
    gan_step(D=(first(x).mean(), opt_d))
    gan_step(D=(second(x).mean(), opt_d))
    with pytest.raises(safetrain.StaleGraphError):
        gan_step(G=(loss, sgd(G)))


@pytest.mark.skipif(not SEES_PACKED, reason="this torch doesn't show a saved tensor's hooks")
def test_a_forward_pass_in_another_thread_is_not_stale():
    game = Game()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            expected, fake = game.expected(), pool.submit(game.G, game.x).result()
            gan_step(D=(game.d_loss(fake), game.opt_d), G=(game.g_loss(fake), game.opt_g))
            game.check(expected)


@pytest.mark.parametrize("part", [slice(None), slice(1)])
def test_parameters_frozen_after_the_forward_pass(part):
    game = Game()
    before, updates = game.weights(), game.updates()
    game.G[part].requires_grad_(False)
    with pytest.raises(safetrain.LostGradientError, match=r"'G'.*frozen after the forward"):
        gan_step(updates)
    game.check(before)


def test_another_networks_old_output_as_a_factor_is_not_stale():
    a, b, x = mlp(), mlp(), data()
    theirs = b(x)
    loss = (a(x) @ theirs.T).sin().mean()
    expected = after_step(loss, a)
    gan_step(b=(theirs.mean(), sgd(b)), a=(lambda: loss, sgd(a)))
    assert_weights(expected, a)


def test_a_plain_backward_after_our_fused_step_raises():
    game = Game(fused=True)
    updates = game.updates()
    gan_step(D=updates["D"])
    with pytest.raises(RuntimeError, match="inplace operation"):
        updates["G"][0].backward()


def test_weights_changed_by_hand():
    game = Game()
    updates = game.updates()
    with torch.no_grad():
        game.D[2].weight.clamp_(-0.01, 0.01)
    with pytest.raises(safetrain.StaleGraphError, match="changed in place"):
        gan_step(G=updates["G"])


def test_a_hook_takes_the_gradient():
    game = Game()
    before = game.weights()
    game.G[0].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with pytest.raises(safetrain.LostGradientError, match=r"1 of its parameters.*\(6, 4\)"):
        gan_step(game.updates())
    game.check(before)


def test_an_error_in_a_callable_keeps_its_type_and_says_what_stepped():
    game = Game()
    with pytest.raises(ZeroDivisionError) as caught:
        gan_step(D=game.updates()["D"], G=(lambda: 1 / 0, game.opt_g))
    assert caught.value.report.stepped == ("D",)
    assert "had stepped 'D'" in caught.value.__notes__[0]


def test_an_interrupt_says_what_stepped():
    def interrupted():
        raise KeyboardInterrupt

    game = Game()
    with pytest.raises(KeyboardInterrupt) as caught:
        gan_step(D=game.updates()["D"], G=(interrupted, game.opt_g))
    assert caught.value.report.stepped == ("D",)


def test_cudnns_refusal_names_the_cure():
    def refuse(_):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    game = Game()
    fake = game.G(game.x)
    fake.register_hook(refuse)
    with pytest.raises(safetrain.ModeError, match="mode_guard"):
        gan_step(G=(game.g_loss(fake), game.opt_g))


def test_an_error_pickles_with_its_report():
    game = Game()
    with pytest.raises(safetrain.LossError) as caught:
        gan_step(D=game.updates()["D"], G=(lambda: 0.0, game.opt_g))
    assert pickle.loads(pickle.dumps(caught.value)).report.stepped == ("D",)


@pytest.mark.parametrize(
    "combine",
    [
        lambda live, dead: live + dead,
        lambda live, dead: (live - 0.5 * dead) / 2,
        lambda live, dead: sum([live, -dead]),
        lambda live, dead: torch.stack([live, dead]).mean(),
        lambda live, dead: (1 - dead) + live,
        lambda live, dead: (live + dead).mean(),
        lambda live, dead: (live + dead).float().sum(),
        lambda live, dead: (live[None] + dead).squeeze(),
        lambda live, dead: (live.view(1) + dead).mean(),
        lambda live, dead: (torch.stack([live, dead]) * torch.tensor([1.0, 10.0])).sum(),
    ],
)
def test_a_dead_term(combine):
    game = Game()
    gan_step(G=(combine(game.g_loss(game.G(game.x)), game.g_loss(game.real).detach()), game.opt_g))
    before = game.weights()
    for _ in range(2):  # a strict filter stops every such step
        with pytest.raises(safetrain.DeadTermWarning):
            gan_step(G=(combine(game.g_loss(game.G(game.x)), game.g_loss(game.real)), game.opt_g))
    game.check(before)


def test_a_difference_inside_a_mean_over_samples_is_one_term():
    game = Game()
    loss = (game.D(game.real) - game.D(game.G(game.x))).mean()
    expected = after_step(loss, game.G)
    gan_step(G=(loss, game.opt_g))
    assert_weights(expected, game.G)


def test_a_dead_term_that_the_discriminator_shares():
    game = Game()

    def call(cut):
        fake = game.G(game.x)
        score = game.D(cut(fake)).mean()
        distance = (fake - game.real).abs().mean()
        return gan_step(D=(score - game.D(game.real).mean(), game.opt_d), G=(distance - score, game.opt_g))

    assert call(lambda fake: fake).stepped == ("D", "G")
    with pytest.raises(safetrain.DeadTermWarning, match="'G': term 2"):
        call(torch.Tensor.detach)


def test_a_discriminator_with_a_head_is_not_a_chained_generator():
    game, head = Game(), mlp(1, 2)
    opt_head = sgd(head)
    gan_step(G=((game.G(game.x) - game.real).abs().mean(), game.opt_g))  # pretraining
    for _ in range(2):
        fake = game.G(game.x)
        extra = head(game.D(fake)).square().mean()
        report = gan_step(
            D=(game.d_loss(fake) + extra, game.opt_d),
            head=(extra, opt_head),
            G=(lambda fake=fake: game.g_loss(fake), game.opt_g),
        )
        assert report.stepped == ("D", "head", "G")


@pytest.mark.parametrize("schedule", ["tensors", "callables"])
def test_chained_generators(schedule):
    edge, paint = Game(), Game()

    def call(*, joint=False, detach=False):
        def edge_loss():
            return edge.g_loss(edge.G(edge.x))

        def painted():
            edges = edge.G(edge.x)
            return paint.G(edges.detach() if detach else edges)

        losses = [lambda: edge.d_loss(edge.G(edge.x)), lambda: paint.d_loss(painted()), edge_loss]
        losses.append(lambda: paint.g_loss(painted()))
        owners = [edge.opt_d, paint.opt_d, edge.opt_g, [paint.opt_g, *[edge.opt_g] * joint]]
        losses = [loss() for loss in losses] if schedule == "tensors" else losses
        gan_step(
            dict(zip(["edge_D", "paint_D", "edge", "paint"], zip(losses, owners, strict=True), strict=True))
        )

    call(joint=True)
    call(detach=True)
    with pytest.warns(safetrain.ChainedGeneratorWarning, match="'paint': .* output of 'edge'") as caught:
        call()
        call()
    assert len(caught) == 1


def test_a_shared_parameter_warns_and_each_optimizer_gets_its_own_gradient():
    network, x = mlp(), data()
    first, second = network(x).sin().mean(), network(x).cos().mean()
    expected = after_step(first + second, network)
    with pytest.warns(safetrain.SharedParameterWarning, match="'a' and 'b' share 4"):
        gan_step(a=(first, sgd(network)), b=(second, sgd(network)))
    assert_weights(expected, network)


def test_one_kind_can_be_silenced():
    game = Game()
    before = game.weights()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", safetrain.DeadTermWarning)
        gan_step(G=(game.g_loss(game.G(game.x)) + game.g_loss(game.real), game.opt_g))
    assert differ(game.weights(), before)


def test_nothing_is_left_on_networks_or_optimizers():
    game = Game()
    attributes = copy.copy(vars(game.opt_g)).keys()
    gan_step(game.updates(), accumulate=2)
    assert vars(game.opt_g).keys() == attributes
    assert_weights(game.weights(), *pickle.loads(pickle.dumps((game.G, game.D))))
