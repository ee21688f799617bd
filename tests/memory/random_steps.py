"""Random step functions with a shortage at a random place: `python -m tests.memory.random_steps 2000`.

By default each must run once, and end with the bits of a run with plenty of memory, or raise. With `min_batch=` it is
judged by a hand-written loop, and must be exact or name what differs.
"""

import contextlib
import gc
import logging
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

import safetrain
from benchmarks.allocations import Allocations
from tests.memory.games import Tape, oom, seed_all

SCHEDULES = ["at once", "D then G", "G then D", "two calls", "fresh fake", "D twice", "own backward"]
LAYERS = ["plain", "layer norm", "spectral norm", "weight norm", "batch norm", "dropout"]
TERMS = ["none"] * 4 + ["relativistic", "summed KL", "weight penalty", "gradient penalty", "sum over len"]
HABITS = [
    "ema",
    "ema through data",
    "scheduler",
    "counter",
    "samples seen",
    "pool",
    "log",
    "loss weight",
    "clamp before",
    "clamp after",
    "loader",
    "keeps fake",
    "writes argument",
    "preview",
    "freezes D",
    "wraps errors",
]
SHORTAGES = ["once", "allocation", "too many samples", "too many samples"]
CALLS, SAMPLES, WIDTH = 3, 6, 40


@dataclass
class Recipe:
    schedule: str
    layer: str
    term: str
    reduction: str
    habits: list
    on_self: bool
    adam: bool
    clip: float | None
    shortage: str
    lists_counters: bool
    call: int
    """The first that is short of memory."""
    place: float
    room: int


def draw(seed):
    rng = random.Random(seed)
    shortage = rng.choice(SHORTAGES)
    return Recipe(
        schedule=rng.choice(SCHEDULES),
        layer=rng.choice(LAYERS),
        term=rng.choice(TERMS),
        reduction=rng.choice(["mean"] * 6 + ["sum", "sum", "undeclared sum"]),
        habits=rng.sample(HABITS, rng.randint(0, 3)),
        on_self=rng.random() < 0.5,
        adam=rng.random() < 0.5,
        clip=rng.choice([None, None, 0.05]),
        shortage=shortage,
        lists_counters=rng.random() < 0.5,
        call=rng.randrange(CALLS),
        place=rng.random(),
        room=rng.randint(2, SAMPLES - 1),
    )


def network(layer, outputs):
    first = nn.Linear(4, WIDTH).double()
    wrap = {
        "spectral norm": nn.utils.spectral_norm,
        "weight norm": nn.utils.parametrizations.weight_norm,
    }.get(layer)
    middle = {
        "layer norm": nn.LayerNorm(WIDTH),
        "batch norm": nn.BatchNorm1d(WIDTH),
        "dropout": nn.Dropout(0.2),
    }
    return nn.Sequential(
        wrap(first) if wrap else first, middle.get(layer, nn.Identity()), nn.Tanh(), nn.Linear(WIDTH, outputs)
    ).double()


def by_hand(phases, clip):
    """Each phase is a list of (name, loss or callable, optimizer)."""
    for phase in phases:
        found = []
        for _, loss, optimizer in phase:
            parameters = optimizer.param_groups[0]["params"]
            loss = loss() if callable(loss) else loss
            found.append((optimizer, parameters, torch.autograd.grad(loss, parameters, retain_graph=True)))
        for optimizer, parameters, gradients in found:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip)
            optimizer.step()
            optimizer.zero_grad()


def with_gan_step(phases, clip):
    updates = {name: (loss, optimizer) for phase in phases for name, loss, optimizer in phase}
    safetrain.gan_step(updates, clip_norm=clip)


class Model:
    def __init__(self, recipe, apply, pressure, runs):
        seed_all()
        self.runs = runs
        self.recipe, self.apply, self.pressure = recipe, apply, pressure
        self.G, self.D = network(recipe.layer, 4), network(recipe.layer, 1)
        self.ema = [parameter.detach().clone() for parameter in self.G.parameters()]
        if "ema through data" in recipe.habits:
            self.ema = network(recipe.layer, 4)
        self.opt_g, self.opt_d = (
            torch.optim.Adam(each.parameters(), 0.05, eps=1e-2)
            if recipe.adam
            else torch.optim.SGD(each.parameters(), 0.05, momentum=0.5)
            for each in (self.G, self.D)
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.opt_g, 0.7)
        self.steps, self.seen, self.weight, self.pool, self.log, self.fake = 0, 0, 1.0, [], [], None
        self.loader = (
            (torch.full((), 1 + index / 10) for index in range(1000)) if self.has("loader") else None
        )

    def has(self, habit):
        return habit in self.recipe.habits

    def reduce(self, values):
        return values.mean() if self.recipe.reduction == "mean" else values.sum()

    def d_loss(self, real, fake):
        self.pressure(real)
        if self.has("pool"):
            self.pool.append(fake.detach())
        scores = self.D(real), self.D(fake.detach())
        if self.recipe.term == "relativistic":
            scores = scores[0] - scores[1].mean(), scores[1] - scores[0].mean()
        loss = self.reduce(F.softplus(-scores[0]) + F.softplus(scores[1]))
        if self.recipe.term == "gradient penalty":
            real = real.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.D(real).sum(), real, create_graph=True)
            loss = loss + self.reduce((slope.norm(dim=1) - 1).square())
        return self.pressure(real, loss)

    def g_loss(self, real, fake, gain):
        self.pressure(real)
        if self.has("freezes D") and self.recipe.schedule != "at once":
            self.D.requires_grad_(False)
        loss = self.reduce(F.softplus(-self.D(fake))) + gain * self.reduce((fake - real).abs().sum(1))
        self.D.requires_grad_(True)
        if self.recipe.term == "summed KL":
            loss = loss - 0.05 * (1 - fake.square()).sum()
        elif self.recipe.term == "sum over len":
            loss = loss + fake.square().sum() / len(fake)
        elif self.recipe.term == "weight penalty":
            loss = loss + 0.1 * self.G[3].weight.square().sum()
        if self.has("log"):
            self.log.append(loss.item())
        return self.pressure(real, loss)

    def clamp(self):
        for parameter in self.D.parameters():
            parameter.data.clamp_(-0.3, 0.3)

    def generate(self, x):
        try:
            self.pressure(x)
            return self.G(x)
        except Exception as error:
            if self.has("wraps errors"):
                raise ValueError("no picture") from error
            raise

    def step(self, x, real):
        self.runs.append(len(x))
        gain = self.weight
        if self.has("counter"):
            self.steps += 1
            gain *= 1 + self.steps
        if self.has("loader"):
            gain = gain * next(self.loader)
        if self.has("writes argument"):
            x.mul_(0.5)
        if self.has("clamp before"):
            self.clamp()
        fake = self.generate(x)
        if self.has("keeps fake"):
            self.fake = fake
        before = self.train(x, real, fake, gain)
        self.tidy(x)
        self.pressure(x)
        with torch.no_grad():
            return fake, before, self.G[3](x[:, :1].expand(-1, WIDTH)) if self.has("preview") else None

    def train(self, x, real, fake, gain):
        """Returns the first loss."""
        schedule, clip = self.recipe.schedule, self.recipe.clip
        d, g = (lambda: self.d_loss(real, fake)), (lambda: self.g_loss(real, fake, gain))
        first = g() if schedule == "G then D" else d()
        if schedule == "at once":
            self.apply([[("D", first, self.opt_d), ("G", g(), self.opt_g)]], clip)
        elif schedule == "D then G":
            self.apply([[("D", first, self.opt_d)], [("G", g, self.opt_g)]], clip)
        elif schedule == "G then D":
            self.apply([[("G", first, self.opt_g)], [("D", d, self.opt_d)]], clip)
        elif schedule == "own backward":
            (first + g()).backward()
        else:
            self.apply([[("D", first, self.opt_d)]], clip)
            if self.has("clamp after"):
                self.clamp()
            if schedule == "D twice":
                self.apply([[("D", d(), self.opt_d)]], clip)
            if schedule == "fresh fake":
                fake = self.generate(x)
            self.apply([[("G", g(), self.opt_g)]], clip)
        return first.detach()

    @torch.no_grad()
    def tidy(self, x):
        if self.has("clamp after"):
            self.clamp()
        if self.has("ema through data"):
            for mean, parameter in zip(self.ema.parameters(), self.G.parameters(), strict=True):
                mean.data.mul_(0.9).add_(parameter.data, alpha=0.1)
        elif self.has("ema"):
            torch._foreach_lerp_(self.ema, list(self.G.parameters()), 0.1)
        if self.has("scheduler"):
            self.scheduler.step()
        if self.has("samples seen"):
            self.seen += len(x)
        if self.has("loss weight"):
            self.weight *= 0.5

    def finish(self):
        """What the caller does after a function that only calls backward."""
        for optimizer in (self.opt_d, self.opt_g) if self.recipe.schedule == "own backward" else ():
            optimizer.step()
            optimizer.zero_grad()

    def state(self):
        ema = list(self.ema.parameters()) if isinstance(self.ema, nn.Module) else self.ema
        return {
            "weights": [list(each.parameters()) for each in (self.G, self.D)],
            "buffers": [list(each.buffers()) for each in (self.G, self.D)],
            "optimizers": [each.state_dict()["state"] for each in (self.opt_g, self.opt_d)],
            "ema": ema,
            "scheduler": [self.scheduler.last_epoch, self.opt_g.param_groups[0]["lr"]],
            "steps": self.steps,
            "seen": self.seen,
            "weight": self.weight,
            "pool": self.pool,
            "log": self.log,
            "fake": [] if self.fake is None else self.fake,
            "loader": next(self.loader) if self.loader else 0,
        }


class Pressure:
    """Called all through the step, where it may run out of memory, in forward or in backward."""

    def __init__(self, recipe):
        self.recipe, self.places, self.short = recipe, Tape(), Tape()

    def __call__(self, x, loss=None):
        if loss is None:
            self.strike(x)
        else:
            loss.register_hook(lambda _: self.strike(x))
        return loss

    def strike(self, x):
        self.places.append(len(x))
        if self.short and len(self.places) > self.short[0]:
            if self.recipe.shortage == "once":
                self.short.clear()
            if self.recipe.shortage == "once" or len(x) > self.recipe.room:
                raise oom()


def batches():
    source = torch.Generator().manual_seed(2)
    return torch.randn(CALLS, 2, SAMPLES, 4, generator=source, dtype=torch.float64)


def train(recipe, apply, guard=None):
    """The state at the end with each call's arguments and results, whether it was split, and how often it ran."""
    pressure, runs = Pressure(recipe), Tape()
    model = Model(recipe, apply, pressure, runs)
    step = model.step if recipe.on_self else lambda x, real: model.step(x, real)
    step = guard(step) if guard else step
    arguments, results, is_split = [[each.clone() for each in pair] for pair in batches()], [], False
    for index, (x, real) in enumerate(arguments):
        with contextlib.ExitStack() as stack:
            if guard and index == recipe.call and recipe.shortage == "allocation":
                stack.enter_context(Allocations(fail_at={int(recipe.place * 250)}))
            elif guard and index == recipe.call and recipe.shortage == "budget":
                stack.enter_context(Allocations(budget=int(12_000 + 18_000 * recipe.place)))
            elif guard and index == recipe.call:
                pressure.short.append(len(pressure.places) + int(recipe.place * 6))
            results.append([[] if each is None else each.detach() for each in step(x, real)])
        model.finish()
        is_split |= bool(guard) and step.plan.micro_batch is not None
    return {**model.state(), "arguments": arguments, "results": results}, is_split, len(runs)


def default_verdict(seed):
    """ "the same bits" or "raised". Anything else fails."""
    recipe = draw(seed)
    recipe.shortage = ("allocation", "budget", "budget", recipe.shortage)[seed % 4]
    expected, *_ = train(recipe, with_gan_step)
    with warnings.catch_warnings(action="error", category=safetrain.SafeTrainWarning):
        try:
            found, _, runs = train(recipe, with_gan_step, safetrain.oom_guard())
        except (safetrain.OutOfMemoryError, ValueError) as error:
            assert isinstance(error, torch.OutOfMemoryError) or "wraps errors" in recipe.habits, recipe
            assert recipe.shortage != "allocation", recipe
            return "raised"
    assert runs == CALLS, recipe
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return "the same bits"


def is_close(found, expected):
    try:
        torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def causes(recipe, is_split, has_rerun):
    """What may make this recipe differ: the words that name each, and whether it reaches the weights."""
    python = {"loader": ("loader`", True), "loss weight": ("weight`", True), "keeps fake": ("fake`", False)}
    python |= {"pool": ("pool`", False), "log": ("log`", False)}
    if recipe.lists_counters:
        del python["pool"]
    else:
        python |= {"counter": ("steps`", True), "samples seen": ("seen`", False)}
    found = dict(cause for habit, cause in python.items() if habit in recipe.habits and has_rerun)
    if not is_split:
        return found
    is_sum = recipe.reduction == "sum"
    deep = {
        "BatchNorm1d in": recipe.layer == "batch norm",
        "drawn anew": recipe.layer == "dropout",
        "each sample then uses": recipe.term == "relativistic",
        "is a sum over": recipe.reduction == "undeclared sum" or (recipe.term == "summed KL" and not is_sum),
        "is a mean over": is_sum and recipe.term == "sum over len",
        "weights alone": is_sum and recipe.term == "weight penalty",
    }
    return found | {words: True for words, holds in deep.items() if holds}


def adapting_verdict(seed):
    """ "exact" or "named". Anything else fails."""
    recipe = draw(seed)
    prefix = "" if recipe.on_self else "model."
    state = [prefix + name for name in ("steps", "seen", "pool") if recipe.lists_counters]
    guard = safetrain.oom_guard(
        min_batch=1, reduction="sum" if recipe.reduction == "sum" else "mean", state=state
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", safetrain.SafeTrainWarning)
        expected, *_ = train(recipe, by_hand)
        found, is_split, runs = train(recipe, with_gan_step, guard)
    for state in found, expected:
        state["pool"] = torch.cat(state["pool"]) if state["pool"] else []
    said = [str(each.message) for each in caught]
    differing = {name for name in expected if not is_close(found[name], expected[name])}
    allowed = causes(recipe, is_split, runs > CALLS)
    named = {words for words in allowed if any(words in text for text in said)}
    report = f"{list(vars(recipe).values())} {differing} {[text.split('. To ')[0] for text in said]}"
    for text in said:  # each thing that is blamed must be a possible cause
        is_notice = "Nothing was seen to mix samples" in text and is_split
        is_merge = "merges single numbers" in text and any(allowed.values())
        parts = [] if is_notice or is_merge else text.split("; ")
        assert all(any(words in part for words in allowed) for part in parts), report
    if not differing:
        assert runs > CALLS or not said, report
        return "exact"
    # What reaches the weights explains everything downstream, but for the arguments and the counts.
    own = {name for name in differing if f"{name}`" in named}
    downstream = set(expected) - {"arguments", "scheduler", "steps", "seen", "weight", "loader"}
    assert differing <= own | (downstream if any(allowed[words] for words in named) else set()), report
    return "named"


def main(seeds):
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "Detected call of")
    gc.freeze()
    shares = Counter()
    for verdict in default_verdict, adapting_verdict:
        for seed in seeds:
            try:
                outcome = verdict(seed)
            except Exception as error:
                outcome = "WRONG"
                print(f"{verdict.__name__}({seed}): {type(error).__name__}: {error}")
            shares[verdict.__name__, outcome] += 1
    for (kind, outcome), number in sorted(shares.items()):
        print(f"{kind:18}{outcome:15}{number:6}")
    return any(outcome == "WRONG" for _, outcome in shares)


if __name__ == "__main__":
    sys.exit(main(range(*map(int, sys.argv[1:]))))
