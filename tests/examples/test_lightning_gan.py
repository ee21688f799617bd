import csv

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
