"""A leak is found whatever the discriminator is and wherever its scores start, and the fix that is named cures it."""

import itertools
import re

import pytest

from tests.check.loops import OPTIMIZERS, checked, found, marked_lines, script

FUNCTION = "judge = lambda x: (x @ D[0].weight.T + D[0].bias).tanh() @ D[2].weight.T + D[2].bias"
LABELS = "z[:, :3].argmax(1)"
# The set-up, D's loss and G's loss.
GAMES = {
    "cross entropy": ("", "d_loss(real, G(z).detach())", "bce(D(G(z)), 1)"),
    "least squares": (
        "D[2].bias.data.fill_(BIAS)",
        "((D(real) - 1).square() + D(G(z).detach()).square()).mean()",
        "(D(G(z)) - 1).square().mean()",
    ),
    "features": ("", "d_loss(real, G(z).detach())", "F.mse_loss(D[:2](G(z)), D[:2](real))"),
    "classes": (
        "D = mlp(6, 6)",
        f"(F.cross_entropy(D(real), {LABELS}) + F.cross_entropy(D(G(z).data), {LABELS} + 3))",
        f"F.cross_entropy(D(G(z)), {LABELS})",
    ),
    "autoencoder": (
        "D = mlp(6, 6)",
        "(F.l1_loss(D(real), real) - 0 * F.l1_loss(D(fake := G(z).detach()), fake))",
        "F.l1_loss(D(fake := G(z)), fake)",
    ),
    "function": (FUNCTION, "(bce(judge(real), 1) + bce(judge(G(z).detach()), 0))", "bce(judge(G(z)), 1)"),
    "forward": (
        "",
        "(bce(D.forward(real), 1) + bce(D.forward(G(z).detach()), 0))",
        "bce(D.forward(G(z)), 1)",
    ),
    "critic": ("", "(D(real) + 5).square().mean()", "(-D(G(z)).mean())"),
    "through a list": ("", "d_loss(real, torch.tensor(G(z).tolist()))", "bce(D(G(z)), 1)"),
}
# In each, G's loss is in D's update.
ORDERS = {
    "left over": "D_LOSS.backward()\nSTEP_D, opt_d.zero_grad(), opt_g.zero_grad()\n"
    "G_LOSS.backward()  # <-\nopt_g.step()",
    "both steps last": "opt_d.zero_grad(), opt_g.zero_grad()\nD_LOSS.backward()\nG_LOSS.backward()  # <-\n"
    "STEP_D, opt_g.step()",
}
SAMPLE = {("least squares", "left over", 0), ("cross entropy", "left over", 0)}
SAMPLE |= {(game, order, 0) for game, order in zip(list(GAMES)[2:], itertools.cycle(ORDERS), strict=False)}
SAMPLE |= {("critic", "left over", 0)}
# What D's step finds in `.grad`, against what D's own loss alone gives.
ORACLE = "agrees.append(torch.allclose(D[0].weight.grad, own, atol=1e-7)), opt_d.step()"
OWN = "loss = {}; (own,) = torch.autograd.grad(loss, D[0].weight, retain_graph=True); loss"


def is_right(source):
    names = {"agrees": []}
    exec(source.replace("range(30)", "range(3)"), names)
    return all(names["agrees"])


@pytest.mark.parametrize(
    ("game", "order", "seed"),
    [
        pytest.param(*case, marks=[] if case in SAMPLE else pytest.mark.sweep)
        for case in itertools.product(GAMES, ORDERS, range(3))
    ],
)
def test_a_leak_is_found_and_its_fix_works(game, order, seed, tmp_path):
    start, d_loss, g_loss = GAMES[game]
    setup = f"torch.manual_seed({seed}); G, D = mlp(4, 6), mlp(6, 1)\n{start}\n{OPTIMIZERS}"
    loop = script(ORDERS[order].replace("G_LOSS", g_loss), setup.replace("BIAS", str([-3, 0.5, 3][seed])))
    source = loop.replace("D_LOSS", d_loss).replace("STEP_D", "opt_d.step()")
    report = checked(tmp_path, source, steps=4)
    assert found(report.findings) == [("rival-gradient", "D", *marked_lines(source))], str(report)

    def fixed(text):
        return text.replace("()  # <-", "({})".format(re.search("`(inputs=.*?)`", report.findings[0].fix)[1]))

    oracle = loop.replace("D_LOSS", OWN.format(d_loss)).replace("STEP_D", ORACLE)
    assert (is_right(oracle), is_right(fixed(oracle))) == (False, True)
    assert checked(tmp_path, fixed(source), steps=4).status == 0


JOINT = """
    for label, optimizers in (1, D_STEPPERS), (0, [opt_g]):
        loss = bce(D(torch.cat([real, E(real)], 1)), label) + bce(D(torch.cat([G(z), z], 1)), 1 - label)
        opt_d.zero_grad(), opt_g.zero_grad()
        if label:
            loss.backward()  # <-
        else:
            loss.backward()
        for optimizer in optimizers: optimizer.step()
"""
BLOCKS = """
    if step % 12 < 6:
        CLEAR
        d_loss(real, G(z).detach()).backward()
        opt_d.step(), opt_d.zero_grad()
    else:
        opt_g.zero_grad()
        bce(D(G(z)), 1).backward()  # <-
        opt_g.step()
"""
CROSSED = """
    update(d_loss(real, G(z).detach()) + bce(D2(-real), 1) + bce(D2(G2(z).detach()), 0), opt_d)
    loss = bce(D2(G2(z)), 1)
    update(loss + bce(SECOND(G(z)), 1), opt_g)  # <-
"""
TWO_PAIRS = "G2, D2 = mlp(4, 6), mlp(6, 1); opt_g, opt_d = adam(G, G2), adam(D, D2)"
AIMS = "update({}, opt_d)\nupdate({}, opt_g)  # <-"
SQUARES = "(D(real) - 1).square().mean() + D(G(z).detach()).square().mean()"

# The kind and the network, the set-up, the loop, and a piece of it with its faulty and its correct form.
TWINS = {
    "one optimizer, two passes": (
        ("rival-gradient", "D"),
        "opt = adam(G, D)",
        "opt.zero_grad()\nd_loss(real, G(z).detach()).backward()\nbce(D(G(z)), 1).backward(ONLY)  # <-\nopt.step()",
        ("ONLY", "", "inputs=list(G.parameters())"),
    ),
    "one optimizer, two steps": (
        ("rival-gradient", "D"),
        "opt = adam(G, D)",
        "update(d_loss(real, G(z).detach()), opt)\nopt.zero_grad()\n"
        "bce(D(G(z)), 1).backward()  # <-\nCLEAR; opt.step()",
        ("CLEAR", "pass", "D.zero_grad()"),
    ),
    "G's optimizer holds D too, and a helper steps": (
        ("rival-gradient", "D"),
        "opt_g, opt_d = adam(NETWORKS), adam(D)",
        AIMS.format("d_loss(real, G(z).detach())", "bce(D(G(z)), 1)"),
        ("NETWORKS", "G, D", "G"),
    ),
    "one optimizer, and no detach": (
        ("rival-gradient", "D"),
        "opt = adam(G, D)",
        "opt.zero_grad()\n(d_loss(real, G(z)) + TERM).backward()  # <-\nopt.step()",
        ("TERM", "bce(D(G(z)), 1)", "F.l1_loss(G(z), real)"),
    ),
    "an autoencoder as D, or a network that restores": (
        ("rival-gradient", "D"),
        f"D = mlp(6, 6); {OPTIMIZERS}",
        "opt_g.zero_grad(), opt_d.zero_grad()\n"
        "(F.l1_loss(D(real), real) + FACTOR * F.l1_loss(D(G(z).detach()), real)).backward()\n"
        "F.l1_loss(D(G(z)), real).backward()  # <-\nopt_g.step(), opt_d.step()",
        ("FACTOR", "-0.5", "0.5"),
    ),
    "swapped labels under gan_step": (
        ("same-direction", "G"),
        OPTIMIZERS,
        "loss = bce(D(G(z)), LABEL)  # <-\nsafetrain.gan_step(D=(d_loss(real, G(z)), opt_d), G=(loss, opt_g))",
        ("LABEL", "0", "1"),
    ),
    "a wrong target after a saturated sigmoid": (
        ("same-direction", "G"),
        f"D[2].bias.data.fill_(-4); D.append(nn.Sigmoid()); {OPTIMIZERS}",
        AIMS.format(SQUARES.replace("detach())", "detach()).sub(0.1)"), "(D(G(z)) - TARGET).square().mean()"),
        ("TARGET", "0.1", "0.9"),
    ),
    "one step of each block": (
        ("rival-gradient", "D"),
        OPTIMIZERS,
        BLOCKS,
        ("CLEAR", "pass", "opt_d.zero_grad()"),
    ),
    "a judge of pairs": (
        ("rival-gradient", "E and G"),
        "E, D = mlp(6, 4), mlp(10, 1); opt_g, opt_d = adam(G, E), adam(D)",
        JOINT,
        ("D_STEPPERS", "[opt_d, opt_g]", "[opt_d]"),
    ),
    "the other generator's discriminator": (
        ("wrong-discriminator", "G"),
        TWO_PAIRS,
        CROSSED,
        ("SECOND", "D2", "D"),
    ),
    "swapped labels": (
        ("same-direction", "G"),
        OPTIMIZERS,
        AIMS.format("d_loss(real, G(z).detach())", "bce(D(G(z)), LABEL)"),
        ("LABEL", "0", "0.9"),
    ),
    "a wrong sign": (
        ("same-direction", "G"),
        OPTIMIZERS,
        AIMS.format("D(real).mean() - D(G(z)).mean()", "SIGN * D(G(z)).mean()"),
        ("SIGN", "-1", "1"),
    ),
    "a wrong target, with scores that start below both": (
        ("same-direction", "G"),
        f"D[2].bias.data.fill_(-3); {OPTIMIZERS}",
        AIMS.format(SQUARES, "(D(G(z)) - TARGET).square().mean()"),
        ("TARGET", "0", "1"),
    ),
    "the same sign, and no maximize": (
        ("same-direction", "G"),
        "opt_g, opt_d = adam(G, maximize=ASCENDS), adam(D)",
        AIMS.format("d_loss(real, G(z).detach())", "bce(D(G(z)), 0)"),
        ("ASCENDS", "False", "True"),
    ),
    "one label for real and fake": (
        ("same-direction", "D"),
        OPTIMIZERS,
        "update(bce(D(real), 1) + bce(D(G(z).detach()), LABEL), opt_d)  # <-\nupdate(bce(D(G(z)), 1), opt_g)",
        ("LABEL", "1", "0"),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_fault_and_its_correct_twin(name, tmp_path):
    expected, setup, body, (piece, faulty, correct) = TWINS[name]
    source = script(body, setup)
    report = checked(tmp_path, source.replace(piece, faulty), steps=5)
    assert found(report.findings) == [(*expected, *marked_lines(source))], str(report)
    report = checked(tmp_path, source.replace(piece, correct), steps=5)
    assert report.status == 0, str(report)


REVERSALS = {
    "function": "class Flip(torch.autograd.Function):\n"
    "    forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, g: -0.1 * g)\n"
    "reverse = Flip.apply",
    "hook": "reverse = lambda x: (x.register_hook(lambda g: -g), x)[1]",
    "arithmetic": "reverse = lambda x: -x + 2 * x.detach()",
    "by hand": "reverse = lambda x: x",
}


@pytest.mark.parametrize("way", REVERSALS)
def test_gradient_reversal_beside_replayed_fakes(way, tmp_path):
    body = f"""
        opt_g.zero_grad(), opt_d.zero_grad()
        (d_loss(real, G(-z).detach()) + bce(D(reverse(G(z))), 0)).backward()
        if {way == "by hand"}: [p.grad.neg_() for p in G.parameters()]
        opt_g.step(), opt_d.step()
    """
    report = checked(tmp_path, script(body, f"{OPTIMIZERS}\n{REVERSALS[way]}"), steps=3)
    assert report.status == 0, str(report)
