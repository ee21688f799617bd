# ruff: noqa: E501 - the rows of a Markdown table can't be wrapped
"""Writes the troubleshooting page: `python docs/troubleshooting.py > docs/troubleshooting.md`."""

from __future__ import annotations

from safetrain._explain.known import OWN, Case, Known
from safetrain._explain.table import SECTIONS
from safetrain._text import paragraph

_OPENING = """\
# Troubleshooting

<!-- Written from src/safetrain/_explain/table.py: python docs/troubleshooting.py > docs/troubleshooting.md -->

Search this page for your error's words, or let [`safetrain explain`](cli.md#explain) do it:

```text
python train.py > train.log 2>&1
safetrain explain train.log
```

## No error, but it doesn't learn

Most faults in a GAN's loop raise nothing. [`safetrain check train.py`](check.md) looks for all of these.

| Symptom | Likely cause |
| --- | --- |
| The discriminator never gets ahead, or got worse after an in-place error was cured | The generator's loss leaks into the discriminator's update. |
| Outputs are blurry, as if there were no adversarial loss | The fake is detached in the generator's loss. |
| The losses swing ever wider | Gradients are never cleared, or a gradient penalty has no graph. |
| One loss stays flat | Its network is in no optimizer, or its optimizer never steps or holds replaced parameters. |
| It learns very slowly under mixed precision | Gradients are clipped before `scaler.unscale_`. |
| Training changes after the first validation | The model stayed in eval mode. |
| Memory creeps up | Stored losses keep their graphs. |"""


def _advice(row: Known | Case) -> list[str]:
    parts = {"": row.cause, "**Fix.** ": row.fix, "**Prevent.** ": row.prevent}
    return [paragraph(label + text, indent=0) for label, text in parts.items() if text]


def render() -> str:
    blocks = [_OPENING]
    for title, rows in SECTIONS.items():
        blocks.append(f"## {title}")
        for row in rows:
            blocks += ["### " + row.symptom.replace("__", r"\_\_"), *_advice(row)]
            for case in row.cases:
                blocks += [f"#### {case.title}", *_advice(case)]
    blocks += [
        "## safetrain's own errors and warnings",
        "Each one's message names what is at fault, and says what to change.",
    ]
    blocks.append(
        "\n".join(
            ["| Class | Meaning |", "| --- | --- |", *(f"| `{row.symptom}` | {row.cause} |" for row in OWN)]
        )
    )
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(render())
