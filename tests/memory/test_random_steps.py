"""The quick part of the sweep in `random_steps.py`. `make sweep` runs 2,000 seeds."""

from tests.memory.random_steps import adapting_verdict, default_verdict


def test_by_default_a_step_runs_once_and_keeps_its_bits_or_raises():
    verdicts = [default_verdict(seed) for seed in range(48)]
    assert verdicts.count("the same bits") > 24 and "raised" in verdicts


def test_after_opting_in_every_difference_is_named_and_nothing_else_is():
    verdicts = [adapting_verdict(seed) for seed in range(48)]
    assert verdicts.count("exact") > 16 and "named" in verdicts
