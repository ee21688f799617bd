"""`range_guard` raises exactly when torch's CPU kernel does, and otherwise changes nothing."""

import random

import pytest
import torch
from torch.nn import functional as F

from safetrain import RangeError, range_guard


class Draw(random.Random):
    """Well-formed calls, whose values stray over their limits about half of the time."""

    def source(self, least=1):
        return torch.randn([self.randint(1, 4) for _ in range(self.randint(least, 3))])

    def dim(self, x):
        return self.randrange(-x.dim(), x.dim())

    def index(self, size, shape, strays=()):
        index = torch.randint(size, tuple(shape))
        if index.numel() and self.random() < 0.7:
            edges = [-size - 1, -size, -2, -1, 0, size - 1, size, size + 1, 255, *strays]
            index.view(-1)[self.randrange(index.numel())] = self.choice(edges)
        return index

    def probabilities(self, shape):
        values = torch.rand(shape)
        if self.random() < 0.5:
            edges = [0.0, -0.0, 1.0, -1e-30, 1 + 2e-7, 7.0, float("nan"), float("inf"), -float("inf")]
            values.view(-1)[self.randrange(values.numel())] = self.choice(edges)
        return values

    def call(self, func, /, **named):
        """Pass some arguments by position and the rest by keyword."""
        cut = self.randint(0, len(named))
        items = list(named.items())
        return lambda: func(*(value for _, value in items[:cut]), **dict(items[cut:]))

    def form(self, name, x, /, **named):
        """The function, the method or the in-place method."""
        forms = [lambda *a, **k: getattr(x, name)(*a, **k)]
        if hasattr(x, name + "_"):
            forms.append(lambda *a, **k: getattr(x.clone(), name + "_")(*a, **k))
        if self.random() < 0.4:
            return self.call(getattr(torch, name), input=x, **named)
        return self.call(self.choice(forms), **named)


def scatters(draw):
    x = draw.source()
    dim = draw.dim(x)
    index = draw.index(x.shape[dim], [draw.randint(0 if draw.random() < 0.05 else 1, n) for n in x.shape])
    name, rest = draw.choice(
        [
            ("gather", {}),
            ("scatter", {"value": 1.0}),
            ("scatter", {"src": x * 2}),
            ("scatter_add", {"src": x * 2}),
            ("scatter_reduce", {"src": x * 2, "reduce": "amax"}),
        ]
    )
    return draw.form(name, x, dim=dim, index=index, **rest)


def index_functions(draw):
    x = draw.source()
    dim, count = draw.dim(x), draw.randint(0, 3)
    index, source = (
        draw.index(x.shape[dim], [count]),
        x.index_select(dim, torch.zeros(count, dtype=torch.long)),
    )
    name, rest = draw.choice(
        [
            ("index_select", {}),
            ("index_fill", {"value": 1.0}),
            ("index_add", {"source": source}),
            ("index_copy", {"source": source}),
            ("index_reduce", {"source": source, "reduce": "prod"}),
        ]
    )
    narrow = name in ("index_select", "index_add") and draw.random() < 0.3
    return draw.form(name, x, dim=dim, index=index.int() if narrow else index, **rest)


def takes(draw):
    x = draw.source()
    dim, flat = draw.dim(x), draw.index(x.numel(), [3])
    return draw.choice(
        [
            draw.form("take", x, index=flat),
            draw.form("put", x, index=flat, source=torch.ones(3)),
            draw.form("take_along_dim", x, indices=flat),
            draw.form("take_along_dim", x, indices=draw.index(x.shape[dim], x.shape), dim=dim),
        ]
    )


def subscripts(draw):
    x = draw.source()
    key, count = [], draw.choice([0, 1, 2, 2, 2])
    for size in x.shape:
        index = draw.index(size, [draw.choice([1, count])])
        mask = torch.arange(size) == 0
        scalar = draw.index(size, [])
        key.append(
            draw.choice([index, index.int(), index.tolist(), index.numpy(), scalar, mask, slice(None), 0])
        )
    start = draw.randint(0, len(key))
    stop = draw.randint(start, len(key))
    key = draw.choice([key, key[: start or 1], [*key[:start], ..., *key[stop:]]])
    if draw.random() < 0.3:
        key.insert(draw.randint(0, len(key)), None)
    key = key[0] if len(key) == 1 else tuple(key)

    def assign():
        y = x.clone()
        y[key] = 1.0
        return y

    indices = tuple(draw.index(size, [2]) for size in x.shape[: start or 1])
    return draw.choice(
        [lambda: x[key], assign, draw.form("index_put", x, indices=indices, values=torch.ones(()))]
    )


def embeddings(draw):
    weight = torch.randn(draw.randint(1, 5), 3)
    index = draw.index(len(weight), [2, 3])
    return draw.choice(
        [
            draw.call(F.embedding, input=index, weight=weight),
            draw.call(torch.embedding, weight=weight, indices=index.int()),
            draw.call(F.embedding_bag, input=index, weight=weight),
            lambda: torch.nn.Embedding.from_pretrained(weight, padding_idx=0)(index),
            draw.call(F.one_hot, input=index, num_classes=draw.choice([-1, len(weight)])),
        ]
    )


def class_losses(draw):
    scores = draw.source()
    classes, shape = (len(scores), []) if scores.dim() == 1 else (scores.shape[1], scores[:, 0].shape)
    target = draw.index(classes, shape, strays=[-100, -100])
    ignore = draw.choice([{}, {"ignore_index": draw.choice([255, -1, 0])}])
    loss = draw.choice([F.cross_entropy, F.nll_loss])
    return draw.call(loss, input=scores, target=target, weight=None, size_average=None, **ignore)


def margin_losses(draw):
    scores = torch.randn(3, 4)
    return draw.choice(
        [
            draw.call(F.multi_margin_loss, input=scores, target=draw.index(4, [3])),
            draw.call(F.multilabel_margin_loss, input=scores, target=draw.index(4, [3, 4])),
        ]
    )


def bces(draw):
    loss = draw.choice([F.binary_cross_entropy, F.binary_cross_entropy, torch.nn.BCELoss()])
    return draw.call(loss, input=draw.probabilities([2, 3]), target=draw.probabilities([2, 3]))


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    "family", [scatters, index_functions, takes, subscripts, embeddings, class_losses, margin_losses, bces]
)
def test_raises_exactly_when_the_cpu_kernel_does(family):
    refusals, cases = 0, 400
    for seed in range(cases):
        torch.manual_seed(seed)
        call = family(Draw(seed))
        try:
            expected = call()
        except (IndexError, RuntimeError):
            refusals += 1
            with range_guard(), pytest.raises(RangeError):
                call()
        else:
            with range_guard():
                torch.testing.assert_close(
                    call(), expected, rtol=0, atol=0, equal_nan=True, msg=f"seed {seed}"
                )
    assert 0.1 < refusals / cases < 0.9
