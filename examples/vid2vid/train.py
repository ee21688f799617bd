"""Puts the data, the model and the shared loop together."""

from __future__ import annotations

import shlex
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from examples.common import images, loop, memory, vgg
from examples.common.borrowed import MIN_FLOW_SIZE, memory_limit, run_chunks
from examples.common.world import join
from examples.vid2vid import camera, evaluation, footage
from examples.vid2vid.batches import Batches, Footage, Video
from examples.vid2vid.model import Vid2Vid, lead_in
from examples.vid2vid.networks import PAST
from examples.vid2vid.options import GENERATE, parse, recipe
from safetrain import UsageError


def train_sequence(guard: Any, video: Video, chunk: int, device: torch.device) -> dict[str, Tensor]:
    """Update the networks once for each chunk of frames. Returns the last chunk's figures."""
    history: Tensor | None = None
    figures: dict[str, Tensor] = {}

    def train(start: int, fresh: bool) -> None:
        nonlocal history, figures
        if fresh:
            history = None
        history, figures = guard(video.between(start - lead_in(history), start + chunk).to(device), history)

    run_chunks(guard, range(PAST, video.frames.shape[1], chunk), train)
    return figures


def make_guard(model: Vid2Vid, options: Namespace, device: torch.device) -> Any:
    limit = memory_limit(options, device)
    return memory.guard_step(model.train_chunk, [model], options, limit=limit, multiple_of=model.multiple_of)


def load_footage(options: Namespace) -> tuple[Sequence[Footage], Sequence[Footage], str]:
    """What to train on, what to hold out, and their fingerprint."""
    if options.data is None:
        return *camera.load_scenes(options.size), "photographs"
    folder = options.labels or options.edges
    maps = footage.Maps(folder, options.classes, options.ignore_label) if folder else None
    training, held_out = footage.load_clips(options.data, maps, options.size, PAST + options.frames)
    return training, held_out, footage.fingerprint(training + held_out, options.data)


def main(argv: Sequence[str] | None = None) -> evaluation.Errors:
    options = parse(argv)
    length, animation = PAST + options.frames, options.out / images.ANIMATION
    with join(options.device) as world, memory.advice(options, MIN_FLOW_SIZE):
        if world.size > 1:
            raise UsageError("This example trains in one process. Start it with python, not torchrun.")
        training, held_out, fingerprint = load_footage(options)
        test_video = evaluation.held_out_video(held_out, length)
        perceptual = vgg.Activations(vgg.load(options.vgg)) if options.vgg else None
        torch.manual_seed(options.seed)
        model = Vid2Vid(options, world.device, perceptual)
        guard = make_guard(model, options, world.device)

        def step(batch: tuple[int, Video]) -> dict[str, Tensor]:
            number, video = batch
            model.set_rate(options.lr * min(1, options.decay_after / (number + 1)))
            return train_sequence(guard, video, options.chunk, world.device)

        optimizers = {f"optimizer_{name}": optimizer for name, optimizer in model.optimizers.items()}
        job = loop.Job(
            recipe(options, fingerprint),
            {"networks": model.networks, "guard": guard, **optimizers},
            Batches(training, options.batch_size, length, options.rates, options.seed),
            step,
            preview=lambda: evaluation.evaluate(model, test_video, animation),
            how_to_use=f"{GENERATE} {shlex.quote(str(options.out))} VIDEO"
            + (" --labels FOLDER" if options.labels else ""),
        )
        world.say(f"Training on {world.device}. Clips: {len(training)}, and {len(held_out)} held out.")
        world.say(memory.allowed(options))
        done = loop.train(job, options, world)
        errors = evaluation.evaluate(model, test_video, animation)
        world.say(
            f"Mean absolute error over {options.frames} held-out frames, after {done} steps:\n"
            f"  vid2vid                                    {errors.model:.4f}\n"
            f"  baseline: repeat the last given frame      {errors.frozen:.4f}\n"
            f"  baseline: fill in that frame's mean colour {errors.flat:.4f}\n"
            f"Wrote {animation}: input, result and truth, from top to bottom.\n"
            f"To use this model: {job.how_to_use}"
        )
    return errors
