"""Each of these fails when a private torch API under the guards moves or changes."""

import copy

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from safetrain._torch import guard_hooks as internals


def test_hooks_run_reach_replicas_and_stay_out_of_copies():
    layer, calls = nn.ReLU(), []
    layer.register_forward_pre_hook(lambda *_: calls.append("theirs"))
    internals.add_hooks(layer, lambda *_: calls.append("before"), lambda *_: calls.append("after"))
    replica, twin = layer._replicate_for_data_parallel(), copy.deepcopy(layer)
    assert internals.identity(layer) == internals.identity(replica) != internals.identity(twin)
    replica(torch.ones(1))
    twin(torch.ones(1))
    internals.remove_hooks(layer)
    layer(torch.ones(1))
    assert calls == ["before", "theirs", "after", "theirs", "theirs"]


def test_kinds_of_layer():
    assert issubclass(nn.SyncBatchNorm, internals.NormBase) and issubclass(
        nn.Dropout2d, internals.DropoutBase
    )
    old, new = (
        nn.utils.spectral_norm(nn.Linear(2, 2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
    )
    assert internals.spectral_norm_of(old) is old
    assert internals.spectral_norm_of(new) is new.parametrizations.weight[0]
    assert internals.spectral_norm_of(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))) is None
    compiled = torch.compile(old, backend="eager")
    assert isinstance(compiled, internals.OptimizedModule)
    assert internals.children(compiled) == [("_orig_mod", old)]
    assert internals.identity(compiled) != internals.identity(old)


def test_questions_about_the_running_backward_pass():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    loss = a * b
    loss.grad_fn.register_prehook(
        lambda _: seen.append(
            (
                internals.backward_id() is not None,
                internals.backward_names_inputs(),
                internals.will_accumulate(b),
            )
        )
    )
    loss.backward(retain_graph=True)
    loss.backward(inputs=[a], retain_graph=True)
    loss.backward(inputs=[b], retain_graph=True)
    torch.autograd.grad(loss, b)
    assert seen == [(True, False, True), (True, True, False), (True, True, True), (True, True, False)]
    assert internals.backward_id() is None


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensors_are_hooked()
    assert not internals.saved_tensors_are_hooked()


def test_the_lasting_node_of_a_view_is_its_bases():
    base = torch.ones(2, requires_grad=True) * 2
    assert internals.lasting_node(base[:1]) is base.grad_fn


def test_readable_values():
    seen = []

    def look(row):
        with internals.outside_transforms():
            seen.append(internals.readable(row).tolist())
        return row

    torch.func.vmap(torch.func.grad(look))(torch.ones(2))
    assert seen == [[1, 1]]
    with FakeTensorMode():
        assert internals.readable(torch.empty(1)) is None


def test_a_function_that_is_never_compiled_alone():
    @internals.never_compile_alone
    def helper(x):
        return x + 1, torch.compiler.is_compiling()

    # The caller is skipped too, so the compiler meets `helper` as a frame of its own.
    skipped = internals.never_compile_alone(lambda x: helper(x))
    assert torch.compile(lambda x: helper(x), backend="eager", fullgraph=True)(torch.ones(1))[1]
    assert not torch.compile(skipped, backend="eager")(torch.ones(1))[1]


def test_the_decorator_enters_a_context_for_each_resumption():
    @lambda function: internals.context_decorator(lambda: torch.no_grad(), function)
    def flags():
        yield torch.is_grad_enabled()

    assert [(inside, torch.is_grad_enabled()) for inside in flags()] == [(False, True)]
