import doctest
import gzip
import importlib.metadata
import io
import json
import os
import random
import runpy
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import safetrain
from safetrain._cli import main
from safetrain._explain import logs
from safetrain._explain.explain import explain_log
from safetrain._explain.notes import annotate
from safetrain._explain.table import KNOWN

FREED = "RuntimeError: Trying to backward through the graph a second time, but the buffers were freed."
LOG = f'époque 1\nTraceback (most recent call last):\n  File "train.py", line 9\n{FREED}\nbye\n'
SCATTER = (
    "THCTensorScatterGather.cu:176: block: [3,0,0], thread: [7,0,0] Assertion `indexValue >= 0 && "
    "indexValue < tensor.sizes[dim]` failed.\n"
)
CUDNN = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED\n"
ASSERTED = "RuntimeError: CUDA error: device-side assert triggered\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
PEER = "[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4321\n"


def twice():
    loss = torch.ones(1, requires_grad=True).exp()
    loss.backward()
    loss.backward()


def stale():
    weight = torch.ones(1, requires_grad=True)
    loss = weight * weight
    weight.detach().add_(1)
    loss.backward()


def scaled(then):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    scaler.unscale_(optimizer)
    getattr(scaler, then)(optimizer)


FIVE = torch.tensor([5])


@pytest.mark.parametrize(
    ("fail", "expected"),
    [
        (twice, "freed-graph"),
        (stale, "stale-graph"),
        (lambda: torch.ones(1).backward(), "no-graph"),
        (lambda: torch.ones(2, requires_grad=True).backward(), "not-scalar"),
        (lambda: scaled("unscale_"), "scaler-order"),
        (lambda: scaled("step"), "scaler-no-gradients"),
        (lambda: torch.zeros(3).scatter(0, FIVE, 1.0), "index-range"),
        (lambda: F.embedding(FIVE, torch.ones(3, 2)), "index-range"),
        (lambda: F.one_hot(FIVE, 3), "index-range"),
        (lambda: F.cross_entropy(torch.ones(1, 3), FIVE), "class-range"),
        (lambda: F.binary_cross_entropy(FIVE.float(), torch.ones(1)), "probability-range"),
        (lambda: torch.cat([torch.ones(2, 2), torch.ones(3, 2)], 1), "concat-shapes"),
        (lambda: torch.ones(2) + torch.ones(2, device="meta"), "device-mismatch"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "host-memory"),
        (lambda: bytearray(2**60), "host-memory"),
        (lambda: torch.distributed.get_rank(), "ddp-no-group"),
    ],
)
def test_errors_as_this_torch_words_them(fail, expected):
    with pytest.raises(Exception) as caught:
        fail()
    assert safetrain.explain(caught.value).id == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "RuntimeError: ntensor >= 3 ASSERT FAILED at Loops.cuh:54, please report a bug",
            "freed-index-graph",
        ),
        ("RuntimeError: N <= iter.ntensors() INTERNAL ASSERT FAILED", "freed-index-graph"),
        ("RuntimeError: backward_input can only be called in training mode", "rnn-eval"),
        ("RuntimeError: cudnn RNN backward can only be called in training mode", "rnn-eval"),
        ("cuda runtime error (77) : an illegal memory access was encountered at THC.c:20", "illegal-access"),
        ("error in correlation_forward_cuda_kernel: no kernel image is available for", "no-kernel-image"),
        ("RuntimeError: DataLoader worker (pid 4711) is killed by signal: Killed. ", "worker-killed"),
        ("RuntimeError: DataLoader worker (pid(s) 12, 13) exited unexpectedly", "worker-exit"),
        ("Epoch 3:  41%|####  | 41/100 [00:10<00:14,  4.1it/s]Killed\r\n", "process-killed"),
        ("run.sh: line 4:  5120 Killed                  python train.py", "process-killed"),
        # The first cause, not the last symptom.
        (SCATTER * 500 + CUDNN, "index-range"),
        (ASSERTED + SCATTER, "index-range"),
        (CUDNN + ASSERTED, "device-assert"),
        (PEER + "[rank1]: " + OOM + "ChildFailedError:", "device-memory"),
        ("no kernel image is available for execution\n" + SCATTER, "no-kernel-image"),
        ('    if "CUDA out of memory" in str(e):\n' + FREED, "freed-graph"),
    ],
)
def test_logs(text, expected):
    assert safetrain.explain(text).id == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "\0" * 99,
        "epoch 1 loss 0.3\n",
        "KeyError: 'x'",
        "0 jobs were Killed\n",
        "except MemoryError as e:",
    ],
)
def test_unknown_text_gets_no_guess(text):
    assert safetrain.explain(text) is None


def traceback(error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    loss = f(x)\n{error}'


LABEL = traceback("IndexError: Target 9 is out of bounds.\n")
UNKNOWN = traceback("KeyError: 'x'\n")
GUARDED = "step ran out of memory at train.py:6 (CUDA out of memory. Tried to allocate 2.00 GiB); {}.\n"
RETRIED, SPLIT = GUARDED.format("trying once more"), GUARDED.format("now 4 samples at a time")
PRINTED = "CUDA out of memory. Tried to allocate 2.00 GiB\n"
PROGRESS = "epoch 3 loss 0.25\n"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
ENDINGS = {
    "oom_guard's lines": (RETRIED + SPLIT + LABEL, "class-range"),
    "the same through logging": (f"WARNING:safetrain:{RETRIED}" * 9000 + LABEL, "class-range"),
    "then a kill": (SPLIT + "Killed\n", "process-killed"),
    "then an unknown error": (SPLIT + UNKNOWN, None),
    "a script's warning": (f"train.py:7: UserWarning: {OOM}" + traceback(CUDNN), "library-failure"),
    "printed": (PRINTED + LABEL, "class-range"),
    "logged with its traceback": (traceback(OOM) + PROGRESS + LABEL, "class-range"),
    "a label caught on a CPU": (LABEL + PROGRESS + traceback(OOM), "device-memory"),
    # These weren't survived, or nothing else happened.
    "only oom_guard's lines": (RETRIED + SPLIT + PROGRESS, "device-memory"),
    "fatal in the end": (RETRIED + SPLIT + traceback(OOM) + traceback(PEER), "device-memory"),
    "chained": (traceback(OOM) + CHAINED + traceback(FREED), "device-memory"),
    "buffered progress": (
        traceback(OOM) + PROGRESS + traceback("ChildFailedError:") + UNKNOWN,
        "device-memory",
    ),
    "printed, and then another rank's progress": (
        PRINTED + PROGRESS + traceback("ChildFailedError:"),
        "device-memory",
    ),
    "the watchdog, and then another rank's progress": (
        "Watchdog caught collective operation timeout\n" + PROGRESS + traceback("ChildFailedError:"),
        "ddp-timeout",
    ),
    "printed by a rank that quit": (PRINTED + traceback(PEER), "device-memory"),
    "standard error logged as warnings": (
        textwrap.indent(traceback(OOM) + CHAINED + UNKNOWN, "WARNING "),
        "device-memory",
    ),
    "a failed assertion": (SCATTER + PROGRESS + traceback(OOM), "index-range"),
    "a warning about the build": (
        "UserWarning: sm_120 is not compatible with the current PyTorch installation\n" + traceback(CUDNN),
        "torch-architecture",
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_error_that_the_run_survived_is_not_the_cause(name):
    text, expected = ENDINGS[name]
    assert getattr(safetrain.explain(text), "id", None) == expected


def test_oom_guard_s_own_words_read_as_survived(caplog):
    @safetrain.oom_guard(torch.nn.Identity(), rungs=["split"])
    def step(x):
        if len(x) > 4:
            raise torch.OutOfMemoryError(PRINTED)

    step(torch.ones(8))
    (message,) = (text for text in caplog.messages if "ran out of memory" in text)
    assert safetrain.explain(message).id == "device-memory"
    assert "didn't end the run" in safetrain.explain(message).cause
    assert safetrain.explain(f"{message}\n{UNKNOWN}") is None


def test_it_says_when_it_cannot_know_and_what_else_it_saw():
    assert not safetrain.explain("CUDA error: an illegal memory access was encountered").certain
    assert "can't be told" in safetrain.explain(CUDNN).cause
    found = safetrain.explain(SCATTER * 2 + CUDNN)
    assert (found.certain, found.line, [line for _, line in found.also]) == (True, 1, [3])
    assert safetrain.explain(OOM).also == ()


def test_other_errors_are_quoted_from_the_log():
    found = safetrain.explain(OOM + "RuntimeError: CUDA error: invalid device pointer\n")
    assert found.also == (("RuntimeError: CUDA error: invalid device pointer", 2),)
    assert "CUDNN" not in str(found)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("no kernel image is available for execution\n" + SCATTER, "Line 2 needs a fix too. A label"),
        (traceback(ASSERTED) + traceback(FREED), "Line 4 needs a fix too. A kernel met a value"),
        (SCATTER + ASSERTED, None),
    ],
)
def test_a_failed_assertion_beside_another_error_gets_its_own_fix(text, words):
    found = safetrain.explain(text)
    assert (words in found.fix and not found.certain) if words else "needs a fix too" not in found.fix


@pytest.mark.parametrize("separator", [",", ";", "\t", " | "])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["1,0.6,1.5,train", "2,nan,1.5,train", "3,nan,1.4,val"], "nan-loss"),
        (["1,0.6,1.5,train", "2,nan,1.5,train", "3,0.5,1.4,val"], None),
        (["1,0.6,nan,train", "2,0.5,nan,train"], None),
    ],
    ids=["it lasts", "it recovers", "it is no loss"],
)
def test_nan_in_a_table_is_read_by_its_column(separator, rows, expected):
    text = "\n".join(["step,loss_d,fid,phase", *rows]).replace(",", separator)
    assert getattr(safetrain.explain(text), "id", None) == expected


@pytest.mark.parametrize(
    "fail",
    [
        lambda: torch.nn.Conv1d(1, 8, 3)(torch.ones(5, 3, 99)),
        lambda: torch.nn.Conv1d(1, 8, 7)(torch.ones(5, 1, 4)),
        lambda: torch.stack([torch.ones(1, 8192), torch.ones(1, 8000)]),
        lambda: torch.ones(4, 1, 8192) - torch.ones(4, 1, 8000),
        lambda: torch.cat([torch.ones(4, 1, 8192), torch.ones(4, 1, 8000)], 1),
    ],
)
def test_advice_on_shapes_suits_audio(fail):
    with pytest.raises(RuntimeError) as caught:
        fail()
    assert any(word in safetrain.explain(caught.value).fix for word in ("audio", "clips", "mono"))


@pytest.mark.parametrize("error", [SCATTER + CUDNN, ASSERTED, CUDNN, "KeyError: 35"])
def test_photographs_given_to_vid2vid_as_labels(error):
    frames = 'Traceback (most recent call last):\n  File "models/vid2vid_model_G.py", line 9, in forward\n'
    assert safetrain.explain(frames + error).fix.count("`--label_nc 0`") == 1


def test_the_version_is_the_package_s(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"safetrain {importlib.metadata.version('safetrain')}\n"
    assert safetrain.__version__ == importlib.metadata.version("safetrain")


TITLED = ("no-gradient", "library-version")  # Their symptoms describe the message, and don't quote it.


SAMPLE = random.Random(0).sample(KNOWN, 6)


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[pytest.mark.sweep] * (row not in SAMPLE)) for row in KNOWN],
    ids=lambda row: row.id,
)
def test_each_row_knows_its_own_words_and_its_advice_looks_like_no_error(row):
    # A row with a condition needs its surroundings, which test_causes.py gives it.
    for text in row.phrases if row.when is None else ():
        assert safetrain.explain(text).id == row.id
    if row.phrases and row.id not in TITLED and not row.own:
        assert safetrain.explain(row.symptom).id == row.id
    texts = [text for advice in (row, *row.cases) for text in (advice.cause, advice.fix, advice.prevent)]
    assert safetrain.explain("\n".join(texts)) is None


def wrapped(prefix):
    return "\n".join(prefix.format(n) + line for n, line in enumerate(textwrap.wrap(LOG, 23)))


PASTES = {
    "utf-8-sig": LOG.encode("utf-8-sig"),
    "utf-16": LOG.encode("utf-16"),
    "utf-16-be": LOG.encode("utf-16-be"),
    "utf-32": LOG.encode("utf-32"),
    "latin-1": LOG.encode("latin-1"),
    "appended by PowerShell": b"start\n" + LOG.encode("utf-16"),
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "one line": LOG.replace("\n", " ").encode(),
    "upper case": LOG.upper().encode(),
    "no-break spaces": LOG.replace(" ", "\xa0").encode(),
    "colours": LOG.replace("graph", "\x1b[1;31mgraph\x1b[0m").encode(),
    "notebook": json.dumps(LOG.replace("graph", "\x1b[0;31mgraph\x1b[0m")).encode(),
    "colours without escapes": LOG.replace("graph", "[31mgraph[0m").encode(),
    "numbered": wrapped("{:4} | ").encode(),
    "boxed": wrapped("│ ").encode(),
}


@pytest.mark.parametrize("name", PASTES)
def test_logs_as_people_paste_them(name, tmp_path, capsys):
    (tmp_path / "log").write_bytes(PASTES[name])
    assert main(["explain", "--json", str(tmp_path / "log")]) == 0
    assert json.loads(capsys.readouterr().out)["explanation"]["id"] == "freed-graph"


def test_any_cut_into_chunks_gives_the_same_answer():
    data, cuts = b"filler line\n" * 700 + LOG.encode(), random.Random(0)
    for _ in range(8):
        a, b = sorted(cuts.randrange(len(data) - 200, len(data)) for _ in range(2))
        found = explain_log([data[:a], data[a:b], data[b:]])
        assert (found.id, found.line) == ("freed-graph", 704)


@pytest.mark.parametrize("end", [b"\n", pytest.param(b" ", marks=pytest.mark.sweep)])
def test_memory_does_not_grow_with_the_log(end):
    block = (b"epoch 12 [=====>....] loss_d 0.6931 loss_g 1.2345 error 0.1" + end) * 17000
    tracemalloc.start()
    found = explain_log(block if index < 12 else OOM.encode() for index in range(13))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.id == "device-memory"
    assert found.line == (12 * 17000 + 1 if end == b"\n" else 1)
    assert peak < 10 * logs.CHUNK
    assert len(found.quote) < 500


def test_a_log_cannot_drive_the_terminal():
    assert str(safetrain.explain(f"\x1b]0;title\x07 {FREED} \x9b2J")).replace("\n", "").isprintable()


def test_an_exception_s_first_cause_wins():
    first, last = RuntimeError(OOM), RuntimeError(FREED)
    last.__context__, first.__context__ = first, last
    assert safetrain.explain(last).id == "device-memory"
    assert safetrain.explain(ExceptionGroup("workers", [KeyError(), RuntimeError(FREED)])).id == "freed-graph"
    with pytest.raises(safetrain.UsageError, match="read_bytes"):
        safetrain.explain(Path("train.log"))


def test_a_note_is_added_once_and_only_to_known_errors_of_others():
    error = RuntimeError(FREED)
    annotate(error)
    annotate(error)
    assert str(error) == FREED
    assert len(error.__notes__) == 1
    assert "fake.detach()" in error.__notes__[0]
    for other in (KeyError("x"), safetrain.FreedGraphError(FREED)):
        other.__context__ = RuntimeError(OOM)
        annotate(other)
        assert not hasattr(other, "__notes__")


def test_exit_statuses(tmp_path, capsys, monkeypatch):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LOG.encode())[:30])
    assert main(["explain", str(tmp_path / "log.gz")]) == 0
    assert capsys.readouterr().out.startswith("Line 4: RuntimeError: Trying")
    for name in ("missing", "cut.gz", ""):
        assert main(["explain", str(tmp_path / name)]) == 2
        assert "can't read" in capsys.readouterr().err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"all is well")))
    assert main(["explain", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"format": 1, "explanation": None}
    assert main([]) == 2


def test_the_command_reads_a_pipe_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "safetrain", "explain"]
    done = subprocess.run(command, input=LOG.encode("utf-16"), capture_output=True, check=True)
    assert b"fake.detach()" in done.stdout
    assert b"safetrain._explain.logs" in done.stderr
    assert b"torch" not in done.stderr


def test_the_command_survives_a_reader_that_has_left():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "safetrain", "explain"]
    done = subprocess.run(command, input=LOG.encode(), stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_docstring_s_example():
    (example,) = doctest.DocTestFinder().find(safetrain.explain, globs={"safetrain": safetrain})
    assert doctest.DocTestRunner().run(example) == (0, 5)


def test_the_troubleshooting_page_is_current():
    page = Path(__file__).parents[2] / "docs/troubleshooting.md"
    written, render = page.read_text(encoding="utf-8"), runpy.run_path(page.with_suffix(".py"))["render"]
    assert written == render() + "\n", "run: python docs/troubleshooting.py > docs/troubleshooting.md"
