""" "No faults" means that check saw the training. What it didn't see, or changed in order to see, is in the report."""

import textwrap

import pytest

from tests.check.loops import OPTIMIZERS, checked, found, marked_lines, script

D_STEP = "update(d_loss(real, G(z).detach()), opt_d)\n"
G_STEP = "update(bce(D(G(z)), 1), opt_g)\n"
ONLY_D = "del G; opt_d = adam(D)"


def kinds(items):
    return [(item.kind, item.network) for item in items]


def test_it_waits_for_an_optimizer_that_gets_no_gradient_meanwhile(tmp_path):
    body = D_STEP + "if step % 13 == 12:\n    bce(D(G(z)), 1).backward()\n    opt_g.step()"
    assert kinds(checked(tmp_path, script(body), steps=2).findings) == [("reused-gradient", "G")]


@pytest.mark.parametrize(
    ("setup", "later", "note"),
    [
        (OPTIMIZERS, G_STEP, ("idle-optimizer", "G")),
        ("opt_d = adam(D)", f"opt_g = adam(G) if step == 6 else opt_g; {G_STEP}", ("untrained-network", "G")),
        (
            "E = mlp(6, 6); G.requires_grad_(False); opt_d = adam(D, E)",
            "update(F.l1_loss(E(real), real), opt_d)",
            ("untrained-network", "E"),
        ),
    ],
    ids=["an optimizer", "a network whose optimizer is built later", "a network in an optimizer"],
)
def test_what_starts_later_is_awaited_or_named(setup, later, note, tmp_path):
    source = script(f"{D_STEP}if step >= 6: {later}", setup)
    report = checked(tmp_path, source, steps=3, wait=0)
    assert (report.status, kinds(report.notes)) == (2, [note])
    assert "no faults" not in str(report)
    assert "--wait" in str(report)
    report = checked(tmp_path, source, steps=3)
    assert (report.status, report.notes) == (0, [])
    assert "stopped" in report.ending


def test_a_step_that_is_not_reached_yet_is_no_fault(tmp_path):
    body = "update(d_loss(real, G(z)), opt_d)\nif step > 99: opt_g.step()"
    report = checked(tmp_path, script(body).replace("range(30)", "range(10**9)"), steps=1, wait=0.2)
    assert (report.status, kinds(report.notes)) == (2, [("idle-optimizer", "G")])


@pytest.mark.parametrize(
    ("setup", "body", "note"),
    [
        (
            OPTIMIZERS,
            "update(WEIGHT * d_loss(real, G(z).detach()), opt_d)\n" + G_STEP,
            ("idle-optimizer", "D"),
        ),
        (
            "opt = adam(G, D)",
            "update(G(z).std() + WEIGHT * bce(D(real), 1), opt)",
            ("untrained-network", "D"),
        ),
    ],
    ids=["with an optimizer of its own", "in a shared optimizer"],
)
def test_a_network_whose_loss_has_no_weight_yet_was_not_judged(setup, body, note, tmp_path):
    report = checked(tmp_path, script(body.replace("WEIGHT", "(step >= 10_000)"), setup), steps=3)
    assert (report.status, kinds(report.notes)) == (2, [note]), str(report)
    assert "make it start early" in report.notes[0].fix
    assert checked(tmp_path, script(body.replace("WEIGHT", "(step >= 2)"), setup), steps=3).status == 0


@pytest.mark.parametrize("fixed", ["copy.deepcopy(D)", "mlp(3, 3).eval()", "mlp(3, 3).requires_grad_(False)"])
def test_a_network_that_looks_fixed_is_not_awaited(fixed, tmp_path):
    report = checked(
        tmp_path, script("update(bce(D(real), 1), opt_d)", f"other = {fixed}; {ONLY_D}"), steps=3
    )
    assert (report.status, report.steps, report.notes) == (0, {"opt_d": 3}, [])


def epochs(count, end, setup=""):
    loop = textwrap.dedent(f"""
        for epoch in range({count}):
            for real in loader:
                update(bce(D(real), 1), opt_d)
            {end}
    """)
    start = f"{setup}\n{ONLY_D}\nloader = torch.utils.data.DataLoader(torch.randn(16, 6), 8)\n"
    return script("", start).partition("for step in")[0] + "SCHEDULER" + loop


@pytest.mark.parametrize("scheduler", ["StepLR(opt_d, 1)", "ReduceLROnPlateau(opt_d)"])
@pytest.mark.parametrize(
    ("count", "end", "steps", "outcome"),
    [
        (99, "pass", 2, "note"),
        (2, "if epoch > 50: scheduler.step(ARGS)", 20, "note"),
        (2, "scheduler.step(ARGS)", 20, None),
    ],
)
def test_a_scheduler_that_never_steps(scheduler, count, end, steps, outcome, tmp_path):
    source = epochs(count, end.replace("ARGS", "1.0" if "Plateau" in scheduler else ""))
    source = source.replace("SCHEDULER", f"scheduler = torch.optim.lr_scheduler.{scheduler}  # <-")
    report = checked(tmp_path, source, steps=steps)
    expected = [("scheduler-never-steps", "D", *marked_lines(source))]
    assert report.status == 0
    assert found(report.notes) == (expected if outcome == "note" else [])


@pytest.mark.parametrize(("steps", "notes"), [(2, ["no-validation"]), (4, [])])
def test_it_says_when_it_saw_no_validation(steps, notes, tmp_path):
    source = epochs(99, "D.eval()(real).detach(), D.train()", "D = mlp(6, 1, nn.Dropout())").replace(
        "SCHEDULER", ""
    )
    report = checked(tmp_path, source, steps=steps)
    assert (report.status, [note.kind for note in report.notes]) == (0, notes)


def test_it_says_that_it_turned_compile_off(tmp_path):
    source = script(
        "update(bce(D(real), 1), opt_d)  # <-", f"D = torch.compile(D, backend='eager'); {ONLY_D}"
    )
    report = checked(tmp_path, source, steps=2)
    assert (report.status, found(report.notes)) == (0, [("altered", "", *marked_lines(source))])
    assert "torch.compile" in str(report)
