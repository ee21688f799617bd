"""Named terms, callable terms, and the messages that name them."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step
from tests.step.tools import (
    FORMS,
    SEES_PACKED,
    Game,
    after_step,
    assert_weights,
    data,
    descend,
    each_form,
    mlp,
    sgd,
)


def g_terms(game, fake):
    return {
        "adversarial": lambda: game.g_loss(fake),
        "pixels": lambda: 3 * F.l1_loss(fake, game.real),
        "absent": lambda: None,
        "size": lambda: fake.square().mean()[None],
        "unused": lambda: torch.zeros(()),
    }


@each_form
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"scaler": True}, {"nonfinite": "ignore"}], ids=str
)
def test_terms_that_share_a_graph_are_summed(form, options):
    game = Game()
    options = options | {"scaler": torch.amp.GradScaler("cpu")} if "scaler" in options else options
    values = {n: v.sum() for n, term in g_terms(game, game.G(game.x)).items() if (v := term()) is not None}
    expected = after_step(sum(values.values()), game.G)
    for _ in range(options.get("accumulate", 1)):
        fake = game.G(game.x)
        report = gan_step(G=(form(g_terms(game, fake)), game.opt_g), **options)
    assert_weights(expected, game.G)
    torch.testing.assert_close(report.terms, {"G": values})
    torch.testing.assert_close(report.losses["G"], sum(values.values()))
    assert not any(value.requires_grad for value in report.terms["G"].values())
    with pytest.raises(RuntimeError, match="second time"):
        fake.sum().backward()


@each_form
def test_terms_that_are_all_none_sit_out(form):
    game = Game()
    report = gan_step(G=(form({"a": lambda: None, "b": lambda: None}), game.opt_g))
    assert report == safetrain.StepReport()


def test_callable_terms_are_one_phase_in_the_order_written():
    game, order = Game(), []
    right = game.twin()
    descend(right.d_loss(right.G(right.x)), right.D)
    descend(right.g_loss(right.G(right.x)) + right.G(right.x).mean(), right.G)
    game.opt_d.register_step_post_hook(lambda *_: order.append("step"))
    fake = game.G(game.x)
    with torch.no_grad():  # each callable decides for itself, as it would by hand
        report = gan_step(
            D=(
                {
                    "real": torch.enable_grad()(lambda: order.append("real") or game.g_loss(game.real)),
                    "fake": torch.enable_grad()(
                        lambda: order.append("fake") or F.softplus(game.D(fake)).mean()
                    ),
                },
                game.opt_d,
            ),
            G=(
                {
                    "fool": torch.enable_grad()(lambda: game.g_loss(fake)),
                    "mean": torch.enable_grad()(fake.mean),
                },
                game.opt_g,
            ),
        )
    assert (order, report.stepped) == (["real", "fake", "step"], ("D", "G"))
    game.check(right.weights())


@pytest.mark.parametrize("is_detached", [True, False])
def test_callable_terms_peak_no_higher_than_two_backward_passes(is_detached):
    def run(how):
        torch.manual_seed(0)
        D = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.Tanh())))
        optimizer, (real, fake) = torch.optim.SGD(D.parameters(), 0.1), torch.randn(2, 256, 16)
        G = copy.deepcopy(D)[:4].requires_grad_(not is_detached)
        terms = {"fake": lambda: F.softplus(D(G(fake))).mean(), "real": lambda: F.softplus(-D(real)).mean()}
        with Allocations() as memory:
            if how == "by hand":
                for term in terms.values():
                    term().backward(inputs=[*D.parameters()])
                optimizer.step()
            else:
                gan_step(D=(FORMS[how](terms), optimizer))
        return memory.peak, [*D.parameters()]

    (ours, weights), (theirs, expected), (summed, _) = map(run, ["callables", "by hand", "tensors"])
    assert ours <= theirs + 32 < 0.8 * summed  # the report's scalars
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_a_terms_whole_graph_is_gone_before_the_next_term_and_the_step():
    game, made, alive = Game(), [], []

    def term():
        alive.append(any(each() is not None for each in made))
        x = data()
        made.append(weakref.ref(x.untyped_storage()))
        return game.D(game.G(x)).mean()  # backward doesn't run through G, and so doesn't free it

    game.opt_d.register_step_pre_hook(lambda *_: alive.append(made[-1]() is not None))
    gan_step(D=({"a": term, "b": term}, game.opt_d))
    assert alive == [False] * 3


@pytest.mark.parametrize(
    ("terms", "error", "text"),
    [
        (lambda loss: {}, safetrain.UsageError, "empty"),
        (lambda loss: {0: loss}, safetrain.UsageError, "must be a string"),
        (lambda loss: {"a": {"b": loss}}, safetrain.UsageError, "term 'a' is a dict"),
        (lambda loss: {"a": (loss, 10)}, safetrain.UsageError, "term 'a' is a tuple"),
        (lambda loss: {"a": nn.L1Loss()}, safetrain.UsageError, "term 'a' is a L1Loss"),
        (lambda loss: {"a": lambda: loss, "b": 0.5}, safetrain.LossError, "term 'b'.*float"),
        (lambda loss: [loss, loss], safetrain.LossError, "is a list"),
    ],
)
def test_a_malformed_mapping_shows_the_right_shape(terms, error, text):
    game = Game()
    before, updates = game.weights(), game.updates()
    with pytest.raises(error, match=rf"{text}.*G=\(\{{"):
        gan_step(D=updates["D"], G=(terms(updates["G"][0]), game.opt_g))
    game.check(before)


@each_form
@pytest.mark.parametrize(
    ("bad", "error"),
    [(lambda x: x, "shape"), (lambda x: x.mean().item(), "float"), (lambda x: x.mean() * 1j, "complex")],
)
def test_a_bad_term_is_named_before_anything_changes(form, bad, error):
    game = Game()
    before, fake = game.weights(), game.G(game.x)
    with pytest.raises(safetrain.LossError, match=f"'G', term 'bad': .*{error}"):
        gan_step(G=(form({"good": fake.mean, "bad": lambda: bad(fake)}), game.opt_g))
    game.check(before)
    assert all(p.grad is None for p in game.G.parameters())


@each_form
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_dead_term_is_named(form, is_frozen):
    game = Game()
    game.D.requires_grad_(not is_frozen)  # and then it has no graph at all
    before, fake = game.weights(), game.G(game.x)
    terms = {"adversarial": lambda: game.g_loss(fake.detach()), "pixels": lambda: F.l1_loss(fake, game.real)}
    with pytest.raises(safetrain.DeadTermWarning, match="'G': the term 'adversarial'"):
        gan_step(G=(form(terms), game.opt_g))
    del terms["pixels"]
    with pytest.raises(safetrain.LossError, match=r"reaches none|no graph"):
        gan_step(G=(form(terms | {"again": terms["adversarial"]}), game.opt_g))
    game.check(before)


def bce(score, label):
    return F.binary_cross_entropy_with_logits(score, torch.full_like(score, label))


MINIMAX = {
    "log": (lambda s: s.sigmoid().log().mean(), lambda s: (1 - s.sigmoid() + 1e-8).log().mean()),
    "logsigmoid": (lambda s: F.logsigmoid(s).mean(), lambda s: F.logsigmoid(-s).mean()),
    "softplus": (lambda s: -F.softplus(-s).mean(), lambda s: -0.5 * F.softplus(s).mean()),
    "bce": (lambda s: -bce(s, 1), lambda s: -bce(s, 0)),
    "least squares": (lambda s: -(s - 1).square().mean(), lambda s: -s.square().mean()),
    "hinge": (lambda s: -F.relu(1 - s).mean(), lambda s: -F.relu(1 + s).mean()),
    "wasserstein": (lambda s: s.mean(), lambda s: -s.mean()),
}


@pytest.mark.parametrize("name", MINIMAX)
def test_the_minimax_loss_has_no_dead_term(name):
    game, (of_real, of_fake) = Game(), MINIMAX[name]
    terms = {"real": lambda: of_real(game.D(game.real)), "fake": lambda: of_fake(game.D(game.G(game.x)))}

    def value():
        return terms["real"]() + terms["fake"]()

    for loss in (value, terms):
        expected = after_step(value(), game.G)
        gan_step(G=(loss, game.opt_g))
        assert_weights(expected, game.G)
        gan_step(D=(-value(), game.opt_d))


@pytest.mark.parametrize("of_fake", [lambda s: bce(s, 1), *(MINIMAX[n][1] for n in ("log", "wasserstein"))])
def test_a_second_fake_that_is_detached_is_not_minimax(of_fake):
    game = Game()
    one, other = game.G(game.x), game.G(game.real).detach()
    with pytest.raises(safetrain.DeadTermWarning, match="term 2"):
        gan_step(G=(of_fake(game.D(one)) + of_fake(game.D(other)), game.opt_g))


@each_form
@pytest.mark.parametrize("fault", ["loss", "gradient"])
@pytest.mark.parametrize("place", range(3))
def test_a_non_finite_term_is_named(form, fault, place):
    game = Game()
    before, fake = game.weights(), game.G(game.x)
    spoil = (lambda x: x * torch.nan) if fault == "loss" else (lambda x: x * 0)
    terms = {
        f"t{i}": lambda i=i: (spoil(game.D(fake)) if i == place else game.D(fake)).square().sum().sqrt()
        for i in range(3)
    }
    with pytest.raises(safetrain.NonFiniteError, match=f"The {fault} of 'G'.*term 't{place}'") as caught:
        gan_step(G=(form(terms), game.opt_g), nonfinite="raise")
    assert str(caught.value).count("term '") == 1
    assert "float16" not in str(caught.value)
    game.check(before)


def test_a_non_finite_gradient_is_traced_to_one_of_two_passes_through_d():
    game = Game()
    hidden = game.D[0](game.x)
    hidden.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.warns(safetrain.NonFiniteWarning, match="from its term 'fake'"):
        gan_step(D=({"real": game.D(game.real).mean(), "fake": game.D[1:](hidden).mean()}, game.opt_d))


def test_a_stale_or_freed_term_is_named():
    game = Game()
    fake = game.G(game.x)
    terms = {"pixels": F.l1_loss(fake, game.real), "adversarial": game.g_loss(fake)}
    with pytest.raises(safetrain.StaleGraphError, match="'G', term 'adversarial': the weights of 'D'"):
        gan_step(D=(game.d_loss(fake), game.opt_d), G=(lambda: terms, game.opt_g))

    terms = {"old": game.G(game.x).mean(), "new": game.G(game.x).mean()}
    terms["old"].backward()
    with pytest.raises(safetrain.FreedGraphError, match="'G', term 'old':" if SEES_PACKED else "'G'"):
        gan_step(G=(terms, game.opt_g))


def test_a_graph_made_in_one_callable_term_is_gone_by_the_next():
    game, made = Game(), []
    terms = {"a": lambda: made.append(game.G(game.x)) or made[0].mean(), "b": lambda: made[0].sin().mean()}
    with pytest.raises(safetrain.FreedGraphError, match=r"term 'b'.*before the call"):
        gan_step(G=(terms, game.opt_g))


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda x, hidden, net: hidden.relu_(), "an activation.*inplace=False"),
        (lambda x, hidden, net: hidden.add_(1), "an activation.*x = x \\+ y"),
        (lambda x, hidden, net: x.relu_(), "an input.*clone"),
        (lambda x, hidden, net: net[2].weight.detach().clamp_(-1, 1), "a weight.*lambda"),
    ],
)
@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4)])
def test_advice_fits_what_was_overwritten(change, advice, shape):
    net, x = mlp(), torch.randn(shape, dtype=torch.float64)
    x = x if SEES_PACKED else x.repeat_interleave(2, 0)  # or it has the size and the version of a weight
    hidden = net[0](x)
    loss = net[2](hidden).mean()
    change(x, hidden, net)
    with pytest.raises(safetrain.StaleGraphError, match=advice) as caught:
        gan_step(net=({"fine": net[0].bias.sum(), "spoilt": loss}, sgd(net)))
    assert ("give all the losses" in str(caught.value)) == ("weight" in advice)
    assert "term 'spoilt':" in str(caught.value) or not SEES_PACKED


def penalty(network, x):
    (slope,) = torch.autograd.grad(network(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def attention(x):
    return F.scaled_dot_product_attention(x[None], x[None], x[None])[0]


@pytest.mark.parametrize(
    ("layer", "advice", "cure"),
    [
        (lambda: attention, r"sdpa_kernel\(SDPBackend.MATH\)", lambda: sdpa_kernel(SDPBackend.MATH)),
        (
            lambda: torch.compile(lambda x: x.sin(), backend="aot_eager"),
            "force_eager",
            lambda: torch.compiler.set_stance("force_eager"),
        ),
        (lambda: Once.apply, "once_differentiable", None),
        (lambda: F.hardsigmoid, "plainer", None),
    ],
)
def test_a_missing_second_derivative_gets_its_cure(layer, advice, cure):
    net, x, layer = mlp(), torch.randn(2, 5, 4, dtype=torch.float64), layer()
    before, optimizer = copy.deepcopy(net), sgd(net)

    def terms(around=contextlib.nullcontext):
        with around():
            return {"main": net(x).mean(), "r1": penalty(lambda x: net[2](layer(net[0](x))), x.clone())}

    with pytest.raises(RuntimeError, match=f"(?s)'D', term 'r1': .*{advice}"):
        gan_step(D=(terms(), optimizer))
    assert_weights([*before.parameters()], net)
    if cure is not None:
        expected = after_step(sum(terms(cure).values()), net)
        gan_step(D=(terms(cure), optimizer))
        assert_weights(expected, net)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("derivative for aten::grid_sampler_2d_backward is not implemented", "augment"),
        (
            "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards",
            r"cudnn.flags\(enabled",
        ),
    ],
)
def test_second_derivatives_that_only_other_builds_lack(text, advice):
    def refuse(_):
        raise NotImplementedError(text)

    net = mlp()
    loss = net(data()).mean()
    loss.register_hook(refuse)
    with pytest.raises(NotImplementedError, match=f"(?s)'D': .*{advice}"):
        gan_step(D=(loss, sgd(net)))


def test_a_once_differentiable_function_outside_a_penalty_is_fine():
    net = mlp()
    loss = Once.apply(net(data())).mean()
    expected = after_step(loss, net)
    gan_step(net=(loss, sgd(net)))
    assert_weights(expected, net)
