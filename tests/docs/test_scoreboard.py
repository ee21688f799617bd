"""The scoreboard's page says what its script finds. The whole script runs with `python -m benchmarks.scoreboard`."""

import re

import pytest
import torch

from benchmarks.scoreboard import gradients, judge, page
from benchmarks.scoreboard.game import Game
from benchmarks.scoreboard.judge import Outcome


# Rows with two processes are slow to start, and tests/ranks covers their faults.
@pytest.mark.parametrize("row", [row for row in page.ROWS if row.ranks == 1], ids=lambda row: row.__name__)
def test_a_row_is_as_published(row):
    for column in judge.TORCH, judge.SAFETRAIN:
        if judge.applies(row, column):
            judge.control(row, column)
            outcome, message = judge.judge(row, column)
            assert outcome == page.read()[row, column], (column, message)


def test_the_page_is_the_scripts():
    def without_versions(text):
        return re.sub(r"with torch .*?\. Rows", "", text)

    outcomes = page.read()
    assert set(outcomes) == {
        (r, column) for r in page.ROWS for column in judge.COLUMNS if judge.applies(r, column)
    }
    for path, text in page.render(outcomes).items():
        assert without_versions(text) == without_versions(path.read_text(encoding="utf-8"))


def test_the_judge_notices_a_slightly_wrong_update():
    class Nudged(Game):
        cause = "nudged"

        def g_loss(self, batch, fake):
            return super().g_loss(batch, fake) * (1.01 if self.faulty else 1)

    assert judge.judge(Nudged, judge.TORCH)[0] == Outcome.MISSED


def test_an_error_counts_as_a_report_only_if_it_names_the_mistake():
    class Named(gradients.StepsBetween):
        cause = "inplace operation"

    assert judge.judge(gradients.StepsBetween, judge.TORCH)[0] == Outcome.CRASHED
    assert judge.judge(Named, judge.TORCH)[0] == Outcome.REPORTED


def test_a_control_fails_if_the_twin_is_wrong():
    class Unsteady(Game):
        cause = "unsteady"

        def between(self, batch):
            torch.nn.init.zeros_(self.G[0].bias)

    with pytest.raises(AssertionError, match="correct twin"):
        judge.control(Unsteady, judge.TORCH)
