"""What an adapting guard remembers of its function from call to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from safetrain._adapt.findings import Findings
from safetrain._adapt.mixing import SplitLosses
from safetrain._adapt.ranks import RankSync
from safetrain._adapt.results import Shapes
from safetrain._adapt.snapshot import Snapshot
from safetrain._memory.contents import Variable
from safetrain._memory.options import Options


class Knowledge:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.ranks = RankSync(name)
        self.findings = Findings(name, accepts_mixing=options.split_was_listed)
        self.losses = SplitLosses(self.findings, options.reduction)
        self.counters = Counters(self.findings)
        self.shapes = Shapes()
        self.layouts: dict[int, Any] = {}
        """How the last call in tiles of each side laid them out."""
        self.steps_itself = self.has_told_of_split = False
        self.phases = 0
        """How many the last call had."""
        self.repeats = 0
        """How many calls have run the function more than once."""
        self.before_scaling: Callable[[Any], object] | None = None


class Counters:
    """The whole numbers that `state=` names. One that rises by the number of samples counts samples, and goes on
    from piece to piece. Any other counts batches, so each piece starts with it as the batch did."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._counts_samples: dict[str, bool] = {}
        self._starts: list[tuple[Variable, int]] = []

    def begin(self, state: Sequence[Any], start: Snapshot) -> None:
        """A piece starts the phase of which `start` is the snapshot."""
        self._starts = []
        for variable in state:
            if isinstance(variable, Variable) and variable.name in start.counts:
                if not self._counts_samples.get(variable.name):
                    variable.set(start.counts[variable.name])
                self._starts.append((variable, variable.get()))

    def end(self, count: int) -> None:
        """A piece of `count` samples has been through it."""
        for variable, then in self._starts:
            if (
                variable.name not in self._counts_samples
                and type(now := variable.get()) is int
                and now != then
            ):
                if count > 1 or now - then != 1:
                    self._counts_samples[variable.name] = now - then == count
                else:
                    self._findings.tensor(
                        f"`{variable.name}`, which may count samples or batches,", "rises by 1 a batch"
                    )
