"""The wrapper's own logic, on a toy script with the outline that it looks for."""

import subprocess
import sys
from argparse import Namespace

import pytest
import torch
from torch import nn

import safetrain
from examples.common.wrapping import Patches, inside, run_script
from examples.vid2vid import wrap, wrap_repairs
from examples.vid2vid.wrap_loop import run_training
from safetrain._wrap.shared.terminal import InputError

NO_LIMITS = Namespace(memory_limit=None, memory_allowance=0, min_resolution=None)
SCRIPT = """
import sys, types, torch
from torch import nn

def init_data():
    return []

def prepare_data(video, at):
    return video[:, at]

def loss_backward(opt, loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

def player(letter):
    net = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.Tanh())
    setattr(net, "optimizer_" + letter, torch.optim.SGD(net.parameters(), 0.1))
    return types.SimpleNamespace(module=net)

def train():
    torch.manual_seed(0)
    opt, modelG, modelD = types.SimpleNamespace(gpu_ids=[0]), player("G"), player("D")
    optimizer_G = modelG.module.optimizer_G
    for epoch in range(2):
        video = torch.rand(1, 3, 1, 8, 8)
        seen = init_data()
        for at in range(3):
            frame = prepare_data(video, at)
            fake = modelG.module(frame + sum([0.5 * x for x in seen]))
            seen.append(fake.detach())
            if at == 0:
                opening = fake
            fooling = (modelD.module(fake) - frame).square().mean()
            judging = (modelD.module(fake.detach()) + frame).square().mean()
            loss_backward(opt, fooling, optimizer_G)
            if at > 0:
                loss_backward(opt, judging, modelD.module.optimizer_D)
            # END OF CHUNK
        # END OF EPOCH
    states = [model.module.state_dict() for model in (modelG, modelD)]
    torch.save([states, opening.detach(), len(seen), at], sys.argv[1])

if __name__ == "__main__":
    train()
"""


def run(folder, script=SCRIPT, wrapped=True):
    (folder / "train.py").write_text(script)
    with inside(folder):
        if wrapped:
            run_training(folder / "train.py", ["out.pt"], NO_LIMITS)
        else:
            run_script(folder / "train.py", ["out.pt"])
    return torch.load(folder / "out.pt", weights_only=True)


def test_the_wrapped_loop_equals_the_plain_one(tmp_path):
    torch.testing.assert_close(run(tmp_path), run(tmp_path, wrapped=False), rtol=0, atol=0)


def test_a_retried_chunk_starts_from_the_old_history(tmp_path):
    script = SCRIPT.replace(
        "# END OF CHUNK",
        "if (epoch, at) == (0, 1) and vars(opt).setdefault('tries', [1]) and opt.tries.pop():\n"
        "                raise torch.OutOfMemoryError('simulated')",
    )
    torch.testing.assert_close(run(tmp_path, script), run(tmp_path, wrapped=False), rtol=0, atol=0)


def test_a_replaced_optimizer_is_used(tmp_path):
    replace = "modelG.module.optimizer_G = torch.optim.SGD(modelG.module.parameters(), 0.5)"
    stale, meant = (SCRIPT.replace("# END OF EPOCH", x) for x in (replace, f"optimizer_G = {replace}"))
    expected = run(tmp_path, meant, wrapped=False)
    torch.testing.assert_close(run(tmp_path, stale), expected)
    assert not torch.allclose(
        run(tmp_path, stale, wrapped=False)[0][0]["0.weight"], expected[0][0]["0.weight"]
    )


def test_an_error_points_at_the_users_own_line(tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        run(tmp_path, SCRIPT.replace("# END OF CHUNK", "1 / 0"))
    assert (caught.traceback[-1].path.name, str(caught.traceback[-1].statement).strip()) == (
        "train.py",
        "1 / 0",
    )


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("prepare_data", "load", InputError, "train.py has no loop"),
        ("seen = init_data()", "seen = []", InputError, "train.py has no loop"),
        ("# END OF CHUNK", "continue", InputError, r"train.py, line \d+: .* leaves its loop early"),
        ("# END OF CHUNK", "loss_backward(opt, fooling, optimizer_G)", safetrain.UnsupportedError, "twice"),
    ],
)
def test_a_loop_of_another_shape_is_refused(tmp_path, old, new, error, message):
    with pytest.raises(error, match=message):
        run(tmp_path, SCRIPT.replace(old, new))


def test_another_folder_is_refused(tmp_path):
    done = subprocess.run(
        [sys.executable, wrap.__file__, tmp_path], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "is not a checkout of NVIDIA/vid2vid: it has no train.py" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_cpu_plays_the_gpu_for_a_while():
    class Appends(nn.Module):
        def forward(self, history):
            history.append(1)

    before, history = (torch.Tensor.cuda, nn.DataParallel), []
    with Patches() as patches:
        assert wrap_repairs.choose_device(patches, ["--gpu_ids", "-1"])[2:4] == ["--gpu_ids", "0"]
        assert torch.cuda.FloatTensor(2).cuda(0).device.type == "cpu"
        nn.DataParallel(Appends().cuda(0), device_ids=[0])(history)
    assert history == [] and before == (torch.Tensor.cuda, nn.DataParallel)


def test_old_defaults():
    image, line = torch.rand(1, 1, 5, 5), torch.linspace(-1, 1, 5)
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)[None]
    with Patches() as patches:
        wrap_repairs.repair_torch(patches)
        torch.testing.assert_close(nn.functional.grid_sample(image, grid), image)
        assert torch.optim.Adam([nn.Parameter(image)], betas=(0, 0.9)).defaults["betas"] == (0.0, 0.9)


def test_only_the_checkouts_cat_is_replaced():
    theirs = wrap_repairs.TorchWithCheckedCat()
    assert theirs.zeros is torch.zeros
    with pytest.raises(safetrain.DeviceError):
        theirs.cat((torch.zeros(1), torch.zeros(1, device="meta")), dim=0)


def test_frames_and_sequences_are_put_in_natural_order(tmp_path):
    meant = [[f"seq{clip}/{frame}.png" for frame in range(12)] for clip in (1, 2, 10)]
    found = wrap_repairs._check_folder(lambda _: sorted(map(sorted, meant)), str(tmp_path))
    assert sorted(found) == meant


def test_a_gap_in_one_folder_is_refused():
    frames, labels = ([[f"{number}.png" for number in numbers]] for numbers in ("0123", "0134"))
    wrap_repairs._check_counts(lambda *_: None, labels, labels)
    with pytest.raises(InputError, match=r"2\.png is paired with 3\.png"):
        wrap_repairs._check_counts(lambda *_: None, frames, labels)
