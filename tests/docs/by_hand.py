"""The loops that docs/recipes.md converts, as people write them without safetrain."""

import random

import torch
from torch.nn import functional as F


def bce(score, label):
    return F.binary_cross_entropy_with_logits(score, torch.full_like(score, label))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def dcgan(G, D, opt_g, opt_d, loader):
    for real in loader:
        opt_d.zero_grad()
        bce(D(real), 1).backward()
        fake = G(torch.randn(len(real), 100))
        bce(D(fake.detach()), 0).backward()
        opt_d.step()
        update(opt_g, bce(D(fake), 1))


def pix2pix(G, D, opt_g, opt_d, loader):
    for x, real in loader:
        fake = G(x)
        D.requires_grad_(True)
        on_fake, on_real = D(torch.cat([x, fake], 1).detach()), D(torch.cat([x, real], 1))
        update(opt_d, 0.5 * (bce(on_fake, 0) + bce(on_real, 1)))
        D.requires_grad_(False)
        update(opt_g, bce(D(torch.cat([x, fake], 1)), 1) + 100 * (fake - real).abs().mean())


def pool(size):
    kept, dice = [], random.Random(random.random())

    def query(fakes):
        chosen = fakes.detach().clone()
        for index, image in enumerate(fakes.detach()):
            if len(kept) < size:
                kept.append(image)
            elif dice.random() < 0.5:
                slot = dice.randrange(size)
                chosen[index] = kept[slot]
                kept[slot] = image
        return chosen

    return query


def cyclegan(to_a, to_b, D_a, D_b, opt_g, opt_d, loader, pool_size):
    pool_a, pool_b = pool(pool_size), pool(pool_size)

    def mse(score, label):
        return F.mse_loss(score, torch.full_like(score, label))

    for a, b in loader:
        fake_a, fake_b = to_a(b), to_b(a)
        loss = 0
        for back, D, real, fake, other in (to_a, D_a, a, fake_a, fake_b), (to_b, D_b, b, fake_b, fake_a):
            D.requires_grad_(False)
            loss += mse(D(fake), 1) + 10 * F.l1_loss(back(other), real) + 5 * F.l1_loss(back(real), real)
        update(opt_g, loss)
        opt_d.zero_grad()
        for D, real, fake in (D_a, a, pool_a(fake_a)), (D_b, b, pool_b(fake_b)):
            D.requires_grad_(True)
            (0.5 * (mse(D(real), 1) + mse(D(fake), 0))).backward()
        opt_d.step()


def wgan_gp(G, D, opt_g, opt_d, loader, critic_steps):
    for index, real in enumerate(loader):
        mix, z = torch.rand(len(real), 1, 1, 1), torch.randn(len(real), 100)
        fake = G(z).detach()
        between = (mix * fake + (1 - mix) * real).requires_grad_()
        score = D(between)
        (slope,) = torch.autograd.grad(score, between, torch.ones_like(score), create_graph=True)
        penalty = ((slope.square().sum((1, 2, 3)).sqrt() - 1) ** 2).mean()
        update(opt_d, D(fake).mean() - D(real).mean() + 10 * penalty)
        if index % critic_steps == critic_steps - 1:
            update(opt_g, -D(G(z)).mean())


def stylegan2(G, D, G_ema, opt_g, opt_d, loader, r1_every, path_every):
    mean_length = 0
    for index, real in enumerate(loader):
        z_d, z_g = torch.randn(len(real), 100), torch.randn(len(real), 100)
        update(opt_d, bce(D(G(z_d).detach()), 0) + bce(D(real), 1))
        update(opt_g, bce(D(G(z_g)), 1))
        if index % r1_every == 0:
            real = real.clone().requires_grad_()
            (slope,) = torch.autograd.grad(D(real).sum(), real, create_graph=True)
            update(opt_d, 5 * r1_every * slope.square().sum() / len(real))
        if index % path_every == 0:
            w = G.mapping(torch.randn(len(real) // 2, 100))
            images = G.synthesis(w)
            (slope,) = torch.autograd.grad(
                images, w, torch.randn_like(images) / images.shape[-1], create_graph=True
            )
            lengths = slope.square().sum(2).mean(1).sqrt()
            mean_length = 0.99 * mean_length + 0.01 * lengths.mean().item()
            update(opt_g, 2 * path_every * (lengths - mean_length).square().mean())
        for average, weight in zip(G_ema.parameters(), G.parameters(), strict=True):
            average.data = 0.999 * average.data + 0.001 * weight.data


def with_ema(G, D, G_ema, opt_g, opt_d, loader):
    for real in loader:
        fake = G(torch.randn(len(real), 100))
        update(opt_d, bce(D(real), 1) + bce(D(fake.detach()), 0))
        update(opt_g, bce(D(fake), 1))
        opt_g.param_groups[0]["lr"] *= 0.9
        for average, weight in zip(G_ema.parameters(), G.parameters(), strict=True):
            average.data = 0.999 * average.data + 0.001 * weight.data
