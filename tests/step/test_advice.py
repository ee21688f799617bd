"""The advice in each error and warning works: the faulty program is refused, and the mended one trains in silence.

Each program takes `mended`, and differs by just what its message says to type.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import safetrain as st
from safetrain import gan_step
from tests.guards.support import LikeCudnn
from tests.step.tools import Game, data, differ, mlp, sgd, weights

PROGRAMS = []


def advises(kind, advice, cures=(True,)):
    """Registers a program. If a message offers several cures, `mended` is the name of each in turn."""

    def register(program):
        for cure in cures:
            name = program.__name__ if cure is True else f"{program.__name__}: {cure}"
            PROGRAMS.append(pytest.param(program, kind, advice, cure, id=name))
        return program

    return register


def loss(game):
    return game.g_loss(game.G(game.x))


@advises(st.UsageError, r"Write gan_step\(D=\(d_loss, opt_d\)", ["keywords"])
def positional(game, mended):
    return gan_step(G=(loss(game), game.opt_g)) if mended else gan_step(loss(game), game.opt_g)


@advises(st.UsageError, "where its loss belongs. Write")
def swapped_pair(game, mended):
    return gan_step(G=(loss(game), game.opt_g)[:: 1 if mended else -1])


@advises(st.UsageError, "Give it once")
def given_twice(game, mended):
    update = {"G": (loss(game), game.opt_g)}
    return gan_step(update, **{} if mended else update)


@advises(st.UsageError, r"put it first, or .* G=\(lambda", ["first", "lambda"])
def tensor_after_callable(game, mended):
    d = lambda: game.d_loss(game.x), game.opt_d
    if mended == "first":
        return gan_step(G=(loss(game), game.opt_g), D=d)
    return gan_step(D=d, G=((lambda: loss(game)) if mended else loss(game), game.opt_g))


@advises(st.UsageError, r"nn.ModuleList\(\[a, b\]\).parameters\(\)")
def listed_twice(game, mended):
    a, b = game.G, game.G[0]
    return gan_step(G=(loss(game), sgd(nn.ModuleList([a, b])) if mended else [sgd(a), sgd(b)]))


@advises(st.UsageError, "Pass None to leave this update out")
def no_terms(game, mended):
    return gan_step(D=(None if mended else {}, game.opt_d), G=(loss(game), game.opt_g))


@advises(st.UsageError, "pass a loss of None on the others")
def clips_an_absent_update(game, mended):
    absent = {"D": (None, game.opt_d)} if mended else {}
    return gan_step(G=(loss(game), game.opt_g), **absent, clip_norm={"D": 1})


@advises(st.UsageError, r"use max\(0, ...\)")
def rate_below_zero(game, mended):
    game.opt_d.param_groups[0]["lr"] = max(0, -0.1) if mended else -0.1
    return gan_step(game.updates())


@advises(st.UsageError, "Pass that part of the checkpoint")
def whole_checkpoint_as_state(game, mended):
    state = st.StepState(game.opt_g)
    checkpoint = {"step": state.state_dict()}
    state.load_state_dict(checkpoint["step"] if mended else checkpoint)
    return gan_step(game.updates())


@advises(st.UsageError, "in the order that they had then")
def state_in_another_order(game, mended):
    gan_step(game.updates(), accumulate=2)
    saved = st.StepState(game.opt_g, game.opt_d).state_dict()
    st.StepState(*(game.opt_g, game.opt_d)[:: 1 if mended else -1]).load_state_dict(saved)
    return gan_step(game.updates(), accumulate=2)


@advises(st.LossError, r"Pass it without .item\(\)")
def a_number(game, mended):
    return gan_step(G=(loss(game) if mended else loss(game).item(), game.opt_g))


@advises(st.LossError, r"Pass it without .item\(\), or pass None")
def a_number_as_a_term(game, mended):
    return gan_step(G=({"a": loss(game), "b": None if mended else 0.0}, game.opt_g))


@advises(st.LossError, r"Add .mean\(\)")
def no_scalar(game, mended):
    scores = game.D(game.G(game.x))
    return gan_step(G=(scores.mean() if mended else scores, game.opt_g))


@advises(st.LossError, r"Use .abs\(\) or .real")
def a_complex_loss(game, mended):
    value = torch.fft.fft(game.G(game.x))[0, 1]
    return gan_step(G=(value.abs() if mended else value, game.opt_g))


@advises(st.LossError, "Pass None to leave this update out")
def no_graph(game, mended):
    return gan_step(D=(None if mended else torch.zeros(()), game.opt_d), G=(loss(game), game.opt_g))


@advises(st.LossError, r"call requires_grad_\(True\) on the network before its forward pass")
def all_frozen(game, mended):
    game.G.requires_grad_(mended)
    return gan_step(G=(loss(game), game.opt_g))


@advises(st.LossError, r"Remove a detach\(\)")
def detached_fake(game, mended):
    fake = game.G(game.x)
    return gan_step(G=(game.g_loss(fake if mended else fake.detach()), game.opt_g))


@advises(st.LostGradientError, r"remove that requires_grad_\(False\)")
def frozen_too_late(game, mended):
    updates = game.updates()
    game.D.requires_grad_(mended)
    return gan_step(updates)


@advises(st.LostGradientError, r"add it to this update's loss.*call zero_grad\(\)", ["add", "zero_grad"])
def outside_backward(game, mended):
    extra = game.G(game.x).abs().mean()
    if mended == "add":
        return gan_step(G=(loss(game) + extra, game.opt_g))
    extra.backward()
    if mended:
        game.opt_g.zero_grad()
    return gan_step(G=(loss(game), game.opt_g))


@advises(st.LostGradientError, "Remove hooks that step or clear gradients")
def a_hook_clears(game, mended):
    if not mended:
        game.G[0].weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    return gan_step(game.updates())


@advises(st.StaleGraphError, r"hidden state or a past frame, detach\(\) it")
def carried_state(game, mended):
    if not hasattr(game, "rnn"):
        game.rnn, game.state = nn.GRU(4, 4).double(), None
        game.opt_rnn = sgd(game.rnn)
    output, state = game.rnn(game.G(game.x), game.state)
    game.state = state.detach() if mended else state
    return gan_step(G=(output.square().mean(), [game.opt_g, game.opt_rnn]))


@advises(st.FreedGraphError, r"detach\(\) what is carried over")
def carried_through_an_untrained_network(game, mended):
    if not hasattr(game, "state"):
        game.state = game.G(game.x).sin()
    mixed = game.state * game.G(game.x)
    game.state = game.state.detach() if mended else game.state
    return gan_step(G=(mixed.mean(), game.opt_g), accumulate=3)


@advises(st.StaleGraphError, r"as tensors to one gan_step call.*G=\(lambda", ["one call", "lambda"])
def stepped_in_between(game, mended):
    updates = game.updates()
    if mended == "one call":
        return gan_step(updates)
    gan_step(D=updates["D"])
    return gan_step(G=(lambda: loss(game), game.opt_g) if mended else updates["G"])


@advises(st.StaleGraphError, "run the forward pass after the step")
def weights_clamped_in_between(game, mended):
    early = loss(game)
    with torch.no_grad():
        game.D[2].weight.clamp_(-0.1, 0.1)
    return gan_step(G=((lambda: loss(game)) if mended else early, game.opt_g))


@advises(st.StaleGraphError, r"`x = x \+ y` for `x \+= y`")
def activation_overwritten(game, mended):
    fake = game.G(game.x).sigmoid()
    fake = fake + 1 if mended else fake.add_(1)
    return gan_step(G=(game.g_loss(fake), game.opt_g))


@advises(st.StaleGraphError, r"change a .clone\(\) of it")
def input_overwritten(game, mended):
    early = loss(game)
    (game.x.clone() if mended else game.x).mul_(2)
    return gan_step(G=(early, game.opt_g))


@advises(
    st.FreedGraphError, "to one gan_step call, as tensors; or run that part again", ["one call", "again"]
)
def two_calls_share_a_pass(game, mended):
    score = game.D(game.G(game.x))
    if mended == "one call":
        return gan_step(G=(-score.mean(), game.opt_g), D=(score.mean(), game.opt_d))
    gan_step(G=(-score.mean(), game.opt_g))
    return gan_step(D=((game.D(game.G(game.x)) if mended else score).mean(), game.opt_d))


@advises(st.FreedGraphError, "compute what two of them share before the call")
def terms_share_a_pass(game, mended):
    made = [game.G(game.x)] if mended else []

    def fake():
        made.append(game.G(game.x))
        return made[0]

    return gan_step(G=({"a": lambda: fake().sin().mean(), "b": lambda: fake().cos().mean()}, game.opt_g))


@advises(st.ModeError, r"with safetrain.mode_guard\(model\)")
def rnn_in_eval_mode(game, mended):
    judge = nn.GRU(4, 1).double().eval()
    with LikeCudnn(), st.mode_guard(judge if mended else game.D):
        score = judge(game.G(game.x))[0]
    return gan_step(G=(score.mean(), game.opt_g))


@advises(st.UnsupportedError, "Remove that decorator")
def penalty_through_a_once_differentiable_function(game, mended):
    def backward(context, gradient):
        return 2 * gradient

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

    Twice.backward = staticmethod(
        backward if mended else torch.autograd.function.once_differentiable(backward)
    )
    real = data().requires_grad_()
    score = game.D(Twice.apply(real)).mean()
    (slope,) = torch.autograd.grad(score, real, create_graph=True)
    return gan_step(D=(score + slope.square().mean(), game.opt_d))


@advises(st.UnsupportedError, "use Adam or SGD")
def lbfgs(game, mended):
    return gan_step(G=(loss(game), (torch.optim.Adam if mended else torch.optim.LBFGS)(game.G.parameters())))


@advises(st.UnsupportedError, r"\(loss, \[opt_sparse, opt_dense\]\)")
def sparse_gradients_for_adam(game, mended):
    table = nn.Embedding(3, 4, sparse=True).double()
    sparse = (torch.optim.SparseAdam if mended else torch.optim.Adam)(table.parameters())
    return gan_step(G=(game.G(table(torch.tensor([1]))).mean(), [sparse, game.opt_g]))


@advises(st.UnsupportedError, r"remove .half\(\).*autocast.*GradScaler.*bfloat16", ["autocast", "bfloat16"])
def adam_on_float16(game, mended):
    dtype = {False: torch.float16, "autocast": torch.float32, "bfloat16": torch.bfloat16}[mended]
    optimizer = torch.optim.Adam(game.G.to(dtype).parameters(), 0.1)
    with torch.autocast("cpu", torch.float16, enabled=mended == "autocast"):
        value = game.G(game.x.to(dtype)).mean()
    return gan_step(
        G=(value.float(), optimizer), scaler=torch.amp.GradScaler("cpu", 64, enabled=mended == "autocast")
    )


@advises(st.UnsupportedError, "Keep the parameters in float32, and run the forward pass under torch.autocast")
def a_scaler_on_float16(game, mended):
    dtype = torch.float32 if mended else torch.float16
    with torch.autocast("cpu", torch.float16, enabled=mended):
        value = game.G.to(dtype)(game.x.to(dtype)).float().mean()
    return gan_step(G=(value, game.opt_g), scaler=torch.amp.GradScaler("cpu"))


@advises(st.NonFiniteWarning, "overflow.*Use bfloat16")
def forward_overflows_float16(game, mended):
    with torch.autocast("cpu", torch.bfloat16 if mended else torch.float16):
        hidden = game.G.float()(game.x.float()) * 1e6
        value = hidden.square().log().mean()
    return gan_step(G=(value, game.opt_g))


@advises(st.NonFiniteWarning, r"pass scaler=torch.amp.GradScaler\(\)")
def backward_overflows_float16(game, mended):
    if not hasattr(game, "scaler"):
        game.scaler = torch.amp.GradScaler("cpu", enabled=mended)
        game.opt_g.param_groups[0]["lr"] = 1e-7
    for _ in range(30):  # A scaler skips steps in silence until its scale has fallen far enough.
        with torch.autocast("cpu", torch.float16):
            value = game.G.float()(game.x.float()).float().sum() * 1e5
        if (report := gan_step(G=(value, game.opt_g), scaler=game.scaler)).stepped:
            break
    return report


@advises(st.GradientSpikeWarning, "pass clip_norm='auto'")
def spike(game, mended, size=1e7, optimizer=torch.optim.SGD):
    optimizer = optimizer(game.G.float().parameters(), 0.01)
    for weight in (1, size):
        value = weight * game.G(game.x.float()).mean()
        report = gan_step(G=(value, optimizer), clip_norm="auto" if mended else None)
    return report


@advises(st.NonFiniteWarning, "clip_norm='auto' would apply it")
def gradient_overflows_adam(game, mended):
    return spike(game, mended, 1e24, torch.optim.Adam)


@advises(st.ZeroGradientWarning, "give its logits to binary_cross_entropy_with_logits")
def saturated_sigmoid(game, mended):
    game.opt_g.param_groups[0]["lr"] = 0.01
    for _ in range(25):
        logits = game.D(game.G(game.x)) - 1000
        ones = torch.ones_like(logits)
        bce = (
            F.binary_cross_entropy_with_logits(logits, ones)
            if mended
            else F.binary_cross_entropy(logits.sigmoid(), ones)
        )
        report = gan_step(G=(bce, game.opt_g))
    return report


@advises(
    st.DeadTermWarning, r"Remove the detach\(\).*detach\(\) the term itself", ["no detach", "detach all"]
)
def dead_term(game, mended):
    fake = game.G(game.x)
    term = game.g_loss(fake if mended == "no detach" else fake.detach())
    return gan_step(
        G=(F.l1_loss(fake, game.real) + (term.detach() if mended == "detach all" else term), game.opt_g)
    )


@advises(st.DeadTermWarning, "pass create_graph=True")
def penalty_without_a_graph(game, mended):
    real = data().requires_grad_()
    (slope,) = torch.autograd.grad(game.D(real).sum(), real, create_graph=mended)
    return gan_step(D=({"main": game.d_loss(game.x), "penalty": slope.square().mean()}, game.opt_d))


@advises(
    st.SharedParameterWarning, r"list that optimizer in every update.*own phase", ["one optimizer", "phase"]
)
def shared_weights(game, mended):
    if mended == "phase":
        return gan_step(a=(loss(game), game.opt_g), b=(lambda: loss(game), sgd(game.G)))
    return gan_step(a=(loss(game), game.opt_g), b=(loss(game), game.opt_g if mended else sgd(game.G)))


@advises(st.ChainedGeneratorWarning, r"list both.*detach\(\) that output", ["list both", "detach"])
def chained_generators(game, mended):
    if not hasattr(game, "refiner"):
        game.refiner = mlp()
        game.opt_r = sgd(game.refiner)
    coarse = game.G(game.x)
    fine = game.refiner(coarse.detach() if mended == "detach" else coarse)
    return gan_step(
        D=(game.d_loss(fine), game.opt_d),
        coarse=(F.l1_loss(coarse, game.real), game.opt_g),
        fine=(game.g_loss(fine), [game.opt_r, game.opt_g] if mended == "list both" else game.opt_r),
    )


@pytest.mark.parametrize(("program", "kind", "advice", "cure"), PROGRAMS)
def test_the_advice_works(program, kind, advice, cure):
    faulty, mended = Game(), Game()
    with pytest.raises(kind, match=advice):  # The tests' filter makes each of our warnings an error.
        for _ in range(3):
            program(faulty, False)
    before = [weight.float() for weight in mended.weights()]
    reports = [program(mended, cure) for _ in range(3)]
    after = [weight.float() for weight in weights(mended.G, mended.D)]
    assert reports[-1].stepped and not any(report.skipped for report in reports)
    assert differ(before, after) and all(weight.isfinite().all() for weight in after)
