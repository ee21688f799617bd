"""`with safetrain.check():` around a loop whose networks and optimizers were built before it."""

import doctest
import gc
import weakref

import pytest
import torch
from torch.nn.modules.module import _global_forward_hooks

import safetrain
from tests.check.loops import OPTIMIZERS, SETUP, found

LOOP = """\
with safetrain.check(steps=4, wait=WAIT) as report:
    for step in range(10**9):
        z, real = torch.randn(8, 4), torch.randn(8, 6)
        CLEAR
        d_loss(real, G(z).detach()).backward()
        opt_d.step(), opt_d.zero_grad()
        if step >= START:
            opt_g.zero_grad()
            bce(D(G(z)), 1).backward()
            opt_g.step()
went_on = True
"""


def run_cells(*cells):
    names = {"__name__": "__main__", "WAIT": 60, "START": 0}
    for number, cell in enumerate([SETUP + OPTIMIZERS, *cells]):
        exec(compile(cell, f"<cell {number}>", "exec"), names)
    return names


def test_it_stops_the_loop_and_shows_its_findings(capsys):
    names = run_cells(LOOP.replace("CLEAR", "pass"))
    report = names["report"]
    assert (report.status, report.steps, names["went_on"]) == (1, {"opt_g": 4, "opt_d": 4}, True)
    assert found(report.findings) == [("rival-gradient", "D", 9)]
    assert "<cell 1>:9: rival-gradient (D)" in capsys.readouterr().out


def test_other_cells_networks_and_an_earlier_run_do_not_count():
    loop = LOOP.replace("CLEAR", "opt_d.zero_grad()")
    names = run_cells("other = mlp(3, 3); opt_other = adam(other); spare = mlp(2, 2)", loop, loop)
    assert (names["report"].status, names["report"].notes, names["step"]) == (0, [], 3)


def test_an_optimizer_from_an_earlier_cell_is_awaited(capsys):
    report = run_cells("WAIT, START = 0, 99", LOOP.replace("CLEAR", "opt_d.zero_grad()"))["report"]
    assert (report.status, [(note.kind, note.network) for note in report.notes]) == (
        2,
        [("idle-optimizer", "G")],
    )
    assert "`wait=`" in capsys.readouterr().out


def test_a_loop_in_another_cell_s_function():
    train = """
def train():
    for step in range(99):
        update(bce(D(torch.randn(8, 6)), 1), opt_d)
        if step >= 9:
            update(bce(D(G(torch.randn(8, 4))), 1), opt_g)
"""
    report = run_cells(train, "with safetrain.check(3) as report: train()")["report"]
    assert (report.status, report.steps["opt_g"]) == (0, 3)


def test_an_error_is_raised_after_the_report_and_nothing_stays_behind(capsys):
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(2)).exp().sum()
    with pytest.raises(RuntimeError, match="second time"), safetrain.check() as report:
        loss.backward()
        loss.backward()
    assert (report.status, report.crash.explanation.id) == (1, "freed-graph")
    assert "The block raised RuntimeError" in capsys.readouterr().out
    assert not _global_forward_hooks
    assert not torch.overrides._get_current_function_mode_stack()


def test_the_report_keeps_no_network_alive():
    names = run_cells(LOOP.replace("CLEAR", "pass"))
    weight = weakref.ref(names["D"][0].weight)
    del names["D"], names["opt_d"]
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    "options", [{"steps": 0}, {"steps": "20"}, {"steps": print}, {"wait": -1}, {"wait": None}]
)
def test_bad_arguments(options):
    with pytest.raises(safetrain.UsageError, match=f"{next(iter(options))}="):
        safetrain.check(**options)


def test_the_docstring_s_example():
    (example,) = doctest.DocTestFinder(recurse=False).find(
        safetrain.check, globs={"safetrain": safetrain, "torch": torch}
    )
    assert doctest.DocTestRunner().run(example) == (0, 4)


def test_two_at_once_are_refused():
    with pytest.raises(safetrain.UsageError, match="already running"), safetrain.check(), safetrain.check():
        pass
