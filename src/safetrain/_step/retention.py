"""Runs a phase's backward passes, retaining a graph only while a later loss needs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from torch import Tensor

from safetrain._step.route import Route
from safetrain._torch import nodes
from safetrain._torch.nodes import Leaf, Node


class Retention:
    """What one call's backward passes ran through and haven't freed."""

    __slots__ = ("_kept", "_retained")

    def __init__(self) -> None:
        self._retained: set[Node] = set()
        self._kept: set[Node] = set()

    def _keep(self, routes: Sequence[Route], later: Collection[int]) -> set[Node]:
        """What this phase and those before it leave for later ones."""
        self._kept = self._kept | _for_later_phases(routes, later) if later else set()
        return self._kept

    def differentiate(
        self,
        routes: Sequence[Route],
        seeds: dict[Route, Tensor | None],
        so_far: Callable[[Route], dict[int, Tensor]],
        later: Collection[int],
    ) -> Iterator[tuple[Route, dict[int, Tensor]]]:
        """Each route's gradients. `later` has the ids of the parameters that only later phases step."""
        kept = self._keep(routes, later)
        overlapping = len(routes) > 1 and _overlap(routes)
        if overlapping:
            # The largest goes last, so that torch frees it as it runs.
            routes = sorted(routes, key=lambda route: len(route.needed()))
        for index, route in enumerate(routes):
            wanted = kept.union(*(other.needed() for other in routes[index + 1 :])) if overlapping else kept
            again = wanted & route.needed() if wanted else wanted
            # A reentrant checkpoint has to run to show whether it was needed.
            if not route.hidden and not any(map(nodes.holds_state, again)):
                yield route, route.backward(seeds[route], so_far(route), retain=False)
                continue
            try:
                with nodes.retainable(route.needed().intersection(route.graph.custom), again):
                    gradients = route.backward(seeds[route], so_far(route), retain=True)
            finally:
                self._retained |= route.needed()
            self.release(but=wanted)
            yield route, gradients
        self.release(but=kept)

    def pass_over(self, routes: Sequence[Route], later: Collection[int]) -> None:
        """Free what `differentiate` would have."""
        for route in routes:
            self._retained |= route.graph.above(route.reached.values())
        self.release(but=self._keep(routes, later))

    def release(self, but: Collection[Node] = ()) -> None:
        if self._retained:
            spent = self._retained.difference(but)
            self._retained -= spent
            nodes.release(spent)


def _overlap(routes: Sequence[Route]) -> bool:
    seen: set[Node] = set()
    for route in routes:
        if any(type(node) is not Leaf for node in seen.intersection(route.graph.edges)):
            return True
        seen.update(route.graph.edges)
    return False


def _for_later_phases(routes: Sequence[Route], later: Collection[int]) -> set[Node]:
    """The nodes that a callable's loss could still run through: a shared decoder, say.

    Layers that this phase steps will be stale, so the discriminator's pass over an undetached fake isn't kept.
    """
    kept: set[Node] = set()
    for route in routes:
        graph = route.graph
        if starts := graph.leaves_of(later):
            stepped = graph.layers({key for other in routes for key in other.update.parameters})
            kept |= graph.above(starts, lambda node: node not in stepped)  # noqa: B023
    return kept
