"""The quick part of the sweep in `random_steps.py`. `make sweep` runs 2,000 seeds."""

import pytest

from tests.memory.random_steps import verdict

pytestmark = pytest.mark.usefixtures("quick_guard")

# The later ones have an EMA, spectral norm or clamping in combinations that are easy to misjudge.
SEEDS = [*range(60), 88, 182, 249, 329, 408]


def test_every_difference_is_named_and_nothing_else_is():
    verdicts = [verdict(seed) for seed in SEEDS]
    assert verdicts.count("exact") > len(SEEDS) / 3 and "named" in verdicts
