"""Finds faults in the game between two networks: a leak, a shared aim, and a fake shown to the wrong discriminator.

The *judge* is the network in which a loss ends: a discriminator, or an actor's critic. The *generator* is what made the
judge's input. That one backward pass trains both is no fault in itself, since an encoder and its decoder are trained
so. It is a leak if the script shows elsewhere that they have losses of their own:

    bce(D(fake.detach()), 0)    is D's own loss, as it is kept from G;
    bce(D(fake), 1)             is G's own loss, if D's gradient from it is cleared unused.

If only one of the two has a loss of its own, the shared pass is the other's, and the first is the victim.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from torch import nn

from safetrain._check.paths import Aim, aim_of, differ
from safetrain._check.recording import REAL, Pass, Path, Recording, Stack, line_of, union
from safetrain._check.report import Finding, Line

# A term that is weaker than another by more than this factor may be label smoothing, or a penalty on the score.
_ALIKE = 3


@dataclass(eq=False)
class _Route:
    """One path of one kind of pass, over all iterations."""

    passes: list[Pass]
    applied: int  # The parameters that were ever stepped with this kind of pass.
    head: int
    paths: list[Path] = field(default_factory=list)
    reach: int = 0
    origins: int = 0
    trains: int = 0

    @property
    def kind(self) -> Hashable:
        return self.passes[0].kind

    @property
    def line(self) -> Line:
        """Where the judge is called."""
        output = self.paths[0].output
        return output.line if output else self.passes[0].line

    @property
    def trains_judge(self) -> bool:
        return self.head & self.trains != 0

    @property
    def cut_from(self) -> int:
        """The parameters that made its input and learn nothing from it, by a `detach` or a `zero_grad`."""
        return (self.origins | self.reach) & ~self.trains & ~REAL

    def shows_data(self, generator: int) -> bool:
        """Whether some of the judge's input here isn't from this generator."""
        return self.origins & REAL != 0 or not (self.origins | self.reach) & generator

    @cached_property
    def aim(self) -> Aim | None:
        return aim_of([path.gradient for path in self.paths if path.gradient])

    def restores(self) -> bool:
        """Whether the loss brings a whole output nearer to a target, as a decoder's does."""
        return all(path.nears_target for path in self.paths) and self.aim is None

    def has_opposed_terms(self) -> bool:
        """Whether two terms of about the same weight want different things of these very scores."""
        aims = [
            (
                first.weight,
                aim_of([p.term_gradients[term].gradient for p in self.paths if term in p.term_gradients]),
            )
            for term, first in self.paths[-1].term_gradients.items()
        ]
        return any(
            differ(one, other) and 0 < max(a, b) <= _ALIKE * min(a, b)
            for (a, one), (b, other) in combinations(aims, 2)
        )


def _routes(recording: Recording) -> list[_Route]:
    routes: dict[Hashable, _Route] = {}
    for passes in recording.by_kind():
        applied = union(record.applied for record in passes)
        # A pass that still waits in the gradients doesn't show yet whom it trains.
        if not applied and not any(record.cleared for record in passes):
            continue
        for record in passes:
            for place, path in enumerate(record.paths):
                route = routes.setdefault((record.kind, place, path.head), _Route(passes, applied, path.head))
                route.paths.append(path)
                route.reach |= path.reach
                route.origins |= path.origins
                route.trains |= path.reach & ~path.frozen & applied
    return list(routes.values())


class _Player(IntEnum):
    JUDGE = 0
    GENERATOR = 1


class _Leak(NamedTuple):
    route: _Route
    generator: int
    victim: _Player
    own: _Route  # The victim's own loss.


def _leak(recording: Recording, shared: _Route, judge: int, routes: list[_Route]) -> _Leak | None:
    """Decide whether a route that trains the judge is meant to, and likewise for the generator."""
    generator = shared.reach & ~judge & recording.held
    related = [route for route in routes if route.reach & shared.head and route is not shared]
    same_head = [route for route in related if route.head == shared.head]
    judges_own = [route for route in related if route.trains_judge and not route.trains & generator]
    on_fakes = [route for route in judges_own if route.cut_from & generator]
    on_data = [route for route in related if route.trains_judge and route.shows_data(generator)]
    # A part that both players use, such as a text encoder, may learn from both. The generator as a whole may not.
    spared = union(r.cut_from for r in (shared, *related) if r.kind == shared.kind) & ~shared.applied & ~judge
    others = [r for r in routes if r.kind != shared.kind and r.head & shared.reach and r.trains & generator]
    others = [route for route in others if not route.trains & spared]
    generators_own = [route for route in others if not route.trains_judge]

    def blame(victim: _Player, own: list[_Route]) -> _Leak:
        return _Leak(shared, generator, victim, own[0])

    def opposes(rivals: list[_Route]) -> bool:
        return any(differ(shared.aim, route.aim) for route in rivals if route.head == shared.head)

    def has_data(route: _Route) -> bool:
        """A loss that also scores real data is the judge's."""
        return any(other.kind == route.kind and other.shows_data(generator) for other in same_head)

    # 1. A player's own loss never reaches it, and it learns from its rival's alone.
    lost = [r for r in same_head if (r.reach | r.origins) & generator and has_data(r)]
    if lost and not on_data and not on_fakes and not has_data(shared):
        return blame(_Player.JUDGE, lost)
    if not shared.applied & generator:
        return None
    lost = [r for r in same_head if r.reach & generator and not r.trains and not has_data(r)]
    if lost and has_data(shared) and not others:
        return blame(_Player.GENERATOR, lost)

    # 2. One player has a loss of its own. With no real data and one aim, they would be an encoder and its head.
    is_restorer = all(route.restores() for route in (shared, *on_fakes))
    if on_fakes and not generators_own and not is_restorer and (on_data or opposes(on_fakes)):
        return blame(_Player.JUDGE, on_fakes)
    if generators_own and (has_data(shared) or (not on_fakes and (on_data or opposes(generators_own)))):
        return blame(_Player.GENERATOR, generators_own)

    # 3. One player has stepped with this pass and moved on, and it lingers in the other's gradients.
    if own := _left_over(shared, shared.head, generator, [r for r in related if r.trains_judge]):
        return blame(_Player.JUDGE, judges_own or own)
    if own := _left_over(shared, generator, shared.head, others):
        return blame(_Player.GENERATOR, own)

    # 4. No detached fake was seen: it went through NumPy or a replay buffer, or there is none. Only now does it
    # matter what the losses ask for, and the two must be known to be separate networks.
    output = shared.paths[0].output
    is_apart = set(recording.holding(shared.head)).isdisjoint(recording.holding(generator))
    if generators_own or not on_data or not (is_apart or (output and not output.mask & generator)):
        return None
    is_actors_loss = shared.paths[0].is_linear and any(not r.paths[0].is_linear for r in judges_own)
    if is_actors_loss or any(differ(a.aim, b.aim) for a, b in combinations(judges_own, 2)):
        return blame(_Player.JUDGE, judges_own)
    if shared.has_opposed_terms():
        return blame(_Player.JUDGE, [shared])
    twins = [r for r in same_head if r.trains_judge and r.reach == shared.reach and not r.origins]
    if not opposes(twins):
        return None
    # Both losses reach both networks. The generator's is the one that asks for the score of real data.
    is_generators = any(differ(shared.aim, route.aim) is False for route in on_data)
    return blame(_Player.JUDGE if is_generators else _Player.GENERATOR, twins)


def _left_over(shared: _Route, victim: int, other: int, own: list[_Route]) -> list[_Route]:
    """The victim's own routes with which this one is applied, after the other player has stepped and moved on."""
    for record in shared.passes:
        first = min(
            (update.after for update in record.updates if update.optimizer.mask & other), default=math.inf
        )
        for update in record.updates:
            found = [route for route in own if route.kind != shared.kind and route.kind in update.kinds]
            if found and update.optimizer.mask & victim and update.after > first:
                return found
    return []


def _leaks(recording: Recording, routes: list[_Route]) -> Iterator[Finding]:
    # A judge is what one loss reaches when the generator is cut off, or what is left of a path without it.
    judges = {mask for r in routes for mask in (r.reach, r.trains if r.trains_judge else r.reach & ~r.trains)}
    generators = union(route.trains for route in routes if not route.trains_judge)
    found: dict[Stack, list[_Leak]] = {}
    for shared in routes:
        if not shared.trains_judge or shared.head & generators or shared.passes[0].by_gan_step:
            continue
        for judge in sorted(judges, key=int.bit_count):
            generator = shared.reach & ~judge & recording.held
            is_meant = not generator & ~recording.reversed or shared.head & recording.reversed
            if judge & shared.head and not is_meant and (leak := _leak(recording, shared, judge, routes)):
                found.setdefault(shared.passes[0].stack, []).append(leak)
                break
    for leaks in found.values():
        victim = min(leak.victim for leak in leaks)
        if finding := _worded(recording, [leak for leak in leaks if leak.victim == victim]):
            yield finding


def _widened(recording: Recording, mask: int, rival: int) -> int:
    """The whole networks that these parameters are part of. Feature matching reaches only a part of D."""
    for _, network in recording.names.things():
        if isinstance(network, nn.Module):
            own = recording.mask(p for p in network.parameters() if id(p) in recording.holders)
            if own & mask and not own & rival and recording.holding(own) == recording.holding(own & mask):
                mask |= own
    return mask


def _whole(recording: Recording, mask: int, rival: int) -> str:
    return recording.describe(recording.parameters(_widened(recording, mask, rival)))


def _inputs(recording: Recording, applied: int, victim: int, rival: str) -> str:
    """The `inputs=` that keeps a pass from its victim, and still trains every other network that it trained."""
    left = applied & ~victim
    masks = [
        (
            name,
            recording.mask(p for p in network.parameters() if p.requires_grad or id(p) in recording.holders),
        )
        for name, network in recording.names.things()
        if isinstance(network, nn.Module)
    ]
    calls = []
    for name, mask in sorted(masks, key=lambda pair: -pair[1].bit_count()):
        if mask & left and not mask & victim:
            calls.append(f"{name}.parameters()")
            left &= ~mask
    if left or not calls:
        return f"the parameters of {recording.describe(recording.parameters(applied & ~victim)) or rival} as `inputs=`"
    return f"`inputs=list({calls[0]})`" if len(calls) == 1 else f"`inputs=[*{', *'.join(calls)}]`"


def _lines(shared: Pass, own: Pass) -> tuple[Line, Line]:
    """Where two passes are started. If one helper starts both, that is where it is called."""
    for depth, (one, other) in enumerate(zip(shared.stack, own.stack, strict=False)):
        if one != other:
            return line_of(shared.stack[depth:]), line_of(own.stack[depth:])
    return shared.line, own.line


def _worded(recording: Recording, leaks: list[_Leak]) -> Finding | None:
    shared, _, player, own = leaks[0]
    generator = union(leak.generator for leak in leaks)
    judge = union(leak.route.reach for leak in leaks) & ~generator & recording.held
    harmed, other = (judge, generator) if player is _Player.JUDGE else (generator, judge)
    updates = [
        update for record in shared.passes for update in record.updates if update.optimizer.mask & harmed
    ]
    update = next((update for update in updates if own.kind in update.kinds), updates[0])
    # One that never clears its gradients has been told so, and the same line cures both.
    if update.optimizer.reuses:
        return None
    victim, rival = _whole(recording, harmed, other), _whole(recording, other, harmed)
    line, own_line = _lines(shared.passes[0], own.passes[0])
    label, inputs = (
        recording.label(update.optimizer),
        _inputs(recording, shared.applied, _widened(recording, harmed, other), rival),
    )
    what = f"is for {rival}, but it also fills the gradients of its rival {victim}"
    if own.kind == shared.kind:
        what = f"adds the loss of {rival} to that of its rival {victim}. Both fill the gradients of {victim}"
        fix = "Call `backward(inputs=...)` on each of the two losses, with the parameters of its own network."
    elif not own.applied & harmed:
        fix = (
            f"{victim} never gets its own loss, from {own_line}. See that each optimizer holds its own network, "
            "and steps after that network's backward pass, before its gradients are cleared."
        )
    elif update.optimizer.mask & other:
        fix = f"{label} holds both networks. Give each its own optimizer, or pass {inputs} to this `backward()`."
    elif own.kind not in update.kinds:
        fix = f"Remove that step of {label}, or pass {inputs} to this `backward()`."
    else:  # Another order of the calls cures only some loops. In others it moves the leak to the rival.
        fix = f"Pass {inputs} to this `backward()`."
    message = f"This backward pass {what}, and {label} applies them at {update.line}."
    message += f" That partly trains {victim} to lose."
    fix += " `safetrain.gan_step` sends each loss to its own optimizer."
    return Finding.at(line, "rival-gradient", victim, message, fix)


def _same_aims(recording: Recording, routes: list[_Route]) -> Iterator[Finding]:
    for route in routes:
        generator = route.trains
        if route.trains_judge or not generator or (generator | route.head) & recording.reversed:
            continue
        learning = [r for r in routes if r.reach & route.head and r.trains_judge and not r.trains & generator]
        # Under feature matching, the generator's loss ends at one of the judge's inner layers.
        same_head = [r for r in learning if r.head == route.head]
        own = same_head or learning
        fakes = [r for r in own if r.cut_from & generator]
        data = [r for r in own if r.shows_data(generator)]
        if not fakes or not any(r.aim for r in data):
            continue
        judge = fakes[0].reach & ~generator & recording.held
        judge_name, name = _whole(recording, judge, generator), _whole(recording, generator, judge)
        if all(differ(a.aim, b.aim) is False for a in fakes for b in data):
            message = (
                f"The loss of {judge_name} asks for the same score for the generated samples here as for the real "
                f"data at {data[0].line}. So it never learns to tell them apart, and {name} learns nothing from it."
            )
            fix = "Give real and generated samples different labels, or opposite signs."
            yield Finding.at(fakes[0].line, "same-direction", judge_name, message, fix)
        elif same_head and all(differ(route.aim, r.aim) is False for r in fakes):
            message = (
                f"The loss of {name} pulls this score the same way as the loss of {judge_name} does at "
                f"{fakes[0].line}. So {name} is trained to look fake, and helps its rival."
            )
            fix = f"In the loss of {name}, use the label or the sign that real data has at {data[0].line}"
            if all(r.aim is None or r.aim.target > 0.5 for r in data):
                fix += ": `bce(D(fake), ones)`, or `-D(fake).mean()`."
            else:
                fix += f". That asks for a low score, so the loss of {judge_name} may be the reversed one."
            yield Finding.at(route.line, "same-direction", name, message, fix)


def _crossed(recording: Recording, routes: list[_Route]) -> Iterator[Finding]:
    """A judge scores a generator's samples, although it only ever learns from those of another generator.

    A student that borrows its teacher's judge does so on purpose. It has no judge of its own, and the teacher asks too.
    """
    asked = [route for route in routes if not route.trains_judge and route.trains]
    learning = [route for route in routes if route.trains_judge]
    generators = union(route.trains for route in asked)
    for route in asked:
        own = [r for r in learning if r.reach & route.head]
        judge = union(r.trains for r in own)
        known = union(r.cut_from for r in own) & recording.held & ~judge
        if not known or judge & route.trains or known & (route.reach | route.origins):
            continue
        proper = [r for r in learning if r.cut_from & route.trains and r.trains & ~route.trains]
        serves_its_own = any(r.head & judge and r.trains & known for r in asked)
        if not proper and (serves_its_own or not known & generators):
            continue
        # Of several judges, the one that isn't asked is the one that was meant.
        proper.sort(key=lambda other: any(r.head & other.reach and r.trains & route.trains for r in asked))
        generator = proper[0].cut_from & route.trains if proper else route.trains
        name, wrong = _whole(recording, generator, known | judge), _whole(recording, judge, known | generator)
        message = (
            f"{wrong} scores the output of {name} here, but it has never been trained on that: it learns from "
            f"the output of {_whole(recording, known, generator | judge)}."
        )
        if proper:
            right = _whole(recording, proper[0].trains, judge | generator)
            message += f" The one that learns from {name} is {right}, at {proper[0].line}."
            fix = f"In this loss, give the output of {name} to {right}."
        else:
            line = next(r.line for r in own if r.cut_from & known)
            fix = f"At {line}, train {wrong} on the output of {name}."
        yield Finding.at(route.line, "wrong-discriminator", name, message, fix)


def findings(recording: Recording) -> Iterator[Finding]:
    routes = _routes(recording)
    leaks = list(_leaks(recording, routes))
    yield from leaks
    if not leaks:  # After a leak it isn't clear which loss is whose.
        yield from _same_aims(recording, routes)
        yield from _crossed(recording, routes)
