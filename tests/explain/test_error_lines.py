"""Only error lines count: the same words in quoted source, a path or a setting are no error."""

import html
import json
import textwrap

import pytest

import safetrain
from safetrain._explain.explain import explain_log

WORDS = "CUDA out of memory"
KEY, OOM = "KeyError: 3", f"RuntimeError: {WORDS}. Tried to allocate 2.00 GiB"
SOURCES = [
    "flow = net(input1, input2)",
    f'retry(step, on="{WORDS}")',
    f"step(batch[3])  # may give RuntimeError: {WORDS}",
    f'raise table[3](f"{WORDS} at {{step}}")',
    f'if "{WORDS}" in str(errors[3]):',
    "print(f'loss: nan', log[3])",
    "except torch.OutOfMemoryError:",
]


def plain(source, error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in step\n    {source}\n{error}\n'


def continued(source, error):
    return plain(f"run(\n    ~~~^\n        {source}\n    )", error)


def notebook(source, error):
    return (
        f"{'-' * 75}\n{error.partition(':')[0]}        Traceback (most recent call last)\nCell In[4], line 12\n"
        f"     10 {source}\n     11 \n---> 12 step(batch)\n     13 {source}\n\n"
        f"File ~/gan/train.py:9, in step(batch)\n----> 9 {source}\n\n{error}\n"
    )


def boxed(source, error):
    lines = [
        "/gan/train.py:9 in step",
        "",
        f"   8 │   {source}",
        f"❱  9 │   {source}",
        "  10 │   done()",
        "╭─ locals ─╮",
        f"│ last: {WORDS} │",
        "╰─╯",
    ]
    box = "".join(f"│ {line:<90} │\n" for line in lines)
    return f"╭─── Traceback (most recent call last) ───╮\n{box}╰───╯\n{error}\n"


def saved_notebook(source, error):
    name, _, value = error.partition(": ")
    coloured = notebook(source, error).replace("--->", "\x1b[0;32m--->\x1b[0m").split("\n\n")
    output = {"ename": name, "evalue": value, "output_type": "error", "traceback": coloured}
    cell = {"cell_type": "code", "outputs": [output], "source": [f"# {OOM}\n", f"{source}\n"]}
    return json.dumps({"cells": [cell]}, indent=1)


FORMS = {
    "plain": plain,
    "continued": continued,
    "notebook": notebook,
    "rich": boxed,
    "ipynb": saved_notebook,
    "ranks": lambda *parts: textwrap.indent(plain(*parts), "[rank1]: "),
    "timed": lambda *parts: textwrap.indent(continued(*parts), "2025-01-31T10:00:00Z ERROR "),
    "quoted": lambda *parts: textwrap.indent(notebook(*parts), "> "),
    "crlf": lambda *parts: notebook(*parts).replace("\n", "\r\n"),
    "html": lambda *parts: html.escape(notebook(*parts)),
    "json": lambda *parts: json.dumps({"log": plain(*parts)}),
}


@pytest.mark.parametrize(
    "form",
    [pytest.param(form, marks=[pytest.mark.sweep] * (at > 5)) for at, form in enumerate(FORMS.values())],
    ids=FORMS,
)
def test_quoted_source_is_no_error_and_the_error_below_it_is(form):
    for source in SOURCES:
        assert safetrain.explain(form(source, KEY)) is None, source
        found = safetrain.explain(form(source, OOM))
        assert (found.id, found.also) == ("device-memory", ()), source
        assert "Tried to allocate" in found.quote


@pytest.mark.parametrize("source", [SOURCES[index] for index in (0, 1, 3, 4, 5, 6)])
def test_a_paste_that_lost_its_indentation_or_its_line_breaks(source):
    for separator in "\n", " ":
        assert safetrain.explain(separator.join(map(str.strip, plain(source, KEY).split("\n")))) is None
        assert (
            "Tried" in safetrain.explain(separator.join(map(str.strip, plain(source, OOM).split("\n")))).quote
        )


@pytest.mark.parametrize(
    "text",
    [
        "net(input1, input2)",
        f"Cell In[1], line 3, in step(batch=[], retry_on='{WORDS}')",
        f"    expected = dict(status=1, message='{WORDS}')",
        "Saving to runs/cuda_out_of_memory/3",
        "cuda-out-of-memory: False",
        plain("f()", KEY).replace("train.py", "CUDA out of memory/train.py"),
        "Found 1200 images in data/train",
        "W dso_loader.cc:64] dlerror: libcudart.so.11.0: cannot open shared object file",
        "image.py:13: UserWarning: Failed to load image Python extension: undefined symbol: _ZN3c10",
        plain("print(line)", "BrokenPipeError: [Errno 32] Broken pipe"),
        plain("open(name)", "FileNotFoundError: [Errno 2] No such file or directory: 'a.txt'"),
        "ModuleNotFoundError: No module named 'lpips'",
        "AttributeError: 'Generator' object has no attribute 'module_list'",
    ],
)
def test_words_that_only_look_like_a_known_error(text):
    assert safetrain.explain(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Loss.cu:94: thread: [3,0,0] Assertion `input >= 0. && input <= 1.` failed.", "probability-range"),
        (html.escape("Assertion `t >= 0 && t < n_classes` failed."), "class-range"),
        (f"Trial 3 failed: RuntimeError('{WORDS}. Tried to allocate 2.00 GiB')", "device-memory"),
        (f'level=error msg="{WORDS}"', "device-memory"),
        (f"   17  step 4\n   18  {OOM}", "device-memory"),
        (plain("f()", OOM).replace("  File", "File").replace("\nRuntime", "\n    Runtime"), "device-memory"),
        (f'    raise self.error(text){OOM}\n  File "a.py", line 3', "device-memory"),
        ("Found 0 images in data/train", "empty-dataset"),
    ],
)
def test_errors_that_only_look_like_source(text, expected):
    assert safetrain.explain(text).id == expected


def test_an_index_in_a_frame_is_no_sign_that_training_went_on():
    later = plain("step(batch[0])", "RuntimeError: Trying to backward through the graph a second time")
    assert safetrain.explain(plain("f()", OOM) + later).id == "device-memory"


def test_the_frames_are_read_wherever_a_chunk_ends():
    filler = b"filler line\n" * 4000
    data = filler + (plain("torch.load(path)", OOM) + plain(SOURCES[1], KEY)).encode() + filler
    for cut in [
        *range(len(filler), len(filler) + 300, 149),
        *range(len(filler) + 4096, len(filler) + 4400, 71),
    ]:
        found = explain_log([data[:cut], data[cut:]])
        assert (found.line, "map_location" in found.fix) == (4004, True)
