"""Each fault is found once, at the line marked `# <-`, under the network's own name."""

import pytest

from tests.check.loops import OPTIMIZERS, checked, marked_lines, script

FUSED = "opt_g, opt_d = adam(G, fused=True), adam(D, fused=True)"
TUTORIAL = """
    fake = G(z)
    update(d_loss(real, fake.detach()), opt_d)
    update(bce(D(fake), 1), opt_g)
"""
STEPS_BETWEEN = """
    fake = G(z)
    g_loss = bce(D(fake), 1)
    update(d_loss(real, fake.detach()), opt_d)
    opt_g.zero_grad()
    g_loss.backward()  # <-
    opt_g.step()
"""
SWAPPED = """
    fake = G(z)
    opt_g.zero_grad(), opt_d.zero_grad()
    {d}.backward()
    {g}.backward()  # <-
    opt_d.step(), opt_g.step()
"""
ADDED = """
    opt_g.zero_grad(), opt_d.zero_grad()
    s = D(G(z)).view(-1)
    (bce(D(real), 1) + {} + {}).backward()  # <-
    opt_g.step(), opt_d.step()
"""

FAULTS = {
    "D steps between": ("stale-graph", "D", STEPS_BETWEEN),
    "a fused D steps between": ("stale-graph", "D", STEPS_BETWEEN, FUSED),
    "a fused, frozen D steps between": (
        "stale-graph",
        "D",
        STEPS_BETWEEN.replace("bce(D(fake), 1)", "bce(D.requires_grad_(False)(fake), 1); D.requires_grad_()"),
        FUSED,
    ),
    "both steps last": (
        "rival-gradient",
        "D",
        SWAPPED.format(d="d_loss(real, fake.detach())", g="bce(D(fake), 1)"),
    ),
    "both steps last, hinge": (
        "rival-gradient",
        "D",
        SWAPPED.format(
            d="((1 - D(real)).relu() + (1 + D(fake.detach())).relu()).mean()", g="(-D(fake).mean())"
        ),
    ),
    "both steps last, one batch of real and fake": (
        "rival-gradient",
        "D",
        SWAPPED.format(
            d="(D(torch.cat([real, fake.detach()])).view(2, 8).mean(1).diff())", g="(-D(fake).mean())"
        ),
    ),
    "both steps last, autoencoder as D": (
        "rival-gradient",
        "D",
        SWAPPED.format(
            d="(F.l1_loss(D(real), real) - 0.5 * F.l1_loss(D(fake.detach()), fake.detach()))",
            g="F.l1_loss(D(fake), fake)",
        ),
        f"D = mlp(6, 6); {OPTIMIZERS}",
    ),
    "both steps last, gradients flattened and put back": (
        "rival-gradient",
        "D",
        SWAPPED.format(d="d_loss(real, fake.detach())", g="bce(D(fake), 1)").replace(
            "opt_d.step()", "reassign(D), opt_d.step()"
        ),
    ),
    "the two losses are added": (
        "rival-gradient",
        "D",
        """
        fake = G(z)
        opt_g.zero_grad(), opt_d.zero_grad()
        (d_loss(real, fake.detach()) + bce(D(fake), 1)).backward()  # <-
        opt_d.step(), opt_g.step()
        """,
    ),
    "the two losses are added, and share a score": (
        "rival-gradient",
        "D",
        ADDED.format("bce(s, 0)", "bce(s, 1)"),
    ),
    "the same with losses that cancel": (
        "rival-gradient",
        "D",
        ADDED.format("0.5 * (1 + s).relu().mean()", "-s.mean()"),
    ),
    "cleared after the step, five D steps to one": (
        "rival-gradient",
        "D",
        """
        d_loss(real, G(z).detach()).backward()
        opt_d.step(), opt_d.zero_grad()
        if step % 5 == 0:
            bce(D(G(z)), 1).backward()  # <-
            opt_g.step(), opt_g.zero_grad()
        """,
    ),
    "retained instead of detached": (
        "rival-gradient",
        "G",
        """
        fake = G(z)
        score = D(fake)
        opt_g.zero_grad()
        (bce(score, 1) + F.l1_loss(fake, real)).backward(retain_graph=True)
        opt_d.zero_grad()
        (bce(D(real), 1) + bce(score, 0)).backward()  # <-
        opt_g.step(), opt_d.step()
        """,
    ),
    "G is cleared before D's undetached passes": (
        "rival-gradient",
        "G",
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        bce(D(real), 1).backward()
        bce(D(G(z)), 0).backward()  # <-
        opt_d.step()
        bce(D(G(z)), 1).backward()
        opt_g.step()
        """,
    ),
    "each optimizer holds the other's network": (
        "rival-gradient",
        "D",
        """
        update(d_loss(real, G(z)), opt_d)
        opt_g.zero_grad()
        bce(D(G(z)), 1).backward()  # <-
        opt_g.step()
        """,
        "opt_g, opt_d = adam(D), adam(G)",
    ),
    "never cleared": (
        "reused-gradient",
        "D",
        """
        d_loss(real, G(z).detach()).backward()
        opt_d.step()  # <-
        update(bce(D(G(z)), 1), opt_g)
        """,
    ),
    "never cleared, but assigned anew": (
        "reused-gradient",
        "G",
        """
        update(d_loss(real, G(z).detach()), opt_d)
        bce(D(G(z)), 1).backward()
        for p in G.parameters(): p.grad = p.grad.nan_to_num()
        opt_g.step()  # <-
        """,
    ),
    "cleared once for two D steps": (
        "reused-gradient",
        "D",
        """
        opt_d.zero_grad(set_to_none=False)
        for _ in range(2):
            d_loss(real, G(z).detach()).backward()
            opt_d.step()  # <-
        update(bce(D(G(z)), 1), opt_g)
        """,
    ),
    "detached fake beside a reconstruction term": (
        "dead-term",
        "G",
        """
        fake = G(z)
        update(d_loss(real, fake.detach()), opt_d)
        score = D(fake.detach())  # <-
        update(bce(score, 1) + 100 * F.l1_loss(fake, real), opt_g)
        """,
    ),
    "detached fake inside a mean of the terms": (
        "dead-term",
        "G",
        """
        fake = G(z)
        update(d_loss(real, fake.detach()), opt_d)
        score = D(fake.detach())  # <-
        update((bce(score, 1) + F.l1_loss(fake, real)).mean(), opt_g)
        """,
    ),
    "detached fake into a frozen D": (
        "dead-term",
        "G",
        """
        fake = G(z)
        update(d_loss(real, fake.detach()), opt_d)
        D.requires_grad_(False)
        score = D(torch.cat([fake.data[:, :3], real[:, 3:]], 1))  # <-
        update(F.l1_loss(fake, real) - 0.1 * score.mean(), opt_g)
        D.requires_grad_(True)
        """,
    ),
    "detached fake as the whole loss": (
        "dead-term",
        "G",
        """
        fake = G(z)
        update(d_loss(real, fake.detach()), opt_d)
        update(bce(D(fake.detach()), 1), opt_g)  # <-
        """,
    ),
    "detached action, added sample by sample": (
        "dead-term",
        "G",
        """
        update(F.mse_loss(D(real), z[:, :1]), opt_d)
        action = G(z)
        update((0.2 * action[:, :1] - D(action.detach())).mean(), opt_g)  # <-
        """,
    ),
    "the same with a frozen critic": (
        "dead-term",
        "G",
        """
        update(F.mse_loss(D.requires_grad_(True)(real), z[:, :1]), opt_d)
        action, _ = G(z), D.requires_grad_(False)
        update((0.2 * action[:, :1] - D(action.detach())).mean(), opt_g)  # <-
        """,
    ),
    "D under no_grad in G's loss": (
        "dead-term",
        "G",
        """
        fake = G(z)
        update(d_loss(real, fake.detach()), opt_d)
        with torch.no_grad(): score = D(fake)  # <-
        update(F.l1_loss(fake, real) + bce(score, 1), opt_g)
        """,
    ),
    "penalty without create_graph": (
        "dead-term",
        "D",
        """
        mixed = real.clone().requires_grad_()
        (slope,) = torch.autograd.grad(D(mixed).sum(), mixed)  # <-
        update(d_loss(real, G(z).detach()) + 10 * ((slope.norm(dim=1) - 1) ** 2).mean(), opt_d)
        update(bce(D(G(z)), 1), opt_g)
        """,
    ),
    "penalty without create_graph, under gan_step": (
        "dead-term",
        "D",
        """
        (slope,) = torch.autograd.grad(D(real.requires_grad_()).sum(), real)  # <-
        safetrain.gan_step(D=(d_loss(real, G(z).detach()) + slope.square().sum(), opt_d), G=(bce(D(G(z)), 1), opt_g))
        """,
    ),
    "penalty that is never added": (
        "dead-term",
        "",
        "    torch.autograd.grad(D(real.requires_grad_()).sum(), real, create_graph=True)  # <-" + TUTORIAL,
    ),
    "network in no optimizer": (
        "no-optimizer",
        "encoder",
        "    z = encoder(real)  # <-" + TUTORIAL,
        f"encoder = mlp(6, 4); {OPTIMIZERS}",
    ),
    "network in no optimizer, under gan_step": (
        "no-optimizer",
        "encoder",
        """
        fake = G(encoder(real))  # <-
        safetrain.gan_step(D=(d_loss(real, fake), opt_d), G=(bce(D(fake), 1), opt_g))
        """,
        f"encoder = mlp(6, 4); {OPTIMIZERS}",
    ),
    "layers in a plain list": (
        "no-optimizer",
        "G.blocks[0] and G.blocks[1]",
        TUTORIAL,
        f"""
        class Generator(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks, self.out = [nn.Linear(4, 4), nn.Linear(4, 4)], nn.Linear(4, 6)
            def forward(self, x):
                for block in self.blocks:
                    x = block(x)  # <-
                return self.out(x)
        G = Generator(); {OPTIMIZERS}
        """,
    ),
    "an optimizer never steps": (
        "never-steps",
        "G",
        TUTORIAL.replace("1), opt_g)", "1))"),
        "opt_d = adam(D)\nopt_g = torch.optim.Adam(G.parameters())  # <-",
    ),
    "the only optimizer never steps": (
        "never-steps",
        "D",
        "bce(D(real), 1).backward()\nif step == 9: break",
        "opt_d = torch.optim.Adam(D.parameters())  # <-",
    ),
    "parameters replaced by loading": (
        "replaced-parameters",
        "G",
        TUTORIAL,
        "opt_d = adam(D)\nopt_g = torch.optim.Adam(G.parameters())  # <-\n"
        "G.load_state_dict(mlp(4, 6).state_dict(), assign=True)",
    ),
    "a head replaced": (
        "replaced-parameters",
        "D[2]",
        TUTORIAL,
        "D = mlp(6, 10)\nopt_g = adam(G)\nopt_d = torch.optim.Adam(D.parameters())  # <-\nD[2] = nn.Linear(16, 1)",
    ),
    "cleared between backward and step": (
        "idle-optimizer",
        "G",
        """
        update(d_loss(real, G(z).detach()), opt_d)
        bce(D(G(z)), 1).backward()
        opt_g.zero_grad()
        opt_g.step()  # <-
        """,
    ),
    "NaN": (
        "non-finite",
        "G",
        """
        update(d_loss(real, G(z).detach()), opt_d)
        opt_g.zero_grad()
        (bce(D(G(z)), 1) + (G(z) * (step != 3)).square().sum().sqrt()).backward()
        opt_g.step()  # <-
        """,
    ),
    "left in eval mode": (
        "eval-mode",
        "G",
        TUTORIAL.replace("G(z)", "G(z)  # <-") + "    if step == 2: G.eval()",
        f"G = mlp(4, 6, nn.BatchNorm1d(16), nn.Dropout()); {OPTIMIZERS}",
    ),
    "RNN sampled in eval mode": (
        "rnn-eval-mode",
        "rnn",
        "    z = rnn.eval()(z)[0]  # <-\n    rnn.train()" + TUTORIAL,
        "rnn = nn.GRU(4, 4); opt_g, opt_d = adam(G, rnn), adam(D)",
    ),
    "RGB labels": ("range", "", "F.one_hot(torch.tensor([0, 255, 128]), 3)  # <-"),
    "raw scores into BCE": ("range", "", "F.binary_cross_entropy(D(real) + 5, torch.ones(8, 1))  # <-"),
    "labels on another device": ("device", "", "torch.cat([real, z.to('meta')], 1)  # <-"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name, tmp_path):
    kind, network, *parts = FAULTS[name]
    source = script(*parts)
    report = checked(tmp_path, source, steps=5)
    found = [(finding.kind, finding.network, finding.line) for finding in report.findings]
    assert found == [(kind, network, *marked_lines(source))], str(report)
    assert report.findings[0].fix
    assert report.status == 1


def test_both_losses_leak_when_nothing_separates_them(tmp_path):
    body = """
        opt_g.zero_grad(), opt_d.zero_grad()
        bce(D(G(z)), 1).backward()  # <-
        d_loss(real, G(z)).backward()  # <-
        opt_g.step(), opt_d.step()
    """
    found = [(finding.network, finding.line) for finding in checked(tmp_path, script(body)).findings]
    assert found == list(zip("DG", marked_lines(script(body)), strict=True))


@pytest.mark.parametrize(
    ("start", "keep"),
    [("[]", "history.append(loss)"), ("0", "history += loss"), ("{}", "history[step] = loss")],
)
def test_kept_graphs_name_their_holder(start, keep, tmp_path):
    body = f"loss = bce(D(real), 1)  # <-\nupdate(loss, opt_d)\n{keep}"
    source = script(body, f"opt_d = adam(D); history = {start}")
    (finding,) = checked(tmp_path, source).findings
    assert (finding.kind, finding.network, [finding.line]) == ("kept-graph", "D", marked_lines(source))
    assert "held by history" in finding.message


DEAD_IN_GAN_STEP = "safetrain.gan_step(G=(bce(D(G(z).detach()), 1) + F.l1_loss(G(z), real), opt_g))  # <-"


@pytest.mark.filterwarnings("always::safetrain.SafeTrainWarning")
@pytest.mark.parametrize(
    "start",
    [
        "",
        "warnings.filterwarnings('ignore')",
        "warnings.simplefilter('error')",
        "warnings.showwarning = print",
    ],
)
def test_a_warning_of_the_script_s_own_gan_step_counts(start, tmp_path):
    source = script(DEAD_IN_GAN_STEP, f"import warnings; {OPTIMIZERS}\n{start}")
    found = [(finding.kind, finding.line) for finding in checked(tmp_path, source).findings]
    assert found == [("DeadTermWarning", *marked_lines(source))]


def test_a_warning_that_is_silenced_by_name_is_a_note(tmp_path):
    start = "import warnings; warnings.simplefilter('ignore', safetrain.DeadTermWarning)"
    report = checked(tmp_path, script(DEAD_IN_GAN_STEP, f"{start}; opt_g = adam(G); D.eval()"))
    assert report.status == 0
    assert "DeadTermWarning" in [note.kind for note in report.notes]


@pytest.mark.parametrize("options", ["", "fused=True"])
@pytest.mark.parametrize("judge", ["D", "D.requires_grad_(False)"])
def test_a_step_by_hand_before_gan_step_is_reported_once(judge, options, tmp_path):
    body = f"""
        g_loss = bce({judge}(G(z)), 1)
        D.requires_grad_(True)
        update(d_loss(real, G(z).detach()), opt_d)
        safetrain.gan_step(G=(g_loss, opt_g))
    """
    report = checked(tmp_path, script(body, f"opt_g, opt_d = adam(G), adam(D, {options})"))
    found = [(finding.kind, finding.network) for finding in report.findings]
    refused = report.crash is not None and "StaleGraphError" in report.crash.error
    assert (report.status, found) == (1, [] if refused else [("stale-graph", "D")])
