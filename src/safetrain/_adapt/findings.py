"""What running a function again, or in pieces, has changed. Each thing is said once, before the weights step."""

from __future__ import annotations

from collections.abc import Sequence

from safetrain._errors import SplitWarning
from safetrain._warn import warn

_MOST_NAMED = 12  # in one warning, which should fit on a screen


class Findings:
    """One guard's. They are collected, so that one warning can name all the variables of a kind."""

    def __init__(self, name: str, *, accepts_mixing: bool) -> None:
        self._name, self._accepts_mixing = name, accepts_mixing
        self._said: set[tuple[str, str]] = set()
        self._waiting: dict[str, dict[str, str]] = {}
        self.sizes: Sequence[int] = ()
        """Of the pieces of the batch that is being split."""
        self.cuts = ""
        """How its arguments are cut, in words."""
        self.draws = False
        self.heard: list[str] | None = None
        """In a rehearsal, they go here instead."""

    def _add(self, kind: str, subject: str, text: str) -> None:
        if (kind, subject) not in self._said:
            self._waiting.setdefault(kind, {}).setdefault(subject, text)

    def tensor(self, name: str, how: str) -> None:
        self._add("tensor", name, f"{name} {how}")

    def python_state(self, name: str, how: str) -> None:
        self._add("python", name, f"`{name}` {how}")

    def mixing(self, what: str) -> None:
        if not self._accepts_mixing:
            self._add("mixing", what, what)

    def split(self) -> None:
        """A batch is being split. Not everything that mixes samples can be seen, so that is always worth a word."""
        self.mixing("")

    def scale(self, subject: str, text: str) -> None:
        self._add("scale", subject, text)

    def say(self, cause: str, message: str) -> None:
        """A warning of its own, at once."""
        if self.heard is not None:
            self.heard.append(message)
        elif ("", cause) not in self._said:
            warn(SplitWarning, message)
            self._said.add(("", cause))  # not reached under a strict filter

    def announce(self) -> None:
        for kind in sorted(self._waiting, reverse=True):
            found = self._waiting.pop(kind)
            texts = [text for text in found.values() if text]
            if self.heard is not None:
                self.heard += [f"samples are mixed by {text}" if kind == "mixing" else text for text in texts]
            else:
                more = [f"and {len(texts) - _MOST_NAMED} more"] if len(texts) > _MOST_NAMED else []
                warn(SplitWarning, self._message(kind, "; ".join(texts[:_MOST_NAMED] + more)))
            self._said.update((kind, subject) for subject in found)

    def _message(self, kind: str, listed: str) -> str:
        if kind == "python":
            return (
                f"To fit in memory, {self._name} runs more than once for a batch, and Python state goes on from run "
                f"to run: {listed}. List a counter or a pool by name, as in oom_guard(..., state=['pool']). Return "
                "what you want to keep, which joins the pieces, and take data from iterators outside the function."
            )
        head = f"{self._name} runs its {sum(self.sizes)} samples in {len(self.sizes)} pieces to fit in memory"
        if kind == "tensor":
            return f"{head}, so {listed}. If that matters, update it outside the guarded function."
        if kind == "scale":
            return f"{head}, which gives the wrong update: {listed}"
        seen = f"These mix samples, and now see only a piece: {listed}." if listed else ""
        seen = (
            seen
            or "Nothing was seen to mix samples. rehearse() shows whether the update is the whole batch's."
        )
        noise = (
            " Random numbers are drawn anew for each piece, with the same distribution." if self.draws else ""
        )
        return (
            f"{head}: {self.cuts}. {seen}{noise} To accept that quietly, list 'split' in oom_guard's rungs."
        )
