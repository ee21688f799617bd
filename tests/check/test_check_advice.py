"""Each finding's advice works: the faulty program gets it, and with that one edit it comes out clean.

A program is written once, with each place to edit as `[[faulty|cured]]`.
"""

import re

import pytest

from tests.check.loops import OPTIMIZERS, TWO_HEADS, checked, marked_lines, script
from tests.docs.pages import ROOT

D_STEP = "update(d_loss(real, G(z).detach()), opt_d)\n"
G_STEP = "update(bce(D(G(z)), 1), opt_g)\n"
GAN = D_STEP + G_STEP
ONLY_D = "del G; opt_d = adam(D)"
FROZEN = f"vgg = mlp(6, 5).eval().requires_grad_(False); {OPTIMIZERS}"
REMOVE = "Remove the `detach()`, `.data` or `no_grad`"
PENALTY = (
    "mixed = real.lerp(G(z), 0.5).detach().requires_grad_()\n"
    "(slope,) = torch.autograd.grad(D(mixed).sum(), mixed[[|, create_graph=True]])  # <-\n"
)
SCALED = (
    "opt_d.zero_grad()\nscaler.scale(bce(D(real), 1)).backward()\n[[|scaler.unscale_(opt_d)]]\n"
    "nn.utils.{}(D.parameters(), 1.0)  # <-\nscaler.step(opt_d), scaler.update()"
)
SCALER = "del G; opt_d = adam(D, fused={}); scaler = torch.amp.GradScaler('cpu')"
THREE = "G2, D2, D3 = mlp(4, 6), mlp(6, 1), mlp(6, 1); opt_g, opt_d = adam(G, G2), adam(D, D2, D3)"
RNN = "rnn = nn.GRU(6, 6); del G; opt_d = adam(D, rnn)"


def in_g_loss(term, setup=OPTIMIZERS):
    """The last line of `term` is added to G's loss."""
    *before, last = term.split("\n")
    mark = "" if "# <-" in term else "  # <-"
    lines = ["fake = G(z)", *before, f"update(bce(D(fake), 1) + {last}, opt_g){mark}"]
    return "dead-term", REMOVE, D_STEP + "\n".join(lines), setup


# The kind of finding, words of its advice, the loop, and the set-up.
PROGRAMS = {
    "one pass of D for both losses": (
        "rival-gradient",
        "Pass `inputs=list(D.parameters())` to this `backward()`. `safetrain",
        """
        score = D(fake := G(z))
        opt_g.zero_grad()
        (F.l1_loss(fake, real) - score.mean()).backward(retain_graph=True)
        opt_d.zero_grad()
        (bce(D(real), 1) + bce(score, 0)).backward([[|inputs=list(D.parameters())]])  # <-
        opt_g.step(), opt_d.step()
        """,
    ),
    "a leaking pass that trains a third network": (
        "rival-gradient",
        "`inputs=[*G.parameters(), *E.parameters()]`",
        """
        d_loss(real, G(z).detach()).backward()
        opt_d.step(), opt_d.zero_grad(), opt_g.zero_grad()
        (bce(D(G(z)), 1) + E(z).std()).backward([[|inputs=[*G.parameters(), *E.parameters(),] ]])  # <-
        opt_g.step()
        """,
        "E = mlp(4, 2); opt_g, opt_d = adam(G, E), adam(D)",
    ),
    "G wants the label of fakes": (
        "same-direction",
        "`bce(D(fake), ones)`",
        D_STEP + "update(bce(D(G(z)), [[0|1]]), opt_g)  # <-",
    ),
    "one label for both": (
        "same-direction",
        "different labels",
        "update(bce(D(real), 1) + bce(D(G(z).detach()), [[1|0]]), opt_d)  # <-\n" + G_STEP,
    ),
    "one of three discriminators is crossed in G's loss": (
        "wrong-discriminator",
        "give the output of G2 to D3",
        """
        one, two = G(z).detach(), G2(z).detach()
        update(sum(bce(d(real), 1) + bce(d(x), 0) for d, x in [(D, one), (D2, two), (D3, two)]), opt_d)
        loss = bce(D(G(z)), 1) + bce(D2(G2(z)), 1)
        update(loss + bce([[D|D3]](G2(z)), 1), opt_g)  # <-
        """,
        THREE,
    ),
    "a discriminator learns from the wrong generator": (
        "wrong-discriminator",
        "train D2 on the output of G2",
        """
        update(d_loss(real, G(z).detach()) + bce(D2(-real), 1) + bce(D2([[G|G2]](z).detach()), 0), opt_d)
        loss = bce(D(G(z)), 1)
        update(loss + bce(D2(G2(z)), 1), opt_g)  # <-
        """,
        "G2, D2 = mlp(4, 6), mlp(6, 1); opt_g, opt_d = adam(G, G2), adam(D, D2)",
    ),
    "never cleared": (
        "reused-gradient",
        "Call `opt_d.zero_grad()` before the backward pass",
        "[[|opt_d.zero_grad()]]\nd_loss(real, G(z).detach()).backward()\nopt_d.step()  # <-\n" + G_STEP,
    ),
    "D steps between": (
        "stale-graph",
        "Move that forward pass to after the step of D",
        f"[[loss = bce(D(G(z)), 1)|]]\n{D_STEP}[[|loss = bce(D(G(z)), 1)]]\n"
        "opt_g.zero_grad()\nloss.backward()  # <-\nopt_g.step()",
    ),
    "a detached cycle": in_g_loss("10 * F.l1_loss(G(fake[:, :4])[[.detach()|]], real)"),
    "a detached term": in_g_loss("F.l1_loss(fake, real)[[.data|]]"),
    "a term under no_grad": in_g_loss(
        "with torch.[[no|enable]]_grad(): near = F.l1_loss(real, fake)  # <-\nnear"
    ),
    "a term that is copied": in_g_loss("[[torch.tensor|]](F.l1_loss(fake, real))"),
    "a term in a stack": in_g_loss("torch.stack([fake.std(), F.l1_loss(fake[[.detach()|]], real)]).sum()"),
    "a term made into a leaf": in_g_loss("F.l1_loss(fake, real)[[.detach().requires_grad_()|]]"),
    "a frozen network given a detached fake": in_g_loss(
        "F.l1_loss(vgg(fake[[.detach()|]]), vgg(real))", FROZEN
    ),
    "a loaded network that isn't frozen, given a detached fake": in_g_loss(
        "F.l1_loss(vgg(fake[[.detach()|]]), vgg(real).detach())", f"vgg = mlp(6, 5).eval(); {OPTIMIZERS}"
    ),
    "a term that is detached on a later line": in_g_loss("near = F.l1_loss(G(-z), real)\nnear[[.data|]]"),
    "a forgotten loss on a second head": (
        "dead-term",
        "Add it to the loss",
        "score, code = D(real)\nother = F.mse_loss(code, z)  # <-\n"
        "update(bce(score, 1)[[| + other]], opt_d)\nother.item()",
        f"{TWO_HEADS}{ONLY_D}",
    ),
    "one label for both, under feature matching": (
        "same-direction",
        "different labels",
        "update(bce(D(real), 1) + bce(D(G(z).detach()), [[1|0]]), opt_d)  # <-\n"
        "update(F.mse_loss(D[:2](G(z)), D[:2](real)), opt_g)",
    ),
    "a critic that scores real data low": (
        "same-direction",
        "the loss of D may be the reversed one",
        "update([[|-]](D(real).mean() - D(G(z).detach()).mean()), opt_d)\nupdate(-D(G(z)).mean(), opt_g)  # <-",
    ),
    "8-bit pixels beside a condition": (
        "image-range",
        "`x / 127.5 - 1`",
        "loss = bce(D(torch.cat([z.tanh(), torch.rand(8, 6) * 255[[| / 127.5 - 1]]], 1)), 1)  # <-\n"
        "fake = torch.cat([z.tanh(), G(z)], 1)\n"
        "update(loss + bce(D(fake.detach()), 0), opt_d)\nupdate(bce(D(fake), 1), opt_g)",
        f"G.append(nn.Tanh()); D = mlp(10, 1); {OPTIMIZERS}",
    ),
    "the two losses are added": (
        "rival-gradient",
        "Call `backward(inputs=...)` on each of the two losses",
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        loss_d, loss_g = d_loss(real, G(z).detach()), bce(D(G(z)), 1)
        [[(loss_d + loss_g).backward()|loss_d.backward(inputs=list(D.parameters()))]]  # <-
        [[|loss_g.backward(inputs=list(G.parameters()))]]
        opt_g.step(), opt_d.step()
        """,
    ),
    "one optimizer holds both": (
        "rival-gradient",
        "Give each its own optimizer",
        "update(d_loss(real, G(z).detach()), opt_d)\nopt_g.zero_grad()\nbce(D(G(z)), 1).backward()  # <-\nopt_g.step()",
        "[[opt_g = opt_d = adam(G, D)|opt_g, opt_d = adam(G), adam(D)]]",
    ),
    "D steps after G's pass too": (
        "rival-gradient",
        "Remove that step of opt_d",
        D_STEP + "opt_g.zero_grad(), opt_d.zero_grad()\nbce(D(G(z)), 1).backward()  # <-\n"
        "opt_g.step()[[, opt_d.step()|]]",
    ),
    "a frozen network under no_grad": in_g_loss(
        "with torch.[[no|enable]]_grad(): features = vgg(fake)  # <-\nF.l1_loss(features, vgg(real))", FROZEN
    ),
    "the wrong side of feature matching": in_g_loss(
        "F.l1_loss(D[:2](real).detach(), D[:2](fake)[[.detach()|]])"
    ),
    "features from a hook": (
        "dead-term",
        REMOVE,
        D_STEP
        + "vgg(fake := G(z)), vgg(real)\nupdate(bce(D(fake), 1) + F.mse_loss(kept.pop(), kept.pop()), opt_g)",
        f"{FROZEN}; kept = []\nvgg[0].register_forward_hook(lambda m, x, y: kept.append(y[[.detach()|]]))  # <-",
    ),
    "a detached fake in G's loss": (
        "dead-term",
        REMOVE,
        D_STEP + "update(bce(D(G(z)[[.detach()|]]), 1) + G(z).std(), opt_g)  # <-",
    ),
    "a penalty without a graph": (
        "dead-term",
        "Pass `create_graph=True`",
        PENALTY
        + "update(d_loss(real, G(z).detach()) + (slope.norm(dim=1) - 1).square().mean(), opt_d)\n"
        + G_STEP,
    ),
    "a penalty made into a leaf": (
        "dead-term",
        "Pass `create_graph=True`",
        PENALTY + "opt_d.zero_grad()\nslope.requires_grad_().square().mean().backward()\n"
        "d_loss(real, G(z).detach()).backward()\nopt_d.step()\n" + G_STEP,
    ),
    "a forgotten term": (
        "dead-term",
        "Add it to the loss",
        D_STEP
        + "fooled = bce(D(fake := G(z)), 1)  # <-\nupdate(fake.std()[[| + fooled]], opt_g)\nfooled.item()",
    ),
    "clipped norm before unscale_": (
        "clipping",
        "unscale_",
        SCALED.format("clip_grad_norm_"),
        SCALER.format(False),
    ),
    "clipped value, fused": ("clipping", "unscale_", SCALED.format("clip_grad_value_"), SCALER.format(True)),
    "a used-up iterator": (
        "clipping",
        "`list(...)`",
        "D.zero_grad()\nbce(D(real), 1).backward()\nnn.utils.clip_grad_norm_(trained, 1.0)  # <-\nopt_d.step()",
        "del G; trained = [[|list]](filter(lambda p: p.requires_grad, D.parameters()))\n"
        "opt_d = torch.optim.Adam(trained)",
    ),
    "only the head is thawed": (
        "stopped-learning",
        "Call `requires_grad_(True)` on all that you froze",
        "[[D[-1]|D]].requires_grad_(True)\nopt_d.zero_grad(set_to_none=False)\n"
        "d_loss(real, G(z).detach()).backward()\nopt_d.step()  # <-\nD.requires_grad_(False)\n" + G_STEP,
    ),
    "float16 under Adam": (
        "non-finite",
        "Remove `.half()`",
        "D.zero_grad()\nwith torch.autocast('cpu', torch.float16): loss = bce(D(real * 0), 1)\n"
        "loss.backward()\nopt_d.step()  # <-",
        f"D[[.half()|]]; {ONLY_D}",
    ),
    "a root at zero": (
        "non-finite",
        "`safetrain.gan_step` skips such a step",
        "loss = (D(real) * (step != 3)).square().sum().sqrt()\n"
        "[[D.zero_grad(), loss.backward(), opt_d.step()|safetrain.gan_step(D=(loss, opt_d))]]  # <-",
        f"import warnings; warnings.simplefilter('ignore', safetrain.NonFiniteWarning); {ONLY_D}",
    ),
    "a saturated sigmoid": (
        "zero-gradient",
        "use `binary_cross_entropy_with_logits`",
        "D.zero_grad()\n[[(1 - D(real).sigmoid().clamp(0, 0.99)).log().mean()|bce(D(real), 0)]].backward()  # <-\n"
        "opt_d.step()",
        f"D[2].bias.data.fill_(40); {ONLY_D}",
    ),
    "two sigmoids": (
        "double-activation",
        "Remove the sigmoid",
        "update(F.softplus(-D(real)[[.sigmoid()|]]).mean(), opt_d)  # <-",
        ONLY_D,
    ),
    "a column against a row": (
        "broadcast",
        "`squeeze(1)`",
        "update(F.mse_loss(D(real)[[|.squeeze(1)]], z[:, 0]), opt_d)  # <-",
        ONLY_D,
    ),
    "8-bit pixels": (
        "image-range",
        "`x / 127.5 - 1`",
        "loss = bce(D(torch.rand(8, 6) * 255[[| / 127.5 - 1]]), 1)  # <-\n"
        "update(loss + bce(D(G(z).detach()), 0), opt_d)\n" + G_STEP,
        f"G.append(nn.Tanh()); {OPTIMIZERS}",
    ),
    "a penalty through an RNN": (
        "second-derivative",
        "`with torch.backends.cudnn.flags(enabled=False):`",
        "[[|with torch.backends.cudnn.flags(enabled=False): ]]score = D(rnn(real.requires_grad_())[0])\n"
        "(slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)  # <-\n"
        "update(score.std() + slope.square().mean(), opt_d)",
        RNN,
    ),
    "a network in no optimizer": (
        "no-optimizer",
        "Add its parameters to an optimizer",
        "z = E(real)  # <-\n" + GAN,
        "E = mlp(6, 4); opt_g, opt_d = adam(G[[|, E]]), adam(D)",
    ),
    "a loss that no step uses, in a run without end": (
        "never-steps",
        "Call `step()` on opt_g",
        f"while True: {D_STEP.strip()}; update(bce(D(G(z)), 1)); [[|opt_g.step(); ]]opt_g.zero_grad()",
        "opt_d = adam(D)\nopt_g = torch.optim.Adam(G.parameters())  # <-",
    ),
    "a head that is replaced": (
        "replaced-parameters",
        "Build the optimizer last",
        "update(bce(D(real), 1), opt_d)",
        "del G; opt_d = torch.optim.Adam(D.parameters())  # <-\nD[2] = nn.Linear(16, 1)\n[[|opt_d = adam(D)]]",
    ),
    "cleared too late": (
        "idle-optimizer",
        "Clear, then call `backward()`, then step",
        "[[|opt_d.zero_grad()]]\nbce(D(real), 1).backward()\n[[opt_d.zero_grad()|]]\nopt_d.step()  # <-",
        ONLY_D,
    ),
    "stored losses": (
        "kept-graph",
        "`loss.item()`",
        "update(loss := bce(D(real), 1), opt_d)  # <-\nhistory.append(loss[[|.item()]])",
        f"history = []; {ONLY_D}",
    ),
    "left in eval mode": (
        "eval-mode",
        "train()",
        "update(bce(D(real), 1), opt_d)  # <-\nD.eval()[[|.train()]]",
        f"D = mlp(6, 1, nn.BatchNorm1d(16)); {ONLY_D}",
    ),
    "an RNN in eval mode": (
        "rnn-eval-mode",
        "Call `rnn.train()` before the forward pass",
        "update(bce(D(rnn.eval()[[|.train()]](real)[0]), 1), opt_d)  # <-",
        RNN,
    ),
    "labels on another device": (
        "device",
        ".to(",
        GAN + "torch.cat([real.to('meta'), z[[|.to('meta')]]], 1)  # <-",
    ),
    "raw scores into BCE": (
        "range",
        "ogits",
        "update(F.binary_cross_entropy[[|_with_logits]](D(real) + 5, torch.ones(8, 1)), opt_d)  # <-",
        ONLY_D,
    ),
}


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:To copy construct")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_advice_cures_the_fault(name, tmp_path):
    kind, advice, *parts = PROGRAMS[name]
    faulty, cured = (re.sub(r"\[\[(.*?)\|(.*?)\]\]", side, script(*parts)) for side in (r"\1", r"\2"))
    steps = 8 if kind == "kept-graph" else 5
    report = checked(tmp_path, faulty, steps=steps)
    assert [(f.kind, f.line) for f in report.findings] == [(kind, *marked_lines(faulty))], str(report)
    assert advice in report.findings[0].fix
    report = checked(tmp_path, cured, steps=steps)
    assert report.status == 0, str(report)


def test_every_kind_in_the_manual_is_here():
    rows = re.findall(r"(?m)^\| (`[a-z].*?) \|", (ROOT / "docs/check.md").read_text(encoding="utf-8"))
    # The advice for ranks needs two processes, and is tested with them.
    assert set(re.findall("[a-z-]+", " ".join(rows))) == {kind for kind, *_ in PROGRAMS.values()} | {
        "ranks-differ"
    }


@pytest.mark.parametrize(("limit", "notes"), [("1.0", ["clipping"]), ("float('inf')", [])])
def test_clipping_after_the_step_is_noted_unless_it_only_measures(limit, notes, tmp_path):
    body = f"update(bce(D(real), 1), opt_d)\nnn.utils.clip_grad_norm_(D.parameters(), {limit})"
    report = checked(tmp_path, script(body, ONLY_D), steps=5)
    assert (report.status, [note.kind for note in report.notes]) == (0, notes)


def test_a_limit_that_is_scaled_too_is_no_fault(tmp_path):
    body = SCALED.format("clip_grad_norm_").replace("1.0", "scaler.get_scale()")
    assert (
        checked(tmp_path, script(re.sub(r"\[\[.*\]\]", "", body), SCALER.format(False)), steps=5).status == 0
    )
