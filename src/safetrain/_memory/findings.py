"""What running a function again, or in pieces, has changed. Each thing is said once, before the weights step."""

from __future__ import annotations

from collections.abc import Sequence

from safetrain._errors import SplitWarning
from safetrain._warn import warn

NOISE = "random numbers are drawn anew for each piece, with the same distribution"

_MOST_NAMED = 12  # in one warning, which should fit on a screen
_AVOID = "To rule a split out, leave 'split' out of oom_guard's rungs."


class Findings:
    """One guard's. They are collected, so that one warning can name all the variables of a kind."""

    def __init__(self, name: str, *, accepts_mixing: bool) -> None:
        self._name, self._accepts_mixing = name, accepts_mixing
        self._said: set[tuple[str, str]] = set()
        self._waiting: dict[str, dict[str, str]] = {}
        self.sizes: Sequence[int] = ()
        """Of the pieces of the batch that is being split, if it is."""
        self.heard: list[str] | None = None
        """In a rehearsal, they go here instead."""

    def _add(self, kind: str, subject: str, text: str) -> None:
        if (kind, subject) not in self._said:
            self._waiting.setdefault(kind, {}).setdefault(subject, text)

    def state(self, name: str, how: str) -> None:
        self._add("state", name, f"`{name}` {how.replace('{last}', str(self.sizes[-1]))}")

    def mixing(self, what: str) -> None:
        if not self._accepts_mixing:
            self._add("mixing", what, what)

    def split(self) -> None:
        """A batch is being split. Not everything that mixes samples can be seen, so that is always worth a word."""
        self.mixing("")

    @property
    def asks_for_noise(self) -> bool:
        return not self._accepts_mixing and self.heard is None and ("mixing", NOISE) not in self._said

    def noise(self) -> None:
        self._add("mixing", NOISE, "")

    def scale(self, subject: str, text: str) -> None:
        self._add("scale", subject, text)

    def lost(self, name: str, why: str) -> None:
        self._add("lost", name, f"{name} ({why})")

    def announce(self) -> None:
        for kind in sorted(self._waiting, reverse=True):
            found = self._waiting.pop(kind)
            texts = [text for text in found.values() if text]
            if self.heard is not None:
                self.heard += [f"samples are mixed by {text}" if kind == "mixing" else text for text in texts]
            else:
                more = [f"and {len(texts) - _MOST_NAMED} more"] * (len(texts) > _MOST_NAMED)
                warn(SplitWarning, self._message(kind, "; ".join(texts[:_MOST_NAMED] + more), NOISE in found))
            self._said.update((kind, subject) for subject in found)  # not reached under a strict filter

    def _message(self, kind: str, listed: str, is_noisy: bool) -> str:
        if kind == "lost":
            return (
                f"To fit in memory, {self._name} runs more than once for a batch, and oom_guard can't put back "
                f"{listed}. Do that outside the guarded function, and pass in what it needs."
            )
        head = f"{self._name} runs its {sum(self.sizes)} samples in {len(self.sizes)} pieces to fit in memory"
        if kind == "state":
            return (
                f"{head}, so {listed}. Return such values, which joins them, and update such state outside the "
                f"guarded function. {_AVOID}"
            )
        if kind == "scale":
            return f"{head}, which gives the wrong update: {listed} {_AVOID}"
        seen = f"These mix samples, and now see only a piece: {listed}." if listed else ""
        seen = seen or "That changes the update if anything mixes samples, as BatchNorm does."
        noise = f" Also, {NOISE}." if is_noisy else ""
        return f"{head}. {seen}{noise} To accept that quietly, list 'split' in oom_guard's rungs. {_AVOID}"
