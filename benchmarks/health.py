"""gan_step's health warnings and `clip_norm="auto"`, on long runs of small GANs.

python -m benchmarks.health rules [RUN ...]    warnings, and what each rule of clipping would do to an ordinary run
python -m benchmarks.health spikes [--plot F]  one planted spike: applied, skipped, and clipped by "auto"
"""

from __future__ import annotations

import argparse
import copy
import functools
import random
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from benchmarks.timing import table
from safetrain import gan_step
from safetrain._step import health

STEPS, SEEDS = 2000, range(3)
BATCH, SIDE, WIDTH = 16, 2, 32
SPIKE, SPIKE_AT = 1e5, 60  # early, while there is still much to learn
_PIXELS = 3 * SIDE * SIDE
_CPU = torch.device("cpu")


@dataclass
class Trial:
    """One run, and what it showed. Its `gan_step` stands in for safetrain's."""

    steps: int = STEPS
    clip_norm: Any = None
    nonfinite: Any = "skip"
    spike_at: int | None = None
    measure_every: int = 0
    step: int = 0
    errors: list[float] = field(default_factory=list)
    norms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the update's name and terms."""
    warned: list[str] = field(default_factory=list)

    def gan_step(self, updates: Any = (), clip_norm: Any = None, **named: Any) -> safetrain.StepReport:
        updates = dict(updates, **named)
        if self.step == self.spike_at:
            updates = {name: (_spiked(loss), optimizer) for name, (loss, optimizer) in updates.items()}
        report = gan_step(updates, clip_norm=self.clip_norm or clip_norm, nonfinite=self.nonfinite)
        for name, norm in report.grad_norms.items():
            self.norms["+".join([name, *report.terms.get(name, ())])].append(float(norm))
        return report

    def batches(self, draw: Callable[[], Any], error: Callable[[], Tensor] | None = None) -> Iterator[Any]:
        while self.step < self.steps:
            self.step += 1
            yield draw()
            if error is not None and self.measure_every and self.step % self.measure_every == 0:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    torch.manual_seed(0)
                    self.errors.append(float(error()))

    def run(self, name: str, seed: int) -> Trial:
        torch.manual_seed(seed)
        random.seed(seed)
        with mock.patch("safetrain.gan_step", self.gan_step), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", safetrain.SafeTrainWarning)
            RUNS[name](self)
        ours = (each for each in caught if issubclass(each.category, safetrain.SafeTrainWarning))
        self.warned = [f"{each.category.__name__}: {each.message}" for each in ours]
        return self

    def recipe(self, name: str) -> Any:
        """The manual's function, without the guard, which changes no result and would only slow these runs."""
        page = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
        names: dict[str, Any] = {}
        for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(block, names)
        names["oom_guard"] = lambda *_, **__: lambda function: function
        return names[f"train_{name}"]


def _spiked(loss: Any) -> Any:
    if isinstance(loss, dict):
        return {term: _spiked(value) for term, value in loss.items()}
    return (lambda: _spiked(loss())) if callable(loss) else None if loss is None else loss * SPIKE


def images(count: int = BATCH, domain: int = 0) -> Tensor:
    """Points on a curved sheet, which is another for each domain."""
    mixing, offset = _sheet(domain)
    return (torch.tanh(torch.randn(count, 2) @ mixing) / 2 + offset).view(-1, 3, SIDE, SIDE)


@functools.cache
def _sheet(domain: int) -> tuple[Tensor, Tensor]:
    values = torch.randn(3, _PIXELS, generator=torch.Generator().manual_seed(domain))
    return values[:2], values[2]


def distance(fake: Tensor, domain: int = 0) -> Tensor:
    """The sliced Wasserstein distance from the data."""
    directions = F.normalize(torch.randn(_PIXELS, 64), dim=0)
    ours, theirs = ((x.flatten(1) @ directions).sort(0).values for x in (fake, images(len(fake), domain)))
    return (ours - theirs).abs().mean()


def network(
    inputs: int, outputs: int, norm: Any = nn.Identity, wrap: Any = lambda layer: layer
) -> nn.Sequential:
    sizes = [(inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)]
    first, second, last = (wrap(nn.Linear(*size)) for size in sizes)
    layers = [nn.Flatten(), first, nn.LeakyReLU(0.2), second, norm(WIDTH), nn.LeakyReLU(0.2), last]
    return nn.Sequential(*layers, *[nn.Unflatten(1, (3, SIDE, SIDE))] * (outputs == _PIXELS))


def adam(*networks: nn.Module, betas: tuple[float, float] = (0.5, 0.999)) -> torch.optim.Adam:
    return torch.optim.Adam(nn.ModuleList(networks).parameters(), 5e-4, betas, fused=True)


def _sampling(trial: Trial, G: nn.Module) -> Iterator[Tensor]:
    return trial.batches(images, lambda: distance(copy.deepcopy(G)(torch.randn(512, 100))))


def dcgan(trial: Trial) -> None:
    G, D = network(100, _PIXELS, nn.BatchNorm1d), network(_PIXELS, 1, nn.LayerNorm)
    trial.recipe("dcgan")(G, D, adam(G), adam(D), _sampling(trial, G))


def pix2pix(trial: Trial) -> None:
    G, D = network(_PIXELS, _PIXELS, nn.LayerNorm), network(2 * _PIXELS, 1, nn.LayerNorm)

    def pair(count: int = BATCH) -> tuple[Tensor, Tensor]:
        x = images(count)
        return x, (2 * x).sin().flip(1)

    def error() -> Tensor:
        x, real = pair(512)
        return F.l1_loss(G(x), real)

    trial.recipe("pix2pix")(G, D, adam(G), adam(D), trial.batches(pair, error))


def cyclegan(trial: Trial) -> None:
    nets = [network(_PIXELS, outputs, nn.LayerNorm) for outputs in (_PIXELS, _PIXELS, 1, 1)]
    loader = trial.batches(lambda: (images(), images(domain=1)), lambda: distance(nets[0](images(512, 1))))
    trial.recipe("cyclegan")(*nets, adam(*nets[:2]), adam(*nets[2:]), loader)


def wgan_gp(trial: Trial) -> None:
    G, D = network(100, _PIXELS), network(_PIXELS, 1)
    trial.recipe("wgan_gp")(G, D, adam(G, betas=(0.5, 0.9)), adam(D, betas=(0.5, 0.9)), _sampling(trial, G))


class Styled(nn.Sequential):
    def __init__(self) -> None:
        super().__init__()
        self.mapping = nn.Sequential(nn.Linear(100, 16), nn.LeakyReLU(0.2), nn.Unflatten(1, (2, 8)))
        self.synthesis = network(16, _PIXELS)


def stylegan2(trial: Trial) -> None:
    G, D = Styled(), network(_PIXELS, 1)
    optimizers = adam(G, betas=(0.0, 0.99)), adam(D, betas=(0.0, 0.99))
    trial.recipe("stylegan2")(G, D, copy.deepcopy(G), *optimizers, _sampling(trial, G), gamma=1)


def _hinge(D: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    return F.relu(1 - D(real)).mean() + F.relu(1 + D(fake)).mean()


def hinge(trial: Trial, wrap: Any = nn.utils.parametrizations.spectral_norm) -> None:
    G, D = network(100, _PIXELS, nn.BatchNorm1d), network(_PIXELS, 1, wrap=wrap)
    opt_g, opt_d = adam(G), adam(D)
    for real in _sampling(trial, G):
        fake = G(torch.randn(BATCH, 100))
        trial.gan_step(D=(_hinge(D, real, fake), opt_d), G=(lambda fake=fake: -D(fake).mean(), opt_g))


def d_wins(trial: Trial) -> None:
    """D learns far faster than G, so its gradient falls by orders of magnitude, and comes back now and then."""
    G, D = network(100, _PIXELS), network(_PIXELS, 1)
    opt_g, opt_d = adam(G), adam(D)
    opt_g.param_groups[0]["lr"], opt_d.param_groups[0]["lr"] = 5e-5, 2e-2
    for real in trial.batches(lambda: images(2)):
        score = D(G(torch.randn(2, 100)))
        d_loss = F.softplus(score).mean() + F.softplus(-D(real)).mean()
        trial.gan_step(D=(d_loss, opt_d), G=(F.softplus(-score).mean(), opt_g))


def lazy_r1(trial: Trial) -> None:
    """The penalty is a term of D's own update on every 16th step, and has 16 times its weight."""
    G, D = network(100, _PIXELS), network(_PIXELS, 1)
    opt_g, opt_d = adam(G), adam(D)
    for real in _sampling(trial, G):
        score, judged, r1 = D(G(torch.randn(BATCH, 100))), D(real.requires_grad_()), None
        if trial.step % 16 == 0:
            (slope,) = torch.autograd.grad(judged.sum(), real, create_graph=True)
            r1 = 16 * 5 * slope.square().sum() / BATCH
        terms = {"logistic": F.softplus(score).mean() + F.softplus(-judged).mean(), "r1": r1}
        trial.gan_step(D=(terms, opt_d), G=(F.softplus(-score).mean(), opt_g))


def late(trial: Trial, *, by_weight: bool = False) -> None:
    """An autoencoder whose discriminator starts halfway: with None until then, or as in VQGAN with a weight of 0."""
    G, D = network(_PIXELS, _PIXELS), network(_PIXELS, 1)
    opt_g, opt_d = adam(G), adam(D)
    for real in trial.batches(images):
        fake, has_started = G(real), trial.step > trial.steps // 2
        g_loss, d_loss = F.mse_loss(fake, real), None
        if has_started or by_weight:
            g_loss, d_loss = g_loss - has_started * D(fake).mean(), has_started * _hinge(D, real, fake)
        trial.gan_step(D=(d_loss, opt_d), G=(g_loss, opt_g))


def edgeconnect(trial: Trial) -> None:
    from examples.common.world import World
    from examples.edgeconnect import data, model

    mode = model.MODES["joint"]
    trainer = model.Trainer(mode, model.build_networks(mode, 2, 1), World(_CPU), lr=1e-3)
    photos = data.find_photos(None, data.Reader(96))
    sampler = data.Sampler(photos, 24, 3.0, 1.0, torch.initial_seed(), range(2))
    for batch in trial.batches(lambda: sampler.training_batch(trial.step)):
        trainer.train_step(batch)


def vid2vid(trial: Trial) -> None:
    from examples.vid2vid import batches, camera, model, networks, options

    flags = "--preset demo --size 16 --width 2 --d-width 2 --blocks 1"
    gan = model.Vid2Vid(options.parse(flags.split()), _CPU)
    clips = batches.Batches(camera.load_scenes(16)[0], 1, networks.PAST + 8, gan.rates, torch.initial_seed())
    for step in trial.batches(lambda: trial.step - 1):
        if step % 8 == 0:
            video, history = clips(step // 8)[1], None
        start = networks.PAST + step % 8
        history, _ = gan.train_chunk(video.between(start - model.lead_in(history), start + 1), history)


def faces(trial: Trial) -> None:
    from examples import lightning_gan

    data, gan = lightning_gan.load_faces(), lightning_gan.FaceGAN()
    opt_g, opt_d = gan.configure_optimizers()
    for real in trial.batches(lambda: data[torch.randint(len(data), (4,))]):
        losses = gan.training_step([real], trial.step)
        trial.gan_step(D=(losses["D"], opt_d), G=(losses["G"], opt_g))


RECIPES = ["dcgan", "pix2pix", "cyclegan", "wgan_gp", "stylegan2"]
RUNS: dict[str, Callable[[Trial], None]] = {
    **{name: globals()[name] for name in RECIPES},
    "hinge": hinge,
    "hinge_unnormalised": functools.partial(hinge, wrap=lambda layer: layer),
    "d_wins": d_wins,
    "lazy_r1": lazy_r1,
    "late_d": late,
    "late_d_by_weight": functools.partial(late, by_weight=True),
    "edgeconnect": edgeconnect,
    "vid2vid": vid2vid,
    "faces": faces,
}


# Each rule says which of a series of norms it would clip. The published ones have their papers' defaults. AdaGC
# judges each tensor and SPAM each value, which swing more than the whole norm does, so their counts here are too low.


def by_zclip(norms: Sequence[float]) -> Iterator[bool]:
    """2.5 standard deviations above a running mean."""
    mean = sum(norms[:25]) / 25
    variance = sum((norm - mean) ** 2 for norm in norms[:25]) / 25
    for norm in norms[25:]:
        score = (norm - mean) / (variance**0.5 + 1e-6)
        yield score > 2.5
        kept = mean + 2.5**2 / score * variance**0.5 if score > 2.5 else norm
        mean = 0.97 * mean + 0.03 * kept
        variance = 0.97 * variance + 0.03 * (kept - mean) ** 2


def by_adagc(norms: Sequence[float]) -> Iterator[bool]:
    """1.05 times a running mean of the clipped norms."""
    mean = sum(norms[:100]) / 100
    for norm in norms[100:]:
        yield norm > 1.05 * mean
        mean = 0.98 * mean + 0.02 * min(norm, 1.05 * mean)


def by_spam(norms: Sequence[float]) -> Iterator[bool]:
    """A square that is 5,000 times Adam's second moment."""
    moment = 0.0
    for step, norm in enumerate(norms):
        limit = 5000 * moment / (1 - 0.999**step) if step >= 20 else float("inf")
        yield norm**2 > limit
        moment = 0.999 * moment + 0.001 * min(norm**2, limit)


def by_auto(norms: Sequence[float]) -> Iterator[bool]:
    recent: dict[Any, Tensor] = {}
    for norm in torch.tensor(norms):
        factor, recent["", 0] = health.clip_automatically(recent, ("", 0), norm)
        yield bool(factor < 1)


RULES = {"ZClip": by_zclip, "AdaGC": by_adagc, "SPAM": by_spam, '"auto"': by_auto}


def rule_row(name: str, trials: Sequence[Trial]) -> list[object]:
    series = [[norm for norm in norms if norm] for trial in trials for norms in trial.norms.values()]
    clipped = [sum(sum(rule(norms)) for norms in series) for rule in RULES.values()]
    return [name, sum(map(len, series)), sum(len(trial.warned) for trial in trials), *clipped]


def spike_trials(name: str, seed: int) -> dict[str, Trial]:
    options: dict[str, dict[str, Any]] = {
        "no spike": {},
        "spike applied": {"spike_at": SPIKE_AT, "nonfinite": "ignore"},
        "spike skipped (the default)": {"spike_at": SPIKE_AT},
        'spike, clip_norm="auto"': {"spike_at": SPIKE_AT, "clip_norm": "auto"},
    }
    return {
        label: Trial(600, measure_every=20, **chosen).run(name, seed) for label, chosen in options.items()
    }


def plot(curves: dict[str, dict[str, Tensor]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.7), layout="constrained")
    styles = [("0.75", 4.0), ("tab:red", 1.5), ("tab:green", 1.5), ("tab:blue", 1.0)]
    for axes, (name, runs) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for (label, errors), (colour, width) in zip(runs.items(), styles, strict=True):
            axes.plot(20 * torch.arange(1, len(errors) + 1), errors, c=colour, lw=width, label=label)
        axes.axvline(SPIKE_AT, color="k", lw=0.5, ls=":")
        axes.set(title=name, xlabel="step", ylim=(0, None))
    figure.axes[0].set_ylabel("distance from the data")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=90)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rules", "spikes"])
    parser.add_argument("runs", nargs="*", help=f"for rules, any of {', '.join(RUNS)}; all by default")
    parser.add_argument("--plot", type=Path, help="for spikes, the picture to write")
    options = parser.parse_args(arguments)
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"no such run: {', '.join(sorted(unknown))}")
    rows = []
    if options.what == "rules":
        for name in options.runs or RUNS:
            trials = [Trial().run(name, seed) for seed in SEEDS]
            rows.append(rule_row(name, trials))
            print(*(f"{name}: {text}\n" for trial in trials for text in trial.warned), sep="", end="")
        print(table(["Run", "Steps of an update", "Warnings", *RULES], rows))
        return
    curves = {}
    for name in RECIPES:
        curves[name] = {label: torch.tensor(trial.errors) for label, trial in spike_trials(name, 0).items()}
        rows.append([name, *(f"{errors[-10:].mean():.3f}" for errors in curves[name].values())])
    print(table(["Mean error over steps 420 to 600", *curves[name]], rows))
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main(sys.argv[1:])
