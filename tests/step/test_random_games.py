"""Random games of two to five players, against torch.autograd.grad."""

import copy
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from safetrain import gan_step
from tests.step.tools import assert_weights, data, mlp, weights

# Random graphs are often odd on purpose.
pytestmark = pytest.mark.filterwarnings(
    "ignore::safetrain.DeadTermWarning", "ignore::safetrain.ChainedGeneratorWarning"
)

OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    lambda p: torch.optim.Adam(p, 0.01, eps=1e-3),
    lambda p: torch.optim.Adam(p, 0.01, eps=1e-3, fused=True),
    lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-3),
]


def forward(networks, x, seed, checkpointed):
    """A random graph. Returns each value with the players that its gradient reaches."""
    rng = random.Random(seed)
    values = [(x.clone().requires_grad_(), frozenset())]
    for player in [*range(len(networks)), *rng.choices(range(len(networks)), k=rng.randint(0, 4))]:
        total, reach = values[0][0], {player}
        for value, players in rng.sample(values, min(len(values), rng.randint(1, 2))):
            detach = rng.random() < 0.25
            total = total + (value.detach() if detach else value)
            reach |= set() if detach else players
        style = rng.choice([None, None, None, True, False])
        plain = style is None or not checkpointed
        output = (
            networks[player](total) if plain else checkpoint(networks[player], total, use_reentrant=style)
        )
        values.append((output, frozenset(reach)))
    return values[1:]


def loss_for(players, values, seed):
    rng = random.Random(seed)
    terms = [rng.choice([value for value, reach in values if player in reach]) for player in players]
    terms += [value for value, _ in rng.sample(values, rng.randint(0, 2))]
    return sum(rng.uniform(-1, 1) * term.sin().mean() for term in terms)


def oracle(phase, networks, optimizers, limit):
    totals = {}
    for loss, players in phase:
        for player in players:
            found = torch.autograd.grad(loss, [*networks[player].parameters()], retain_graph=True)
            totals[player] = [a + b for a, b in zip(totals.get(player, [0] * len(found)), found, strict=True)]
    factors = dict.fromkeys(totals, 1.0)
    for _, players in phase if limit else ():
        norm = torch.cat([g.flatten() for player in players for g in totals[player]]).norm()
        factors.update({player: min(factors[player], limit / (norm.item() + 1e-6)) for player in players})
    for player, found in totals.items():
        for parameter, value in zip(networks[player].parameters(), found, strict=True):
            parameter.grad = (value * factors[player]).contiguous()
        optimizers[player].step()


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(40, 80))]
)
def test_weights_match_the_oracle(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ours = [mlp() for _ in range(rng.randint(2, 5))]
    theirs = copy.deepcopy(ours)
    kinds = rng.choices(OPTIMIZERS, k=len(ours))
    our_opts, their_opts = (
        [k(n.parameters()) for k, n in zip(kinds, side, strict=True)] for side in (ours, theirs)
    )

    for _ in range(3):
        x, shared, limit = data(), rng.random(), rng.choice([None, None, 0.05])
        groups = [
            (rng.sample(range(len(ours)), rng.choice([1, 1, 2])), rng.random())
            for _ in range(rng.randint(1, 5))
        ]
        split = rng.randint(0, len(groups))

        values = forward(theirs, x, shared, False)
        oracle([(loss_for(p, values, s), p) for p, s in groups[:split]], theirs, their_opts, limit)
        for players, own in groups[split:]:
            oracle(
                [(loss_for(players, forward(theirs, x, own, False), own), players)], theirs, their_opts, limit
            )

        values = forward(ours, x, shared, True)
        losses = [loss_for(p, values, s) for p, s in groups[:split]]
        losses += [lambda p=p, s=s, x=x: loss_for(p, forward(ours, x, s, True), s) for p, s in groups[split:]]
        updates = {f"u{i}": (losses[i], [our_opts[j] for j in p]) for i, (p, _) in enumerate(groups)}
        report = gan_step(updates, clip_norm=limit)

        assert report.stepped == tuple(updates)
        assert_weights(weights(*theirs), *ours, rtol=1e-8, atol=1e-10)
        assert all(p.grad is None for network in ours for p in network.parameters())
