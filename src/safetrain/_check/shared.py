"""Finds two rivals' losses that were added up, and share one call of the judge.

The score then gets one gradient, their sum. So each term's pull is read where the two part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from safetrain._check.report import Finding
from safetrain._check.rivals import OFTEN, UNANIMOUS
from safetrain._check.scene import Call, Owner, Pass, Scene, Tug
from safetrain._step.graph import Graph, terms_of
from safetrain._torch.nodes import Node
from safetrain._torch.watching import unobserved

_ALIKE = (
    3  # A term that is weaker by more than this factor may be label smoothing, or a penalty on the score.
)

Gradients = tuple[Tensor | None, ...]


def watch_terms(record: Pass, graph: Graph, score: Node, call: Call, feeders: int, hooks: ExitStack) -> None:
    """If several terms of the loss use this score, note how each pulls it."""
    fork = score
    while len(users := set(graph.parents[fork])) == 1:
        (fork,) = users
    terms = terms_of(graph) if users else []
    for user in users:
        above = graph.above([user]).intersection(terms)
        if len(above) == 1:
            place = next(i for i, (child, _) in enumerate(graph.edges[user]) if child is fork)
            term, output = above.pop(), graph.edges[user][place][1]
            record.tugs.append(tug := Tug(call, feeders, output, terms.index(term)))
            hooks.enter_context(term.register_prehook(partial(_note_weight, tug)))
            hooks.enter_context(user.register_hook(partial(_note_pull, tug, place)))


def _note_weight(tug: Tug, gradients: Gradients) -> None:
    if gradients[0] is not None:
        with unobserved(), torch.no_grad():
            tug.weight = float(gradients[0].abs().sum())


def _note_pull(tug: Tug, place: int, gradients: Gradients, _: Gradients) -> None:
    if (gradient := gradients[place]) is not None and gradient.is_floating_point():
        with unobserved(), torch.no_grad():
            total, size = float(gradient.double().sum()), float(gradient.double().abs().sum())
        tug.pull = total if abs(total) >= UNANIMOUS * size else 0


def _are_rivals(one: Tug, other: Tug) -> bool:
    return (
        one.call is other.call
        and one.output == other.output
        and one.term != other.term
        and one.pull > 0 > other.pull
        and 0 < max(one.weight, other.weight) <= _ALIKE * min(one.weight, other.weight)
        and max(one.pull, -other.pull) <= _ALIKE * min(one.pull, -other.pull)
    )


def _judges_real_data(passes: list[Pass], call: Call) -> bool:
    """Whether these passes also pull the score of data that no trained network made, all one way."""
    real = [p for record in passes for p in record.pulls if p.call.slot == call.slot and not p.feeders]
    return any(max(pull.up, pull.down) >= UNANIMOUS for pull in real)


def added_rivals(scene: Scene) -> Iterator[Finding]:
    times: Counter[tuple[Owner, Owner]] = Counter()
    first: dict[tuple[Owner, Owner], tuple[Pass, Call]] = {}
    for judge, passes in scene.updates:
        found = {
            (judge, generator): (record, tug.call)
            for record in passes
            for tug in record.tugs
            if tug.call.owners & judge.bit and any(_are_rivals(tug, other) for other in record.tugs)
            for generator in scene.among(tug.feeders & record.used_by)[:1]
            if _judges_real_data(passes, tug.call)
        }
        times.update(found.keys())
        first = found | first
    for (judge, generator), (record, call) in first.items():
        if times[judge, generator] >= OFTEN * min(judge.steps, generator.steps) and not judge.reuses:
            victim, rival = scene.trained_by(judge), scene.trained_by(generator)
            message = (
                f"This backward pass adds two losses that pull the score from {call.line} in opposite "
                f"directions, and both {scene.label(judge)} and {scene.label(generator)} apply the sum. So "
                f"{victim} and its rival {rival} are each partly trained to lose."
            )
            fix = (
                "Call `backward(inputs=...)` on each loss, with the parameters of its own network. "
                "`safetrain.gan_step` sends each loss to its own optimizer."
            )
            yield Finding.at(record.line, "rival-gradient", victim, message, fix)
