"""Splitting arguments and merging results."""

import contextlib
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import safetrain
from benchmarks.allocations import Allocations
from safetrain import gan_step, oom_guard
from tests.memory.games import Tape, fits
from tests.step.tools import Game, after_step, assert_weights, data, gradient, mlp, sgd

Point = namedtuple("Point", "x y")


@dataclass(frozen=True)
class Sample:
    image: torch.Tensor
    names: list
    weight: float = 0.5


def split(micro_batch, *modules, **options):
    def decorate(function):
        step = oom_guard(*modules, rungs=["split"], **options)(function)
        step.load_state_dict({**step.state_dict(), "plans": [{"micro_batch": micro_batch}]})
        return step

    return decorate


def test_any_nesting_is_split_and_merged():
    x, seen = torch.arange(10.0).view(5, 2), Tape()
    boxes = [torch.zeros(n, 4) for n in range(5)]
    given = {
        "a": Sample(x, list("abcde")),
        "b": [Point(x + 1, np.arange(5))],
        "boxes": boxes,
        "ids": tuple("vwxyz"),
    }

    @split(2)
    def step(batch, gain, *, sizes):
        seen.append(
            (len(batch["a"].image), batch["a"].names, len(batch["boxes"]), batch["ids"], gain.item(), sizes)
        )
        return batch

    result = step(given, torch.tensor(3.0), sizes=[64, 64, 3])
    assert seen[1] == (2, ["c", "d"], 2, ("x", "y"), 3.0, [64, 64, 3])
    assert torch.equal(result["a"].image, x)
    assert (result["a"].names, result["a"].weight, result["ids"]) == (list("abcde"), 0.5, tuple("vwxyz"))
    assert result["b"][0].y.tolist() == [0, 1, 2, 3, 4]
    assert [len(box) for box in result["boxes"]] == [0, 1, 2, 3, 4]


def test_a_list_of_two_tensors_is_not_two_samples():
    @split(1)
    def step(batch):
        images, labels = batch
        return [images.mean(), labels.sum()]

    assert step([torch.tensor([[1.0], [3.0]]), torch.tensor([4, 5])]) == [2, 9]


def test_scalars_merge_by_share():
    x = torch.arange(7.0, requires_grad=True)

    @split(3)
    def step(x):
        return x.mean(), x.mean().item(), len(x), (x > 1).sum(), bool((x > 5).any()), "text", None

    mean, number, *rest = step(x)
    assert (mean.item(), number) == pytest.approx((3, 3))
    torch.testing.assert_close(torch.autograd.grad(mean, x)[0], torch.full((7,), 1 / 7))
    assert rest == [7, 5, True, "text", None]


def test_a_result_without_a_batch_dimension_is_announced():
    with pytest.warns(safetrain.SplitWarning, match="no batch dimension"):
        assert split(2)(lambda x: x.mean(0))(torch.arange(12.0).view(4, 3)).tolist() == [4.5, 5.5, 6.5]


def test_an_object_that_cannot_be_merged_is_announced():
    with pytest.warns(safetrain.SplitWarning, match="a Normal"):
        split(2)(lambda x: torch.distributions.Normal(x, 1))(torch.zeros(4))


def test_namespaces_and_arrays_of_strings():
    given = SimpleNamespace(x=torch.arange(3), names=np.array(["a", "b", "c"]))
    result = split(2)(lambda batch: fits(2, batch.names) or batch)(given)
    assert (result.x.tolist(), result.names.tolist()) == ([0, 1, 2], ["a", "b", "c"])


def test_results_too_large_to_join():
    x = torch.zeros(4, 100)
    step = split(2)(lambda x: x + 1)
    with Allocations(fail_at={3}):
        assert step(x).sum() == 400
    with (
        Allocations(budget=x.nbytes + 100),
        pytest.raises(safetrain.OutOfMemoryError, match="joined the pieces' results"),
    ):
        step(x)


def test_batch_dim_by_name():
    @split(2, batch_dim={"sequence": 1, "table": None})
    def step(sequence, labels, table):
        assert (sequence.shape, labels.shape, table.shape) == ((3, 2), (2,), (9,))
        return sequence.view(-1).view(3, 2), labels

    sequence, labels = torch.randn(3, 4), torch.arange(4)
    torch.testing.assert_close(step(sequence, labels, table=torch.zeros(9)), (sequence, labels))


def test_lengths_that_disagree_ask_for_the_mapping_only_when_it_matters():
    room = [4]
    step = oom_guard(rungs=["split"])(lambda x, table: fits(room[0], x))
    step(torch.zeros(4), torch.zeros(9))
    room[0] = 2
    with pytest.raises(safetrain.UsageError, match=r"x has 4, table has 9.*batch_dim=\{'table': None\}"):
        step(torch.zeros(4), torch.zeros(9))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("scaled", [False, True])
def test_uneven_pieces_with_accumulation_and_clipping(reduction, scaled):
    network, batches = mlp(), [data(7), data(5)]
    optimizer, scaler = sgd(network), torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled)

    def loss(x):
        return getattr(network(x).sin(), reduction)()

    total = sum(map(loss, batches)) / 2
    norm = torch.cat([g.flatten() for g in gradient(total, network)]).norm()
    expected, last = after_step(total * 0.01 / (norm + 1e-6), network), loss(batches[1]).detach()

    @split(3, network, reduction=reduction)
    def step(x):
        report = gan_step(net=(loss(x), optimizer), accumulate=2, clip_norm=0.01, scaler=scaler)
        assert report.grad_norms["net"] > 0
        return report

    first, second = map(step, batches)
    assert (first.stepped, second.stepped) == ((), ("net",))
    torch.testing.assert_close((second.losses["net"], second.grad_norms["net"]), (last, norm))
    assert_weights(expected, network)
    assert scaler.get_scale() == (131072 if scaled else 1)


def test_a_loss_that_only_some_pieces_have():
    network, x = mlp(), data(4)
    wanted = torch.tensor([True, True, False, False])
    expected = after_step((network(x).sum(1) * wanted).mean(), network)
    optimizer = sgd(network)
    step = split(2, network)(
        lambda x, wanted: gan_step(net=(network(x).sum(1).mean() if wanted.any() else None, optimizer))
    )
    assert step(x, wanted).stepped == ("net",)
    assert_weights(expected, network)


@pytest.mark.parametrize("skipping", [0, 1])
def test_pieces_that_make_different_calls_are_refused(skipping):
    network = mlp()
    optimizer = sgd(network)
    before = after_step(network(data()).sum() * 0, network)
    step = split(1, network)(
        lambda x, i: None if i == skipping else gan_step(net=(network(x).mean(), optimizer))
    )
    with pytest.raises(safetrain.UsageError, match="different gan_step calls"):
        step(data(2), torch.arange(2))
    assert_weights(before, network)


@pytest.mark.parametrize("clears", [False, True])
def test_a_function_that_only_calls_backward(clears):
    network, x = mlp(), data(5)
    network(data()).mean().backward()
    earlier = [p.grad.clone() * (not clears) for p in network.parameters()]
    expected = [a + b for a, b in zip(earlier, gradient(network(x).sin().mean(), network), strict=True)]

    @oom_guard(network, rungs=["split"])
    def step(x):
        if clears:
            network.zero_grad(set_to_none=False)
        network(x).sin().mean().backward()
        fits(2, x)

    step(x)
    torch.testing.assert_close([p.grad for p in network.parameters()], expected)


def test_what_a_failed_attempt_did_to_its_arguments_and_flags_is_undone():
    network, seen = nn.Linear(1, 1), Tape()

    @oom_guard(network, rungs=["split"])
    def step(batch):
        x = batch.pop("x")
        seen.append((network.training, network.weight.requires_grad, x.requires_grad))
        x.requires_grad = True
        network.eval().requires_grad_(False)
        fits(1, x)
        network.train().requires_grad_(True)

    step({"x": torch.zeros(2)})
    assert seen == [(True, True, False)] * 3


def test_an_argument_changed_in_place():
    @oom_guard(rungs=["split"])
    def step(x):
        x *= 2
        fits(1, x)
        return x

    assert step(x := torch.ones(2)).tolist() == x.tolist() == [2, 2]


@pytest.mark.parametrize("inplace", [False, True])
def test_lone_samples_through_a_channels_last_instance_norm(inplace):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.ReLU(inplace), nn.Conv2d(4, 2, 3))
    network = network.to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 9, 9)
    expected, optimizer = after_step(network(x).sin().mean(), network), sgd(network)
    split(1, network)(lambda x: gan_step(net=(network(x).sin().mean(), optimizer)))(x)
    assert_weights(expected, network, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("own_backward", [False, True])
def test_an_argument_whose_graph_is_needed_is_refused(own_backward):
    game = Game()
    before = game.weights()

    @oom_guard(game.G, game.D, rungs=["split"])
    def step(fake):
        fits(3, fake)
        return game.g_loss(fake).backward() if own_backward else gan_step(G=(game.g_loss(fake), game.opt_g))

    with pytest.raises(safetrain.OutOfMemoryError, match=r"step\(z\), not step\(G\(z\)\)"):
        step(game.G(game.x))
    game.check(before)
    assert step.plan.micro_batch is None


def test_an_argument_whose_graph_is_not_needed_is_split():
    game = Game()
    expected = after_step(game.d_loss(game.G(game.x)), game.D)
    split(3, game.D)(lambda fake: gan_step(D=(game.d_loss(fake), game.opt_d)))(game.G(game.x))
    assert_weights(expected, game.D)


@pytest.mark.parametrize("kind", [list, lambda labels: list(torch.tensor(labels))])
def test_labels_that_are_not_a_tensor(kind):
    network, x, labels = mlp(), data(4), [3, 0, 2, 1]
    expected, optimizer = after_step(network(x)[range(4), labels].mean(), network), sgd(network)

    @split(2, network)
    def step(x, labels, size):
        assert size == (8, 8)
        loss = torch.stack([row[label] for row, label in zip(network(x), labels, strict=False)]).mean()
        gan_step(net=(loss, optimizer))

    step(x, kind(labels), (8, 8))
    assert_weights(expected, network)


def test_a_list_of_two_numbers_in_a_batch_of_two_is_announced():
    def step(x, size):
        return len(size)

    with pytest.warns(safetrain.SplitWarning, match="batch_dim={'size': None}"):
        split(1)(step)(data(2), [8, 8])
    assert split(1, batch_dim={"size": None})(step)(data(2), [8, 8]) == 4
    assert split(1, batch_dim={"size": 0})(step)(data(2), [8, 8]) == 2


@pytest.mark.parametrize("count", [2, 4, 6])
def test_a_tuple_of_numbers_is_passed_whole(count):
    numbers = tuple(range(count))

    @split(count // 2)
    def step(x, settings):
        assert settings["weights"] == numbers
        return settings["weights"]

    announced = pytest.warns(safetrain.SplitWarning, match="whole tuple of numbers in settings")
    with announced if count > 4 else contextlib.nullcontext():
        assert step(data(count), {"weights": numbers}) == numbers


def test_a_list_of_scalars_is_one_a_sample_unless_it_is_short():
    x = data(10)
    torch.testing.assert_close(split(5)(lambda x: [*x.sum(1)])(x), [*x.sum(1)])
    with pytest.warns(safetrain.SplitWarning, match="so they are averaged"):
        torch.testing.assert_close(split(2)(lambda x: [x.mean(), -x.mean()])(x), [x.mean(), -x.mean()])


def test_a_result_that_fits_two_batch_dimensions():
    x, tokens = torch.randn(6, 3), torch.randn(5, 6)
    step = split(3, batch_dim={"tokens": 1})(lambda x, tokens: (x * 2, tokens * 2))
    with pytest.warns(safetrain.SplitWarning, match="in dimension 0"):
        torch.testing.assert_close(step(x, tokens), (x * 2, tokens * 2))


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("seen_whole", [False, True])
def test_two_figures_from_pieces_of_two(stacked, seen_whole):
    x, room = data(4), [4]

    def figures(x):
        fits(room[0], x)
        both = torch.stack([x.mean(), x.abs().mean()])
        return both if stacked else [x.mean().item(), x.abs().mean().item()]

    step, expected = oom_guard(rungs=["split"])(figures), figures(x)
    if seen_whole:
        step(x)
    room[0] = 2
    if seen_whole and not stacked:
        assert step(x) == pytest.approx(expected)
        return
    with pytest.warns(safetrain.SplitWarning, match="like a scalar" if seen_whole else "2 numbers for each"):
        result = step(x)
    if seen_whole:
        torch.testing.assert_close(result, expected)


def test_two_scores_from_pieces_of_two():
    x, room = data(4), [4]
    step = oom_guard(rungs=["split"])(
        lambda x: fits(room[0], x) or (x.sum(1).tolist(), torch.stack([*x.sum(1)]))
    )
    whole, room[0] = step(x), 2
    torch.testing.assert_close(step(x), whole)
    torch.testing.assert_close(split(2)(lambda x: x.sum(1))(x), x.sum(1))


def test_an_array_without_dimensions_is_a_scalar():
    x = data(5)
    mean, count = split(2)(lambda x: (x.mean().numpy(), np.array(len(x))))(x)
    assert (mean, count) == (pytest.approx(x.mean().item()), 5)


@pytest.mark.parametrize("kind", [list, tuple])
def test_two_networks_are_not_two_samples(kind):
    game, step = Game(), split(1)(lambda x, networks, optimizers: len(networks) + len(optimizers))
    assert step(data(2), kind([game.G, game.D]), kind([game.opt_g, game.opt_d])) == 8
