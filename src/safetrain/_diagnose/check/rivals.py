"""Finds a rival's gradient in an update, and a graph that was used after its weights had stepped.

That two optimizers use one backward pass is no fault: an encoder and its decoder do. Networks are rivals
only if their losses pull the same output of one of them, the *judge*, in opposite directions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from safetrain._diagnose.check.report import Finding
from safetrain._diagnose.check.scene import Owner, Pass, Pull, Scene, Update

_UNANIMOUS = 0.9
_SOME = 0.25  # Real and fake samples may share one batch.
_MIRRORED = -0.7
_FEWEST_VALUES = 8  # Short vectors point in opposite directions by chance.
_OFTEN = 1 / 3  # Of the updates. Labels are sometimes flipped, and hinge losses go flat.


class _Act(NamedTuple):
    record: Pass
    pull: Pull

    def sign(self) -> int:
        """1 or -1 if it pulls all samples' scores one way."""
        return (self.pull.up >= _UNANIMOUS) - (self.pull.down >= _UNANIMOUS)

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
    victim: Owner
    rival: Owner
    act: _Act
    into_judge: bool


def _by_slot(update: Update) -> list[list[_Act]]:
    slots: dict[tuple[int, int], dict[Hashable, _Act]] = {}
    for record in update.passes:
        for place, pull in enumerate(record.pulls):
            if pull.reaches & update.owner.bit:  # Accumulated passes are alike, so one of a kind will do.
                slots.setdefault(pull.call.slot, {})[record.kind, place] = _Act(record, pull)
    return [list(acts.values()) for acts in slots.values()]


def _into_judge(scene: Scene, judge: Owner, acts: list[_Act]) -> Iterator[_Leak]:
    """The judge's own losses pull real one way and fake the other. The generator's loss comes on top."""
    for act in acts:
        for rival in scene.among(act.pull.feeders & act.record.used_by)[:1]:
            own = [
                o for o in acts if o is not act and (not o.pull.feeders or o.record.kind != act.record.kind)
            ]
            both_ways = all(any(other.pulls(sign) for other in own) for sign in (act.sign(), -act.sign()))
            if both_ways or any(act.mirrors(other) and act.calls() <= other.calls() for other in own):
                yield _Leak(judge, rival, act, into_judge=True)


def _into_generator(scene: Scene, generator: Owner, acts: list[_Act], real: set[Hashable]) -> Iterator[_Leak]:
    """The generator's own loss pulls the judge's output one way, and the judge's loss pulls it back."""
    for act in acts:
        slot, judges = act.pull.call.slot, act.pull.call.owners
        for rival in scene.among(judges & act.record.used_by)[:1]:
            for own in acts:
                if own.record.kind == act.record.kind:
                    continue
                # If the judge uses both passes, its own is the one that opposes what it is told of real data.
                shared = own.record.used_by & judges
                by_score = act.pulls(-own.sign()) and (not shared or (slot, own.sign()) in real)
                if by_score or (act.mirrors(own) and (not shared or act.calls() > own.calls())):
                    yield _Leak(generator, rival, act, into_judge=False)


def leaks(scene: Scene) -> Iterator[Finding]:
    slots = [(update.owner, _by_slot(update)) for update in scene.updates]
    real: set[Hashable] = {
        (act.pull.call.slot, act.sign())
        for owner, groups in slots
        for acts in groups
        for act in acts
        if act.pull.call.owners & owner.bit and not act.pull.feeders and not act.pull.call.input_is_cut
    }
    updates = Counter(owner for owner, _ in slots)
    times: Counter[tuple[Owner, Owner]] = Counter()
    first: dict[tuple[Owner, Owner], _Leak] = {}
    for owner, groups in slots:
        found = {
            (leak.victim, leak.rival): leak
            for acts in groups
            for leak in (
                _into_judge(scene, owner, acts)
                if acts[0].pull.call.owners & owner.bit
                else _into_generator(scene, owner, acts, real)
            )
        }
        times.update(found.keys())
        first = found | first
    for (victim, rival), leak in first.items():
        # With several judge steps to each of the generator's, only one of them can hold the leak. An optimizer
        # that never clears its gradients has been told so, and the same line cures both.
        if times[victim, rival] >= _OFTEN * min(updates[victim], updates[rival]) and not victim.reuses:
            yield _worded(scene, leak)


def _worded(scene: Scene, leak: _Leak) -> Finding:
    victim, rival, call = scene.trained_by(leak.victim), scene.trained_by(leak.rival), leak.act.pull.call
    optimizer = scene.names.get(leak.victim.optimizer) or "optimizer"
    message = (
        f"This backward pass is for {rival}, but it also fills the gradients of its rival {victim}, and "
        f"{scene.label(leak.victim)} applies them at {leak.victim.stepped}. So {victim} is partly trained "
        "to lose."
    )
    if leak.into_judge:
        fix = (
            f"Call `{optimizer}.zero_grad()` after this pass and before {victim}'s own, or pass "
            "`inputs=list(generator.parameters())` here. `safetrain.gan_step` sends each loss to its own "
            "optimizer."
        )
    else:
        fix = (
            f"Give {rival} a detached input for its own loss, at {call.line}, or call "
            f"`{optimizer}.zero_grad()` after this pass and before {victim}'s own. `safetrain.gan_step` "
            "sends each loss to its own optimizer."
        )
    return Finding.at(leak.act.record.line, "rival-gradient", victim, message, fix)


def stale_graphs(scene: Scene) -> Iterator[Finding]:
    seen = set()
    for record in scene.passes:
        for call, reaches, owner in record.stale:
            # A wrong gradient that is cleared unused does no harm.
            if (record.failed or record.used_by & reaches) and (record.line, owner) not in seen:
                seen.add((record.line, owner))
                name = scene.names.of(call.network)
                outcome = (
                    "torch refuses that"
                    if record.failed
                    else "torch didn't notice, and the gradient was used"
                )
                message = (
                    f"This backward pass goes through {name}'s forward pass at {call.line}, but "
                    f"{scene.label(owner)} has changed {name}'s weights since, at {owner.stepped}. "
                    f"{outcome}."
                )
                fix = (
                    f"Run {name} again after its step, or detach its output if this loss isn't meant to "
                    "train it. Merely moving both steps to the end lets one loss leak into the other "
                    "network. `safetrain.gan_step` differentiates every loss before it steps."
                )
                yield Finding.at(record.line, "stale-graph", name, message, fix)
