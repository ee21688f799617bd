import copy

import numpy as np
import pytest
import torch
from PIL import Image

import safetrain
from benchmarks.allocations import Allocations
from examples.common import saving, vgg
from examples.vid2vid import camera, evaluation
from examples.vid2vid.batches import Batches
from examples.vid2vid.model import Vid2Vid
from examples.vid2vid.networks import continue_video
from examples.vid2vid.options import parse, recipe
from examples.vid2vid.train import main, make_guard, train_sequence
from safetrain import UsageError

CPU = torch.device("cpu")
TINY = ["--preset", "demo", "--device", "cpu", "--minutes", "0", "--size", "16", "--batch-size", "2"]
TINY += ["--width", "4", "--d-width", "2", "--blocks", "1"]


def make(*flags, size=16, length=10):
    torch.manual_seed(0)
    model = Vid2Vid(parse([*TINY, *flags]), CPU)
    # Adam would magnify rounding errors.
    model.optimizers = {name: torch.optim.SGD(net.parameters(), 0.01) for name, net in model.networks.items()}
    return model, Batches(camera.load_scenes(size)[0], 2, length, model.rates, 0)(0)[1]


def train(model, video, chunk=2, flags=()):
    guard = make_guard(model, parse([*TINY, *flags]), CPU)
    train_sequence(guard, video, chunk, CPU)
    return guard


@pytest.fixture(autouse=True)
def _brief_evaluation(monkeypatch):
    monkeypatch.setattr(evaluation, "SEQUENCES", 4)


@pytest.fixture
def reports(monkeypatch):
    seen, real = [], safetrain.gan_step
    monkeypatch.setattr(safetrain, "gan_step", lambda updates: seen.append(real(updates)) or seen[-1])
    return seen


def test_each_network_gets_the_gradient_of_its_own_loss(monkeypatch):
    model, video = make()
    expected, real = {}, safetrain.gan_step

    def with_oracle(updates):
        for name, (loss, _) in updates.items():
            weights = list(model.networks[name].parameters())
            gradients = torch.autograd.grad(loss, weights, retain_graph=True)
            assert all(gradient.any() for gradient in gradients)
            expected[name] = [w.detach() - 0.01 * g for w, g in zip(weights, gradients, strict=True)]
        return real(updates)

    monkeypatch.setattr(safetrain, "gan_step", with_oracle)
    model.train_chunk(video, None)
    torch.testing.assert_close(
        {name: list(net.parameters()) for name, net in model.networks.items()}, expected
    )


def test_temporal_discriminators_join_when_there_is_history(reports):
    train(*make(), chunk=1)
    assert [len(report.stepped) for report in reports] == [2, 2, 3, 3, 3, 3, 4, 4]


@pytest.mark.parametrize("chunk", [1, 3])
def test_chunks_continue_one_video_and_clips_line_up(chunk):
    model, video = make()
    model.set_rate(0)
    with torch.no_grad():
        whole = continue_video(model.networks["G"], model.encode(video.sources), video.frames[:, :2]).image
    shown = []
    model.networks["T1"].register_forward_pre_hook(lambda _, inputs: shown.append(inputs))
    train(model, video, chunk)
    (real, flows), (fake, _) = shown[-2:]
    torch.testing.assert_close(real[-1], video.frames[-1, [3, 6, 9]].flatten(0, 1))
    torch.testing.assert_close(fake[-1], whole[-1, [1, 4, 7]].flatten(0, 1))
    torch.testing.assert_close(flows[-1] * 12, video.flows[-1, [6, 9], 2:].flatten(0, 1))


def test_labels_are_checked_before_they_are_encoded():
    model, _ = make("--data", "a", "--labels", "b", "--classes", "2", "--ignore-label", "255")
    assert model.encode(torch.tensor([0, 1, 255]).view(1, 1, 1, 1, 3)).flatten().tolist() == [
        1,
        0,
        0,
        0,
        1,
        0,
    ]
    with pytest.raises(safetrain.RangeError):
        model.encode(torch.full((1, 1, 1, 1, 1), 2))


def test_too_little_memory_gives_the_same_weights():
    model, video = make("--rates", "1", size=64, length=6)
    twin = copy.deepcopy(model)
    with Allocations() as ample:
        train(twin, video)
    with Allocations(budget=int(0.45 * ample.peak)):
        guard = train(model, video)
    assert guard.plan.micro_batch == 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_change_of_size_drops_the_history_but_no_chunk(monkeypatch):
    model, video = make(size=32)
    trained, real = [], model.train_chunk

    def short_of_memory(chunk, history):
        size = chunk.frames.shape[-1]
        if size > (32, 24, 24, 16)[min(len(trained), 3)]:
            raise torch.OutOfMemoryError("simulated")
        trained.append((size, history is None))
        return real(chunk, history)

    monkeypatch.setattr(model, "train_chunk", short_of_memory)
    video = type(video)(*(part[:1] for part in video))
    train(model, video, flags=["--min-resolution", "16"])
    assert trained == [(32, True), (24, True), (24, False), (16, True)]
    with pytest.raises(safetrain.OutOfMemoryError):
        train(model, video)


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    def run(folder, steps, *flags):
        main(
            [
                *TINY,
                "--decay-after",
                "1",
                "--frames",
                "4",
                "--rates",
                "1",
                "--out",
                str(tmp_path / folder),
                "--steps",
                str(steps),
                *flags,
            ]
        )
        return saving.read(tmp_path / folder / "checkpoint.pt")["state"]["networks"]

    run("broken", 1)
    torch.testing.assert_close(run("broken", 2), run("whole", 2), rtol=0, atol=0)
    with pytest.raises(UsageError, match="chunk was 2 and is now 4"):
        run("whole", 3, "--chunk", "4")


def write_footage(root):
    frames, _ = camera.load_scenes(16)[0][0].shoot(np.random.default_rng(0), 12)
    for name, pictures in {"data": frames, "labels": frames[..., 1] // 64}.items():
        (root / name).mkdir(parents=True)
        for number, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(root / name / f"{number}.png")


def run_on(root, out, steps, *flags):
    places = [f"--data={root / 'data'}", f"--labels={root / 'labels'}", f"--out={out}", f"--steps={steps}"]
    main([*TINY, *places, "--classes=4", "--frames=3", "--rates=1", *flags])
    return saving.read(out / "checkpoint.pt")["step"]


def test_the_advice_on_a_void_label_lets_the_run_go_on(tmp_path):
    write_footage(tmp_path)
    run_on(tmp_path, tmp_path / "out", 1)
    Image.new("L", (16, 16), 255).save(tmp_path / "labels/3.png")
    with pytest.raises(UsageError, match="pass --ignore-label=255"):
        run_on(tmp_path, tmp_path / "out", 2)
    assert run_on(tmp_path, tmp_path / "out", 2, "--ignore-label=255") == 2


def test_a_run_inside_its_data_resumes(tmp_path):
    write_footage(tmp_path)
    assert [run_on(tmp_path, tmp_path / "data/run", steps) for steps in (1, 2)] == [1, 2]


def test_resuming_follows_the_footage_and_not_its_folder(tmp_path):
    old, new, out = (tmp_path / name for name in ("old", "new", "out"))
    write_footage(old)
    run_on(old, out, 1)
    assert run_on(old.rename(new), out, 2) == 2
    for name in ("data", "labels"):
        (new / name / "5.png").unlink()
    with pytest.raises(UsageError, match=r"data was '12 images.* is now '11 images"):
        run_on(new, out, 3)
    here, there, none = (recipe(parse(flags), "") for flags in (["--vgg=a.pth"], ["--vgg=b.pth"], []))
    assert here == there != none


def test_it_trains_on_label_maps_with_a_perceptual_loss(tmp_path):
    frames, _ = camera.load_scenes(32)[0][0].shoot(np.random.default_rng(0), 10)
    for name, pictures in {"data": frames, "labels": frames[..., 1] // 64}.items():
        (tmp_path / name).mkdir()
        for number, pixels in enumerate(pictures):
            Image.fromarray(pixels).save(tmp_path / name / f"{number}.png")
    torch.save(vgg.layers().half().state_dict(), tmp_path / "vgg")
    places = [f"--{name}={tmp_path / name}" for name in ("data", "labels", "out", "vgg")]
    errors = main([*TINY, *places, "--classes=4", "--frames=3", "--rates=1", "--steps=1"])
    assert errors.frozen == pytest.approx(np.abs(frames[7:] / 255 - frames[6] / 255).mean(), rel=0.3)
    with Image.open(tmp_path / "out/held_out.gif") as animation:
        assert animation.n_frames == 3


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.sweep), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_short_run_already_beats_the_baselines(tmp_path, monkeypatch, device):
    monkeypatch.setattr(evaluation, "SEQUENCES", 16)
    flags = "--preset demo --minutes 0 --size 32 --batch-size 2 --frames 4 --rates 1 --d-width 4 --steps 60"
    errors = main([*flags.split(), "--device", device, "--out", str(tmp_path)])
    assert errors.model < 0.85 * min(errors.frozen, errors.flat)
