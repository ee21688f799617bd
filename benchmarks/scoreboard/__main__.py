"""Runs every fault under every tool, and writes docs/scoreboard.md and the README beside this file."""

from __future__ import annotations

import argparse

import torch

from benchmarks.scoreboard import judge, page


def main() -> None:
    rows = {row.__name__: row for row in page.ROWS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scoreboard", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help="run only these, and keep the page's other rows"
    )
    parser.add_argument("--verbose", action="store_true", help="print the message behind each outcome")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(rows)}.")

    torch.set_num_threads(1)
    outcomes = page.read() if options.rows else {}
    for name in options.rows or rows:
        print(f"{name}: {rows[name].title}")
        for column in judge.COLUMNS:
            if judge.applies(rows[name], column):
                judge.control(rows[name], column)
                outcome, message = judge.judge(rows[name], column)
                outcomes[rows[name], column] = outcome
                reason = " ".join(message.split()) if options.verbose else ""
                print(f"  {column.strip('`'):16} {outcome:10} {reason}".rstrip(), flush=True)
    for path, text in page.render(outcomes).items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
