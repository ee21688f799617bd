"""Finds what never happens: a network that nothing trains, and an optimizer or a scheduler that doesn't step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from safetrain._check.names import listed
from safetrain._check.recording import Recording, SeenOptimizer, union
from safetrain._check.report import Finding, Line
from safetrain._text import count

_ZERO_STEPS = 10  # Running. Fewer may be a hinge that is flat for a while.
_FEWEST = 3  # Steps, if the whole run has fewer than that.


@dataclass
class Verdict:
    """What the rules have found so far. Any `unseen` note makes the exit status 2."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    unseen: list[Finding] = field(default_factory=list)  # Notes about training that check didn't see.
    explained: int = 0  # The parameters of the optimizers that the findings are about.


class SeenScheduler(NamedTuple):
    scheduler: Any
    built: Line
    first_epoch: int | None  # Its `last_epoch` then, which each step raises.


def _start_earlier(option: str) -> str:
    return f"If it starts later on purpose, make it start early for the check, or raise {option}."


def _running(recording: Recording) -> set[int]:
    return {id(p) for ran in recording.modules.values() for p in ran.module.parameters()}


def _stuck(recording: Recording) -> dict[int, Tensor]:
    """The parameters that get gradients and stay as they are."""
    # Changes are counted at steps. A single one may be a clamp, or weights being loaded.
    moving = min(2, recording.most_steps() - 1) if recording.tick else 1
    return {
        key: weight.parameter
        for key, weight in recording.weights.items()
        if weight.had_gradient and weight.stepped_at < 0 and weight.changes < moving
    }


def wastes_a_loss(recording: Recording, seen: SeenOptimizer) -> bool:
    """Whether some backward pass fills this optimizer's gradients time after time, and no step ever uses it."""
    return any(
        not union(record.applied for record in passes)
        and sum(record.cleared & seen.mask != 0 for record in passes) >= _FEWEST
        for passes in recording.by_kind()
    )


def judge(recording: Recording, *, is_over: bool, is_long: bool) -> Verdict:
    """Find parameters that get gradients and don't learn.

    An optimizer that hasn't stepped may only be waiting for its turn. It is at fault if no step is to come
    (`is_over`), or if the others have stepped for a long time (`is_long`) while its own loss was thrown away.
    """
    result, stuck = Verdict(), _stuck(recording)
    # With no step at all, the script may not be one that trains.
    unowned = {key: value for key, value in stuck.items() if key not in recording.holders and recording.tick}
    # FSDP computes with gathered copies of the parameters that the optimizer holds.
    indirect = [
        seen for seen in recording.optimizers.values() if seen.steps_with_gradients and not seen.followed
    ]
    shapes = {parameter.shape for seen in indirect for parameter in seen.parameters()}
    unowned = {key: value for key, value in unowned.items() if value.shape not in shapes}
    waiting: dict[SeenOptimizer, list[Tensor]] = {}
    for key, parameter in stuck.items():
        holders = recording.holders.get(key, ())
        if holders and not any(seen.steps or seen.is_wrapped for seen in holders):
            waiting.setdefault(holders[-1], []).append(parameter)
    for seen in recording.optimizers.values():
        if seen in waiting and (is_over or (is_long and wastes_a_loss(recording, seen))):
            result.findings.append(_never_steps(recording, seen, waiting[seen]))
        elif seen.steps and (successors := _successors(recording, seen, unowned)):
            result.findings.append(_replaced(recording, seen, successors))
            unowned = {key: value for key, value in unowned.items() if key not in successors}
        elif seen.zero_steps >= max(_FEWEST, min(_ZERO_STEPS, seen.steps)):
            result.findings.append(_zero_gradient(recording, seen))
        else:
            continue
        result.explained |= seen.mask
    _judge_unowned(recording, unowned, result)
    return result


def _never_steps(recording: Recording, seen: SeenOptimizer, parameters: list[Tensor]) -> Finding:
    network, label = recording.describe(parameters), recording.label(seen)
    weights = [recording.weights[id(parameter)] for parameter in parameters]
    span = f"{count(recording.most_steps(), 'step')} of the others" if recording.tick else "the whole run"
    message = (
        f"Gradients reach {network} (at {weights[0].line}), but {label} didn't step once in {span}. Those "
        "parameters never learn."
    )
    fix = f"Call `step()` on {label} after its backward pass. {_start_earlier(recording.words.wait)}"
    if any(weight.non_finite for weight in weights):
        fix = (
            "Its gradients are NaN or infinite, which makes a GradScaler skip the step. "
            "`torch.autograd.set_detect_anomaly(True)` names the operation."
        )
    return Finding.at(seen.built, "never-steps", network, message, fix)


def _zero_gradient(recording: Recording, seen: SeenOptimizer) -> Finding:
    network = recording.trained_by(seen)
    message = (
        f"This loss isn't zero, but the gradient that it gives {network} was exactly zero in the last "
        f"{count(seen.zero_steps, 'step')} of {recording.label(seen)}. So {network} learns nothing."
    )
    fix = (
        "Look between the network and the loss for a saturated sigmoid, a `clamp`, a `round` or `sign`, or ReLUs "
        "that are all off. In place of `log(sigmoid(x))`, use `binary_cross_entropy_with_logits`."
    )
    return Finding.at(seen.zero_from or seen.built, "zero-gradient", network, message, fix)


def _successors(recording: Recording, seen: SeenOptimizer, unowned: dict[int, Tensor]) -> dict[int, Tensor]:
    """The parameters that have taken the place of this optimizer's, if some of those are in no running module."""
    running = _running(recording)
    orphans = [
        p
        for p in seen.parameters()
        if id(p) not in running and id(p) not in recording.weights and p.grad is None
    ]
    if not orphans:
        return {}
    shapes = Counter(parameter.shape for parameter in orphans)
    for ran in recording.covering(unowned):
        own: dict[int, Tensor] = {id(p): p for p in ran.module.parameters() if id(p) in unowned}
        if Counter(parameter.shape for parameter in own.values()) == shapes:
            return own
    # A new head has other shapes. It is known by its place: the rest of its network is this optimizer's.
    if any(recording.names.get(orphan) for orphan in orphans):
        return {}  # They still have a home, in a network that hasn't run yet.
    for ran in recording.modules.values():
        keys = [id(parameter) for parameter in ran.module.parameters()]
        if {recording.holders.get(key) for key in keys} == {None, (seen,)}:
            return {key: unowned[key] for key in keys if key in unowned}
    return {}


def _replaced(recording: Recording, seen: SeenOptimizer, successors: dict[int, Tensor]) -> Finding:
    network = recording.describe(successors.values())
    message = (
        f"{recording.label(seen)} holds parameters that no running network uses, while those of {network} get "
        "gradients and are in no optimizer. They were replaced after the optimizer was built, so they "
        "never learn."
    )
    fix = (
        "Build the optimizer last: after replacing layers, copying the model, or loading with `assign=True`."
    )
    return Finding.at(seen.built, "replaced-parameters", network, message, fix)


def _judge_unowned(recording: Recording, unowned: dict[int, Tensor], result: Verdict) -> None:
    # A network may also have parameters that no loss uses, or whose gradient is zero.
    outside = _running(recording) - recording.holders.keys()
    groups: dict[tuple[Line, bool], list[str]] = {}
    left = dict(unowned)
    for ran in recording.covering(outside):
        keys = [id(p) for p in ran.module.parameters() if left.pop(id(p), None) is not None]
        # A perceptual network or a backbone is often left with requires_grad=True.
        is_fixed = not ran.in_train_mode or recording.loaded.issuperset(keys)
        if keys:
            groups.setdefault((ran.line, is_fixed), []).append(recording.names.of(ran.module))
    for key, parameter in left.items():
        # A parameter that is made anew for each pass is an input, not a weight.
        if (name := recording.names.get(parameter)) is not None and "." in name:
            groups.setdefault((recording.weights[key].line, key in recording.loaded), []).append(name)
    fixed = [(line, name) for (line, is_fixed), names in groups.items() if is_fixed for name in names]
    if fixed:
        network = listed(name for _, name in fixed)
        message = (
            f"Gradients reach {network}, but no optimizer holds those parameters. Since they were loaded or "
            "ran in eval mode, that is taken as meant; `requires_grad_(False)` would say so, and save time."
        )
        result.notes.append(Finding.at(fixed[0][0], "no-optimizer", network, message))
    for (line, is_fixed), names in groups.items():
        if not is_fixed:
            network = listed(names)
            message = f"Gradients reach {network}, but no optimizer holds those parameters: they never learn."
            fix = (
                "Add its parameters to an optimizer. If it sits in a plain list or dict, use "
                "`nn.ModuleList` or `nn.ModuleDict`: `parameters()` and `to()` don't look in those. If it "
                "is meant to stay fixed, call `requires_grad_(False)` on it."
            )
            result.findings.append(Finding.at(line, "no-optimizer", network, message, fix))


def judge_idle(recording: Recording, result: Verdict, *, fewest_steps: int) -> None:
    """Optimizers that did nothing, where no other finding says why, and those that can't be judged."""
    running = _running(recording)
    dead = {finding.network for finding in result.findings if finding.kind == "dead-term"}
    for seen in recording.optimizers.values():
        keys = set(map(id, seen.parameters()))
        weights = [recording.weights[key] for key in keys & recording.weights.keys()]
        label, network = recording.label(seen), recording.trained_by(seen)
        if seen.steps_with_gradients and (not seen.followed or seen.mask & recording.overwritten):
            message = (
                f"The gradients of {label} don't come straight from `backward()` (as with FSDP, master weights "
                "or a `.grad` that is assigned), so which losses they hold wasn't judged."
            )
            result.notes.append(Finding.at(seen.built, "not-followed", network, message))
        if seen.mask & result.explained or not seen.is_expected():
            continue
        if seen.steps < fewest_steps:
            what = "stepped only once" if seen.steps else "didn't step"
            message = f"{label} {what}, so the training of {network} wasn't judged."
            fix = f"{_start_earlier(recording.words.wait)} If it isn't needed, don't build it."
            result.unseen.append(Finding.at(seen.built, "idle-optimizer", network, message, fix))
        if seen.steps_with_gradients or seen.stepped is None:
            continue
        had_gradient = not seen.was_switched_off and any(weight.had_gradient for weight in weights)
        is_cut_off = not weights and not keys.isdisjoint(running)
        if network in dead or (is_cut_off and dead):
            continue  # That finding shows where the cut is.
        if not (had_gradient or is_cut_off):  # A loss whose factor starts at 0, or a network that hasn't run.
            message = f"{label} had no gradient in any step, so the training of {network} wasn't judged."
            fix = f"Its loss may have a factor of zero. {_start_earlier(recording.words.steps)}"
            result.unseen.append(Finding.at(seen.built, "idle-optimizer", network, message, fix))
            continue
        reason = (
            "they are cleared between `backward()` and `step()`" if had_gradient else "no loss reaches it"
        )
        message = f"{label} steps, but finds no gradients in {network}: {reason}."
        fix = (
            "Clear, then call `backward()`, then step; and see that this is the optimizer of that loss's network."
            if had_gradient
            else f"Remove the `detach()` or `no_grad` between {network} and its loss, or unfreeze it."
        )
        result.findings.append(Finding.at(seen.stepped, "idle-optimizer", network, message, fix))


def judge_stopped_weights(recording: Recording, result: Verdict) -> None:
    """Weights that learned in the first steps, and haven't since, although their layers still run.

    If they are frozen, that is a fault. If not, their loss may be one that only every so many steps use.
    """
    for seen in recording.optimizers.values():
        if seen.stepped is None or seen.is_discarded or seen.mask & result.explained:
            continue
        most = max(_FEWEST, seen.steps / 2)
        layers = (ran.module for ran in recording.modules.values() if ran.tick > seen.last_tick - _FEWEST)
        running = {id(p) for layer in layers for p in layer.parameters(recurse=False)}
        weights = [recording.weights[key] for key in map(id, seen.parameters()) if key in recording.weights]
        stopped = [w for w in weights if w.had_gradient and w.missed >= most and id(w.parameter) in running]
        frozen = [weight for weight in stopped if weight.missed_frozen >= most]
        if not stopped:
            continue
        network = recording.describe(weight.parameter for weight in frozen or stopped)
        message = (
            f"{network} got gradients at first, but none in the last {count((frozen or stopped)[0].missed, 'step')} "
            f"of {recording.label(seen)}. Those weights have stopped learning."
        )
        if frozen:
            fix = (
                "They are still frozen. Call `requires_grad_(True)` on all that you froze, before the forward pass "
                "of its own loss. If they are meant to stay fixed, freeze them before the loop."
            )
            result.findings.append(Finding.at(seen.stepped, "stopped-learning", network, message, fix))
        else:
            fix = "Unless their loss is used only now and then, look for a `detach()` after those layers."
            result.notes.append(Finding.at(seen.stepped, "stopped-learning", network, message, fix))


def untrained_networks(recording: Recording) -> Iterator[tuple[str, nn.Module]]:
    """The script's trainable networks that have had no gradient so far, by name.

    One that is in no optimizer may get one later. It doesn't count if it looks fixed on purpose: frozen, in eval
    mode, loaded, or a copy of a trained network, as an EMA or a target network is.
    """
    named = [(name, thing) for name, thing in recording.names.things() if isinstance(thing, nn.Module)]
    inner = {id(child) for _, module in named for child in module.children()}
    todo = [(name, module) for name, module in named if id(module) not in inner]
    trained = {
        _shapes(module) for _, module in named if any(id(p) in recording.holders for p in module.parameters())
    }
    for name, module in todo:
        keys = {id(p) for p in module.parameters() if p.requires_grad}
        has_run = any(id(part) in recording.called for part in module.modules())
        if not keys or (id(module) in recording.unrelated and not has_run):
            continue
        if not keys.isdisjoint(recording.holders) or not keys.isdisjoint(recording.weights):
            holders = {seen for key in keys for seen in recording.holders.get(key, ())}
            reached = [recording.weights[key] for key in keys & recording.weights.keys()]
            if reached:  # A loss with a factor of zero reaches it, while the rest of its optimizer trains.
                is_waiting = not any(weight.had_gradient for weight in reached)
                others = ~recording.mask(module.parameters())
                is_waiting &= any(seen.steps_with_gradients and seen.mask & others for seen in holders)
            else:
                is_waiting = not has_run and any(seen.steps for seen in holders)
            if is_waiting:
                yield name, module
            elif id(module) not in recording.called:  # It may only hold networks, as a LightningModule does.
                todo += [
                    (recording.names.of(part), part)
                    for part in module.children()
                    if next(part.children(), None)
                    and recording.holders.keys().isdisjoint(map(id, part.parameters()))
                ]
        elif module.training and keys.isdisjoint(recording.loaded) and _shapes(module) not in trained:
            yield name, module


def _shapes(module: nn.Module) -> tuple[object, ...]:
    return tuple(None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters())


def judge_untrained(recording: Recording, result: Verdict, last_line: Line, *, has_ended: bool) -> None:
    for name, module in untrained_networks(recording):
        holders = [seen for p in module.parameters() for seen in recording.holders.get(id(p), ())]
        if holders and holders[0].mask & result.explained:
            continue
        fix = _start_earlier(recording.words.wait)
        if holders:
            label = recording.label(holders[0])
            message = f"{name} is in {label}, but it got no gradient, so its training wasn't judged."
            fix += " If it isn't used, leave it out of the optimizer."
        else:
            message = f"{name} is trainable, but no optimizer holds it and no loss has reached it."
            fix += " If it is meant to stay fixed, call `requires_grad_(False)` on it."
        note = Finding.at(holders[0].built if holders else last_line, "untrained-network", name, message, fix)
        # Once the script has ended, no optimizer is still to come.
        (result.notes if has_ended and not holders else result.unseen).append(note)


def judge_schedulers(recording: Recording, result: Verdict, schedulers: list[SeenScheduler]) -> None:
    """Note the schedulers that haven't stepped. It is never surely a fault, since many start after some epochs."""
    # A SequentialLR steps its parts when their turn comes, so one of each optimizer's schedulers will do.
    moving = {
        id(s.scheduler.optimizer)
        for s in schedulers
        if getattr(s.scheduler, "last_epoch", None) != s.first_epoch
    }
    for scheduler, built, _ in {id(s.scheduler.optimizer): s for s in schedulers}.values():
        seen = recording.optimizers.get(id(scheduler.optimizer))
        if seen is None or not seen.steps or id(seen.optimizer) in moving:
            continue
        span = count(seen.steps, "step")
        message = f"The {type(scheduler).__name__} of {recording.label(seen)} didn't step in {span}."
        fix = (
            "Unless it steps later, call the scheduler's `step()` after each epoch or each step. Under manual "
            "optimization, Lightning leaves that to you: use `self.lr_schedulers()`."
        )
        result.notes.append(
            Finding.at(built, "scheduler-never-steps", recording.trained_by(seen), message, fix)
        )
