"""The public names are a promise, and importing them costs nothing."""

import inspect
import subprocess
import sys

import pytest
import torch

import safetrain
import safetrain.lightning

CALLS = """
    Rehearsal StepReport StepState
    cat check check_devices check_labels device_guard evaluating explain gan_step mode_guard oom_guard range_guard
"""
ERRORS = """
    DeviceError FreedGraphError LossError LostGradientError ModeError NonFiniteError OutOfMemoryError RangeError
    RankError SafeTrainError ShapeError StaleGraphError UnsupportedError UsageError
"""
WARNINGS = """
    ChainedGeneratorWarning DeadTermWarning NonFiniteWarning SafeTrainWarning
    GradientSpikeWarning SharedParameterWarning SplitWarning ZeroGradientWarning
"""
CALLBACKS = "DeviceGuard GANStep ModeGuard OOMGuard RangeGuard guards"


def run(source):
    done = subprocess.run([sys.executable, "-W", "default", "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("module", "names"), [(safetrain, CALLS + ERRORS + WARNINGS), (safetrain.lightning, CALLBACKS)]
)
def test_the_public_names(module, names):
    assert sorted(module.__all__) == sorted(names.split())
    assert all(getattr(module, name).__doc__ for name in module.__all__)
    visible = {name for name in (*vars(module), *dir(module)) if not name.startswith("_")}
    assert visible - {"lightning"} == set(module.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="gan_steps"):
        _ = safetrain.gan_steps


def test_errors_and_warnings_derive_from_their_bases():
    assert all(issubclass(getattr(safetrain, name), safetrain.SafeTrainError) for name in ERRORS.split())
    assert all(issubclass(getattr(safetrain, name), safetrain.SafeTrainWarning) for name in WARNINGS.split())
    assert issubclass(safetrain.SafeTrainError, RuntimeError)
    assert issubclass(safetrain.SafeTrainWarning, UserWarning)
    assert issubclass(safetrain.OutOfMemoryError, torch.OutOfMemoryError)


def test_every_kind_of_error_and_warning_can_be_named():
    defined = inspect.getmembers(safetrain._errors, inspect.isclass)
    assert {name for name, _ in defined} <= set(safetrain.__all__)


PROCESS = """
import gc, logging, os, random, signal, sys, threading, warnings

def process():
    return (
        dict(os.environ), list(sys.path), list(sys.meta_path), list(warnings.filters), warnings.showwarning,
        sys.excepthook, sys.gettrace(), sys.getprofile(), threading.enumerate(), list(gc.callbacks), gc.isenabled(),
        list(logging.root.handlers), logging.root.level, random.getstate(), signal.getsignal(signal.SIGINT),
    )
"""


def test_importing_loads_no_framework_and_changes_nothing():
    done = run(f"""{PROCESS}
before, modules = process(), set(sys.modules)
import safetrain
assert process() == before
assert safetrain.explain("CUDA out of memory. Tried to allocate 2.00 GiB")
loaded = {{name.partition(".")[0] for name in set(sys.modules) - modules}}
assert loaded - sys.stdlib_module_names == {{"safetrain"}}, loaded
""")
    assert done.stdout + done.stderr == ""


def test_loading_every_name_leaves_torch_alone_and_lightning_out():
    run(f"""{PROCESS}
import torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

def torch_state():
    patchable = torch.Tensor, torch.nn.Module, torch.nn.DataParallel, torch.optim.Optimizer
    return (
        [dict(vars(each)) for each in patchable], torch.autograd.backward, torch.autograd.grad, torch.cat,
        len(module._global_forward_hooks), len(module._global_forward_pre_hooks),
        len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(),
        torch.get_rng_state().tolist(), torch.get_num_threads(), torch.cuda.is_initialized(),
    )

torch.optim.SGD([torch.zeros(1)])  # torch loads its compiler here, with side effects of its own.
before = process(), torch_state()
from safetrain import *
assert process() == before[0]
assert torch_state() == before[1]
assert not {{"lightning", "pytorch_lightning", "lightning_fabric"}} & set(sys.modules)
""")
