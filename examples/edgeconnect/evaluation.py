"""Figures and a picture for the held-out photographs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from examples.common import images
from examples.edgeconnect.data import Batch, Sampler, fill_nearest, guess_edges
from examples.edgeconnect.model import composite

SAMPLES = 96
PICTURE_ROWS = 6
TOLERANCE = 2  # pixels between a predicted edge and a true one that still count as a hit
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


def edge_scores(lines: Tensor, batch: Batch) -> tuple[float, float, float]:
    """Precision, recall and F1 over all the holes. A pixel is a hit if the other side has one within TOLERANCE."""
    offsets = torch.arange(-TOLERANCE, TOLERANCE + 1) ** 2
    disc = (offsets + offsets[:, None] <= TOLERANCE**2).float()[None, None]

    def hits(these: Tensor, those: Tensor) -> float:
        return float(
            (these * (F.conv2d(those, disc, padding=TOLERANCE) > 0.5)).sum() / these.sum().clamp(min=1)
        )

    drawn, true = lines * batch.mask, batch.edges * batch.mask
    precision, recall = hits(drawn, true), hits(true, drawn)
    return precision, recall, 2 * precision * recall / (precision + recall or 1)


class Evaluator:
    """Compares the networks with their `untrained` generators, and with fills that need no training.

    It runs without other ranks, and under the same memory limit as training.
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        untrained: Mapping[str, nn.Module],
        sampler: Sampler,
        device: torch.device,
        limit: str | int | None,
    ) -> None:
        self._networks, self._sampler, self._device = networks, sampler, device
        # No layer mixes samples, so a batch that is split gives the same results.
        guard = safetrain.oom_guard(
            *networks.values(),
            *untrained.values(),
            rungs=["split", "offload"],
            min_batch=1,
            memory_limit=limit,
        )
        self._guarded = guard(lambda batch: (*restore(networks, batch), *restore(untrained, batch)))

    def _restore(self, indices: range) -> tuple[Batch, Tensor, Tensor, Tensor, Tensor]:
        """The truth, the edges and image that the networks make, and those that the untrained ones make."""
        truth = self._sampler.evaluation_batch(indices, blind=False)
        # Without an edge generator the true edges are given, inside the holes too.
        given = self._sampler.evaluation_batch(indices, blind=True) if "edge_G" in self._networks else truth
        results = self._guarded(given.to(self._device))
        edges, image, untrained_edges, untrained_image = (result.cpu() for result in results)
        return truth, edges, image, untrained_edges, untrained_image

    def figures(self) -> dict[str, float]:
        """The error if the mode paints, and the edges' scores if it predicts them, each beside its baselines."""
        parts = [self._restore(range(n, min(n + _AT_ONCE, SAMPLES))) for n in range(0, SAMPLES, _AT_ONCE)]
        truths, *results = zip(*parts, strict=True)
        truth = Batch(*map(torch.cat, zip(*truths, strict=True)))
        edges, image, untrained_edges, untrained_image = map(torch.cat, results)
        holes = truth.mask[:, 0].numpy() > 0
        figures: dict[str, float] = {}
        if "inpaint_G" in self._networks:
            nearest = np.stack([*map(fill_nearest, truth.image.movedim(1, -1).numpy(), holes)])
            fillings = {
                "error": image,
                "error_untrained": untrained_image,
                "baseline": truth.image.mean((2, 3), keepdim=True),
                "error_nearest": torch.from_numpy(nearest).movedim(-1, 1),
            }
            figures |= {name: float(hole_error(filled, truth).mean()) for name, filled in fillings.items()}
        if "edge_G" in self._networks:
            pairs = zip(truth.grey[:, 0].numpy(), holes, strict=True)
            guessed = torch.from_numpy(np.stack([guess_edges(*pair, self._sampler.sigma) for pair in pairs]))
            figures |= zip(("precision", "recall", "f1"), edge_scores(edges > 0.5, truth), strict=True)
            figures["f1_untrained"] = edge_scores(untrained_edges > 0.5, truth)[2]
            figures["f1_baseline"] = edge_scores(truth.mask, truth)[2]
            figures["f1_nearest"] = edge_scores(guessed[:, None], truth)[2]
        return figures

    def draw(self, path: Path) -> None:
        """A row for each of the first samples: masked input, edges, untrained result, trained result, truth."""
        truth, edges, image, untrained_edges, untrained_image = self._restore(range(PICTURE_ROWS))
        # Edges are black where they were given, and red where they were predicted.
        hole = truth.mask if "edge_G" in self._networks else torch.zeros_like(truth.mask)
        paper = 1 - 0.1 * truth.mask  # The holes are grey.

        def in_ink(lines: Tensor) -> Tensor:
            return torch.cat([(1 - lines) * paper + lines * hole, *[(1 - lines) * paper] * 2], 1)

        if "inpaint_G" in self._networks:
            columns = [truth.masked(), in_ink(edges), untrained_image, image, truth.image]
        else:
            given = 1 - edges * (1 - hole)
            columns = [truth.masked(), given, in_ink(untrained_edges), in_ink(edges), 1 - truth.edges]
        zoom = max(1, 128 // self._sampler.size)
        images.write_png(images.sheet(list(zip(*columns, strict=True)), zoom=zoom), path)
