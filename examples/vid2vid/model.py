"""The networks together, and the training step for one chunk of frames."""

from __future__ import annotations

from argparse import Namespace

import torch
from torch import Tensor, nn

import safetrain
from examples.vid2vid import losses
from examples.vid2vid.batches import Video
from examples.vid2vid.networks import PAST, SPAN, Discriminator, Generator, continue_video


def reach(rate: int) -> int:
    """How far back the temporal discriminator of a frame rate looks: 2, 6, 18... frames."""
    return (SPAN - 1) * SPAN**rate


def lead_in(history: Tensor | None) -> int:
    """How many real frames before a chunk its training step needs."""
    return PAST if history is None else max(PAST, history.shape[1])


def encode(sources: Tensor, classes: int, ignore: int | None) -> Tensor:
    """Edges from 0 to 1, or one channel for each class. An ignored label is 0 in all of them."""
    if not classes:
        return sources / 255
    safetrain.check_labels(sources, classes, ignore=ignore)
    return (sources == torch.arange(classes, device=sources.device)[:, None, None]).float()


class Vid2Vid(nn.Module):
    """The generator G, the image discriminator D, and a temporal one for each frame rate: T0, T1..."""

    def __init__(self, options: Namespace, device: torch.device, vgg: nn.Module | None = None) -> None:
        super().__init__()
        self.vgg = vgg
        self.multiple_of = 2**options.levels
        self.classes: int = options.classes
        self.ignore: int | None = options.ignore_label
        self.rates: int = options.rates
        self.pixel_weight: float = options.pixel_weight
        self.memory = max(PAST, reach(self.rates - 1))
        channels = self.classes or 1
        self.networks = nn.ModuleDict(
            {"G": Generator(channels, options.width, options.levels, options.blocks)}
        )
        inputs = {"D": 3 + channels} | {f"T{rate}": 3 * SPAN + 2 * (SPAN - 1) for rate in range(self.rates)}
        for name, count in inputs.items():
            self.networks[name] = Discriminator(count, options.d_width, options.levels, options.scales)
        self.to(device)
        self.optimizers = {
            name: torch.optim.Adam(network.parameters(), options.lr, betas=(0.5, 0.999))
            for name, network in self.networks.items()
        }

    def set_rate(self, rate: float) -> None:
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = rate

    def encode(self, sources: Tensor) -> Tensor:
        return encode(sources, self.classes, self.ignore)

    def train_chunk(self, video: Video, history: Tensor | None) -> tuple[Tensor, dict[str, Tensor]]:
        """Generate the frames of `video` that follow `history`, and step every network that took part.

        `history` holds the frames generated so far, or is None at the start. `video` begins
        `lead_in(history)` frames before the chunk. Returns the new history, and figures.
        """
        start = lead_in(history)
        given = PAST if history is None else start - history.shape[1]
        sources = self.encode(video.sources[:, start - PAST :])
        # The first frames are given. Generated ones replace them as they come.
        past = safetrain.cat({"given": video.frames[:, :given], "history": history}, dim=1)
        made = continue_video(self.networks["G"], sources, past)
        history = safetrain.cat({"history": history, "chunk": made.image}, dim=1)

        fake, drawn, flow = (part.flatten(0, 1) for part in made)
        real, before = video.frames[:, start:].flatten(0, 1), video.frames[:, start - 1 : -1].flatten(0, 1)
        flow_error, warp_error = losses.motion(flow, video.flows[:, start:, :2].flatten(0, 1), real, before)
        pixel_error = (fake - real).abs().mean()
        contests = {"D": losses.contest(self.networks["D"], real, fake, sources[:, PAST:].flatten(0, 1))}
        for rate in range(self.rates):
            # One clip ends at each new frame that has enough generated frames before it.
            if count := min(made.image.shape[1], max(0, history.shape[1] - reach(rate))):
                contests[f"T{rate}"] = self._temporal_contest(rate, count, video, history)

        generator_loss = (
            sum(contest.generator for contest in contests.values())
            + losses.FLOW * (flow_error + warp_error)
            # The drawn frame is judged by itself too, or it would learn nothing while the mask hides it.
            + self.pixel_weight * (pixel_error + (drawn - real).abs().mean())
        )
        if self.vgg is not None:
            generator_loss += losses.PERCEPTUAL * losses.feature_distance(self.vgg(fake), self.vgg(real))
        updates = {"G": generator_loss} | {name: contest.discriminator for name, contest in contests.items()}
        report = safetrain.gan_step({name: (loss, self.optimizers[name]) for name, loss in updates.items()})
        figures = {**report.losses, "flow": flow_error.detach(), "pixels": pixel_error.detach()}
        return history[:, -self.memory :].detach(), figures

    def _temporal_contest(self, rate: int, count: int, video: Video, history: Tensor) -> losses.Contest:
        """Clips of SPAN frames at this rate, real against generated, given the real flow between them."""
        gap = SPAN**rate
        times = torch.arange(-count, 0)[:, None] + torch.arange(-reach(rate), 1, gap)

        def clips(frames: Tensor, at: Tensor) -> Tensor:
            return frames[:, at].flatten(2, 3).flatten(0, 1)

        flows = clips(video.flows[:, :, 2 * rate : 2 * rate + 2], times[:, 1:]) / (4 * gap)
        return losses.contest(
            self.networks[f"T{rate}"], clips(video.frames, times), clips(history, times), flows
        )
