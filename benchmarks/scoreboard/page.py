"""The rows, and the pages that show their outcomes."""

# ruff: noqa: E501  (a row of a Markdown table is one line)

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from benchmarks.scoreboard import gradients, placement, scale
from benchmarks.scoreboard.game import Game
from benchmarks.scoreboard.judge import CHECK, COLUMNS, PATIENCE, SAFETRAIN, Outcome

SUMMARY = Path(__file__).parents[2] / "docs" / "scoreboard.md"
TABLES = Path(__file__).with_name("README.md")
SECTIONS = {
    "Graphs, gradients and optimizers": gradients.ROWS,
    "Modes, devices and values": placement.ROWS,
    "Memory, ranks and the Trainer": scale.ROWS,
}
ROWS = [row for rows in SECTIONS.values() for row in rows]

Outcomes = Mapping[tuple[type[Game], str], Outcome]

_SUMMARY = """\
# Scoreboard

## Which tool catches which fault

{count} faults that people have reported, each rebuilt as a small program and run under each tool, on a CPU.
[The full table](../benchmarks/scoreboard/README.md) has every row, and how each tool was used.
`python -m benchmarks.scoreboard` writes both pages.

{totals}

| Outcome | Meaning |
|---|---|
| prevented | The run ended with the weights, buffers and outputs of the correct program. |
| reported | It didn't, but an error, warning or log line named the mistake. |
| crashed | An error stopped it, and nothing named the mistake. |
| hung | A rank waited {patience} seconds for the other. |
| missed | It ran to its end with a wrong result, and nothing named the mistake. |

These are the faults that safetrain was built for, and the others don't claim to find most of them. So the table shows
what it adds, and is no ranking. Three faults exist only under Lightning's Trainer. In the last column the loop uses
`gan_step` and the guards, with `min_batch=1` where memory runs out.

What neither `check` nor the library names: {unnamed}.

## On programs and errors that it wasn't built on

The first score is the one to expect on your own code. The second is on the same cases, after their misses were fixed,
so it flatters. All faults and causes are model-labelled. The programs and texts are other people's, so they aren't in
this repository, and the script above doesn't repeat these figures.

| | Target | First score | After fixes |
|---|---|---|---|
| `check`: planted faults found | 95% | 61 of 69 (88%) | 66 of 69 (96%) |
| `check`: alarms on 11 correct programs | 0 | 0 | 0 |
| `explain`: the true cause is among those given | 80% | 20 of 30 (67%) | 30 of 30 |
| `explain`: wrong while certain | 0 | 0 | 0 |

**`check`** ran with its default options on ten public programs: InfoGAN, WGAN-GP, MelGAN, pix2pix, U-GAT-IT, a CycleGAN
for digits, DeepFill, SRGAN, C-RNN-GAN and AttGAN. Each got small networks, made-up data, and the edits that today's
torch needs. Then six to eight faults from [the manual's list](check.md#what-it-finds) were planted in each, one at a
time. The eleventh correct program is SRGAN with a `GradScaler`. A note doesn't count as found. These three are still missed:

- A feature-matching loss is computed and logged, but never added. That looks like a metric, so it gets only a note.
- The discriminator's optimizer steps in place of the generator's. `check` exits 2, and says that the generator's didn't step.
- A running total keeps its graphs, but is reset every eight steps.

**`explain`** got error texts from GitHub issues about GANs for images, audio and text, often only the last lines. It
knew no cause for eight, and left out the true one for two. Six more texts were about a project's own options or
assertions. They aren't counted, and it claimed no cause for any.
"""

_TABLES = """\
# The scoreboard, row by row

`python -m benchmarks.scoreboard` writes this page, and with `--verbose` prints the message behind each cell.
It ran on a CPU, with {versions}. Rows marked † need a GPU,
and say what stood in for it. [The summary](../../docs/scoreboard.md) explains the outcomes.

The correct program's gradients come from `torch.autograd.grad`. Each row has one model-written pattern for a message
that names its mistake, and that is used for every tool.

{sections}

## How each tool was used

| Column | The program |
|---|---|
| torch | The faulty loop. |
| `detect_anomaly` | The same under anomaly detection. Where backward fails, it also shows the forward pass's traceback, which isn't counted as naming the mistake. |
| Lightning | The same in manual optimization, with `toggle_optimizer` around each optimizer's code, `manual_backward` and `self.log`. The Trainer moves batches, sets modes for validation, casts and scales. `Tuner.scale_batch_size` meets a lack of memory. |
| accelerate | The same with `prepare`, `accelerator.backward` and its mixed precision. `find_executable_batch_size` meets a lack of memory. |
| `safetrain check` | The faulty loop, unedited. It only watches, so it prevents nothing. An error of torch's that names the mistake counts here too. |
| safetrain | The same networks, optimizers and losses, with their mistakes, given to `gan_step` under `oom_guard` and the three other guards, with `check_devices`, `evaluating` and `cat(device=)`. `min_batch=1` meets a lack of memory: without it, the guard names that option and gives up in the second and third of those rows. The `zero_grad`, `backward` and `step` calls are gone, and so are mistakes in them. |

A dash marks a fault that only a Trainer has. There `check` watches the Lightning program, and the safetrain column
uses `GANStep` and `guards()`.

Each cell has a control: the same program without the fault must end right under that tool, with no message that fits
the row's pattern and no alarm from safetrain.
"""


def _table(head: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [[head, *COLUMNS], ["---"] * (len(COLUMNS) + 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _section(title: str, rows: list[type[Game]], outcomes: Outcomes) -> str:
    notes = list(dict.fromkeys(row.note for row in rows if row.note))

    def cells(row: type[Game]) -> list[str]:
        marks = " †" * row.needs_gpu + (f" ({notes.index(row.note) + 1})" if row.note else "")
        found = (outcomes.get((row, column), "-") for column in COLUMNS)
        return [row.title + marks, *(f"**{each}**" if each == Outcome.PREVENTED else each for each in found)]

    listed = "\n".join(f"{number}. {note}" for number, note in enumerate(notes, 1))
    return f"## {title}\n\n{_table('Fault', map(cells, rows))}\n\n{listed}"


def render(outcomes: Outcomes) -> dict[Path, str]:
    counts = Counter((column, outcome) for (_, column), outcome in outcomes.items())
    packages = {"torch": "torch", "Lightning": "pytorch-lightning", "accelerate": "accelerate"}
    named = {Outcome.PREVENTED, Outcome.REPORTED}
    unnamed = [
        row for row in ROWS if named.isdisjoint(outcomes[row, column] for column in (CHECK, SAFETRAIN))
    ]
    summary = _SUMMARY.format(
        count=len(ROWS),
        unnamed="; ".join(row.title[0].lower() + row.title[1:] for row in unnamed),
        patience=PATIENCE.seconds,
        totals=_table("Rows", ([each, *(counts[column, each] for column in COLUMNS)] for each in Outcome)),
    )
    tables = _TABLES.format(
        versions=", ".join(f"{name} {version(package)}" for name, package in packages.items()),
        sections="\n\n".join(_section(title, rows, outcomes) for title, rows in SECTIONS.items()),
    )
    return {SUMMARY: summary, TABLES: tables}


def read() -> dict[tuple[type[Game], str], Outcome]:
    """The outcomes that the page shows now."""
    text = TABLES.read_text(encoding="utf-8") if TABLES.exists() else ""
    return {
        (row, column): Outcome(cell.strip("*"))
        for row in ROWS
        for cells in re.findall(rf"(?m)^\| {re.escape(row.title)}(?: †)?(?: \(\d+\))? \| (.*) \|$", text)
        for column, cell in zip(COLUMNS, cells.split(" | "), strict=True)
        if cell != "-"
    }
