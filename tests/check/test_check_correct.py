"""Correct loops raise no alarm."""

import pytest

from tests.check.loops import OPTIMIZERS, TWO_HEADS, checked, script

D_STEP = "update(d_loss(real, G(z).detach()), opt_d)\n"
G_STEP = "update(bce(D(G(z)), 1), opt_g)\n"
TUTORIAL = D_STEP + G_STEP
WITH_NORM = f"G, D = mlp(4, 6, nn.BatchNorm1d(16)), mlp(6, 1, nn.BatchNorm1d(16), nn.Dropout()); {OPTIMIZERS}"
GAN_STEP = "safetrain.gan_step(D=(d_loss(real, G(z)), opt_d), G=(lambda: bce(D(G(z)), 1), opt_g){})"
REVERSAL = f"""
    def reverse(x):
        return 2 * x.detach() - x
    {OPTIMIZERS}
"""
GUARDED = f"""
    {WITH_NORM}
    def fail(module, args):
        if len(args[0]) > {{}}:
            raise torch.OutOfMemoryError("CUDA out of memory")
    G.register_forward_pre_hook(fail)
    @safetrain.oom_guard(G, D, min_batch={{}})
    def train(z, real):
        {{}}
"""

CORRECT = {
    "tutorial": (TUTORIAL, WITH_NORM),
    "separate passes for real and fake": (
        "D.zero_grad()\nbce(D(real), 1).backward()\nbce(D(G(z).detach()), 0).backward()\nopt_d.step()\n"
        + G_STEP,
    ),
    "no detach, cleared before use": ("update(d_loss(real, G(z)), opt_d)\n" + G_STEP,),
    "no detach, fused G first": (
        "fake = G(z)\nopt_g.zero_grad()\nbce(D(fake), 1).backward(retain_graph=True)\nopt_g.step()\n"
        "update(d_loss(real, fake), opt_d)",
        "opt_g, opt_d = adam(G, fused=True), adam(D)",
    ),
    "cleared through .data": (
        """
        for loss, network, optimizer in (d_loss, D, opt_d), (lambda _, fake: bce(D(fake), 1), G, opt_g):
            for p in network.parameters():
                if p.grad is not None:
                    p.grad.data.zero_()
            loss(real, G(z)).backward()
            optimizer.step()
        """,
    ),
    "G starts after 20 undetached D steps": (f"update(d_loss(real, G(z)), opt_d)\nif step >= 20: {G_STEP}",),
    "separate steps for real, fake and replayed": (
        "for data, label in (real, 1), (G(z), 0), (G(z).detach(), 0):\n    update(bce(D(data), label), opt_d)\n"
        + G_STEP,
    ),
    "five D steps to one": (f"{D_STEP}if step % 5 == 4: {G_STEP}",),
    "accumulation": (
        """
        D.requires_grad_(True)
        d_loss(real, G(z).detach()).backward()
        D.requires_grad_(False)
        bce(D(G(z)), 1).backward()
        if step % 3 == 2:
            opt_d.step(), opt_g.step(), opt_d.zero_grad(), opt_g.zero_grad()
        """,
    ),
    "both steps last, with inputs=": (
        """
        score = D(G(z))
        opt_g.zero_grad(), opt_d.zero_grad()
        (bce(D(real), 1) + bce(score, 0)).backward(inputs=list(D.parameters()), retain_graph=True)
        bce(score, 1).backward(inputs=list(G.parameters()))
        opt_g.step(), opt_d.step()
        """,
    ),
    "one loss for two optimizers": ("update(F.mse_loss(D(G(z)), real[:, :1]), opt_g, opt_d)",),
    "a head with a loss of its own": (
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        F.mse_loss(D(G(z)), real[:, :1]).backward()
        F.mse_loss(D(real), z[:, :1]).backward()
        opt_g.step(), opt_d.step()
        """,
    ),
    "ranking in two passes": (
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        D(G(z)).mean().backward()
        (-D(G(-z)).mean()).backward()
        opt_g.step(), opt_d.step()
        """,
    ),
    "gradient reversal, accumulated": (
        """
        bce(D(real), 1).backward()
        bce(D(reverse(G(z))), 0).backward()
        if step % 2:
            opt_d.step(), opt_g.step(), opt_d.zero_grad(), opt_g.zero_grad()
        """,
        REVERSAL,
    ),
    "gradient reversal, with label smoothing and a penalty on the score": (
        "s = D(reverse(G(z)))\n"
        "update(bce(D(real), 1) + 0.8 * bce(s, 0) + 0.2 * bce(s, 1) + 1e-3 * s.square().mean(), opt_g, opt_d)",
        REVERSAL,
    ),
    "two terms that pull one score apart, and no rival": (
        "s = D(G(z))\nupdate(bce(s, 0) + bce(s, 1), opt_g, opt_d)",
    ),
    "a confusion loss for G": (D_STEP + "s = D(G(z))\nupdate(bce(s, 0) + bce(s, 1), opt_g)",),
    "a mean of the terms": (D_STEP + "update((bce(D(G(z)), 1) + F.l1_loss(G(z), real)).mean(), opt_g)",),
    "noisy labels, below scores that start high": (
        "update(F.binary_cross_entropy_with_logits(D(real), 0.7 + 0.2 * torch.rand(8, 1)) + bce(D(G(z)), 0), opt_d)\n"
        + G_STEP,
        f"D[2].bias.data.fill_(6); {OPTIMIZERS}",
    ),
    "minimax": (D_STEP + "update(-d_loss(real, G(z)), opt_g)",),
    "relativistic, frozen D": (
        D_STEP
        + "D.requires_grad_(False)\nupdate(D(real).mean() - D(G(z)).mean(), opt_g)\nD.requires_grad_(True)",
    ),
    "InfoGAN": (
        TUTORIAL + "update(F.mse_loss(Q(D[1](D[0](G(z)))), z), opt_info)",
        f"Q = nn.Linear(16, 4); opt_info = adam(G, D, Q); {OPTIMIZERS}",
    ),
    "InfoGAN, with one layer for the score and the code": (
        """
        update(bce(D(real)[:, 0], 1) + bce(D(G(z).detach())[:, 0], 0), opt_d)
        update(bce(D(G(z))[:, 0], 1), opt_g)
        update(F.mse_loss(D(G(z))[:, 1:], z), opt_g, opt_d)
        """,
        f"D = mlp(6, 5); {OPTIMIZERS}",
    ),
    "InfoGAN, with the code's loss in D's pass": (
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        (d_loss(real, G(z).detach()) + F.mse_loss(Q(D[:2](G(z))), z)).backward()
        opt_d.step()
        bce(D(G(z)), 1).backward(inputs=list(G.parameters()))
        opt_g.step()
        """,
        "Q = nn.Linear(16, 4); opt_g, opt_d = adam(G), adam(D, Q)",
    ),
    "unrolling": (
        D_STEP + "saved = copy.deepcopy(D.state_dict())\nfor _ in range(2):\n"
        f"    {D_STEP}{G_STEP}D.load_state_dict(saved)",
    ),
    "unrolling through the update": (
        D_STEP + "weights = dict(D.named_parameters())\n"
        "slopes = torch.autograd.grad(d_loss(real, G(z)), list(weights.values()), create_graph=True)\n"
        "ahead = {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes)}\n"
        "update(bce(torch.func.functional_call(D, ahead, G(z)), 1), opt_g)",
    ),
    "VAE-GAN": (
        """
        update(d_loss(real, G(z).detach()) + bce(D(G(E(real)).detach()), 0), opt_d)
        opt_e.zero_grad(), opt_g.zero_grad()
        code = E(real)
        (F.mse_loss(D[:2](G(code)), D[:2](real)) + F.mse_loss(G(code), real) + code.square().mean()).backward()
        opt_e.step()
        (bce(D(G(z)), 1) + bce(D(G(E(real).detach())), 1)).backward()
        opt_g.step()
        """,
        f"E = mlp(6, 4); opt_e = adam(E); {OPTIMIZERS}",
    ),
    "a text encoder that both players train": (
        """
        opt_e.zero_grad(), opt_d.zero_grad()
        (bce(D(real + E(z)), 1) + bce(D(G(z).detach() + E(z)), 0)).backward()
        opt_d.step(), opt_g.zero_grad()
        bce(D(G(z) + E(z)), 1).backward()
        opt_g.step(), opt_e.step()
        """,
        f"E = mlp(4, 6); opt_e = adam(E); {OPTIMIZERS}",
    ),
    "joint steps between the two players' own": (
        """
        update(F.cross_entropy(D(G(z)), real[:, :2].argmax(1)), opt_g, opt_d)
        update(-D(G(-z)).softmax(1).std(), opt_d)
        update(D(G(-z)).softmax(1).std(), opt_g)
        """,
        f"D = mlp(6, 2); {OPTIMIZERS}",
    ),
    "a head on live and on detached features": (
        "update(F.mse_loss(D(G(z)), real[:, :1]) + F.mse_loss(D(G(-z).detach()), real[:, 1:2]), opt_g, opt_d)",
    ),
    "twin critics in one module, stepped in turn": (
        """
        first, second = D(real)
        update(first.square().mean(), opt_d)
        update(second.square().mean(), opt_d)
        update(-torch.min(*D(G(z))).mean(), opt_g)
        """,
        f"""
        class Twins(nn.ModuleList):
            def forward(self, x):
                return [critic(x) for critic in self]
        D = Twins([D, mlp(6, 1)]); {OPTIMIZERS}
        """,
    ),
    "an actor with an entropy term and a baseline": (
        """
        update(F.mse_loss(D(real), z[:, :1]), opt_d)
        action = G(z)
        update((action[:, :1] - D(action) + D(action.detach().roll(1, 0))).mean(), opt_g)
        """,
    ),
    "one optimizer for both, with D frozen for G's term": (
        """
        loss = d_loss(real, G(z).detach())
        loss = loss + bce(D.requires_grad_(False)(G(z)), 1)
        D.requires_grad_(True)
        update(loss, opt)
        """,
        "opt = adam(G, D)",
    ),
    "an optimizer that is built again": (TUTORIAL, f"{OPTIMIZERS}; {OPTIMIZERS}"),
    "CycleGAN": (
        """
        fake, back = G(z), G_back(real)
        cycle = F.l1_loss(G_back(fake), z) + F.l1_loss(G(back), real)
        update(bce(D(fake), 1) + bce(D_back(back), 1) + 10 * cycle, opt_g, opt_back)
        update(d_loss(real, fake.detach()) + bce(D_back(z), 1) + bce(D_back(back.detach()), 0), opt_d)
        """,
        "G_back, D_back = mlp(6, 4), mlp(4, 1); opt_g, opt_back, opt_d = adam(G), adam(G_back), adam(D, D_back)",
    ),
    "WGAN-GP": (
        """
        fake = G(z).detach()
        mixed = real.lerp(fake, torch.rand(8, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(D(mixed).sum(), mixed, create_graph=True)
        update(D(fake).mean() - D(real).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean(), opt_d)
        update(-D(G(z)).mean(), opt_g)
        """,
    ),
    "lazy R1": (
        TUTORIAL + "if step % 4 == 0:\n"
        "    score = D(real.requires_grad_())\n"
        "    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)\n"
        "    update(slope.square().sum() + 0 * score[0], opt_d)",
    ),
    "adaptive weight": (
        D_STEP + "fake = G(z)\nnear, fooled = F.l1_loss(fake, real), bce(D(fake), 1)\n"
        "a, b = (torch.autograd.grad(x, G[2].weight, retain_graph=True)[0].norm() for x in (near, fooled))\n"
        "update(near + a / (b + 1e-4) * fooled, opt_g)",
    ),
    "frozen perceptual network": (
        D_STEP + "update(bce(D(G(z)), 1) + F.l1_loss(vgg(G(z)), vgg(real)), opt_g)",
        f"vgg = mlp(6, 5, nn.BatchNorm1d(16)).eval().requires_grad_(False); {OPTIMIZERS}",
    ),
    "perceptual network only in eval mode": (
        D_STEP + "update(bce(D(G(z)), 1) + F.l1_loss(vgg(G(z)), vgg(real)), opt_g)",
        f"vgg = mlp(6, 5, nn.BatchNorm1d(16)).eval(); {OPTIMIZERS}",
    ),
    "loaded backbone that the optimizer leaves out": (
        TUTORIAL,
        "D[0].load_state_dict(nn.Linear(6, 16).state_dict()); opt_g, opt_d = adam(G), adam(D[2])",
    ),
    "a frozen norm layer with no weights": (
        TUTORIAL,
        f"G = mlp(4, 6, nn.BatchNorm1d(16, affine=False).eval()); {OPTIMIZERS}",
    ),
    "D in eval mode for G's update": (D_STEP + "D.eval()\n" + G_STEP + "D.train()", WITH_NORM),
    "EMA copy and validation": (
        TUTORIAL + "with torch.no_grad():\n"
        "    for average, p in zip(ema.parameters(), G.parameters()): average.lerp_(p, 0.1)\n"
        "    samples.append(ema(z))",
        f"{WITH_NORM}; ema = copy.deepcopy(G).eval(); samples = []",
    ),
    "a branch that only some steps use": (
        D_STEP + "update(bce(D(G(often(z) if step % 3 else z)), 1), opt_g)",
        "parts = nn.ModuleList([often := mlp(4, 4), mlp(4, 4)]); opt_g, opt_d = adam(G, parts), adam(D)",
    ),
    "adversarial weight that starts at zero": (
        "weight = float(step >= 9)\nupdate(weight * d_loss(real, G(z).detach()), opt_d)\n"
        "update(F.l1_loss(G(z), real) + weight * bce(D(G(z)), 1), opt_g)",
    ),
    "a divergence from the network's own detached output": (
        D_STEP + "p = G(z).detach().softmax(1)\n"
        "update((p * p.log()).sum() - (p * G(z + 0.1).log_softmax(1)).sum() + bce(D(G(z)), 1), opt_g)",
    ),
    "the same, sample by sample": (
        D_STEP + "with torch.no_grad(): p = G(z).softmax(1)\n"
        "update((p * (p.log() - G(z + 0.1).log_softmax(1))).sum() + bce(D(G(z)), 1), opt_g)",
    ),
    "a surrogate loss that shows another number": (
        D_STEP + "loss = bce(D(G(z)), 1)\nupdate(loss + (F.l1_loss(G(z), real) - loss).detach(), opt_g)",
    ),
    "a running baseline": (
        D_STEP + "score = D(G(z)).mean()\nupdate(baseline - score, opt_g)\n"
        "baseline = 0.9 * baseline + 0.1 * score.detach()",
        f"baseline = 0; {OPTIMIZERS}",
    ),
    "a straight-through estimator, and a weight from detached losses": (
        D_STEP + "x = G(z)\nloss = bce(D(x + (x.round() - x).detach()), 1)\n"
        "update(loss / loss.detach() + F.mse_loss(x, x.round().detach()), opt_g)",
    ),
    "a backward pass in two stages": (
        D_STEP + "fake = G(z)\nleaf = fake.detach().requires_grad_()\nopt_g.zero_grad()\n"
        "F.l1_loss(leaf, real).backward()\nfake.backward(leaf.grad)\nopt_g.step()",
    ),
    "a student that borrows its teacher's discriminator": (
        TUTORIAL + "update(bce(D(S(z)), 1), opt_s)",
        f"S = mlp(4, 6); opt_s = adam(S); {OPTIMIZERS}",
    ),
    "a second result that is only logged": (
        "fake, blend = G(z)\nerror = F.mse_loss(blend, real)\nupdate(F.l1_loss(fake, real), opt_g)\nerror.item()",
        """
        class Blending(nn.Sequential):
            def forward(self, x):
                fake = super().forward(x)
                return fake, fake * 0.5 + 0.1
        G = Blending(*G); del D; opt_g = adam(G)
        """,
    ),
    "a second head's loss, logged again after its backward pass": (
        "score, code = D(real)\nopt_d.zero_grad()\n(bce(score, 1) + F.l1_loss(code, z)).backward()\n"
        "error = F.mse_loss(code, z)\nopt_d.step()\nerror.item()",
        f"{TWO_HEADS}del G; opt_d = adam(D)",
    ),
    "a validation in every step": (
        "held_out = F.mse_loss(G(-z), real)\n" + TUTORIAL + "print(f'{held_out:.2f}')",
    ),
    "ignore_index, negative indices and 0-dim tensors": (
        TUTORIAL + "F.cross_entropy(real, torch.tensor([0, 255] * 4), ignore_index=255)\n"
        "real[torch.tensor([-1, -8])]\nreal.to('meta') * torch.tensor(2.0)",
    ),
    "a window of losses, and numbers": (
        D_STEP
        + "loss = bce(D(G(z)), 1)\nupdate(loss, opt_g)\nlast = [*last[-4:], loss]\nevery.append(loss.detach())",
        f"last, every = [], []; {OPTIMIZERS}",
    ),
    "master weights": (
        D_STEP + "G.zero_grad()\nbce(D(G(z)), 1).backward()\n"
        "for master, p in zip(masters, G.parameters()): master.grad = p.grad.clone()\n"
        "opt_g.step()\nfor master, p in zip(masters, G.parameters()): p.data.copy_(master)",
        "masters = [p.detach().clone() for p in G.parameters()]\nopt_g, opt_d = torch.optim.Adam(masters), adam(D)",
    ),
    "gradients flattened and put back": (
        "opt_d.zero_grad()\nd_loss(real, G(z)).backward()\nreassign(D), opt_d.step()\n" + G_STEP,
    ),
    "D's gradients put aside during G's faint pass": (
        """
        opt_g.zero_grad(), opt_d.zero_grad()
        d_loss(real, G(z).detach()).backward()
        saved = [p.grad.clone() for p in D.parameters()]
        (1e-4 * bce(D(G(z)), 1)).backward()
        for p, gradient in zip(D.parameters(), saved): p.grad = gradient
        opt_d.step(), opt_g.step()
        """,
    ),
    "never cleared, but overwritten": (
        "for p in D.parameters(): (p.grad,) = torch.autograd.grad(d_loss(real, G(z)), p)\nopt_d.step()\n"
        + G_STEP,
    ),
    "a sharpness-aware probe": ("d_loss(real, G(z).detach()).backward()\n" + TUTORIAL,),
    "a closure": (
        D_STEP + "opt_g.step(lambda: (opt_g.zero_grad(), (loss := bce(D(G(z)), 1)).backward(), loss)[2])",
        "opt_g, opt_d = torch.optim.LBFGS(G.parameters(), 0.01, max_iter=3), adam(D)",
    ),
    "an optimizer that calls its parent's step": (
        TUTORIAL,
        """
        class Logged(torch.optim.Adam):
            def step(self):
                return super().step()
        opt_d, opt_g = adam(D), Logged(G.parameters())
        """,
    ),
    "GradScaler with overflows": (
        """
        for loss, optimizer in (lambda: d_loss(real, G(z)), opt_d), (lambda: bce(D(G(z)), 1), opt_g):
            optimizer.zero_grad()
            scaler.scale(loss() * 1e4).backward()
            scaler.step(optimizer)
        scaler.update()
        """,
        "scaler = torch.amp.GradScaler('cpu', 2.0**127); opt_g, opt_d = adam(G, fused=True), adam(D)",
    ),
    "checkpoints of both kinds": (
        D_STEP + "fake = checkpoint(G, z.requires_grad_(), use_reentrant=True)\n"
        "update(bce(checkpoint(D, fake, use_reentrant=False), 1) + F.l1_loss(fake, real), opt_g)",
        f"from torch.utils.checkpoint import checkpoint; {WITH_NORM}",
    ),
    "sparse gradients": (
        D_STEP + "update(bce(D(G(table(torch.arange(8)))), 1), opt_g, opt_table)",
        f"table = nn.Embedding(9, 4, sparse=True); {OPTIMIZERS}\n"
        "opt_table = torch.optim.SparseAdam(table.parameters())",
    ),
    "compiled and parallel": (TUTORIAL, f"G, D = torch.compile(G), nn.DataParallel(D); {OPTIMIZERS}"),
    "TorchScript, lazy layers and a loss network": (
        D_STEP + "update(bce(D(G(z)), 1) + nn.MSELoss()(G(z), real), opt_g)",
        f"G, D = torch.jit.script(G), nn.Sequential(nn.LazyLinear(5), nn.LazyLinear(1)); {OPTIMIZERS}",
    ),
    "autocast and spectral norm of both kinds": (
        "with torch.autocast('cpu'): loss = d_loss(real, G(z).detach())\nupdate(loss, opt_d)\n" + G_STEP,
        f"nn.utils.spectral_norm(D[0]); nn.utils.parametrizations.spectral_norm(D[2]); {OPTIMIZERS}",
    ),
    "torch.func": (
        "slopes = torch.vmap(torch.func.grad(lambda x: D(x).sum()))(real)\n"
        "update(d_loss(real, G(z).detach()) + slopes.square().mean(), opt_d)\n" + G_STEP,
    ),
    "an attack on the input": (
        "(slope,) = torch.autograd.grad(bce(D(real.requires_grad_()), 1), real)\n"
        "update(d_loss(real + 0.1 * slope.sign(), G(z).detach()), opt_d)\n" + G_STEP,
    ),
    "steps inside the backward pass": (
        "d_loss(real, G(z).detach()).backward()",
        """
        for p in D.parameters():
            p.register_post_accumulate_grad_hook(lambda p, o=torch.optim.Adam([p]): (o.step(), o.zero_grad())[1])
        """,
    ),
    "gan_step": (GAN_STEP.format(""), WITH_NORM),
    "a fused step by hand, then gan_step": (
        D_STEP + "safetrain.gan_step(G=(bce(D(G(z)), 1), opt_g))",
        "opt_g, opt_d = adam(G), adam(D, fused=True)",
    ),
    "gan_step, with G stepped before D's undetached loss": (
        "fake = G(z)\nupdate(bce(D(fake), 1), opt_g), opt_d.zero_grad()\n"
        "safetrain.gan_step(D=(d_loss(real, fake), opt_d))",
    ),
    "gan_step, with warnings off": (
        GAN_STEP.format(""),
        f"import warnings; warnings.filterwarnings('ignore'); {OPTIMIZERS}",
    ),
    "gan_step, accumulating": (GAN_STEP.format(", accumulate=2, clip_norm=1.0"),),
    "oom_guard, with room": ("train(z, real)", GUARDED.format(8, None, GAN_STEP.format(""))),
    "oom_guard, splitting": ("train(z, real)", GUARDED.format(4, 2, GAN_STEP.format(""))),
    "oom_guard around plain steps": (
        "train(z, real)",
        GUARDED.format(4, 2, f"{D_STEP.strip()}; {G_STEP.strip()}"),
    ),
    "mode_guard's frozen part and cured RNN": (
        "with safetrain.mode_guard(G, rnn, frozen=[G[1]]):\n"
        f"    {D_STEP}    update(bce(D(G(rnn(z)[0])), 1), opt_g)",
        f"rnn = nn.GRU(4, 4).eval().requires_grad_(False); rnn.weight_ih_l0.requires_grad_(); {WITH_NORM}",
    ),
}


@pytest.mark.filterwarnings("always::safetrain.SplitWarning")
@pytest.mark.parametrize("name", CORRECT)
def test_no_alarm(name, tmp_path):
    steps = 8 if "window" in name else 5  # A window of five losses stops growing only after that.
    report = checked(tmp_path, script(*CORRECT[name]), steps=steps)
    assert report.status == 0, str(report)
    assert max(report.steps.values()) >= steps
