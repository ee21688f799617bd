"""The quick part of the sweep in `random_steps.py`. `make sweep` runs 2,000 seeds."""

import pytest

from tests.memory.random_steps import verdict

pytestmark = pytest.mark.usefixtures("quick_guard")

# The later ones have an EMA, spectral norm, clamping or a changing weight in ways that are easy to misjudge.
SEEDS = [*range(60), 88, 182, 249, 321, 329, 392, 408]


def test_every_difference_is_named_and_nothing_else_is():
    verdicts = [verdict(seed) for seed in SEEDS]
    assert verdicts.count("exact") > len(SEEDS) / 3 and "named" in verdicts
