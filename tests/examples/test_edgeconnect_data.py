"""Folders, masks and batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from examples.edgeconnect import data, masks
from safetrain import UsageError


def sampler_for(folder):
    photos = data.find_photos(folder, data.Reader(64))
    return data.Sampler(photos, size=32, zoom=2, sigma=1.5, seed=0, places=range(4))


def fill(folder, count):
    folder.mkdir(exist_ok=True)
    for index in range(count):
        Image.new("RGB", (40, 30), (index, 0, 0)).save(folder / f"{index}.png")


def reds(batch):
    return set((batch.image[:, 0, 0, 0] * 255).round().tolist())


def test_the_bundled_photographs_give_edges_and_holes():
    batch = sampler_for(None).training_batch(0)
    assert [tuple(tensor.shape) for tensor in batch] == [(4, 3, 32, 32), *[(4, 1, 32, 32)] * 3]
    assert batch.edges.unique().tolist() == batch.mask.unique().tolist() == [0, 1]
    assert 0 <= batch.image.min() < batch.image.max() <= 1
    assert not set(data.BUNDLED_HELD_OUT) & set(data.BUNDLED_TRAINING)


@pytest.mark.parametrize("size", [24, 256])
def test_holes_cover_a_fair_share(size):
    shares = [masks.irregular(size, np.random.default_rng(seed)).mean() for seed in range(50)]
    assert 0.1 <= min(shares) < 0.2
    assert 0.3 < max(shares) < 0.5


def test_a_batch_depends_on_its_step_and_not_on_the_ranks():
    sampler = sampler_for(None)
    halves = [replace(sampler, places=places).training_batch(7) for places in (range(2), range(2, 4))]
    for whole, *parts in zip(sampler.training_batch(7), *halves, strict=True):
        assert torch.equal(whole, torch.cat(parts))
    assert not torch.equal(sampler.training_batch(7).mask, sampler.training_batch(8).mask)


def test_blind_edges_stay_out_of_the_holes():
    sampler = sampler_for(None)
    blind, seeing = (sampler.evaluation_batch(range(6), blind=blind) for blind in (True, False))
    assert torch.equal(blind.mask, seeing.mask)
    assert (blind.edges * blind.mask).sum() == 0 < (seeing.edges * seeing.mask).sum()


def test_held_out_images_are_never_trained_on(tmp_path):
    fill(tmp_path, 20)
    sampler = sampler_for(tmp_path)
    assert reds(sampler.evaluation_batch(range(4), blind=False)) == {0, 10}
    assert set().union(*(reds(sampler.training_batch(step)) for step in range(40))) == set(range(20)) - {
        0,
        10,
    }


def test_images_of_any_size_and_kind_mix(tmp_path):
    kinds = {
        "a.JPG": ("L", (300, 90)),
        "b.png": ("RGBA", (1, 1)),
        "c.BMP": ("RGB", (3, 900)),
        "d.gif": ("P", (20, 20)),
    }
    for name, (mode, size) in kinds.items():
        Image.new(mode, size).save(tmp_path / name)
    sampler = sampler_for(tmp_path)
    assert len(sampler.photos.training) == 3
    assert all(tensor.isfinite().all() for step in range(4) for tensor in sampler.training_batch(step))


@pytest.mark.parametrize("kept", [256, 2], ids=["read at the start", "read as needed"])
def test_an_unreadable_file_is_named_once_and_skipped(tmp_path, capsys, monkeypatch, kept):
    monkeypatch.setattr(data, "KEPT", kept)
    fill(tmp_path, 3)
    (tmp_path / "broken.jpg").write_text("<html>")
    sampler = sampler_for(tmp_path)
    assert set().union(*(reds(sampler.training_batch(step)) for step in range(8))) == {1, 2}
    assert capsys.readouterr().err.count("broken.jpg") == 1


def test_a_folder_with_nothing_readable_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="holds no images"):
        sampler_for(tmp_path)
    (tmp_path / "broken.jpg").touch()
    with pytest.raises(UsageError, match="could be read"):
        sampler_for(tmp_path)


def test_the_fingerprint_follows_the_files_and_not_the_folder(tmp_path):
    for name, count in [("a", 3), ("b", 3), ("c", 4)]:
        fill(tmp_path / name, count)
    a, b, c = (sampler_for(tmp_path / name).photos.fingerprint() for name in "abc")
    assert a == b != c
