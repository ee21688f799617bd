"""The rows, and the page that shows their outcomes."""

# ruff: noqa: E501  (a row of a Markdown table is one line)

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

from benchmarks.scoreboard import gradients, placement, scale
from benchmarks.scoreboard.game import Game
from benchmarks.scoreboard.judge import COLUMNS, PATIENCE, Outcome

PATH = Path(__file__).parents[2] / "docs" / "scoreboard.md"
SECTIONS = {
    "Graphs, gradients and optimizers": gradients.ROWS,
    "Modes, devices and values": placement.ROWS,
    "Memory, ranks and the Trainer": scale.ROWS,
}
ROWS = [row for rows in SECTIONS.values() for row in rows]

Outcomes = Mapping[tuple[type[Game], str], Outcome]

_PAGE = """\
# Scoreboard

{count} faults that people have reported, each rebuilt as a small program and run under each tool.
`python -m benchmarks.scoreboard` writes this page, and with `--verbose` prints the message behind each cell.
It ran on a CPU, with {versions}. Rows marked † need a GPU,
and say what stood in for it.

These are the faults that safetrain was built for, and the others don't claim to find most of them. So the table shows
what it adds, and is no ranking of the tools. The last three rows count only in the columns that can run them.

{totals}

| Outcome | Meaning |
|---|---|
| prevented | The run ended with the weights, buffers and outputs of the correct program, as `torch.autograd.grad` gives them. |
| reported | It didn't, but an error, warning or log line named the mistake. Each row has one model-written pattern for that, used for every tool. |
| crashed | An error stopped it, and nothing named the mistake. |
| hung | A rank waited {patience} seconds for the other, whatever was said after that. |
| missed | It ran to its end with a wrong result, and nothing named the mistake. |

{sections}

## How each tool was used

| Column | The program |
|---|---|
| torch | The faulty loop. |
| `detect_anomaly` | The same under anomaly detection. Where backward fails, it also shows the forward pass's traceback, which isn't counted as naming the mistake. |
| Lightning | The same in manual optimization, with `toggle_optimizer` around each optimizer's code, `manual_backward` and `self.log`. The Trainer moves batches, sets modes for validation, casts and scales. `Tuner.scale_batch_size` meets a lack of memory. |
| accelerate | The same with `prepare`, `accelerator.backward` and its mixed precision. `find_executable_batch_size` meets a lack of memory. |
| `safetrain check` | The faulty loop, unedited. It only watches, so it prevents nothing. An error of torch's that names the mistake counts here too. |
| safetrain | The same networks, optimizers and losses, with their mistakes, given to `gan_step` under `oom_guard` and the three other guards, with `check_devices`, `evaluating` and `cat(device=)`. The `zero_grad`, `backward` and `step` calls are gone, and so are mistakes in them. |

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


def render(outcomes: Outcomes) -> str:
    counts = Counter((column, outcome) for (_, column), outcome in outcomes.items())
    packages = {"torch": "torch", "Lightning": "pytorch-lightning", "accelerate": "accelerate"}
    return _PAGE.format(
        count=len(ROWS),
        versions=", ".join(f"{name} {version(package)}" for name, package in packages.items()),
        patience=PATIENCE.seconds,
        totals=_table("Rows", ([each, *(counts[column, each] for column in COLUMNS)] for each in Outcome)),
        sections="\n\n".join(_section(title, rows, outcomes) for title, rows in SECTIONS.items()),
    )


def read() -> dict[tuple[type[Game], str], Outcome]:
    """The outcomes that the page shows now."""
    text = PATH.read_text(encoding="utf-8") if PATH.exists() else ""
    return {
        (row, column): Outcome(cell.strip("*"))
        for row in ROWS
        for cells in re.findall(rf"(?m)^\| {re.escape(row.title)}(?: †)?(?: \(\d+\))? \| (.*) \|$", text)
        for column, cell in zip(COLUMNS, cells.split(" | "), strict=True)
        if cell != "-"
    }
