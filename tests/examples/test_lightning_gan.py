import csv
import signal

import pytest
import torch

pytest.importorskip("skimage")

from PIL import Image

from examples import lightning_gan

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def test_it_learns_and_goes_on_from_its_checkpoint(tmp_path, capsys):
    for steps in (25, 100):
        lightning_gan.main(["--steps", str(steps), "--out", str(tmp_path)])
        assert f"Stopped at step {steps}." in capsys.readouterr().out
    with (tmp_path / "logs/version_1/metrics.csv").open() as log:
        assert [int(row["step"]) for row in csv.DictReader(log) if row["loss/G"]] == list(range(29, 100, 10))
    with Image.open(tmp_path / "samples.png") as picture:
        assert picture.size == (720, 360)

    model = lightning_gan.FaceGAN()
    model.load_state_dict(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"])
    means = torch.stack([model.sample(200).mean(0).flatten(), lightning_gan.load_faces().mean(0).flatten()])
    assert torch.corrcoef(means)[0, 1] > 0.7


def test_a_bad_option_is_refused(capsys):
    with pytest.raises(SystemExit):
        lightning_gan.main(["--accumulate", "0"])
    assert "--accumulate must be 1 or more" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_run_goes_on(tmp_path, capsys, monkeypatch, number):
    def interrupt(model, *_):
        if model.global_step == 2:
            signal.raise_signal(number)

    monkeypatch.setattr(lightning_gan.FaceGAN, "on_train_batch_start", interrupt)
    before = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)))
    for reached in (3, 5):
        lightning_gan.main(["--steps", "5", "--out", str(tmp_path)])
        assert f"Stopped at step {reached}." in capsys.readouterr().out
    assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))) == before


def test_a_cut_off_checkpoint_is_named(tmp_path, capsys):
    flags, path = ["--steps", "1", "--out", str(tmp_path)], tmp_path / "last.ckpt"
    lightning_gan.main(flags)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(SystemExit, match="2"):
        lightning_gan.main(flags)
    assert "last.ckpt' is damaged" in capsys.readouterr().err
