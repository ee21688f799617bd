"""In any order of a GAN's six statements, `check` objects exactly when an update is wrong."""

import itertools
import random

import pytest

from tests.check.loops import OPTIMIZERS, checked, script

STATEMENTS = {
    "D": "loss = d_loss(real, G(z){detach}); expect(D, loss); loss.backward()",
    "G": "loss = bce(D(G(z)), 1); expect(G, loss); loss.backward()",
    "clear D": "opt_d.zero_grad(set_to_none={none})",
    "clear G": "opt_g.zero_grad(set_to_none={none})",
    "step D": "compare(D); opt_d.step()",
    "step G": "compare(G); opt_g.step()",
}
UNWATCHED = f"{OPTIMIZERS}\nexpect = compare = lambda *_: None"
ORACLE = f"""
{OPTIMIZERS}
meant, wrong = {{}}, set()

def expect(network, loss):
    meant[network] = torch.autograd.grad(loss, network[0].weight, retain_graph=True)[0]

def compare(network):
    found = network[0].weight.grad
    if step > 0 and (found is None or not torch.allclose(found, meant[network], atol=1e-7)):
        wrong.add("G" if network is G else "D")
"""
LOOPS = list(itertools.product(itertools.permutations(STATEMENTS), [".detach()", ""], [True, False]))
SAMPLE = random.Random(0).sample(LOOPS, 400)


@pytest.mark.parametrize(
    ("order", "detach", "none"),
    SAMPLE[:20] + [pytest.param(*loop, marks=pytest.mark.sweep) for loop in SAMPLE[20:]],
)
def test_against_autograd_grad(order, detach, none, tmp_path):
    body = "\n".join(STATEMENTS[name].format(detach=detach, none=none) for name in order)
    oracle = {}
    exec(script(f"{body}\nif step == 3: break", ORACLE), oracle)
    report = checked(tmp_path, script(body, UNWATCHED), steps=6)
    # One finding may stand for both networks, but none blames a network whose update is right.
    blamed = {finding.network for finding in report.findings}
    assert blamed <= oracle["wrong"], f"{body}\n{report}"
    assert bool(blamed) == bool(oracle["wrong"]), f"{body}\n{report}"
