"""Runs torch's own samples of every operator, module and optimizer under the guard, and compares the bits.

Each runs idle, offloaded, recomputed and with every allocation failing once. The reference runs under a dispatch mode
that does nothing, since torch itself takes another path for a few operators under any mode.
"""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from safetrain import oom_guard
from tests.memory.habits import squeeze


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class DoesNothing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class FailsOnce(TorchDispatchMode):
    """Each operator that allocates runs, with all its side effects, and then fails. The next try succeeds."""

    def __init__(self):
        super().__init__()
        self.failed = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def addresses(tree):
            dense = [t for t in tensors(tree) if t.layout is torch.strided and not (t.is_nested or t._is_zerotensor())]
            return frozenset(t.untyped_storage().data_ptr() for t in dense if t.untyped_storage().nbytes())

        result, given = op(*args, **(kwargs or {})), addresses((args, kwargs))
        if not op.is_view and (op, given) not in self.failed and addresses(result) - given:
            self.failed.add((op, given))
            if op is not torch.ops.aten.clone.default:  # The guard's own copies of statistics share one try.
                del result
                raise torch.OutOfMemoryError(f"Out of memory (simulated) in {op}.")
        return result


@contextmanager
def retried():
    with FailsOnce(), oom_guard():
        yield


# Each is a context, and what to do between the forward pass and the backward pass.
WAYS = {
    "idle": (oom_guard, int),
    "offloaded": (partial(oom_guard, rungs=["offload"]), squeeze),
    "recomputed": (partial(oom_guard, rungs=["recompute"]), squeeze),
    "retried": (retried, int),
}


def loss_of(outputs):
    """It saves each output for backward, and gives each element another weight."""
    total = None
    for output in (each for each in tensors(outputs) if each.requires_grad):
        dense = output.to_dense()
        real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        term = (real.sin() * torch.linspace(0.5, 1.5, real.numel()).view(real.shape)).sum()
        total = term if total is None else total + term
    return total


def differentiate(forward, arguments, layer, between):
    """Arguments that need a gradient become activations, which the guard may drop."""
    leaves = tree_map_only(Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), arguments)
    args, kwargs = tree_map_only(Tensor, lambda t: t.clone() if t.requires_grad else t, leaves)
    outputs = forward(*args, **kwargs)
    found, loss = [each.detach().clone() for each in tensors(outputs)], loss_of(outputs)
    del args, kwargs, outputs
    between()
    if loss is not None:
        loss.backward()
    return found, tensors(leaves), [t.grad for t in (*tensors(leaves), *layer.parameters())], list(layer.buffers())


def operator_cases(info):
    if torch.float32 not in info.supported_dtypes("cpu") or info.name.startswith(("empty", "new_empty", "resize_")):
        return []  # The results of those three are whatever was in memory.
    learns = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    return [
        partial(differentiate, info.op, ((each.input, *each.args), each.kwargs), nn.Identity())
        for each in info.sample_inputs("cpu", torch.float32, requires_grad=learns)
    ]


def module_cases(info):
    def run(sample, training, between):
        made, given = copy.deepcopy(sample.constructor_input), sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs).train(training)
        return differentiate(layer, (given.args, given.kwargs), layer, between)

    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    return [
        partial(run, sample, training)
        for training in (True, False)[: 1 + info.train_and_eval_differ]
        for sample in info.module_inputs_func(info, training=training, **options)
        if sample.forward_input is not None
    ]


def optimizer_cases(info):
    from torch.testing._internal.common_optimizers import (
        _get_optim_inputs_including_global_cliquey_kwargs as inputs,
    )

    def run(sample, between):
        if info.only_supports_sparse_grads:
            network, x = nn.Embedding(9, 8, sparse=True), torch.randint(9, (6,))
        else:
            network, x = nn.Sequential(nn.Linear(5, 8, bias=False), nn.Dropout(0.2), nn.Tanh()), torch.randn(6, 5)
        optimizer = info.optim_cls(network.parameters(), **copy.deepcopy(sample.kwargs))

        def closure():
            optimizer.zero_grad()
            loss = loss_of(network(x))
            between()
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return list(network.parameters()), tensors(optimizer.state_dict()["state"])

    return [partial(run, sample) for sample in inputs("cpu", torch.float32, info, ("differentiable",))]


def entries():
    """By name, a function that lists the cases of one entry of torch's tables."""
    from torch.testing._internal import common_methods_invocations, common_modules, common_optimizers

    return {
        **{info.full_name: partial(operator_cases, info) for info in common_methods_invocations.op_db},
        **{info.name: partial(module_cases, info) for info in common_modules.module_db},
        **{f"optim.{info.name}": partial(optimizer_cases, info) for info in common_optimizers.optim_db},
    }


def bits(tensor):
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    real = real.masked_fill(real.isnan(), torch.nan) if real.is_floating_point() else real
    flat = torch.empty(real.numel(), dtype=real.dtype).copy_(real.flatten())
    return tensor.shape, tensor.dtype, flat.view(torch.uint8).tolist()


def outcome(case, context=nullcontext, between=int):
    torch.manual_seed(0)
    with context():
        found = case(between)
    return [None if each is None else bits(each) for each in tree_leaves((found, torch.get_rng_state()))]


def differences(case):
    """The ways in which it differs, and "any mode" if torch's own path does. None if torch can't repeat it."""
    try:
        plain = outcome(case)
        if plain != outcome(case):
            return None
    except Exception:
        return None
    found, allowed = [], [plain]
    for way, (context, between) in WAYS.items():
        try:
            if (result := outcome(case, context, between)) != plain and len(allowed) == 1:
                allowed.append(outcome(case, DoesNothing))
                found += ["any mode"] * (allowed[1] != plain)
            found += [way] * (result not in allowed)
        except Exception as error:
            found.append(f"{way}: {error!r:.200}")
    return found


def main(stride):
    import gc
    import logging
    import random
    import warnings

    from safetrain._memory import evict, ledger, park, record, retry

    for module in evict, ledger, park, record, retry:  # Most samples are too small to be worth moving.
        module.SMALL = 1
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    chosen = list(entries().items())[::stride]
    with oom_guard():  # This imports what the guard needs, before the collector is told to leave it all alone.
        gc.freeze()
    count, wrong, under_any_mode = 0, [], set()
    for name, make in chosen:
        torch.manual_seed(0)
        cases = make()
        for case in random.Random(name).sample(cases, min(3, len(cases))):
            count += (found := differences(case)) is not None
            under_any_mode.update(name for way in found or () if way == "any mode")
            wrong += [f"{name}: {way}" for way in found or () if way != "any mode"]
    print(f"{count} samples of {len(chosen)} entries. These differ under any mode: {sorted(under_any_mode)}", *wrong, sep="\n")
    return bool(wrong) or count < len(chosen)


if __name__ == "__main__":
    import sys

    sys.exit(main(int(sys.argv[1])))
