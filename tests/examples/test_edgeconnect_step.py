"""The networks, the losses and the step of each mode."""

import copy

import pytest
import torch
from skimage.feature import canny

import safetrain
from examples.common import images, vgg
from examples.common.world import World
from examples.edgeconnect import guided, losses, model
from examples.edgeconnect.data import Batch
from examples.edgeconnect.networks import MIN_SIZE, InpaintGenerator, PatchDiscriminator
from tests.examples.edgeconnect_support import gradient, relative_error, run_out_of_memory, stepped_gradients


def make_batch(samples=3):
    image = torch.rand(samples, 3, MIN_SIZE, MIN_SIZE, dtype=torch.float64)
    plane = image[:, :1]
    # The holes differ in size, which is what makes a loss normalised over the batch go wrong in pieces.
    mask = torch.rand_like(plane) < torch.linspace(0.1, 0.6, samples).view(-1, 1, 1, 1)
    return Batch(image, image.mean(1, keepdim=True), (torch.rand_like(plane) < 0.2).double(), mask.double())


def make_trainer(mode, perceiver=None, **options):
    """A trainer, and a copy of its networks for the oracle."""
    networks = {
        name: net.double() for name, net in model.build_networks(model.MODES[mode], 4, 1, **options).items()
    }
    twins = copy.deepcopy(networks)
    return model.Trainer(
        model.MODES[mode], networks, World(torch.device("cpu")), lr=1e-3, vgg=perceiver
    ), twins


def oracle(mode, nets, batch, perceiver=None):
    image, grey, edges, mask = batch
    expected, edge_loss = {}, 0
    if mode != "inpaint":
        drawn = nets["edge_G"](grey, edges, mask)
    if mode in ("edge", "joint"):
        real, fake = (nets["edge_D"](torch.cat([grey, lines], 1)) for lines in (edges, drawn))
        expected["edge_D"] = gradient(losses.discriminator(real.scores, fake.scores), nets["edge_D"])
        edge_loss = losses.adversarial(fake.scores) + 10 * losses.feature_distance(
            fake.features, real.features
        )
        if isinstance(nets["edge_G"], guided.GuidedEdgeGenerator):
            found = nets["edge_G"](grey, edges, mask, with_slopes=True)[:, 1:]
            edge_loss = edge_loss + 50 * losses.supervised_edges(found, guided.slopes(grey, 1.5), mask)
    if mode != "edge":
        painted = nets["inpaint_G"](image, edges if mode == "inpaint" else drawn.where(mask > 0, edges), mask)
        real, fake = (nets["inpaint_D"](picture).scores for picture in (image, painted))
        expected["inpaint_D"] = gradient(losses.discriminator(real, fake), nets["inpaint_D"])
        loss = losses.reconstruction(painted, image, mask) + 0.1 * losses.adversarial(fake)
        if perceiver:
            loss = loss + 0.1 * losses.feature_distance(perceiver(painted), perceiver(image))
            loss = loss + 250 * losses.style(perceiver(painted * mask), perceiver(image * mask))
        expected["inpaint_G"] = gradient(loss, nets["inpaint_G"])
        if mode == "joint":
            is_guided = isinstance(nets["edge_G"], guided.GuidedEdgeGenerator)  # It starts by ignoring edges.
            assert (
                is_guided
                or gradient(loss, nets["edge_G"]).norm() > 0.01 * gradient(edge_loss, nets["edge_G"]).norm()
            )
            edge_loss = edge_loss + loss
    if mode in ("edge", "joint"):
        expected["edge_G"] = gradient(edge_loss, nets["edge_G"])
    return expected


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert relative_error(found[name], expected[name]) < 1e-9, name


@pytest.mark.parametrize("fits", [3, 2, 1])
@pytest.mark.parametrize("mode", model.MODES)
def test_each_mode_steps_with_the_oracle_s_gradients_however_it_is_split(mode, fits):
    trainer, twins = make_trainer(mode)
    run_out_of_memory(trainer.modules()[-1], samples=fits)
    step = safetrain.oom_guard(*trainer.modules(), rungs=["split"])(trainer.train_step)
    batch = make_batch()
    with stepped_gradients(trainer.optimizers) as found:
        step(batch)
    assert step.plan.micro_batch == (None if fits == 3 else fits)
    assert_same(found, oracle(mode, twins, batch))


def test_the_guided_generators_split_exactly_too():
    trainer, twins = make_trainer("joint", guided_sigma=1.5)
    run_out_of_memory(trainer.modules()[-1], samples=2)
    batch = make_batch()
    with stepped_gradients(trainer.optimizers) as found:
        safetrain.oom_guard(*trainer.modules(), rungs=["split"])(trainer.train_step)(batch)
    assert_same(found, oracle("joint", twins, batch))


def test_tracing_draws_canny_s_lines():
    grey = images.read_rgb(images.bundled("camera.png"), short_side=96)[..., 0] / 255
    lines = guided.trace(guided.slopes(torch.tensor(grey)[None, None], 1.5))[0, 0].numpy() > 0.5
    expected = canny(grey, 1.5)
    assert (lines & expected).sum() > 0.85 * (lines | expected).sum()


def test_colours_stay_on_their_side_of_an_edge():
    image, mask, edges = (torch.zeros(1, 1, 12, 12) for _ in range(3))
    image[..., 4:], mask[..., 2:10, 2:10], edges[..., 4] = 1, 1, 1
    assert (guided.spread(image, mask, edges) - image)[..., [3, 5]].abs().max() < 1e-5
    assert (guided.spread(image, mask) - image)[..., [3, 5]].abs().max() > 0.5


def test_vgg_s_losses_count_and_split_exactly():
    perceiver = vgg.Activations(vgg.layers()).double().requires_grad_(False)
    trainer, twins = make_trainer("inpaint", perceiver)
    run_out_of_memory(trainer.networks["inpaint_D"], samples=1)
    batch = make_batch(2)
    with stepped_gradients(trainer.optimizers) as found:
        safetrain.oom_guard(*trainer.modules(), rungs=["split"])(trainer.train_step)(batch)
    assert_same(found, oracle("inpaint", twins, batch, perceiver))


@pytest.mark.parametrize("options", [{}, {"standardise": True}, {"guided_sigma": 1.5}])
def test_no_generator_sees_into_the_holes(options):
    networks = model.build_networks(model.MODES["joint"], 4, 1, **options)
    image, grey, edges, mask = (tensor.float() for tensor in make_batch())
    draw, paint = networks["edge_G"].eval(), networks["inpaint_G"]
    assert torch.equal(draw(grey, edges, mask), draw(grey + mask, edges + mask, mask))
    assert torch.equal(paint(image, edges, mask), paint(image + mask, edges, mask))
    assert paint(image, edges, torch.ones_like(mask)).isfinite().all()


def test_a_sample_without_holes_has_a_finite_loss():
    image, _, _, mask = make_batch()
    assert losses.reconstruction(image + 0.1, image, mask * 0) == pytest.approx(2)
    assert losses.reconstruction(image + 0.1, image, mask * 0 + 0.25) == pytest.approx(0.4)


def test_the_defaults_are_the_paper_s_sizes():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in InpaintGenerator().parameters()) == 10_769_859
    image = torch.rand(1, 3, 128, 128, requires_grad=True)
    PatchDiscriminator(3, 4)(image).scores[0, 0, 7, 7].backward()
    assert image.grad.abs().sum((0, 1, 2)).count_nonzero() == 70
