"""How `check` runs a script, stops it and reports."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import warnings

import pytest
import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from safetrain import _warn
from safetrain._cli import main
from tests.check.loops import OPTIMIZERS, SETUP, checked, marked_lines, script

TUTORIAL = "update(d_loss(real, G(z).detach()), opt_d)\nupdate(bce(D(G(z)), 1), opt_g)\n"
LEAK = (
    "d_loss(real, G(z).detach()).backward()\nopt_d.step(), opt_d.zero_grad()\nupdate(bce(D(G(z)), 1), opt_g)"
)


def command(folder, *words):
    words = [sys.executable, "-m", "safetrain", "check", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=240)


def test_it_changes_no_number(tmp_path):
    body = """
        if step == 6:
            raise SystemExit
        mixed = real.clone().requires_grad_()
        (slope,) = torch.autograd.grad(D(mixed).sum(), mixed, create_graph=True)
        update(d_loss(real, G(z)) + slope.square().mean(), opt_d)
        update(bce(D(G(z)), 1), opt_g)
        torch.save([G.state_dict(), D.state_dict(), opt_d.state_dict()["state"], torch.get_rng_state()], OUT)
    """
    setup = "G, D = mlp(4, 6, nn.BatchNorm1d(16), nn.Dropout()), mlp(6, 1)\nnn.utils.spectral_norm(D[0])\n"
    source = script(body, setup + OPTIMIZERS)
    with pytest.raises(SystemExit):
        exec(source, {"OUT": tmp_path / "plain"})
    assert checked(tmp_path, f"OUT = {str(tmp_path / 'watched')!r}\n{source}").status == 0
    plain, watched = (torch.load(tmp_path / name, weights_only=True) for name in ("plain", "watched"))
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)


@pytest.mark.parametrize("body", [TUTORIAL, "G(real)", TUTORIAL + "raise KeyboardInterrupt"])
def test_it_leaves_nothing_behind(body, tmp_path):
    def state():
        hooks = modules._global_forward_hooks, modules._global_forward_pre_hooks
        hooks += optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
        return [
            *map(dict, hooks),
            torch.overrides._get_current_function_mode_stack(),
            (torch.autograd._engine_run_backward, torch.optim.Optimizer.__init__, list(_warn._LISTENERS)),
            (list(warnings.filters), warnings._showwarnmsg, torch._dynamo.eval_frame._callback_from_stance),
            (torch.utils.data.DataLoader.__iter__, torch.optim.lr_scheduler.LRScheduler.__init__),
            (threading.Thread.start, threading.Thread.join),
            (list(sys.argv), list(sys.path), sys.modules["__main__"]),
        ]

    checked(tmp_path, script(TUTORIAL))  # Some of torch's modules change these when first imported.
    before = state()
    checked(tmp_path, script(body))
    assert state() == before


def test_it_stops_between_iterations_and_runs_finally_blocks(tmp_path, capsys):
    loop = "try:\n" + "".join(f"    {line}\n" for line in [*TUTORIAL.splitlines(), "print('done')"])
    loop += "except Exception:\n    print('caught')\nfinally:\n    print('finally')"
    assert checked(tmp_path, script(loop), steps=3).steps == {"opt_g": 3, "opt_d": 3}
    assert capsys.readouterr().out.split() == ["done", "finally", "done", "finally", "finally"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("print('no torch')", "No torch optimizer stepped"),
        (
            script(
                "bce(D(real), 1).backward()\nD[0].weight.data -= D[0].weight.grad\nif step == 3: break", ""
            ),
            "No torch optimizer stepped",
        ),
        (script(TUTORIAL + "raise SystemExit(3)"), "exited with 3"),
        (script(TUTORIAL + "{}['key']"), "raised KeyError"),
        ("def broken(:", "raised SyntaxError"),
        ("import torch\ntorch.multiprocessing.spawn(print, nprocs=2)", "in other processes"),
    ],
)
def test_a_run_that_proves_nothing_is_not_clean(source, words, tmp_path):
    report = checked(tmp_path, source)
    assert report.status == 2
    assert words in report.ending
    assert "no faults" not in str(report)


def test_an_optimizer_that_starts_later_gets_a_note(tmp_path):
    report = checked(tmp_path, script("update(F.l1_loss(G(z), real), opt_g)"))
    assert report.status == 2
    assert [(note.kind, "opt_d didn't step" in note.message) for note in report.notes] == [
        ("idle-optimizer", True)
    ]


def test_gradients_that_cannot_be_followed_get_a_note(tmp_path):
    body = "for p in D.parameters(): (p.grad,) = torch.autograd.grad(bce(D(real), 1), p)\nopt_d.step()"
    report = checked(tmp_path, script(body, "opt_d = adam(D); del G"))
    assert (report.status, [note.kind for note in report.notes]) == (0, ["not-followed"])
    assert checked(tmp_path, script(TUTORIAL)).notes == []


@pytest.mark.parametrize(("new", "notes"), [("p.grad.sign()", ["not-followed"]), ("p.grad.nan_to_num()", [])])
def test_a_gradient_that_is_replaced_with_other_values_gets_a_note(new, notes, tmp_path):
    body = f"D.zero_grad()\nbce(D(real), 1).backward()\nfor p in D.parameters(): p.grad = {new}\nopt_d.step()"
    report = checked(tmp_path, script(body, "opt_d = adam(D); del G"))
    assert (report.status, [note.kind for note in report.notes]) == (0, notes)


def test_a_crash_shows_its_traceback_and_then_the_explanation(tmp_path, capfd):
    source = script("fake = G(z)\nupdate(d_loss(real, fake), opt_d)\nupdate(bce(D(fake), 1), opt_g)")
    report = checked(tmp_path, source)
    assert (report.status, report.crash.explanation.id) == (1, "freed-graph")
    assert "fake.detach()" in str(report)
    printed = capfd.readouterr().err
    assert "update(bce(D(fake), 1), opt_g)" in printed
    assert "_check" not in printed


def test_a_gpu_that_is_not_there_is_a_known_crash(tmp_path):
    report = checked(tmp_path, "import torch\ntorch.nn.Linear(2, 2).cuda(99)")
    assert (report.status, report.crash.explanation.id) == (1, "no-cuda")


def test_names_come_from_the_user_s_objects(tmp_path):
    source = f"""{SETUP}
class Trainer:
    def __init__(self):
        self.nets = {{"gen": mlp(4, 6), "critic": mlp(6, 1)}}
        self.opts = [adam(network) for network in self.nets.values()]

    def fit(self):
        while True:
            self.nets["critic"](self.nets["gen"](torch.randn(8, 4))).mean().backward()
            self.opts[0].step(), self.opts[0].zero_grad()
            self.opts[1].step()

def main():
    trainer = Trainer()
    trainer.fit()

main()
"""
    (finding,) = checked(tmp_path, source).findings
    assert finding.network == "trainer.nets['critic']"
    assert "trainer.opts[1].zero_grad()" in finding.fix


def threaded(body, start):
    setup, loop = script(body).split("for step in", 1)
    loop = textwrap.indent(f"for step in{loop}", "    ")
    return f"import concurrent.futures, threading\n{setup}def train():\n{loop}{start}\n"


JOINED = "thread = threading.Thread(target=train); thread.start(); thread.join(); print('went on')"
STARTS = {
    "joined": JOINED,
    "left running": "threading.Thread(target=train).start()",
    "pool": "with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(train).result()",
}


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(
    ("body", "expected"), [(TUTORIAL, []), (LEAK, [("rival-gradient", "D")])], ids=["correct", "leak"]
)
def test_training_on_a_thread(body, expected, start, tmp_path, capfd):
    report = checked(tmp_path, threaded(body, STARTS[start]))
    assert [(finding.kind, finding.network) for finding in report.findings] == expected
    assert (report.status, report.steps) == (len(expected), {"opt_g": 8, "opt_d": 8})
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_training_thread_s_calls_are_watched_and_its_crash_counts(tmp_path):
    report = checked(tmp_path, threaded(TUTORIAL + "F.one_hot(torch.tensor([7]), 3)", JOINED))
    assert [finding.kind for finding in report.findings] == ["range"]
    assert report.crash.explanation.id == "index-range"


@pytest.mark.sweep
def test_a_main_thread_that_waits_for_ever_and_torch_imported_on_another(tmp_path):
    source = (
        f"import threading\nthreading.Thread(target=exec, args=({script(TUTORIAL)!r}, globals())).start()\n"
    )
    (tmp_path / "train.py").write_text(source + "threading.Event().wait()")
    done = command(tmp_path, "--steps", "5", "train.py")
    assert (done.returncode, "Traceback" in done.stderr) == (0, False)
    assert "5 of opt_g" in " ".join(done.stdout.split())


LIGHTNING = """
import pytorch_lightning as pl

del G, D

class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = mlp(4, 6), mlp(6, 1)
        self.automatic_optimization = AUTOMATIC
        self.critic.requires_grad_(USES_CRITIC)

    def configure_optimizers(self):
        return adam(self.generator) if AUTOMATIC else [adam(self.generator), adam(self.critic)]

    def training_step(self, real):
        fake = self.generator(torch.randn(len(real), 4))
        STEP

trainer = pl.Trainer(max_epochs=99, accelerator="cpu", devices=1, barebones=True)
model = GAN()
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40, 6), batch_size=8))
"""
MANUAL = """opt_g, opt_d = self.optimizers()
        opt_g.zero_grad(), opt_d.zero_grad()
        self.manual_backward(bce(self.critic(fake), 1))  # <-
        opt_g.step()
        {}
        self.manual_backward(bce(self.critic(real), 1) + bce(self.critic(fake.detach()), 0))
        opt_d.step()"""


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
@pytest.mark.parametrize(
    ("automatic", "step", "expected"),
    [
        (False, MANUAL.format("opt_d.zero_grad()"), None),
        (False, MANUAL.format(""), "rival-gradient"),
        (True, "return F.l1_loss(fake, real)", None),
        (True, "return bce(self.critic(fake), 1)  # <-", "no-optimizer"),
    ],
    ids=["manual", "manual, leaking", "automatic", "automatic, a network left out"],
)
def test_lightning(automatic, step, expected, tmp_path):
    source = SETUP + LIGHTNING.replace("AUTOMATIC", str(automatic)).replace("STEP", step)
    report = checked(tmp_path, source.replace("USES_CRITIC", str("critic" in step)))
    found = [(finding.kind, finding.network, finding.line) for finding in report.findings]
    assert found == ([(expected, "model.critic", *marked_lines(source))] if expected else [])
    assert max(report.steps.values()) == 8


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
@pytest.mark.parametrize("automatic", [False, True])
def test_lightning_with_safetrain_s_callbacks(automatic, tmp_path):
    step = (
        "return {'G': bce(self.critic(fake), 1), 'D': bce(self.critic(fake), 0) + bce(self.critic(real), 1)}"
    )
    source = LIGHTNING.replace("AUTOMATIC", str(automatic)).replace(
        "STEP", "return F.l1_loss(fake, real)" if automatic else step
    )
    source = source.replace(
        "barebones=True", f"barebones=True, callbacks=[{'' if automatic else 'GANStep(G=0, D=1), '}*guards()]"
    )
    source = source.replace("USES_CRITIC", str(not automatic))
    report = checked(tmp_path, SETUP + "from safetrain.lightning import *" + source)
    assert (report.status, max(report.steps.values())) == (0, 8), str(report)


@pytest.mark.parametrize("words", [[], ["missing.py"], ["python", "train.py"], ["-m"], ["train.ipynb"]])
def test_bad_usage(words, capsys):
    assert main(["check", *words]) == 2
    assert "safetrain check train.py ARGS" in capsys.readouterr().err


@pytest.mark.parametrize("flag", [["--steps", "0"], ["--wait", "-1"], ["--wait", "nan"], ["--stpes", "3"]])
def test_a_bad_flag_under_json_prints_json(flag, capsys):
    for words in (["--json", *flag, "train.py"], [*flag, "--json", "train.py"])[
        : 1 if "--stpes" in flag else 2
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["check", *words])
        assert flag[0] in json.loads(capsys.readouterr().out)["error"]
    with pytest.raises(SystemExit, match="2"):
        main(["check", *flag, "train.py", "--json"])
    assert capsys.readouterr().out == ""


def test_torch_s_warnings_keep_their_lines(tmp_path):
    body = """
        F.mse_loss(D(real), z[:, 0])
        F.mse_loss(D(real), z[:, 1])
        nn.MSELoss()(D(real), z[:, 2])
        torch.tensor(z)
        torch.zeros(1).std()
        if step == 2: break
    """
    source, places = script(body), []
    for run in (
        lambda: exec(compile(source, str(tmp_path / "train.py"), "exec"), {"__name__": "__main__"}),
        lambda: checked(tmp_path, source),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            run()
        places.append([(warning.filename, warning.lineno) for warning in caught])
    assert len(places[0]) >= 4
    assert places[1] == places[0]


def test_json_of_a_script_that_imports_no_torch(tmp_path):
    (tmp_path / "train.py").write_text("import os\nprint('blocking', os.environ['CUDA_LAUNCH_BLOCKING'])")
    done = command(tmp_path, "--json", "--sync", "train.py")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], [note["kind"] for note in report["notes"]]) == (
        2,
        2,
        ["altered"],
    )
    assert "blocking 1" in done.stderr


def test_a_script_sees_what_python_would_show_it(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/neighbour.py").write_text("")
    source = (
        "# coding: latin-1\r\nimport neighbour, os, sys\r\n"
        "print(ascii([sys.argv, sys.path, __name__, __file__, __spec__, 'torch' in sys.modules, '\xe9']))\r\n"
    )
    (tmp_path / "deep/train.py").write_bytes(source.encode("latin-1"))
    for words in (["deep/train.py", "--steps", "-m", "--", "--json"], ["-m", "train", "--sync", "--", "x"]):
        folder = tmp_path / "deep" if words[0] == "-m" else tmp_path
        plain = subprocess.run(
            [sys.executable, *words], cwd=folder, capture_output=True, text=True, check=True
        )
        watched = command(folder, *words).stdout.splitlines()[0]
        assert watched.partition("ModuleSpec")[0] == plain.stdout.strip().partition("ModuleSpec")[0]


@pytest.mark.sweep
def test_json_sync_and_a_loop_that_swallows_the_stop(tmp_path):
    body = "try:\n" + "".join(f"    {line}\n" for line in LEAK.splitlines()) + "except:\n    pass"
    source = "import os\nprint('blocking', os.environ['CUDA_LAUNCH_BLOCKING'])\n" + script(body)
    (tmp_path / "train.py").write_text(source.replace("range(30)", "range(10**9)"))
    done = command(tmp_path, "--json", "--sync", "--steps", "5", "train.py")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["steps"]) == (1, 1, {"opt_g": 5, "opt_d": 5})
    (finding,) = report["findings"]
    assert (finding["kind"], os.path.basename(finding["file"])) == ("rival-gradient", "train.py")
    assert "blocking 1" in done.stderr
