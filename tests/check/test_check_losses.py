"""Mistakes in how a loss is written: each is found at the line marked `# <-`, and its correct twin is left alone."""

import pytest

from tests.check.loops import OPTIMIZERS, checked, found, marked_lines, script

D_STEP = "update(d_loss(real, G(z).detach()), opt_d)\n"
G_STEP = "\nupdate(bce(D(G(z)), 1), opt_g)"
ONLY_D = "del G; opt_d = adam(D)"
RANGES = "real = DATA\nloss = bce(D(real), 1)  # <-\nupdate(loss + bce(D(G(z).detach()), 0), opt_d)" + G_STEP
PENALTY = """
    with CONTEXT:
        score = D(real.requires_grad_())
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)  # <-
    update(score.square().mean() + slope.square().mean(), opt_d)
"""
SEQUENCE = """
class Critic(nn.ModuleList):
    def forward(self, x):
        x = x.view(8, 3, 2).repeat(1, 1, 4)
        return self[1]({}[0][:, -1])
D = Critic([{}, nn.Linear(8, 1)]); del G; opt_d = adam(D)
"""
FORGOTTEN = (
    D_STEP + "fake = G(z)\nloss = F.l1_loss(fake, real)\nfooled = bce(D(fake), 1)  # <-\nupdate(TOTAL, opt_g)"
)

# The kind, whether it is sure, the set-up, the loop, and a piece of it with its faulty and its correct form.
TWINS = {
    "a sigmoid before logits": (
        ("double-activation", True),
        f"D.append(LAST); {ONLY_D}",
        "update(nn.BCEWithLogitsLoss()(D(real).view(-1), torch.ones(8)), opt_d)  # <-",
        ("LAST", "nn.Sigmoid()", "nn.Identity()"),
    ),
    "a sigmoid before softplus": (
        ("double-activation", True),
        ONLY_D,
        "update(F.softplus(-D(real)LAST).mean(), opt_d)  # <-",
        ("LAST", ".sigmoid()", ""),
    ),
    "a softmax before cross entropy": (
        ("double-activation", True),
        f"D = mlp(6, 4); {ONLY_D}",
        "update(F.cross_entropy(D(real).LAST(1), z.argmax(1)), opt_d)  # <-",
        ("LAST", "softmax", "log_softmax"),
    ),
    "a column against a row": (
        ("broadcast", True),
        ONLY_D,
        "update(F.mse_loss(D(real), z[:, AT]), opt_d)  # <-",
        ("AT", "0", ":1"),
    ),
    "a target that was broadcast": (
        ("broadcast", True),
        ONLY_D,
        "update(F.smooth_l1_loss(D(real), z[:, :1] + z[:, AT]), opt_d)  # <-",
        ("AT", "1", "1:2"),
    ),
    "the same written out": (
        ("broadcast", True),
        ONLY_D,
        "update(((SCORE - z[:, 0]) ** 2).mean(), opt_d)  # <-",
        ("SCORE", "D(real)", "D(real).view(-1)"),
    ),
    "a product that may be meant": (
        ("broadcast", False),
        ONLY_D,
        "update((PRODUCT).mean(), opt_d)  # <-",
        ("PRODUCT", "D(real) * z[:, 0]", "z[:, 0].clone()[:, None] * D(real)[:, 0]"),
    ),
    "a column against one label": (
        ("broadcast", False),
        ONLY_D,
        "update(F.mse_loss(D(real), torch.ones(SHAPE)), opt_d)  # <-",
        ("SHAPE", "8", "8, 1"),
    ),
    "8-bit pixels against a tanh": (
        ("image-range", True),
        f"G.append(nn.Tanh()); {OPTIMIZERS}",
        RANGES,
        ("DATA", "torch.rand(8, 6) * 255", "torch.rand(8, 6) * 2 - 1"),
    ),
    "signed data against a sigmoid": (
        ("image-range", True),
        f"G.append(nn.Sigmoid()); {OPTIMIZERS}",
        RANGES,
        ("DATA", "torch.rand(8, 6) * 2 - 1", "torch.rand(8, 6)"),
    ),
    "unit data against a tanh": (
        ("image-range", False),
        f"G.append(nn.Tanh()); {OPTIMIZERS}",
        RANGES,
        ("DATA", "torch.rand(8, 6)", "real.tanh()"),
    ),
    "a forgotten term": (("dead-term", True), OPTIMIZERS, FORGOTTEN, ("TOTAL", "loss", "loss + fooled")),
    "a second loss, before the step or after it": (
        ("dead-term", True),
        ONLY_D,
        "if AFTER: update(bce(D(real), 1), opt_d)\nother = (D(-real) - 1).abs().mean()  # <-\n"
        "if not AFTER: update(bce(D(real), 1), opt_d)",
        ("AFTER", "False", "True"),
    ),
    "a second loss that is logged as a part of the first": (
        ("dead-term", True),
        ONLY_D,
        "other = bce(D(-real), 0)  # <-\nloss = bce(D(real), 1)\nupdate(TOTAL, opt_d)\n(loss + other).item()",
        ("TOTAL", "loss", "loss + other"),
    ),
    "a second loss that is logged alone": (
        ("dead-term", False),
        ONLY_D,
        "other = bce(D(-real), 0)  # <-\nloss = bce(D(real), 1)\nupdate(TOTAL, opt_d)\nother.item()",
        ("TOTAL", "loss", "loss + other"),
    ),
    "a second loss, or only its number": (
        ("dead-term", True),
        ONLY_D,
        "before = F.mse_loss(D(-real), z[:, :1])READ  # <-\nupdate(bce(D(real), 1), opt_d)",
        ("READ", "", ".item()"),
    ),
    "a loss on an output that has another": (
        ("dead-term", False),
        OPTIMIZERS,
        D_STEP + "fake = G(z)\nnear = WHAT  # <-\nupdate(bce(D(fake), 1), opt_g)",
        ("WHAT", "F.l1_loss(fake, real)", "fake.std()"),
    ),
    "a saturated, clamped sigmoid": (
        ("zero-gradient", True),
        f"D[2].bias.data.fill_(BIAS); {ONLY_D}",
        "opt_d.zero_grad()\n(1 - D(real).sigmoid().clamp(1e-6, 1 - 1e-6)).log().mean().backward()  # <-\nopt_d.step()",
        ("BIAS", "40", "0"),
    ),
    "rounded samples": (
        ("zero-gradient", True),
        OPTIMIZERS,
        "opt_g.zero_grad(), opt_d.zero_grad()\n(D(real).square() + TERM).mean().backward()  # <-\n"
        "opt_g.step(), opt_d.step()",
        ("TERM", "G(z).round().square()", "G(z).square()"),
    ),
    "a penalty through an RNN": (
        ("second-derivative", True),
        SEQUENCE.format("self[0](x)", "nn.GRU(8, 8, batch_first=True)"),
        PENALTY,
        ("CONTEXT", "torch.enable_grad()", "torch.backends.cudnn.flags(enabled=False)"),
    ),
    "a penalty through attention": (
        ("second-derivative", True),
        SEQUENCE.format(
            "self[0](x, x, x, need_weights=False)", "nn.MultiheadAttention(8, 1, 0.1, batch_first=True)"
        ),
        PENALTY,
        ("CONTEXT", "torch.enable_grad()", "nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)"),
    ),
    "a penalty through compiled code": (
        ("second-derivative", True),
        f"D = torch.compile(D, backend='BACKEND'); {ONLY_D}",
        PENALTY.replace("CONTEXT", "torch.enable_grad()"),
        ("BACKEND", "aot_eager", "eager"),
    ),
    "a penalty through a compiled function": (
        ("second-derivative", True),
        f"{ONLY_D}; net = D; D = torch.compile(lambda x: WRAP(net)(x), backend='aot_eager')",
        PENALTY.replace("CONTEXT", "torch.enable_grad()"),
        ("WRAP", "", "torch.compiler.disable"),
    ),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", TWINS)
def test_a_mistake_and_its_correct_twin(name, tmp_path):
    (kind, is_sure), setup, body, (piece, faulty, correct) = TWINS[name]
    source = script(body, setup)
    report = checked(tmp_path, source.replace(piece, faulty), steps=3)
    items = report.findings if is_sure else [note for note in report.notes if note.kind == kind]
    assert [(kind, line) for kind, _, line in found(items)] == [(kind, *marked_lines(source))], str(report)
    assert report.status == is_sure
    report = checked(tmp_path, source.replace(piece, correct), steps=3)
    assert (report.status, [note for note in report.notes if note.kind == kind]) == (0, []), str(report)


def test_a_mistake_in_a_number_for_the_log_is_none(tmp_path):
    body = "update(bce(D(real), 1), opt_d)\nbce(D(real).sigmoid(), 1).item()\n(D(real) - z[:, 0]).square().mean()"
    report = checked(tmp_path, script(body, ONLY_D), steps=4)
    assert (report.status, report.notes) == (0, [])
