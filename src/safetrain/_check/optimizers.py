"""Finds networks that no optimizer trains, and optimizers that train no network."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from safetrain._check.recording import Recording, SeenOptimizer, listed
from safetrain._check.report import Finding, Line
from safetrain._text import count


@dataclass
class Coverage:
    findings: list[Finding] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    explained: int = 0  # The optimizers that the findings are about.


def _stuck(recording: Recording) -> dict[int, Tensor]:
    """The parameters that get gradients and stay as they are."""
    # Changes are counted at steps. A single one may be a clamp, or weights being loaded.
    moving = min(2, recording.most_steps() - 1) if recording.tick else 1
    return {
        key: weight.parameter
        for key, weight in recording.weights.items()
        if weight.pulled and weight.stepped_at < 0 and weight.changes < moving
    }


def waiting(recording: Recording) -> dict[SeenOptimizer, list[Tensor]]:
    """The optimizers that haven't stepped, with those of their parameters that are stuck for that reason."""
    stepping = sum(owner.bit for owner in recording.owners.values() if owner.steps or owner.wrapped)
    found: dict[SeenOptimizer, list[Tensor]] = {}
    for key, parameter in _stuck(recording).items():
        mask = recording.masks.get(key, 0)
        if mask and not mask & stepping:
            found.setdefault(recording.among(mask)[-1], []).append(parameter)
    return found


def judge(recording: Recording) -> Coverage:
    """For a run that has had its chance to step every optimizer."""
    result = Coverage()
    # With no step at all, the script may not be one that trains.
    unowned = {
        key: value
        for key, value in _stuck(recording).items()
        if key not in recording.masks and recording.tick
    }
    stuck = waiting(recording)
    for owner in recording.owners.values():
        if owner in stuck:
            result.findings.append(_never_steps(recording, owner, stuck[owner]))
        elif owner.steps and (successors := _successors(recording, owner, unowned)):
            result.findings.append(_replaced(recording, owner, successors))
            unowned = {key: value for key, value in unowned.items() if key not in successors}
        else:
            continue
        result.explained |= owner.bit
    _judge_unowned(recording, unowned, result)
    return result


def _never_steps(recording: Recording, owner: SeenOptimizer, parameters: list[Tensor]) -> Finding:
    network, label = recording.describe(parameters), recording.label(owner)
    weights = [recording.weights[id(parameter)] for parameter in parameters]
    span = f"{count(recording.most_steps(), 'step')} of the others" if recording.tick else "the whole run"
    message = (
        f"Gradients reach {network} (at {weights[0].line}), but {label}, which is built here, didn't step "
        f"once in {span}. Those parameters never learn."
    )
    fix = f"ModuleOutput `step()` on {label} after its backward pass. If it starts later on purpose, raise `--steps`."
    if any(weight.spoiled for weight in weights):
        fix = (
            "Its gradients are NaN or infinite, which makes a GradScaler skip the step. "
            "`torch.autograd.set_detect_anomaly(True)` names the operation."
        )
    return Finding.at(owner.built, "never-steps", network, message, fix)


def _successors(recording: Recording, owner: SeenOptimizer, unowned: dict[int, Tensor]) -> dict[int, Tensor]:
    """The parameters that have taken the place of this optimizer's, if some of those are in no running module."""
    running = {id(p) for seen_module in recording.modules.values() for p in seen_module.module.parameters()}
    orphans = [
        p
        for p in owner.parameters()
        if id(p) not in running and id(p) not in recording.weights and p.grad is None
    ]
    if not orphans:
        return {}
    shapes = Counter(parameter.shape for parameter in orphans)
    for seen_module in recording.covering(unowned):
        own: dict[int, Tensor] = {id(p): p for p in seen_module.module.parameters() if id(p) in unowned}
        if Counter(parameter.shape for parameter in own.values()) == shapes:
            return own
    # A new head has other shapes. It is known by its place: the rest of its network is this optimizer's.
    if any(recording.names.get(orphan) for orphan in orphans):
        return {}  # They still have a home, in a network that hasn't run yet.
    for seen_module in recording.modules.values():
        keys = [id(parameter) for parameter in seen_module.module.parameters()]
        if {recording.masks.get(key, 0) for key in keys} == {0, owner.bit}:
            return {key: unowned[key] for key in keys if key in unowned}
    return {}


def _replaced(recording: Recording, owner: SeenOptimizer, successors: dict[int, Tensor]) -> Finding:
    network = recording.describe(successors.values())
    message = (
        f"{recording.label(owner)} holds parameters that no running network uses, while those of {network} get "
        "gradients and are in no optimizer. They were replaced after the optimizer was built, so they "
        "never learn."
    )
    fix = (
        "Build the optimizer last: after replacing layers, copying the model, or loading with `assign=True`."
    )
    return Finding.at(owner.built, "replaced-parameters", network, message, fix)


def _judge_unowned(recording: Recording, unowned: dict[int, Tensor], result: Coverage) -> None:
    # A network may also have parameters that no loss uses, or whose gradient is zero.
    outside = {id(p) for seen_module in recording.modules.values() for p in seen_module.module.parameters()}
    outside -= recording.masks.keys()
    groups: dict[tuple[Line, bool], list[str]] = {}
    left = dict(unowned)
    for seen_module in recording.covering(outside):
        keys = [id(p) for p in seen_module.module.parameters() if left.pop(id(p), None) is not None]
        # A perceptual network or a backbone is often left with requires_grad=True.
        is_fixed = not seen_module.in_train_mode or recording.loaded.issuperset(keys)
        if keys:
            groups.setdefault((seen_module.line, is_fixed), []).append(recording.names.of(seen_module.module))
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


def judge_idle(recording: Recording, result: Coverage, *, has_dead_term: bool) -> None:
    """Optimizers that did nothing, where no other finding says why, and those that can't be judged."""
    running = {id(p) for seen_module in recording.modules.values() for p in seen_module.module.parameters()}
    for owner in recording.owners.values():
        keys = set(map(id, owner.parameters()))
        weights = [recording.weights[key] for key in keys & recording.weights.keys()]
        if owner.had_gradients and (not owner.followed or owner.bit & recording.overwritten):
            message = (
                f"The gradients of {recording.label(owner)} don't come straight from `backward()` (as with FSDP, "
                "master weights or a `.grad` that is assigned), so which losses they hold wasn't judged."
            )
            result.notes.append(Finding.at(owner.built, "not-followed", recording.trained_by(owner), message))
        if owner.bit & result.explained or owner.had_gradients or owner.wrapped:
            continue
        if any(weight.stepped_at >= 0 and weight.pulled for weight in weights) and not owner.steps:
            continue  # Another optimizer has taken over.
        label, network = recording.label(owner), recording.trained_by(owner)
        pulled = any(weight.pulled for weight in weights)
        # A gradient of exactly zero is a loss whose weight starts at 0.
        cut_off = not weights and not keys.isdisjoint(running)
        if cut_off and owner.steps and has_dead_term:
            continue  # That finding shows where the cut is.
        if owner.stepped is None or not (pulled or cut_off):
            what = "had no gradient in any step" if owner.steps else "didn't step"
            message = f"{label} {what}, so its updates weren't judged. If it starts later, raise `--steps`."
            result.notes.append(Finding.at(owner.built, "idle-optimizer", network, message))
            continue
        reason = "they are cleared between `backward()` and `step()`" if pulled else "no loss reaches it"
        message = f"{label} steps, but finds no gradients in {network}: {reason}."
        fix = (
            "Clear, then call `backward()`, then step; and see that this is the optimizer of that loss's "
            "network."
            if pulled
            else f"Remove the `detach()` or `no_grad` between {network} and its loss, or unfreeze it."
        )
        result.findings.append(Finding.at(owner.stepped, "idle-optimizer", network, message, fix))
