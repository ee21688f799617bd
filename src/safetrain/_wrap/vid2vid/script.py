"""Cuts the loop over chunks of frames out of the user's train.py, in memory, so that a chunk can be retried.

The code that runs is theirs, with their file and line numbers. Only its outline is assumed:

    <history> = ....init_data(...)
    for <index> in <starts>:
        <inputs> = ....prepare_data(...)
        <body, which calls loss_backward(opt, loss, optimizer)>
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from safetrain._wrap.shared.terminal import InputError

Names = dict[str, Any]

HOOK = "_safetrain_sequence"
STEP = "_safetrain_step"


@dataclass(frozen=True)
class Assignment:
    """One of the script's statements, and the names that it sets."""

    code: CodeType
    names: tuple[str, ...]

    def run(self, scope: Names) -> Names:
        """What the statement sets. `scope` is left as it was."""
        scope = dict(scope)
        exec(self.code, scope)
        return {name: scope[name] for name in self.names if name in scope}


@dataclass(frozen=True)
class Script:
    program: CodeType
    """The whole file, with the loop replaced by `<results> = HOOK(<starts>, globals() | locals())`."""
    index: str
    history: Assignment
    inputs: Assignment
    body: Assignment
    """It calls `STEP()` where the weights must have stepped. Its `names` are the history, and what is read later."""
    used: frozenset[str]
    """The variables that the body uses."""


def take_apart(path: Path) -> Script:
    tree = ast.parse(path.read_bytes(), str(path))
    block, loop = _find_loop(tree, path)
    position = block.index(loop)
    history = [statement for statement in block[:position] if _calls(statement, "init_data")]
    prepared = next(n for n, statement in enumerate(loop.body) if _calls(statement, "prepare_data")) + 1
    if not history or not isinstance(loop.target, ast.Name):
        raise _unknown_outline(path)

    def assignment(statements: list[ast.stmt], names: Iterable[str]) -> Assignment:
        try:
            return Assignment(compile(ast.Module(statements, []), str(path), "exec"), tuple(sorted(names)))
        except SyntaxError as error:  # A break, continue or return of the user's own.
            raise InputError(
                f"{path}, line {error.lineno}: a chunk can't be retried if it leaves its loop early. "
                "Use an `if` around the rest of the loop instead."
            ) from error

    block[position] = ast.Pass()
    carried = _names(history, ast.Store)
    results = carried | (_names([loop], ast.Store) & _names([tree], ast.Load))
    body = assignment(_with_steps(loop.body[prepared:]), results)
    # Those that no chunk has set, such as the variable of an inner loop that never ran, become None.
    call = f"{HOOK}({ast.unparse(loop.iter)}, globals() | locals())"
    block[position] = ast.parse(f"{', '.join(body.names)}, = map({call}.get, {body.names})").body[0]
    for node in ast.walk(block[position]):
        ast.copy_location(node, loop.target)
    return Script(
        compile(tree, str(path), "exec"),
        loop.target.id,
        assignment(history, carried),
        assignment(loop.body[:prepared], _names(loop.body[:prepared], ast.Store)),
        body,
        frozenset(_names(loop.body[prepared:], ast.expr_context)),
    )


def _with_steps(statements: list[ast.stmt]) -> list[ast.stmt]:
    """Add `STEP()` after each run of statements that call loss_backward.

    What follows them, such as an EMA or a clamp that the user has added, then sees the stepped weights, as it should.
    """
    result: list[ast.stmt] = []
    for steps, run in itertools.groupby(statements, key=lambda statement: _calls(statement, "loss_backward")):
        result += run
        if steps:
            step = ast.parse(f"{STEP}()").body[0]
            for node in ast.walk(step):
                ast.copy_location(node, result[-1])
            result.append(step)
    return result


def _find_loop(tree: ast.Module, path: Path) -> tuple[list[ast.stmt], ast.For]:
    """The innermost loop that prepares data and steps, with the block that holds it."""
    found = [
        (block, loop)
        for node in ast.walk(tree)
        if isinstance(block := getattr(node, "body", None), list)
        for loop in block
        if isinstance(loop, ast.For) and _calls(loop, "prepare_data") and _calls(loop, "loss_backward")
    ]
    if not found:
        raise _unknown_outline(path)
    return found[-1]


def _unknown_outline(path: Path) -> InputError:
    return InputError(
        f"{path} has no loop that follows init_data and calls prepare_data and loss_backward, as "
        "NVIDIA/vid2vid's has had since 2019. Update the checkout."
    )


def _calls(tree: ast.AST, name: str) -> bool:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).rpartition(".")[2] == name for call in calls)


def _names(trees: Iterable[ast.AST], use: type[ast.expr_context]) -> set[str]:
    """The variables that are read or set, leaving out those that belong to a comprehension."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    private = {x for node in nodes if isinstance(node, ast.comprehension) for x in ast.walk(node.target)}
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, use) and x not in private}
