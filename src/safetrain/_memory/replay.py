"""Takes some samples through the guarded function's phases, applying each phase exactly once.

A phase can only step once every piece of the batch has added its gradient. So a split batch goes in rounds:

    until a round gets to the function's end:
        put the Python state back as the call found it
        for each piece:
            swap in the weights that the call began with, and run the function
            at a phase that is applied already, skip its backward pass and swap in its new weights
            at the first that isn't, add the gradient; the last piece steps
            at the one after that, stop

A retry of a whole batch is a round of one piece, which doesn't stop. `snapshots[i]` holds the buffers and the random
state from the start of phase i. A replay restores it, so dropout draws the same mask, and running statistics count
each sample once. `run.py` has one piece's way through the function.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from safetrain._errors import RankError
from safetrain._memory.progress import Attempt, BatchProgress
from safetrain._memory.run import NeedsAnotherSize, NextRound, Round, Run, Span, different_calls
from safetrain._memory.split_state import SplitState
from safetrain._step import gradients


def run_attempt(progress: BatchProgress, attempt: Attempt, spans: Sequence[Span] | None) -> list[Any]:
    """Each piece's result. Whatever stops it, `undo` must follow."""
    with progress.attempting(attempt):
        if spans is None:
            progress.rewind()
            results = [
                Run(progress, Round(progress.snapshots[:]), 1.0, first=True, last=True).call(progress.span)
            ]
            progress.own_backward = progress.held.changed()
        else:
            while (found := _round(progress, spans)) is None:
                pass
            results = found
        progress.announce()
        progress.learn()
    return results


def _round(progress: BatchProgress, spans: Sequence[Span], *, may_ask: bool = True) -> list[Any] | None:
    """The results, or None if another round is needed."""
    progress.rewind()
    guard, total, results = progress.attempt.guard, spans[-1][1] - spans[0][0], []
    is_mean = guard.options.reduction == "mean"
    pieces = SplitState(progress.tracked, progress.start, progress.loose, guard.findings, total)
    this = Round(progress.snapshots[:], pieces, may_ask)
    own: gradients.Gradients = {}
    for span in spans:
        fraction, first = (span[1] - span[0]) / total, span is spans[0]
        run = Run(progress, this, fraction, first=first, last=span is spans[-1])
        progress.switches.restore()
        # Each piece starts from the gradients that the caller left, since only the function knows whether it
        # clears them. Under a mean the shares add up to one such start.
        progress.held.restore(empty=() if is_mean or first else progress.tracked.parameters)
        try:
            results.append(run.call(span))
        except NextRound:
            pass
        except NeedsAnotherSize as question:
            asked = question.name
            break
        if not run.last:
            guard.rank_sync.check_silent()
            progress.note_lost()
        if progress.held.changed():
            progress.own_backward = True
            _take_gradients(progress, own, run.share)
    else:
        if this.stops_at_phase or not results:
            return None
        if len(results) < len(spans):
            raise different_calls()
        for key, gradient in own.items():
            progress.tracked.parameters[key].grad = gradient
        return results
    del this, run
    _probe(progress, asked, spans[0], total)
    return _round(progress, spans, may_ask=False)


def _take_gradients(progress: BatchProgress, total: gradients.Gradients, share: float) -> None:
    for key, parameter in progress.tracked.parameters.items():
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            gradients.add(total, {key: gradient * share})


def _probe(progress: BatchProgress, name: str, span: Span, total: int) -> None:
    """Run a piece of another size as far as that loss, to see which of its factors is the number of samples."""
    options, size = progress.attempt.guard.options, span[1] - span[0]
    for other in (size - options.batch_multiple, size + options.batch_multiple):
        if options.min_batch <= other <= total:
            progress.rewind()
            progress.held.restore()
            run = Run(
                progress, Round(progress.snapshots[:], probes=name), size / total, first=True, last=False
            )
            try:
                run.call((span[0], span[0] + other))
            except NextRound:
                return
            except RankError:
                raise
            except Exception:  # it doesn't fit, or a layer needs more samples
                progress.rewind_scalers()
