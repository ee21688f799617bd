"""Figures and a picture for the held-out photographs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

import safetrain
from examples.common import images
from examples.edgeconnect.data import Batch, Sampler
from examples.edgeconnect.model import composite

SAMPLES = 96
PICTURE_ROWS = 6
_AT_ONCE = 8


def restore(networks: Mapping[str, nn.Module], batch: Batch) -> tuple[Tensor, Tensor]:
    """The edges and the image, with their holes filled by whichever generators there are."""
    edges, image = batch.edges, batch.masked()
    with safetrain.evaluating(*networks.values()):
        if "edge_G" in networks:
            edges = composite(networks["edge_G"](batch.grey, edges, batch.mask), edges, batch.mask)
        if "inpaint_G" in networks:
            painted = networks["inpaint_G"](batch.image, edges, batch.mask)
            image = composite(painted.clamp(0, 1), batch.image, batch.mask)
    return edges, image


def hole_error(filled: Tensor, batch: Batch) -> Tensor:
    """Each sample's mean absolute error inside its holes."""
    return ((filled - batch.image).abs().mean(1, keepdim=True) * batch.mask).sum((1, 2, 3)) / batch.mask.sum(
        (1, 2, 3)
    )


class Evaluator:
    """Runs without other ranks, and under the same memory limit as training."""

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        sampler: Sampler,
        device: torch.device,
        limit: str | int | None,
    ) -> None:
        self._networks, self._sampler, self._device = networks, sampler, device
        guard = safetrain.oom_guard(*networks.values(), rungs=["split"], memory_limit=limit)
        self._guarded = guard(lambda batch: restore(networks, batch))

    def _restore(self, indices: range) -> tuple[Batch, Tensor, Tensor]:
        truth = self._sampler.evaluation_batch(indices, blind=False)
        # Without an edge generator the true edges are given, inside the holes too.
        given = self._sampler.evaluation_batch(indices, blind=True) if "edge_G" in self._networks else truth
        edges, image = self._guarded(given.to(self._device))
        return truth, edges.cpu(), image.cpu()

    def figures(self) -> dict[str, float]:
        """`error` and `baseline` if the mode paints; `precision` and `recall` if it predicts edges."""
        error = baseline = hits = drawn = wanted = 0.0
        for start in range(0, SAMPLES, _AT_ONCE):
            truth, edges, image = self._restore(range(start, min(start + _AT_ONCE, SAMPLES)))
            error += float(hole_error(image, truth).sum())
            baseline += float(hole_error(truth.image.mean((2, 3), keepdim=True), truth).sum())
            lines = (edges > 0.5) * truth.mask
            hits += float((lines * truth.edges).sum())
            drawn += float(lines.sum())
            wanted += float((truth.edges * truth.mask).sum())
        figures: dict[str, float] = {}
        if "inpaint_G" in self._networks:
            figures |= {"error": error / SAMPLES, "baseline": baseline / SAMPLES}
        if "edge_G" in self._networks:
            figures |= {"precision": hits / max(drawn, 1), "recall": hits / max(wanted, 1)}
        return figures

    def draw(self, path: Path) -> None:
        """A row for each sample: masked input, edges, result, truth."""
        truth, edges, image = self._restore(range(PICTURE_ROWS))
        # Edges are black where they were given, and red where they were predicted.
        hole = truth.mask if "edge_G" in self._networks else torch.zeros_like(truth.mask)
        lines = torch.cat([1 - edges * (1 - hole), 1 - edges, 1 - edges], 1)
        if "inpaint_G" in self._networks:
            columns = [truth.masked(), lines, image, truth.image]
        else:
            columns = [truth.masked(), 1 - edges * (1 - hole), lines, 1 - truth.edges]
        zoom = max(1, 128 // self._sampler.size)
        images.write_png(images.sheet(list(zip(*columns, strict=True)), zoom=zoom), path)
