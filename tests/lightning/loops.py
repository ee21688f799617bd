"""The same training under Fabric and under Accelerate."""

import safetrain
from tests.lightning.support import SPLIT, d_loss, g_loss, networks, sgd, weights


def train(G, D, opt_g, opt_d, data, *, guarded=False, after=None, **options):
    def step(z, real):
        fake = G(z)
        return safetrain.gan_step(
            D=(d_loss(D, real, fake), opt_d), G=(lambda: g_loss(D, fake), opt_g), **options
        )

    if guarded:
        step = safetrain.oom_guard(G, D, **SPLIT)(step)
    for batch in data:
        step(*batch)
        if after:
            after()
    return weights(G, D)


def with_fabric(fabric, data, tight=None, **options):
    G, D = networks(tight)
    (G, opt_g), (D, opt_d) = fabric.setup(G, sgd(G)), fabric.setup(D, sgd(D))
    return train(G, D, opt_g, opt_d, data, guarded=tight is not None, **options)


def with_accelerate(accelerator, data, tight=None, **options):
    G, D = networks(tight)
    return train(*accelerator.prepare(G, D, sgd(G), sgd(D)), data, guarded=tight is not None, **options)
