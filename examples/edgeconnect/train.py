"""Puts data, networks, the guard and the loop together."""

from __future__ import annotations

import copy
import json
import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from examples.common import images, loop, memory, saving, vgg, world
from examples.common.borrowed import memory_limit
from examples.edgeconnect import data, model
from examples.edgeconnect.evaluation import TOLERANCE, Evaluator
from examples.edgeconnect.networks import MIN_SIZE, MULTIPLE_OF
from examples.edgeconnect.options import INPAINT, RECIPE, parse
from safetrain import UsageError

FIGURES = "held-out.json"
_LABELS = {
    "error": "mean absolute error",
    "error_untrained": "  the same networks, untrained",
    "baseline": "  baseline: fill with the mean colour",
    "error_nearest": "  baseline: fill with the nearest colour",
    "f1": f"edges' F1 within {TOLERANCE} px",
    "precision": "  their precision",
    "recall": "  their recall",
    "f1_untrained": "  F1 of the same network, untrained",
    "f1_baseline": "  baseline: call every pixel an edge",
    "f1_nearest": "  baseline: edges of the nearest-colour fill",
}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    with world.join(options.device) as here, memory.advice(options, MIN_SIZE):
        train(options, here)


def train(options: Namespace, here: world.World) -> None:
    places = here.share(options.batch_size)
    photos = data.find_photos(
        options.data, data.Reader(round(options.size * options.zoom), quiet=not here.leads)
    )
    sampler = data.Sampler(photos, options.size, options.zoom, options.sigma, options.seed, places)
    ranks = f" with {here.size} ranks" if here.size > 1 else ""
    here.say(
        f"EdgeConnect, {options.mode} mode, on {here.device}{ranks}. "
        f"Images: {len(photos.training)} to train on, {len(photos.held_out)} held out."
    )
    if options.kept:
        settings = ", ".join(f"{name}={value!r}" for name, value in options.kept.items())
        here.say(
            f"The run in {options.out} keeps its own settings: {settings}. "
            "For the preset's, choose a new --out."
        )
    if options.guided:
        here.say("--guided is on: unlike in the paper, a fixed fill does most of the generators' work.")

    torch.manual_seed(options.seed)
    mode, recipe = model.MODES[options.mode], make_recipe(options)
    networks = model.networks_of(recipe)
    # Copied before any weights are loaded, so that a resumed run is compared with the same start.
    untrained = {
        name: copy.deepcopy(networks[name]).to(here.device) for name in networks if name.endswith("_G")
    }
    if options.init and loop.resumes(options):
        here.say(
            f"--init is ignored, since {options.out} holds a checkpoint. Pass --restart to start from --init."
        )
        options.init = None
    loaded = {
        name for run in options.init or () for name in load_networks(run, networks, guided="guided" in recipe)
    }
    if options.mode == "edge-inpaint" and "edge_G" not in loaded and not loop.resumes(options):
        here.say(
            "The edge generator is untrained and stays so. Train it with --mode edge, and pass that run as --init."
        )
    perceiver = vgg.Activations(vgg.load(options.vgg)) if options.vgg else None
    trainer = model.Trainer(mode, networks, here, lr=options.lr, beta1=options.beta1, vgg=perceiver)

    limit = memory_limit(options, here.device)
    if isinstance(limit, int):
        here.say(
            f"Memory is capped at {limit // 2**20} MiB, {options.memory_allowance} MiB above its use now."
        )
    guarded = memory.guard_step(
        trainer.train_step, trainer.modules(), options, limit=limit, multiple_of=MULTIPLE_OF
    )
    here.say(memory.allowed(options))
    evaluator = Evaluator(networks, untrained, sampler, here.device, limit)

    def step(batch: data.Batch) -> Mapping[str, Tensor]:
        return guarded(batch.to(here.device)).losses

    optimizers = {f"{name}_optimizer": optimizer for name, optimizer in trainer.optimizers.items()}
    job = loop.Job(
        recipe=recipe | {"data": photos.fingerprint(), "vgg": bool(options.vgg)},
        state={**networks, **optimizers, "guard": guarded},
        batch=sampler.training_batch,
        step=step,
        preview=lambda: evaluator.draw(options.out / images.PICTURE),
        pretrained=all(name in loaded for name in networks if name.endswith("_G")),
        how_to_use=f"{INPAINT} {shlex.quote(str(options.out))} IMAGE --mask MASK" if mode.paints else "",
    )
    done = loop.train(job, options, here)
    if here.leads:
        evaluator.draw(options.out / images.PICTURE)
        report(evaluator.figures(), done, photos, options.out)
        if job.how_to_use:
            print(f"To use this model: {job.how_to_use}")


def make_recipe(options: Namespace) -> dict[str, object]:
    """The settings that a checkpoint stores. They list `guided` only if that is on."""
    return {name: getattr(options, name) for name in RECIPE} | ({"guided": True} if options.guided else {})


def load_networks(run: Path, networks: Mapping[str, nn.Module], *, guided: bool) -> list[str]:
    """Load those of the networks that an earlier run has, and return their names."""
    path = run / loop.CHECKPOINT if run.is_dir() else run
    saved = saving.read(path)
    names = [name for name in networks if name in saved["state"]]
    if not names:
        raise UsageError(f"{path} holds none of the networks that this mode uses: {', '.join(networks)}.")
    if guided != saved["recipe"].get("guided", False):
        raise UsageError(f"{path} has other generators. Pass --{'no-' * guided}guided.")
    for name in names:
        try:
            networks[name].load_state_dict(saved["state"][name])
        except RuntimeError:
            recipe = saved["recipe"]
            raise UsageError(
                f"{name} in {path} has another shape. Pass --width {recipe['width']} --blocks {recipe['blocks']} "
                f"--{'' if recipe['standardise'] else 'no-'}standardise."
            ) from None
    return names


def report(figures: Mapping[str, float], step: int, photos: data.Photos, out: Path) -> None:
    with saving.atomic(out / FIGURES) as file:
        file.write(json.dumps({"step": step, **figures}, indent=2).encode() + b"\n")
    source = (
        "held-out photographs" if photos.held_out else "the training photograph (none is left to hold out)"
    )
    print(f"\nInside the holes, on {source}, after {step} steps:")
    for name, label in _LABELS.items():
        if name in figures:
            print(f"  {label:48}{figures[name]:.4f}")
    print(f"Masked input, edges, untrained result, trained result and truth: {out / images.PICTURE}")
