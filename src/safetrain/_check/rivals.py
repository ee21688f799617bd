"""Finds a rival's gradient in an update, and a graph that was used after its weights had stepped.

That two optimizers use one backward pass is no fault: an encoder and its decoder do. Networks are rivals
only if their losses pull the same output of one of them, the *judge*, in opposite directions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain._check.recording import (
    ModuleOutput,
    OutputGradient,
    Pass,
    Recording,
    SeenOptimizer,
    Slot,
    TermGradient,
)
from safetrain._check.report import Finding
from safetrain._step.graph import Graph, terms_of
from safetrain._torch.nodes import Node
from safetrain._torch.watching import unobserved

UNANIMOUS = 0.9
_SOME = 0.25  # Real and fake samples may share one batch.
_MIRRORED = -0.7
_FEWEST_VALUES = 8  # Short vectors point in opposite directions by chance.
OFTEN = 1 / 3  # Of the updates. Labels are sometimes flipped, and hinge losses go flat.


class _Act(NamedTuple):
    record: Pass
    pull: OutputGradient

    def sign(self) -> int:
        """1 or -1 if it pulls all samples' scores one way."""
        return (self.pull.up >= UNANIMOUS) - (self.pull.down >= UNANIMOUS)

    def pulls(self, sign: int) -> bool:
        return sign != 0 and (self.pull.up if sign > 0 else self.pull.down) >= _SOME

    def mirrors(self, other: _Act) -> bool:
        """For judges that give no score, such as autoencoders."""
        one, two = self.pull.direction, other.pull.direction
        if one is None or two is None or one.shape != two.shape or len(one) < _FEWEST_VALUES:
            return False
        # Within one loss, any distance between two outputs does this.
        return self.record.kind != other.record.kind and float(one @ two) < _MIRRORED

    def calls(self) -> int:
        """A judge's own loss calls it more often than its rival's does: on real data as well."""
        return sum(pull.call.slot == self.pull.call.slot for pull in self.record.pulls)


class _Leak(NamedTuple):
    victim: SeenOptimizer
    rival: SeenOptimizer
    act: _Act
    into_judge: bool


def _by_slot(passes: Iterable[Pass], optimizers: int = -1) -> dict[Slot, list[_Act]]:
    """The pulls that reach these optimizers. Passes of one kind are alike, so the last of each will do."""
    slots: dict[Slot, dict[Hashable, _Act]] = {}
    for record in passes:
        for place, pull in enumerate(record.pulls):
            if pull.reaches & optimizers:
                slots.setdefault(pull.call.slot, {})[record.kind, place] = _Act(record, pull)
    return {slot: list(acts.values()) for slot, acts in slots.items()}


def _into_judge(
    recording: Recording, judge: SeenOptimizer, acts: list[_Act], everything: list[_Act]
) -> Iterator[_Leak]:
    """The judge's own losses pull real one way and fake the other. The generator's loss comes on top."""
    others = acts
    if all(act.pull.feeders for act in acts):
        # With nothing but generated data in the update, the judge's own loss may have been cleared unused.
        used = {record.kind for record in recording.passes if record.used_by & judge.bit}
        if not any(act.record.kind in used and not act.pull.feeders for act in everything):
            others = [*acts, *(act for act in everything if act.record.kind not in used)]
    has_lost_real = any(not other.pull.feeders for other in others[len(acts) :])
    for act in acts:
        for rival in recording.among(act.pull.feeders & (-1 if has_lost_real else act.record.used_by))[:1]:
            own = [
                other for other in others if not other.pull.feeders or other.record.kind != act.record.kind
            ]
            both_ways = all(any(other.pulls(sign) for other in own) for sign in (act.sign(), -act.sign()))
            if both_ways or any(act.mirrors(other) and act.calls() <= other.calls() for other in own):
                yield _Leak(judge, rival, act, into_judge=True)


def _into_generator(
    recording: Recording, generator: SeenOptimizer, acts: list[_Act], everything: list[_Act]
) -> Iterator[_Leak]:
    """The generator's own loss pulls the judge's output one way, and the judge's loss pulls it back."""
    real = {act.sign() for act in everything if not act.pull.feeders and not act.pull.call.input_is_cut}
    for act in acts:
        judges = act.pull.call.owners
        for rival in recording.among(judges & act.record.used_by)[:1]:
            for own in acts + (everything if real else []):
                if own.record.kind == act.record.kind or not own.pull.reaches & generator.bit:
                    continue
                # The generator's own loss asks for the score of real data. Failing that, it is known by
                # being kept out of the judge's update.
                is_apart = not own.record.used_by & judges
                by_score = act.pulls(-own.sign()) and (own.sign() in real if real else is_apart)
                if by_score or (
                    act.mirrors(own) and (act.calls() > own.calls() or (is_apart and own.record.used_by))
                ):
                    yield _Leak(generator, rival, act, into_judge=False)


def leaks(recording: Recording) -> Iterator[Finding]:
    everything = _by_slot(recording.passes)
    slots = [(update.owner, _by_slot(update.passes, update.owner.bit)) for update in recording.updates]
    updates = Counter(owner for owner, _ in slots)
    times: Counter[tuple[SeenOptimizer, SeenOptimizer]] = Counter()
    first: dict[tuple[SeenOptimizer, SeenOptimizer], _Leak] = {}
    for owner, groups in slots:
        found = {
            (leak.victim, leak.rival): leak
            for slot, acts in groups.items()
            for find in [_into_judge if acts[0].pull.call.owners & owner.bit else _into_generator]
            for leak in find(recording, owner, acts, everything.get(slot, acts))
        }
        times.update(found.keys())
        first = found | first
    for (victim, rival), leak in first.items():
        # With several judge steps to each of the generator's, only one of them can hold the leak. An optimizer
        # that never clears its gradients has been told so, and the same line cures both.
        if times[victim, rival] >= OFTEN * min(updates[victim], updates[rival]) and not victim.reuses:
            yield _worded(recording, leak)


def _worded(recording: Recording, leak: _Leak) -> Finding:
    victim, rival, call = (
        recording.trained_by(leak.victim),
        recording.trained_by(leak.rival),
        leak.act.pull.call,
    )
    optimizer = recording.names.get(leak.victim.optimizer) or "optimizer"
    message = (
        f"This backward pass is for {rival}, but it also fills the gradients of its rival {victim}, and "
        f"{recording.label(leak.victim)} applies them at {leak.victim.stepped}. So {victim} is partly trained "
        "to lose."
    )
    if leak.into_judge:
        network = "generator" if " " in rival else rival  # It may be a list of names.
        first = f"Pass `inputs=list({network}.parameters())` here"
    else:
        first = f"Detach the input of {rival} for its own loss, at {call.line}"
    fix = (
        f"{first}, or order the calls so: this pass, `{optimizer}.zero_grad()`, that optimizer's own pass, "
        "its step. `safetrain.gan_step` sends each loss to its own optimizer."
    )
    return Finding.at(leak.act.record.line, "rival-gradient", victim, message, fix)


def stale_graphs(recording: Recording) -> Iterator[Finding]:
    seen = set()
    for record in recording.passes:
        for call, reaches, owner in record.stale:
            # A wrong gradient that is cleared unused does no harm.
            if (record.failed or record.used_by & reaches) and (record.line, owner) not in seen:
                seen.add((record.line, owner))
                name = recording.names.of(call.network)
                outcome = "" if record.failed else " torch doesn't notice, and the gradient is used."
                message = (
                    f"This backward pass goes through {name}'s forward pass at {call.line}, but "
                    f"{recording.label(owner)} has changed {name}'s weights since, at {owner.stepped}.{outcome}"
                )
                fix = (
                    f"Run {name} again after its step, or detach its output if this loss isn't meant to "
                    "train it. Merely moving both steps to the end lets one loss leak into the other "
                    "network. Given both losses, `safetrain.gan_step` differentiates them before it steps."
                )
                yield Finding.at(record.line, "stale-graph", name, message, fix)


_ALIKE = (
    3  # A term that is weaker by more than this factor may be label smoothing, or a penalty on the score.
)

Gradients = tuple[Tensor | None, ...]


def watch_terms(
    record: Pass, graph: Graph, score: Node, call: ModuleOutput, feeders: int, hooks: ExitStack
) -> None:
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
            record.term_gradients.append(
                term_gradient := TermGradient(call, feeders, output, terms.index(term))
            )
            hooks.enter_context(term.register_prehook(partial(_note_weight, term_gradient)))
            hooks.enter_context(user.register_hook(partial(_note_term_gradient, term_gradient, place)))


def _note_weight(term_gradient: TermGradient, gradients: Gradients) -> None:
    if gradients[0] is not None:
        with unobserved(), torch.no_grad():
            term_gradient.weight = float(gradients[0].abs().sum())


def _note_term_gradient(term_gradient: TermGradient, place: int, gradients: Gradients, _: Gradients) -> None:
    if (gradient := gradients[place]) is not None and gradient.is_floating_point():
        with unobserved(), torch.no_grad():
            total, size = float(gradient.double().sum()), float(gradient.double().abs().sum())
        term_gradient.pull = total if abs(total) >= UNANIMOUS * size else 0


def _are_rivals(one: TermGradient, other: TermGradient) -> bool:
    return (
        one.call is other.call
        and one.output == other.output
        and one.term != other.term
        and one.pull > 0 > other.pull
        and 0 < max(one.weight, other.weight) <= _ALIKE * min(one.weight, other.weight)
        and max(one.pull, -other.pull) <= _ALIKE * min(one.pull, -other.pull)
    )


def _judges_real_data(passes: list[Pass], call: ModuleOutput) -> bool:
    """Whether these passes also pull the score of data that no trained network made, all one way."""
    real = [p for record in passes for p in record.pulls if p.call.slot == call.slot and not p.feeders]
    return any(max(pull.up, pull.down) >= UNANIMOUS for pull in real)


def added_rivals(recording: Recording) -> Iterator[Finding]:
    times: Counter[tuple[SeenOptimizer, SeenOptimizer]] = Counter()
    first: dict[tuple[SeenOptimizer, SeenOptimizer], tuple[Pass, ModuleOutput]] = {}
    for judge, passes in recording.updates:
        found = {
            (judge, generator): (record, term_gradient.call)
            for record in passes
            for term_gradient in record.term_gradients
            if term_gradient.call.owners & judge.bit
            and any(_are_rivals(term_gradient, other) for other in record.term_gradients)
            for generator in recording.among(term_gradient.feeders & record.used_by)[:1]
            if _judges_real_data(passes, term_gradient.call)
        }
        times.update(found.keys())
        first = found | first
    for (judge, generator), (record, call) in first.items():
        if times[judge, generator] >= OFTEN * min(judge.steps, generator.steps) and not judge.reuses:
            victim, rival = recording.trained_by(judge), recording.trained_by(generator)
            message = (
                f"This backward pass adds two losses that pull the score from {call.line} in opposite "
                f"directions, and both {recording.label(judge)} and {recording.label(generator)} apply the sum. So "
                f"{victim} and its rival {rival} are each partly trained to lose."
            )
            fix = (
                "ModuleOutput `backward(inputs=...)` on each loss, with the parameters of its own network. "
                "`safetrain.gan_step` sends each loss to its own optimizer."
            )
            yield Finding.at(record.line, "rival-gradient", victim, message, fix)
