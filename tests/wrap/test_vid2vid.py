"""The vid2vid wrapper's loop and repairs, on a toy script with the outline that it looks for."""

from argparse import Namespace
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import safetrain
from safetrain._wrap.checkout import inside, run_script
from safetrain._wrap.shared.terminal import InputError
from safetrain._wrap.vid2vid import repairs
from safetrain._wrap.vid2vid.loop import run_training

NO_LIMITS = Namespace(memory_limit=None, memory_allowance=0, min_resolution=None, min_batch=None)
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


def run(folder, script=SCRIPT, wrapped=True, **flags):
    (folder / "train.py").write_text(script)
    with inside(folder):
        if wrapped:
            run_training(folder / "train.py", ["out.pt"], Namespace(**vars(NO_LIMITS) | flags))
        else:
            run_script(folder / "train.py", ["out.pt"])
    return torch.load(folder / "out.pt", "cpu", weights_only=True)


def test_the_wrapped_loop_equals_the_plain_one(tmp_path):
    torch.testing.assert_close(run(tmp_path), run(tmp_path, wrapped=False), rtol=0, atol=0)


@pytest.mark.parametrize("flags", [{"min_batch": 1}, {}], ids=["asked", "not asked"])
def test_a_split_chunk_starts_from_the_old_history_and_the_users_own_state(tmp_path, flags, capsys):
    plain = (
        SCRIPT.replace("nn.BatchNorm2d(1), ", "")
        .replace("torch.rand(1,", "torch.rand(2,")
        .replace("    for epoch", "    log, count = [], 0\n    for epoch")
        .replace("# END OF CHUNK", "count += 1")
        .replace("opening.detach(), len(seen), at]", "seen, sum(log), count]")
        .replace("            seen.append", "            log.append(len(frame))\n            seen.append")
    )
    failing = plain.replace(
        "            fooling =",
        "            if at == 1 and len(frame) > 1:\n"
        "                raise torch.OutOfMemoryError('simulated')\n"
        "            fooling =",
    )
    if flags:
        torch.testing.assert_close(run(tmp_path, failing, **flags), run(tmp_path, plain, wrapped=False))
    else:
        with pytest.raises(safetrain.OutOfMemoryError):
            run(tmp_path, failing)
    assert ("may be split" in capsys.readouterr().err) == bool(flags)


@pytest.mark.gpu(standin="give two devices")
def test_on_two_gpus_a_replica_that_runs_out_of_memory_goes_on(tmp_path, caplog):
    script = (
        SCRIPT.replace("types.SimpleNamespace(module=net)", "nn.DataParallel(net.cuda(), [0, 1])")
        .replace("nn.Tanh()", "*[nn.Tanh() for _ in range(12)]")
        .replace("torch.rand(1, 3, 1, 8, 8)", "torch.rand(2, 3, 1, 256, 256).cuda()")
        .replace(".module(f", "(f")
    )
    torch.cuda.reset_peak_memory_stats()
    expected = run(tmp_path, script, wrapped=False)
    found = run(tmp_path, script, memory_limit=int(0.6 * torch.cuda.max_memory_allocated()))
    assert "ran out of memory" in caplog.text
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_what_follows_the_updates_sees_the_stepped_weights(tmp_path):
    clamping = SCRIPT.replace("# END OF CHUNK", "modelD.module[0].weight.data.clamp_(-0.1, 0.1)")
    torch.testing.assert_close(
        run(tmp_path, clamping), run(tmp_path, clamping, wrapped=False), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (
            "    optimizer.step()",
            "    nn.utils.clip_grad_norm_(optimizer.param_groups[0]['params'], 1)",
            "clip_grad",
        ),
        ("    loss.backward()", "    (loss / 2).backward()", "loss / 2"),
        ("    optimizer.zero_grad()", "", r"zero_grad\(\) 0 times"),
    ],
)
def test_an_edit_to_loss_backward_that_would_be_ignored_is_refused(tmp_path, old, new, named):
    with pytest.raises(
        safetrain.UnsupportedError, match=f"`loss_backward` in .*train.py has been edited.*{named}"
    ):
        run(tmp_path, SCRIPT.replace(old, new))


def test_clipping_as_the_refusal_advises_equals_clipping_in_loss_backward(tmp_path):
    clip = "nn.utils.clip_grad_norm_(optimizer.param_groups[0]['params'], 1e-3)"
    edited = SCRIPT.replace("    optimizer.step()", f"    {clip}\n    optimizer.step()")
    hook = (
        f"getattr(net, 'optimizer_' + letter).register_step_pre_hook(lambda optimizer, *_: [{clip}].clear())"
    )
    advised = SCRIPT.replace("    return types", f"    {hook}\n    return types")
    torch.testing.assert_close(run(tmp_path, advised), run(tmp_path, edited, wrapped=False), rtol=0, atol=0)


def test_a_crash_under_the_wrapper_does_not_advise_the_wrapper(tmp_path):
    (folder := tmp_path / "vid2vid" / "models").mkdir(parents=True)
    with pytest.raises(RuntimeError, match="size of tensor") as caught:
        run(folder, SCRIPT.replace("# END OF CHUNK", "fake + frame[..., 1:]"))
    assert "safetrain wrap" not in "".join(getattr(caught.value, "__notes__", ()))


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


def test_the_cpu_plays_the_gpu_for_a_while():
    class Appends(nn.Module):
        def forward(self, history):
            history.append(1)

    before, history = (torch.Tensor.cuda, nn.DataParallel), []
    with ExitStack() as patches:
        assert repairs.choose_device(patches, ["--gpu_ids", "-1"])[2:4] == ["--gpu_ids", "0"]
        assert torch.cuda.FloatTensor(2).cuda(0).device.type == "cpu"
        nn.DataParallel(Appends().cuda(0), device_ids=[0])(history)
    assert history == [] and before == (torch.Tensor.cuda, nn.DataParallel)


def test_old_defaults():
    image, line = torch.rand(1, 1, 5, 5), torch.linspace(-1, 1, 5)
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)[None]
    with ExitStack() as patches:
        repairs.repair_torch(patches)
        torch.testing.assert_close(nn.functional.grid_sample(image, grid), image)
        assert torch.optim.Adam([nn.Parameter(image)], betas=(0, 0.9)).defaults["betas"] == (0.0, 0.9)


def test_only_the_checkouts_cat_is_replaced():
    theirs = repairs.TorchWithCheckedCat()
    assert theirs.zeros is torch.zeros
    with pytest.raises(safetrain.DeviceError):
        theirs.cat((torch.zeros(1), torch.zeros(1, device="meta")), dim=0)
