"""The training step of all four modes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

import safetrain
from examples.common.world import World
from examples.edgeconnect import losses
from examples.edgeconnect.data import Batch
from examples.edgeconnect.guided import GuidedEdgeGenerator, GuidedInpaintGenerator, slopes
from examples.edgeconnect.networks import EdgeGenerator, InpaintGenerator, PatchDiscriminator

Updates = dict[str, tuple[Tensor, list[Optimizer]]]


@dataclass(frozen=True)
class Mode:
    predicts_edges: bool
    trains_edges: bool
    paints: bool


MODES = {
    "edge": Mode(predicts_edges=True, trains_edges=True, paints=False),
    "inpaint": Mode(predicts_edges=False, trains_edges=False, paints=True),
    "edge-inpaint": Mode(predicts_edges=True, trains_edges=False, paints=True),
    "joint": Mode(predicts_edges=True, trains_edges=True, paints=True),
}


def networks_of(recipe: Mapping[str, Any]) -> dict[str, nn.Module]:
    """New networks for a run's settings."""
    sigma = recipe["sigma"] if recipe.get("guided") else None
    shape = MODES[recipe["mode"]], recipe["width"], recipe["blocks"]
    return build_networks(*shape, standardise=recipe["standardise"], guided_sigma=sigma)


def build_networks(
    mode: Mode, width: int, blocks: int, *, standardise: bool = False, guided_sigma: float | None = None
) -> dict[str, nn.Module]:
    """The networks that a mode uses. One that it doesn't train is frozen.

    `guided_sigma` chooses the guided generators, and is the blur with which they trace edges.
    """
    networks: dict[str, nn.Module] = {}
    if mode.predicts_edges:
        draw = (
            EdgeGenerator(width, blocks)
            if guided_sigma is None
            else GuidedEdgeGenerator(width, blocks, guided_sigma)
        )
        networks["edge_G"] = draw.requires_grad_(mode.trains_edges).train(mode.trains_edges)
    if mode.trains_edges:
        networks["edge_D"] = PatchDiscriminator(2, width)
    if mode.paints:
        networks["inpaint_G"] = (
            InpaintGenerator(width, blocks, standardise=standardise)
            if guided_sigma is None
            else GuidedInpaintGenerator(width, blocks)
        )
        networks["inpaint_D"] = PatchDiscriminator(3, width)
    return networks


def composite(inside: Tensor, outside: Tensor, mask: Tensor) -> Tensor:
    return inside * mask + outside * (1 - mask)


class Trainer:
    """Holds an optimizer and, under torchrun, a DDP wrapper for each network that learns."""

    def __init__(
        self,
        mode: Mode,
        networks: dict[str, nn.Module],
        world: World,
        *,
        lr: float,
        beta1: float = 0.0,
        vgg: nn.Module | None = None,
    ) -> None:
        self.mode = mode
        draw = networks.get("edge_G")
        self._sigma = draw.sigma if isinstance(draw, GuidedEdgeGenerator) else None
        self.vgg = None if vgg is None else vgg.to(world.device)
        self.networks = {name: network.to(world.device) for name, network in networks.items()}
        self.optimizers: dict[str, Optimizer] = {}
        for name, network in networks.items():
            if world.device.type == "cpu":
                # A CPU's narrow convolutions run about twice as fast in this layout.
                network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            if network.training:
                self.networks[name] = world.replicate(network)
                rate = lr / 10 if name.endswith("_D") else lr
                self.optimizers[name] = Adam(network.parameters(), rate, betas=(beta1, 0.9))

    def modules(self) -> list[nn.Module]:
        """All that a step runs."""
        return [*self.networks.values(), *([] if self.vgg is None else [self.vgg])]

    def train_step(self, batch: Batch) -> safetrain.StepReport:
        return safetrain.gan_step(self.updates(batch))

    def updates(self, batch: Batch) -> Updates:
        """Each loss, with the optimizers that it is meant for.

        Nothing is detached, and a discriminator sees each fake once: gan_step routes the gradients.
        """
        updates: Updates = {}
        edges = batch.edges
        if self.mode.predicts_edges:
            predicted, supervised = self._draw(batch)
            edges = composite(predicted, batch.edges, batch.mask)
            if self.mode.trains_edges:
                updates |= self._edge_updates(predicted, supervised, batch)
        if self.mode.paints:
            updates |= self._inpaint_updates(
                self.networks["inpaint_G"](batch.image, edges, batch.mask), batch
            )
        return updates

    def _draw(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The predicted edges, and the supervised loss that only the guided generator has."""
        if self._sigma is None:
            return self.networks["edge_G"](batch.grey, batch.edges, batch.mask), 0.0
        drawn = self.networks["edge_G"](batch.grey, batch.edges, batch.mask, with_slopes=True)
        return drawn[:, :1], losses.supervised_edges(
            drawn[:, 1:], slopes(batch.grey, self._sigma), batch.mask
        )

    def _edge_updates(self, predicted: Tensor, supervised: Tensor | float, batch: Batch) -> Updates:
        real = self.networks["edge_D"](torch.cat([batch.grey, batch.edges], 1))
        fake = self.networks["edge_D"](torch.cat([batch.grey, predicted], 1))
        loss = losses.adversarial(fake.scores) + losses.SUPERVISED_EDGES * supervised
        loss = loss + losses.FEATURE_MATCHING * losses.feature_distance(fake.features, real.features)
        return {
            "edge_D": (losses.discriminator(real.scores, fake.scores), [self.optimizers["edge_D"]]),
            "edge_G": (loss, [self.optimizers["edge_G"]]),
        }

    def _inpaint_updates(self, painted: Tensor, batch: Batch) -> Updates:
        real = self.networks["inpaint_D"](batch.image).scores
        fake = self.networks["inpaint_D"](painted).scores
        loss = losses.reconstruction(painted, batch.image, batch.mask)
        loss = loss + losses.INPAINT_ADVERSARIAL * losses.adversarial(fake)
        if self.vgg is not None:
            loss = loss + losses.PERCEPTUAL * losses.feature_distance(
                self.vgg(painted), self.vgg(batch.image)
            )
            holes = self.vgg(painted * batch.mask), self.vgg(batch.image * batch.mask)
            loss = loss + losses.STYLE * losses.style(*holes)
        # In joint mode this loss also trains the edge generator, which then steps once on both its losses.
        generators = ["inpaint_G", "edge_G"] if self.mode.trains_edges else ["inpaint_G"]
        return {
            "inpaint_D": (losses.discriminator(real, fake), [self.optimizers["inpaint_D"]]),
            "inpaint_G": (loss, [self.optimizers[name] for name in generators]),
        }
