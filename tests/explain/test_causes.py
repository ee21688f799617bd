"""One message can have several causes. Each gets its own advice, and the advice works."""

import copy
import io
import itertools
import pickle
import random
import re
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import safetrain
from safetrain import _errors
from safetrain._explain.notes import annotate

ones = torch.ones


def explained(fail):
    """The explanation of a real error, which must be the same from the exception, its log and its note."""
    with pytest.raises(Exception) as caught, warnings.catch_warnings(action="ignore"):
        fail()
    found = safetrain.explain(caught.value)
    assert safetrain.explain("".join(traceback.format_exception(caught.value))).advice() == found.advice()
    annotate(caught.value)
    assert caught.value.__notes__[-1].endswith(found.advice())
    return found


def sampled(rows, count):
    """Parameters of which a seeded few run in `make test`, and the rest in `make sweep`."""
    chosen = random.Random(0).sample(range(len(rows)), count)
    return [pytest.param(*row, marks=[pytest.mark.sweep] * (at not in chosen)) for at, row in enumerate(rows)]


def log(error, *frames):
    shown = "".join(f'  File "{file}", line 7, in {name}\n    {source}\n' for file, name, source in frames)
    return f"Traceback (most recent call last):\n{shown}{error}\n"


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def loaded(content, cut=None):
    file = io.BytesIO()
    torch.save(content, file)
    return torch.load(io.BytesIO(file.getvalue()[:cut]), weights_only=True)


def resume(checkpoint):
    nn.Linear(1, 1).load_state_dict(checkpoint["generator"])


def adam_from_another_network(other, step):
    optimizers = [torch.optim.Adam(net.parameters()) for net in (other, nn.Linear(2, 2))]
    for optimizer in optimizers:
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizers[0].step()
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    step(optimizers[1])


def penalty(D, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(D(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


REAL = [
    (lambda: torch.autograd.grad(leaf(1).sum(), leaf(1)), "unused-input", "very same tensor"),
    (lambda: torch.autograd.grad(leaf(1).sum(), ones(1)), "no-graph", "before `D(x)`"),
    (lambda: leaf(2).sum().backward(ones(1)), "gradient-shape", "torch.tensor(1.0)"),
    (lambda: penalty(lambda x: torch.cdist(x, x + 1, p=1), ones(2, 2)), "missing-derivative", "plainer"),
    (lambda: leaf(1).clamp_(0, 1), "write-to-leaf", "no_grad"),
    (lambda: (leaf(2) * 2).chunk(2)[0].relu_(), "write-to-view", "clone"),
    (lambda: copy.deepcopy(leaf(1) * 2), "not-leaf", "load_state_dict"),
    (lambda: leaf(1).numpy(), "to-numpy", "detach"),
    (lambda: ones(2).item(), "not-one-number", "mean"),
    (lambda: leaf(1).grad.data, "no-gradient", "is None"),
    (lambda: torch.optim.SGD([]), "no-parameters", "ModuleList"),
    (lambda: F.binary_cross_entropy(ones(2), ones(2).long()), "dtype-mismatch", ".float()"),
    (lambda: nn.Conv2d(1, 1, 1)(ones(1, 1, 1, 1).double()), "dtype-mismatch", ".float()"),
    (lambda: nn.Linear(1, 1)(ones(1).bfloat16()), "dtype-mismatch", "autocast"),
    (lambda: ones(2).half().masked_fill(ones(2).bool(), -1e9), "half-unsupported", "finfo"),
    (lambda: ones(1, 3, 4, 4) + ones(1, 3, 5, 5), "operand-shapes", "multiple"),
    (lambda: ones(1, 4, 4).sub_(ones(3, 1, 1)), "operand-shapes", "RGB"),
    (lambda: nn.Conv2d(3, 1, 1)(ones(1, 4, 2, 2)), "channels", "RGB"),
    (lambda: nn.Conv2d(8, 1, 1)(ones(1, 16, 2, 2)), "channels", "in_channels"),
    (lambda: nn.BatchNorm2d(8)(ones(2, 4, 2, 2)), "channels", "num_features"),
    (lambda: nn.Linear(3, 1)(ones(2, 4)), "linear-shapes", "in_features"),
    (lambda: ones(6).view(4, -1), "reshape", "drop_last"),
    (lambda: ones(2, 3).t().view(-1), "view-strides", "reshape"),
    (lambda: nn.ConvTranspose2d(4, 1, 1)(ones(2, 4)), "dimensions", "nz, 1, 1"),
    (lambda: F.binary_cross_entropy(ones(2, 1), ones(2)), "target-shape", "ones_like"),
    (lambda: F.binary_cross_entropy_with_logits(ones(2, 1), ones(2)), "target-shape", "ones_like"),
    (lambda: nn.Conv2d(1, 1, 4)(ones(1, 1, 2, 2)), "image-too-small", "larger"),
    (lambda: nn.BatchNorm1d(2)(ones(1, 2)), "batchnorm-one-value", "drop_last"),
    (lambda: torch.stack([ones(1), ones(2)]), "sample-shapes", "Resize"),
    (lambda: resume({}), "checkpoint-entry", "keys()"),
    (lambda: resume({"generator": {}}), "state-dict", "right file"),
    (lambda: resume({"generator": {"module.bias": ones(1)}}), "state-dict", "removeprefix"),
    (lambda: resume({"generator": {"state_dict": {}}}), "state-dict", "that entry"),
    (lambda: resume({"generator": nn.Linear(2, 1).state_dict()}), "state-dict", "fine-tune"),
    (lambda: adam_from_another_network(nn.Linear(2, 2, False), id), "optimizer-state", "its own state"),
    (
        lambda: adam_from_another_network(nn.Linear(3, 3), torch.optim.Adam.step),
        "operand-shapes",
        "own entry",
    ),
    (lambda: loaded(ones(99), cut=200), "damaged-checkpoint", "download"),
    (lambda: torch.load(io.BytesIO(b"<html>" * 9), weights_only=True), "damaged-checkpoint", "download"),
    (lambda: loaded(nn.Identity()), "weights-only", "add_safe_globals"),
    (lambda: torch.load("no such folder/G", weights_only=True), "missing-checkpoint", "working folder"),
    (lambda: pickle.loads(pickle.dumps(lambda: 0)), "worker-pickle", "top level"),
    (lambda: torch.utils.data.DataLoader([], shuffle=True), "empty-dataset", "len(dataset)"),
    (lambda: nn.Identity().module, "ddp-wrapper", "getattr"),
    (lambda: torch.rfft, "library-version", "pip list"),
    (lambda: ones(1, 1).squeeze().sum(1), "dimensions", "squeeze"),
    (lambda: F.conv2d(ones(1, 8, 1, 1), ones(4, 2, 1, 1), groups=2), "channels", "batch size"),
    (lambda: nn.Identity().state_dict().eval(), "checkpoint-kind", "load_state_dict"),
    (lambda: ones(())[0], "old-indexing", "item()"),
    (lambda: torch.empty(2**60, dtype=torch.uint8), "host-memory", "Print the shapes"),
]


@pytest.mark.parametrize(
    ("fail", "expected", "words"), sampled(REAL, 10), ids=[f"{row[1]}: {row[2]}" for row in REAL]
)
def test_real_errors(fail, expected, words):
    found = explained(fail)
    assert (found.id, words in found.fix) == (expected, True)


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4)])
@pytest.mark.parametrize("first", [nn.Identity, lambda: nn.Linear(4, 4)], ids=["input", "activation"])
def test_an_overwritten_activation_is_not_blamed_on_the_optimizers(shape, first):
    def block(inplace):
        x = first()(torch.randn(shape))
        (nn.Linear(4, 4)(x) + F.leaky_relu(x, inplace=inplace)).sum().backward()

    found = explained(lambda: block(True))
    assert "inplace=False" in found.fix
    assert not any(word in found.advice() for word in ("step", "optimizer"))
    block(False)


def test_a_weight_that_stepped_and_labels_that_were_refilled():
    def stepped(D):
        loss = D(leaf(2, 3, 2, 2)).sum()
        with torch.no_grad():
            D.weight.add_(1)
        loss.backward()

    def refilled():
        labels = ones(4)
        loss = F.binary_cross_entropy(leaf(4).sigmoid(), labels)
        labels.fill_(0)
        loss.backward()

    conv, linear = explained(lambda: stepped(nn.Conv2d(3, 1, 2))), explained(lambda: stepped(nn.Linear(2, 1)))
    assert not conv.certain and "on the fake again" in conv.fix and "inplace" not in conv.advice()
    assert not linear.certain and "on the fake again" in linear.fix
    assert "ones_like" in explained(refilled).fix


def test_ddp_is_blamed_for_a_vector_and_not_for_a_weight():
    error = "[rank1]: RuntimeError: modified by an inplace operation: [torch.cuda.FloatTensor {}] is at version 5; "
    vector, weight = (
        safetrain.explain(error.format(s) + "expected version 4") for s in ([64], [1, 64, 4, 4])
    )
    assert vector.cause.startswith("DDP rewrites") and "broadcast_buffers=False" in vector.fix
    assert "broadcast_buffers" not in weight.advice()


def test_a_penalty_through_attention():
    D, x = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True), torch.randn(2, 3, 4)
    assert "with sdpa_kernel(SDPBackend.MATH):" in explained(lambda: penalty(D, x)).fix
    assert penalty(sdpa_kernel(SDPBackend.MATH)(D), x).abs().sum() > 0


def test_a_penalty_through_grid_sample():
    def augment(x):
        return F.grid_sample(x, torch.zeros(1, 2, 2, 2), align_corners=False)

    real = ones(1, 1, 2, 2)
    said = safetrain.explain("RuntimeError: derivative for aten::grid_sampler_2d_backward is not implemented")
    assert "torch 2.13 or later" in said.fix and "augment(real).detach().requires_grad_()" in said.fix
    assert penalty(torch.tanh, augment(real)).abs().sum() > 0
    if torch.__version__ >= "2.13":
        assert penalty(augment, real).abs().sum() > 0
    elif torch.__version__ < "2.7":
        assert explained(lambda: penalty(augment, real)).fix == said.fix


@pytest.mark.sweep
def test_a_penalty_through_compiled_code():
    D, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), ones(2, 2)
    compiled = torch.compile(D, backend="aot_eager")
    assert 'set_stance("force_eager")' in explained(lambda: penalty(compiled, x)).fix

    def cured(x):
        with torch.compiler.set_stance("force_eager"):
            return compiled(x)

    assert torch.equal(penalty(cured, x), penalty(D, x))


@pytest.mark.gpu(real="cuDNN")
def test_a_penalty_through_a_cudnn_rnn():
    rnn, x = nn.LSTM(2, 2).cuda(), ones(3, 1, 2, device="cuda")
    assert "cudnn.flags(enabled=False)" in explained(lambda: penalty(lambda x: rnn(x)[0], x)).fix
    assert penalty(torch.backends.cudnn.flags(enabled=False)(lambda x: rnn(x)[0]), x).abs().sum() > 0


def old_oom(asked, allocated, free, reserved):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {asked} GiB (GPU 0; 16.00 GiB total capacity; "
        f"{allocated} GiB already allocated; {free} GiB free; {reserved} GiB reserved in total by PyTorch)"
    )


def new_oom(asked, allocated, free, reserved):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacity of "
        f"16.00 GiB of which {free * 1024} MiB is free. Of the allocated memory {allocated} GiB is allocated by "
        f"PyTorch, and {reserved - allocated} GiB is reserved by PyTorch but unallocated."
    )


FULL = (1, 14, 0.5, 14.5)
FORWARD = ("train.py", "step", "fake = G(z)")
ADAM = ("/env/torch/optim/adam.py", "step")


@pytest.mark.parametrize("wording", [old_oom, new_oom])
@pytest.mark.parametrize(
    ("sizes", "frames", "words", "guard_helps"),
    [
        (FULL, [FORWARD], "Start the script as `safetrain run train.py`", True),
        (
            FULL,
            [("train.py", "main", "train(torch.load(path))"), FORWARD],
            "with safetrain.oom_guard():",
            True,
        ),
        (FULL, [(*ADAM, "loss = closure()"), FORWARD], "@safetrain.oom_guard", True),
        ((1, 8, 0.5, 14.5), [FORWARD], "expandable_segments", True),
        (FULL, [("train.py", "main", "saved = torch.load(path)")], "map_location", False),
        (FULL, [("/env/torch/serialization.py", "restore", "return obj.to(device)")], "map_location", False),
        ((17, 1, 14, 1), [FORWARD], "Print the shapes", False),
        ((1, 2, 0.5, 2), [FORWARD], "Find it with `nvidia-smi`", False),
        (FULL, [("/env/torch/nn/modules/module.py", "_apply", "fn(param)")], "smaller model", False),
        (FULL, [(*ADAM, "self._init_group(")], "fused=True", True),
        (FULL, [("train.py", "validate", "G(x)")], "no_grad", True),
    ],
)
def test_out_of_memory_gets_the_cure_for_its_cause(wording, sizes, frames, words, guard_helps):
    found = safetrain.explain(log(wording(*sizes), *frames))
    assert (found.id, words in found.fix) == ("device-memory", True)
    assert ("safetrain run" in found.advice() or "oom_guard" in found.advice()) == guard_helps


def test_frames_of_an_earlier_error_or_a_neighbouring_line_are_not_this_error_s():
    earlier = log("OSError: busy", ("/env/torch/serialization.py", "load", "open(name)"))
    cell = "Traceback (most recent call last)\n----> 1 G(z)\n      2 torch.load(path)\n\n"
    for before in earlier, cell:
        assert "map_location" not in safetrain.explain(before + old_oom(*FULL)).fix


SPAWN = ("C:\\py\\multiprocessing\\spawn.py", "_main", "self = reduction.pickle.load(from_parent)")
LOAD = ("C:\\py\\torch\\serialization.py", "_load", "result = unpickler.load()")
CPU_FULL = "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes."


@pytest.mark.parametrize(
    ("text", "expected", "words"),
    [
        (
            "OSError: [WinError 1455] Die Auslagerungsdatei ist zu klein. Error loading x",
            "host-memory",
            "paging",
        ),
        (log(CPU_FULL, FORWARD), "host-memory", "safetrain run"),
        (log(CPU_FULL, ("/env/torch/utils/data/fetch.py", "fetch", "f()")), "host-memory", "num_workers"),
        (log("EOFError: Ran out of input", SPAWN), "worker-pipe", "__main__"),
        (log("EOFError: Ran out of input", LOAD), "missing-checkpoint", "files that are there"),
        (
            log("AttributeError: Can't get attribute 'A' on <module '__main__'>", SPAWN),
            "worker-pickle",
            ".py",
        ),
        (log("AttributeError: Can't get attribute 'A' on <module '__main__'>", LOAD), "pickled-code", "PATH"),
        (log("UnicodeDecodeError: 'ascii' codec can't decode", LOAD), "pickled-code", "latin1"),
        (
            log("SyntaxError: invalid syntax", ("a.py", "f", "x.cuda(async=True)")),
            "old-async",
            "non_blocking",
        ),
        ("derivative for _cudnn_rnn_backward is not implemented", "missing-derivative", "enabled=False"),
        ("torch.compile does not currently support double backward", "missing-derivative", "force_eager"),
        *(
            (
                f"Input type ({given}Tensor) and weight type ({weight}Tensor) should be the same",
                expected,
                words,
            )
            for given, weight, expected, words in [
                ("torch.cuda.Half", "torch.Float", "device-mismatch", "device="),
                ("torch.cuda.Half", "torch.cuda.Float", "dtype-mismatch", "autocast"),
                ("torch.cuda.Byte", "torch.cuda.Float", "dtype-mismatch", ".float()"),
            ]
        ),
    ],
)
def test_errors_of_other_machines(text, expected, words):
    found = safetrain.explain(text)
    assert (found.id, words in found.fix) == (expected, True)


@pytest.mark.parametrize(
    "line",
    [
        "step 7 loss_d: 0.02 loss_g: {}",
        "[3/25][50/782] Loss_D: {0} Loss_G: {0} D(x): 0.5",
        "(epoch: 2, iters: 400) G_GAN: {} G_L1: 31.2",
        "[D loss: 0.6] [G loss: {}]",
        " 4%|#  | 40/999 [00:10<04:14, 4.1it/s, d=0.3, g={}]",
        '{{"step": 7, "train/critic": {}}}',
        "errD tensor({}, grad_fn=<AddBackward0>)",
        "epoch loss\n7    {}    00:12",
        "Train Epoch: 3\n10:00:01 INFO [2.5, {}, 600, 0.0002]",
    ],
)
def test_losses_that_turn_nan_with_no_exception(line):
    healthy = line.format("0.31") + "\n"
    assert safetrain.explain(healthy * 3) is None
    for value in "nan", "NaN":
        found = safetrain.explain(healthy * 3 + (line.format(value) + "\n") * 3)
        assert (found.id, found.certain, found.line) == ("nan-loss", False, 4 * healthy.count("\n"))


@pytest.mark.parametrize(
    "text",
    [
        "G loss: nan\nG loss: 0.3\n",
        "best_loss: inf\nmax_dataset_size: inf\n",
        "step 1 loss: 0.3 grad_norm: nan\n",
        "step 1 loss: 0.3 fid: nan\n",
        "loss: 0.3 maintenance 2.1 info nanometres",
        "Why is my loss nanny wrong?",
    ],
)
def test_a_nan_that_is_no_lasting_loss(text):
    assert safetrain.explain(text) is None


def test_nan_explains_a_range_error_and_no_other():
    diverged, bce = (
        "step 9 loss_d: nan\n",
        log("RuntimeError: all elements of input should be between 0 and 1"),
    )
    assert (
        "diverged" in safetrain.explain(diverged + bce).cause
        and "first NaN" in safetrain.explain(diverged + bce).fix
    )
    assert "first NaN" not in safetrain.explain(bce).fix
    assert safetrain.explain(diverged + log(old_oom(*FULL))).id == "device-memory"
    assert safetrain.explain(diverged + log("KeyboardInterrupt")).id == "nan-loss"


def test_it_is_not_certain_if_training_went_on_and_an_unknown_error_ended_it():
    full, unknown = log(old_oom(*FULL), FORWARD), log("KeyError: 3", FORWARD)
    assert safetrain.explain(full + unknown).certain
    found = safetrain.explain(full + "epoch 4 loss 0.2\n" + unknown)
    assert not found.certain and "doesn't prove" in str(found)


OWN = [kind for kind in vars(_errors).values() if isinstance(kind, type) and issubclass(kind, Exception)]
MESSAGE = "Update 'G' has a fault. " * 12 + "Type this."


@pytest.mark.parametrize("kind", [*OWN, safetrain.OutOfMemoryError], ids=lambda kind: kind.__name__)
def test_it_knows_safetrain_s_own_errors(kind):
    name = kind.__name__
    in_notebook = log(f"{name}: {MESSAGE}", ("/env/safetrain/_step/step.py", "run", f"raise {name}(text)"))
    printed = [warnings.formatwarning(MESSAGE, kind, "train.py", 3)] * issubclass(kind, Warning)
    for given in itertools.chain([kind(MESSAGE), in_notebook], printed):
        found = safetrain.explain(given)
        assert (found.id, found.certain, found.quote.endswith(MESSAGE)) == (f"safetrain.{name}", True, True)
        assert found.cause
    assert safetrain.explain(f"other.errors.{name}: no") is None


def test_its_own_error_wins_over_torch_s_behind_it_and_its_warnings_are_survived():
    with pytest.raises(safetrain.OutOfMemoryError) as caught, safetrain.oom_guard():
        raise torch.OutOfMemoryError(old_oom(*FULL))
    for given in caught.value, "".join(traceback.format_exception(caught.value)):
        assert safetrain.explain(given).id == "safetrain.OutOfMemoryError"
    assert safetrain.explain(safetrain.ModeError("It ran in eval mode.\nCall train().")).quote.endswith(
        "train()."
    )
    assert safetrain.explain("UsageError: Line magic function `%foo` not found.") is None
    assert safetrain.explain("train.py:3: DeadTermWarning: dead\n" + log("KeyError: 3", FORWARD)) is None
    assert safetrain.explain("a.py:3: NonFiniteWarning: The loss is NaN").id == "safetrain.NonFiniteWarning"
    other_rank = log("safetrain._errors.RankError: Rank 1 failed.", FORWARD)
    assert safetrain.explain(other_rank + old_oom(*FULL)).id == "device-memory"


@pytest.mark.parametrize(
    ("text", "expected", "words"),
    [
        ("RuntimeError: size mismatch (got input: [2], target: [64])", "target-shape", "ones_like"),
        ("RuntimeError: weight must be contiguous", "not-contiguous", ".contiguous()"),
        (
            "RuntimeError: The size of tensor a (8) must match the size of tensor b (0)",
            "operand-shapes",
            "too short",
        ),
        ("IndexError: index 5 is out of bounds for dimension 0 with size 4", "index-range", "len(x)"),
        ("Padding size should be less than the corresponding input dimension", "image-too-small", "stereo"),
        ("soundfile.LibsndfileError: Error opening 'a.wav'", "bad-audio", "ffmpeg"),
        ("AttributeError: 'NoneType' object has no attribute 'shape'", "unread-image", "imread"),
        ("TypeError: unsupported operand type(s) for |: 'type' and 'NoneType'", "old-python", "newer Python"),
        ("TypeError: Broadcast function not implemented for CPU tensors", "device-mismatch", "then wrap it"),
        (
            log(
                "ImportError: cannot import name 'amp'",
                ("train.py", "<module>", "from torch.cuda import amp"),
            ),
            "library-version",
            "pip list",
        ),
    ],
)
def test_messages_with_several_causes_are_known_and_not_certain(text, expected, words):
    found = safetrain.explain(text)
    assert (found.id, words in found.fix, found.certain) == (expected, True, False)


def test_a_name_that_the_user_s_own_module_lacks_is_no_library_s_fault():
    error = "ImportError: cannot import name 'Net'"
    assert safetrain.explain(log(error, ("train.py", "<module>", "from models import Net"))) is None


@pytest.mark.filterwarnings("ignore::safetrain.SplitWarning")
@pytest.mark.parametrize(("function", "dim", "room"), [("train", 0, 2), ("validate", 2, 100)])
def test_the_guard_that_the_advice_spells_out_gets_past_running_out_of_memory(function, dim, room):
    fix = safetrain.explain(log("RuntimeError: CUDA out of memory", ("train.py", function, "G(x)"))).fix
    G, x = nn.Conv2d(1, 1, 1), torch.randn(4, 1, 256, 256)
    guard = eval(re.search("`@(.*?)`", fix)[1], {"safetrain": safetrain, "G": G, "D": nn.Identity()})

    def generate(x):
        if x.shape[dim] > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return G(x)

    with torch.no_grad():
        torch.testing.assert_close(guard(generate)(x), G(x))
