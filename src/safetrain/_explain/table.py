"""The table of known errors, as data. It feeds `explain`, the notes on exceptions and docs/troubleshooting.md.

known.py says what a row's fields mean. After a change, run `python docs/troubleshooting.py > docs/troubleshooting.md`.
"""

from __future__ import annotations

from safetrain._explain import clues
from safetrain._explain.clues import both, either, inside, on_line, says, unless
from safetrain._explain.known import OWN, Case, Depth, Known
from safetrain._out_of_memory import BAD_ACCESS, DEVICE_ASSERT, DEVICE_OUT_OF_MEMORY, HOST_OUT_OF_MEMORY

_OUT_OF_PLACE = (
    "Write that operation out of place: `inplace=False`, and `x = x + y` for `x += y`. "
    "`torch.autograd.set_detect_anomaly(True)` shows the layer that needed the old value."
)
_FORWARD_AGAIN = (
    "Run the network that stepped, usually the discriminator, on the fake again after its `step()`. Don't just "
    "move both `step()` calls to the end: the generator's loss then leaks into the discriminator's update."
)
_STEP_ORDER = (
    "`safetrain.gan_step` differentiates every loss before any optimizer steps, and `safetrain check train.py` "
    "names the step that came between."
)
_OWN_BUFFERS = "Wrap each network with `DistributedDataParallel(net, broadcast_buffers=False)`"
_PENALTY = "A gradient penalty differentiates the backward pass, and"

_GRAPHS = (
    Known(
        "freed-graph",
        "Trying to backward through the graph a second time",
        (
            "backward through the graph a second time",
            "backward through the graph second time",
            "buffers have already been freed",
            "saved intermediate results have already been freed",
        ),
        cause="Two losses share part of a graph, and the first `backward()` freed it. Usually the "
        "discriminator's loss was built on an undetached fake, one generator feeds another, or a tensor is "
        "carried over from the last iteration.",
        fix="Detach what the first loss shouldn't train (`D(fake.detach())`) and whatever is carried between "
        "iterations. If both losses should train the shared part, add them and call `backward()` once. "
        "`retain_graph=True` only hides the fault: it keeps the activations, and lets one loss leak into the "
        "other's network.",
        prevent="`safetrain.gan_step(D=(loss_d, opt_d), G=(loss_g, opt_g))` keeps a graph just as long as "
        "it is needed.",
        certain=True,
    ),
    Known(
        "freed-index-graph",
        "ntensor >= 3 ASSERT FAILED",
        ("ntensor >= 3 ASSERT FAILED", "ntensor >= 3 INTERNAL ASSERT FAILED", "N <= iter.ntensors()"),
        cause="On torch 1.1 and its neighbours, this is how a second backward pass through a freed graph "
        "fails when the graph holds advanced indexing (`x[indices]`). A missing `detach` reproduces it; the "
        "assertion may have other causes.",
        fix="Detach the tensor that both losses share, or that is carried between iterations. A current "
        "torch names the fault properly.",
        prevent="`safetrain.gan_step` needs no `detach`.",
    ),
    Known(
        "stale-graph",
        "One of the variables needed for gradient computation has been modified by an inplace operation",
        ("modified by an inplace operation",),
        cause="A tensor changed between the forward pass and its backward pass. Either it is an activation, "
        "which an in-place operation (`+=`, `inplace=True`) overwrote, or it is a weight, and an optimizer "
        "stepped in between. If the message gives a shape, look for a weight of that shape; a Linear "
        "layer's is shown transposed.",
        fix=f"For an activation: {_OUT_OF_PLACE} For a weight: {_FORWARD_AGAIN}",
        prevent="`safetrain check train.py` names the step that came between, if one did.",
        cases=(
            Case(
                'The tensor is "output 0 of" an operation such as ReLU or add',
                clues.changed_is("activation"),
                cause="An in-place operation (`inplace=True`, `+=`, `x[i] = ...`) overwrote an activation "
                "that the backward pass needs. The message names the last operation that wrote to it. Often "
                "a residual block starts with an in-place ReLU, while its skip connection reads the same "
                "input.",
                fix=_OUT_OF_PLACE,
                certain=True,
            ),
            Case(
                "Version 0 was expected",
                clues.changed_is("unwritten"),
                cause="An in-place operation (`inplace=True`, `+=`, `copy_`) overwrote an activation or an "
                "input that the backward pass needs. It is unlikely to be a weight, since nothing had "
                "written to it before.",
                fix=f"{_OUT_OF_PLACE} If the shape is a weight's after all, `safetrain check train.py` names "
                "what changed it.",
            ),
            Case(
                "The tensor is a vector, and the run uses DDP",
                clues.ddp_rewrote_buffer,
                cause="DDP rewrites BatchNorm's running statistics at the start of each forward pass. A "
                "discriminator runs twice before `backward()`, on real and fake, so the second call changes "
                "what the first one saved.",
                fix=f"{_OWN_BUFFERS}.",
            ),
            Case(
                "The tensor is a vector",
                clues.changed_is("vector"),
                cause="A vector changed before the backward pass that needs it. With the batch's length, it "
                "is labels that were reused with `label.fill_()`. With a layer's number of channels, it is "
                "BatchNorm's: its statistics, which DDP rewrites at each forward pass, or its weight, after "
                "an optimizer stepped.",
                fix="For labels, make a new tensor for each loss: `torch.ones_like(score)`. For statistics: "
                f"{_OWN_BUFFERS}. For a weight, run that network again after its `step()`.",
            ),
            Case(
                "The tensor has a weight's shape, and is no operation's output",
                clues.changed_is("weight"),
                cause="An optimizer stepped between the forward pass and its backward pass: typically the "
                "discriminator's, before the generator's `backward()`. Before torch 1.5 such a loop ran, "
                "with wrong gradients. If the shape is a batch's, an input was refilled in place instead.",
                fix=_FORWARD_AGAIN,
                prevent=_STEP_ORDER,
            ),
        ),
    ),
    Known(
        "write-to-view",
        "Output 0 of SplitBackward0 is a view and is being modified inplace",
        (
            "is a view and is being modified inplace",
            "another view of its base has been modified inplace",
            "view was created in no_grad mode and is being modified inplace",
        ),
        cause="An in-place operation wrote to a view that autograd can't follow, such as a result of "
        "`chunk`, of a custom function, or of a module with a backward hook.",
        fix="Use `inplace=False` and `x = x + y`, or call `.clone()` on the view first.",
        certain=True,
    ),
    Known(
        "write-to-leaf",
        "A leaf Variable that requires grad is being used in an in-place operation",
        ("leaf Variable that requires grad ... used in an in-place operation",),
        cause="Code writes in place to a parameter, or to an input that requires grad. Typical places are "
        "weight clipping, an EMA, and a first layer with `inplace=True` under a gradient penalty.",
        fix="Change parameters inside `with torch.no_grad():`. For an input, write the operation out of place.",
        certain=True,
    ),
    Known(
        "not-leaf",
        "Only Tensors created explicitly by the user support the deepcopy protocol",
        (
            "created explicitly by the user ... support the deepcopy protocol",
            "can only change requires_grad flags of leaf variables",
            "can't optimize a non-leaf Tensor",
        ),
        cause="A tensor that was computed from others, and so has a graph, is treated as a parameter. "
        "`.to(device)` counts as computing, and the old `spectral_norm` and `weight_norm` keep such a "
        "tensor in their layer.",
        fix="Make a fresh tensor: `x.detach().requires_grad_()`. To copy a network, build a second one and "
        "call `load_state_dict`, or use `torch.nn.utils.parametrizations`.",
    ),
    Known(
        "no-graph",
        "Element 0 of tensors does not require grad and does not have a grad_fn",
        (
            "does not require grad and does not have a grad_fn",
            "differentiated Tensors does not require grad",
            "differentiated Tensor at index 0 does not require grad",
            "no graph nodes that require computing gradients",
            "tensors does not require grad and does",
        ),
        cause="What is differentiated has no graph. It was computed under `no_grad`, from detached tensors, "
        "through `.item()` or NumPy, or by a network that is still frozen.",
        fix="Remove the `detach` or `no_grad` on the way to the loss, or unfreeze the network. A gradient "
        "penalty needs `requires_grad_()` on its input and `create_graph=True`. Don't call "
        "`requires_grad_()` on the loss: that runs, and trains nothing.",
        prevent="`safetrain.gan_step` needs no freezing, and names the loss that has no graph.",
        certain=True,
        cases=(
            Case(
                'The message speaks of "differentiated Tensors"',
                says("differentiated Tensor"),
                cause="`torch.autograd.grad` was asked for the gradient of a tensor that doesn't require "
                "one: a penalty's input, or a frozen parameter.",
                fix="Call `x = x.detach().requires_grad_()` before `D(x)`, and outside `torch.no_grad()`. "
                "Leave frozen parameters out of `inputs`.",
                certain=True,
            ),
        ),
    ),
    Known(
        "unused-input",
        "One of the differentiated Tensors appears to not have been used in the graph",
        ("appears to not have been used in the graph",),
        cause="`torch.autograd.grad` got an input that the output wasn't computed from. In a gradient "
        "penalty, the discriminator saw another tensor: the input was detached, sliced, reshaped or moved "
        "on the way to only one of the two.",
        fix="Give both the very same tensor: `x = x.detach().requires_grad_()`, then "
        "`torch.autograd.grad(D(x).sum(), x, create_graph=True)`. `allow_unused=True` only hides the fault: "
        "the gradient is then `None`.",
    ),
    Known(
        "missing-derivative",
        "Derivative for an operation is not implemented",
        (
            "derivative for ... is not implemented",
            "d_backward is not implemented",
            "does not currently support double backward",
            "Double backwards is not supported for CuDNN RNNs",
            "differentiate twice a function that was marked",
            "is not differentiable twice",
        ),
        cause="An operation has no derivative in this version of torch. If its name ends in `_backward`, or "
        "it is a custom function, the second derivative is missing, which a gradient penalty needs.",
        fix="Write that layer with plainer operations, or try a newer torch. If no gradient should pass "
        "through it, detach its input.",
        cases=(
            Case(
                "It names `scaled_dot_product` or `flash_attention`",
                says(r"derivative for \S*(?:scaled_dot_product|attention)"),
                cause=f"{_PENALTY} the fused attention kernels have no second derivative. "
                "`nn.MultiheadAttention` and the Transformer layers use them.",
                fix="Run the penalty's forward pass inside `with sdpa_kernel(SDPBackend.MATH):`, both from "
                "`torch.nn.attention`.",
                certain=True,
            ),
            Case(
                "It names `grid_sampler`",
                says(r"grid_sampler\w*backward"),
                cause=f"{_PENALTY} `grid_sample` has no second derivative in this version of torch. "
                "Augmentations such as ADA use it.",
                fix="Use torch 2.13 or later. Or take the penalty after the augmentation: `x = "
                "augment(real).detach().requires_grad_()`, which penalises the slope at the augmented "
                "image. In StyleGAN2-ADA, `grid_sample_gradfix.py` supplies the derivative, but its check "
                "of the version turns it off after torch 1.9; StyleGAN3's copy has no such check.",
                certain=True,
            ),
            Case(
                "It names `_cudnn_rnn_backward`",
                says(r"rnn_backward|CuDNN RNNs"),
                cause=f"{_PENALTY} cuDNN's LSTM, GRU and RNN have no second derivative. On a CPU the same code runs.",
                fix="Run the penalty's forward pass inside `with torch.backends.cudnn.flags(enabled=False):`.",
                certain=True,
            ),
            Case(
                "It names `torch.compile` or `aot_autograd`",
                says("support double backward"),
                cause=f"{_PENALTY} compiled code has no second derivative.",
                fix="Run the penalty's forward pass inside `with "
                'torch.compiler.set_stance("force_eager"):`. The other passes stay compiled.',
                certain=True,
            ),
            Case(
                "It names `target` or `weight`",
                says(r"derivative for '(?:target|weight)'"),
                cause="A loss's target or weight requires grad, as a network's output does, and this loss "
                "can't send a gradient there.",
                fix="Pass `target.detach()`, and check that the prediction comes first: "
                "`criterion(prediction, target)`.",
                certain=True,
            ),
        ),
    ),
    Known(
        "not-scalar",
        "Grad can be implicitly created only for scalar outputs",
        ("implicitly created only for scalar outputs",),
        cause="The loss has several elements: `reduction='none'`, or one value for each GPU from "
        "`DataParallel`.",
        fix="Call `loss.mean().backward()`.",
        prevent="`safetrain.gan_step` names the loss and its shape.",
        certain=True,
    ),
    Known(
        "not-one-number",
        "A Tensor with 2 elements cannot be converted to Scalar",
        (
            "elements cannot be converted to Scalar",
            "only one element tensors can be converted to Python scalars",
            "value of Tensor with more than one value is ambiguous",
        ),
        cause="A tensor with several elements is used as one number. `DataParallel` returns one loss for each GPU.",
        fix="Take `.mean()` before `.item()`. To join a list of tensors, use `torch.stack`.",
    ),
    Known(
        "gradient-shape",
        "Mismatch in shape: grad_output[0] has a shape of torch.Size([1]) and output[0] has a shape of torch.Size([])",
        ("Mismatch in shape: grad_output", "invalid gradient at index 0 - expected shape"),
        when=unless(says("returned an invalid")),
        cause="The gradient given to `backward()` or `grad_outputs=` doesn't have the output's shape. Old "
        "WGAN code passes `torch.FloatTensor([1])` for a loss that is now a scalar.",
        fix="Write `loss.backward()` and `(-loss).backward()`, or pass `torch.tensor(1.0)`. In a penalty, "
        "use `grad_outputs=torch.ones_like(score)`.",
    ),
    Known(
        "reentrant-checkpoint",
        "Checkpointing is not compatible with .grad()",
        ("Checkpointing is not compatible with .grad()", "checkpoint is incompatible with .grad()"),
        cause="The old, reentrant form of activation checkpointing works only with a plain `backward()`, so "
        "a gradient penalty can't pass through it.",
        fix="Call `checkpoint(..., use_reentrant=False)`.",
        certain=True,
    ),
    Known(
        "no-parameters",
        "Optimizer got an empty parameter list",
        ("optimizer got an empty parameter list",),
        cause="The network has no registered parameters, as when its layers are in a plain list. Or the "
        "iterator from `parameters()` was already used up, or a filter left nothing.",
        fix="Keep layers in `nn.ModuleList` or `nn.Sequential`, and call `parameters()` anew for each use.",
    ),
    Known(
        "no-gradient",
        "'NoneType' object has no attribute, on a line that reads .grad",
        ("'NoneType' object has no attribute",),
        when=inside(r"\.grad\.[^\n]*[\s~^]*$"),
        cause="A tensor's `.grad` is `None`. It got no gradient, or it isn't a leaf, or `zero_grad()` has "
        "run: since torch 2.0 that sets gradients to `None`.",
        fix="Skip parameters whose `grad is None`. If this one should be trained, check that the loss depends on it.",
    ),
    Known(
        "inference-tensor",
        "Inference tensors cannot be saved for backward",
        (
            "Inference tensors cannot be saved for backward",
            "Inplace update to inference tensor outside InferenceMode",
        ),
        cause="A tensor that was made under `torch.inference_mode()`, as in Lightning's validation, is used "
        "in training.",
        fix="Make it under `torch.no_grad()` instead, or `.clone()` it. In Lightning, pass "
        "`Trainer(inference_mode=False)`.",
        certain=True,
    ),
    Known(
        "to-numpy",
        "Can't call numpy() on Tensor that requires grad",
        (
            "Can't call numpy() on ... that requires grad",
            "can't convert ... tensor to numpy",
            "unsupported ScalarType BFloat16",
        ),
        cause="NumPy, or a plot, got a tensor that has a graph, is on a GPU, or is bfloat16.",
        fix="Pass `x.detach().float().cpu().numpy()`. Don't do that inside a loss: no gradient passes through NumPy.",
        certain=True,
    ),
    Known(
        "rnn-eval",
        "cudnn RNN backward can only be called in training mode",
        (
            "RNN backward can only be called in training mode",
            "backward_input can only be called in training mode",
            "backward_weight can only be called in training mode",
        ),
        cause="An RNN ran its forward pass in eval mode, and a gradient now has to pass through it. The "
        "mode at forward time counts, so calling `train()` before `backward()` is too late. A frozen RNN "
        "fails too; a CPU never does.",
        fix="Call `rnn.train()` before the forward pass. With `rnn.dropout = 0` that gives the numbers of "
        "eval mode.",
        prevent="`with safetrain.mode_guard(model):` makes an RNN in eval mode differentiable, and "
        "`safetrain.evaluating(model)` restores the mode after sampling.",
        certain=True,
    ),
    Known(
        "lightning-optimizers",
        "Training with multiple optimizers is only supported with manual optimization",
        (
            "multiple optimizers is only supported with manual optimization",
            "Automatic gradient clipping is not supported for manual optimization",
            "Automatic gradient accumulation is not supported for manual optimization",
            "optimizer_idx ... argument from training_step",
        ),
        cause="Lightning steps only one optimizer by itself. With two, the loop is manual, and the Trainer's "
        "`gradient_clip_val` and `accumulate_grad_batches` no longer apply.",
        fix="Set `self.automatic_optimization = False`, take `optimizer_idx` out of `training_step`'s parameters, "
        "and get the optimizers from `self.optimizers()`. Remove those Trainer arguments, and clip and "
        "accumulate in `training_step`.",
        prevent="The callback `safetrain.lightning.GANStep(G=0, D=1, clip_norm=1.0, accumulate=4)` does all "
        "of it.",
        certain=True,
    ),
)


_PRECISION_AND_COMPILE = (
    Known(
        "scaler-order",
        "unscale_() has already been called on this optimizer since the last update()",
        (
            "has already been called on this optimizer since the last update",
            "step() has already been called since the last update",
            "unscale_() is being called after step",
        ),
        cause="An iteration left the `GradScaler` half way: it skipped `scaler.update()`, often by a "
        "`continue` after a NaN, or it steps one optimizer twice.",
        fix="Call `scaler.update()` once after each round of `scaler.step()` calls, also when you skip one.",
        prevent="`safetrain.gan_step(..., scaler=scaler)` skips a step and keeps the scaler in order.",
    ),
    Known(
        "scaler-no-gradients",
        "No inf checks were recorded for this optimizer",
        ("No inf checks were recorded",),
        cause="The optimizer has no gradients. The loss doesn't reach its parameters, they are frozen or "
        "were replaced, or `zero_grad()` came after `backward()`.",
        fix="Build the optimizer from the parameters that the forward pass uses, and step it only after a "
        "`backward()` that reaches them.",
        prevent="`safetrain.check_devices(model, optimizer)` finds replaced parameters.",
    ),
    Known(
        "scaler-unused",
        "Attempted step but _scale is None",
        ("but _scale is None",),
        cause="The `GradScaler` is asked to step or update, and has scaled no loss.",
        fix="Call `scaler.scale(loss).backward()` in place of `loss.backward()`, with the scaler that steps.",
        prevent="`safetrain.gan_step(..., scaler=scaler)` does both.",
        certain=True,
    ),
    Known(
        "scale-collapsed",
        "Gradient overflow. Skipping step, loss scaler 0 reducing loss scale to 1e-10",
        (),
        patterns=(r"reducing loss scale to (?:0\.0\b|[\d.]+e-\d)",),
        cause="The gradients are NaN or infinite at every scale, so the fault is in the forward pass: it "
        "overflows float16, or the weights are NaN already.",
        fix="Resume from an earlier checkpoint, in bfloat16 or float32, and compute penalties and "
        "normalisations in float32.",
        lasting=True,
    ),
    Known(
        "half-weights",
        "Attempting to unscale FP16 gradients",
        (
            "Attempting to unscale FP16 gradients",
            "non_finite_check_and_unscale ... not implemented for 'BFloat16'",
        ),
        cause="The weights themselves are in half precision. A `GradScaler` needs float32 weights, and "
        "leaves the casting to autocast.",
        fix="Remove `.half()`, or call `model.float()` before building the optimizer, and run the forward "
        "pass under `torch.autocast`. bfloat16 needs no scaler.",
        certain=True,
    ),
    Known(
        "bce-autocast",
        "binary_cross_entropy and BCELoss are unsafe to autocast",
        ("are unsafe to autocast",),
        cause="`BCELoss` takes probabilities, and their gradients overflow float16, so autocast refuses it.",
        fix="Remove the discriminator's last sigmoid, and give its logits to `BCEWithLogitsLoss`.",
        certain=True,
    ),
    Known(
        "dtype-mismatch",
        "Expected scalar type Half but found Float",
        (
            "expected scalar type ... but found",
            "Expected object of scalar type ... but got scalar type",
            "Found dtype ... but expected",
            "Input type ... type ... should be the same",
            "Expected object of type torch ... but found type",
            "must have the same dtype",
            "to have the same dtype, but got",
            "can't be cast to the desired output type",
            "requires the source and destination dtypes match",
            "to have one of the following scalar types",
            "not implemented for 'Long'",
            "not implemented for 'Byte'",
            "not implemented for 'Int'",
            "not implemented for 'Float'",
            "not implemented for 'Double'",
            "Only Tensors of floating point ... can require gradients",
            "and weight type ... should be the same",
        ),
        when=unless(clues.names_two_devices),
        cause="Two operands have different dtypes. NumPy makes float64, image files give uint8, and "
        "`torch.full(size, 1)` gives integers.",
        fix="Convert where the tensor is made: `.float()` for images, noise and a BCE or MSE target, and "
        "`.long()` for class numbers and indices.",
        cases=(
            Case(
                "One of them is Half or BFloat16",
                says("Half|BFloat16|float16"),
                cause="One operand's dtype is half precision and the other's isn't. The model was converted "
                "with `.half()`, a result of autocast is used outside it, or a custom operation doesn't "
                "know autocast.",
                fix="Keep the weights in float32, and run the whole forward pass under `torch.autocast`. "
                'Call a custom operation with `x.float()`, inside `with torch.autocast("cuda", '
                "enabled=False):`. For a model that is meant to be half, convert its input with `x.half()`.",
            ),
        ),
    ),
    Known(
        "half-unsupported",
        "An operation is not implemented for 'Half'",
        (
            "not implemented for 'Half'",
            "not implemented for 'BFloat16'",
            "not implemented for 'ComplexHalf'",
            "powers of two when computing in half precision",
            "Unsupported dtype Half",
            "Unsupported dtype BFloat16",
            "converted to type at::Half without overflow",
            "converted to type c10::Half without overflow",
            "Device does not support bfloat16",
        ),
        cause="This operation, or this constant, doesn't work in half precision on this device. A CPU has "
        "fewer such kernels than a GPU, and float16 ends at 65,504.",
        fix='Give that operation `x.float()`, inside `with torch.autocast("cuda", enabled=False):`. On a '
        "CPU, leave out `.half()`. For a mask, use `torch.finfo(x.dtype).min`.",
    ),
    Known(
        "donated-buffer",
        "This backward function was compiled with non-empty donated buffers",
        ("compiled with non-empty donated buffers",),
        cause="A compiled module's backward pass was built to run once, and is now asked to keep its graph.",
        fix="Set `torch._functorch.config.donated_buffer = False` before the first forward pass. That isn't "
        "enough for a gradient penalty, since compiled code has no second derivative: run its forward pass "
        'inside `with torch.compiler.set_stance("force_eager"):`.',
        certain=True,
    ),
    Known(
        "cudagraphs-output",
        "Accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run",
        ("output of CUDAGraphs that has been overwritten",),
        cause="Under `mode='reduce-overhead'` or `'max-autotune'`, each call reuses the memory of the last "
        "call's output. A GAN keeps outputs across calls: the fake, and the scores of real and fake.",
        fix="Clone each output outside the compiled code, as in `fake = G(z).clone()`, and call "
        "`torch.compiler.cudagraph_mark_step_begin()` at the start of each iteration. Or compile in the "
        "default mode.",
        certain=True,
    ),
    Known(
        "compile-setup",
        "Cannot find a working triton installation",
        (
            "Cannot find a working triton installation",
            "Windows not yet supported for torch.compile",
            "too old to be supported by the triton GPU compiler",
            "No working C++ compiler found",
            "Failed to find C compiler",
            "Compiler: cl is not found",
            "Dynamo is not supported on Python",
            "not yet supported for torch.compile",
            "Python.h: No such file or directory",
        ),
        cause="`torch.compile` can't work on this machine. It needs a Python that torch supports, with its "
        "headers, and a C++ compiler. On a GPU it also needs Triton and capability 7.0 or later.",
        fix="Install what the message names, or run uncompiled with `TORCHDYNAMO_DISABLE=1`.",
    ),
    Known(
        "compile-failed",
        "torch._dynamo.exc.BackendCompilerFailed",
        (
            "exc.BackendCompilerFailed",
            "BackendCompilerFailed: backend",
            "exc.InductorError",
            "torch._dynamo.exc.Unsupported",
            "exc.InternalTorchDynamoError",
            "torch._dynamo.exc.TorchRuntimeError",
        ),
        cause="`torch.compile` couldn't trace or compile this code. The fault may be the compiler's or the model's.",
        fix="Run once with `TORCHDYNAMO_DISABLE=1`. If that fails too, its error is the one to fix. If not, "
        "remove `fullgraph=True`, put `@torch.compiler.disable` on the function in the traceback, or try a "
        "newer torch.",
        depth=Depth.SYMPTOM,
    ),
)

_RGB = (
    "Load every image with `Image.open(path).convert('RGB')`. For grey data, use `'L'`, build the networks for "
    "1 channel, and use `Normalize((0.5,), (0.5,))`."
)
_MULTIPLE = (
    "Crop or pad each image or audio clip to a multiple of the network's total stride: 256 for pix2pix's U-Net, and "
    "the hop length for a vocoder."
)

_SHAPES = (
    Known(
        "concat-shapes",
        "Sizes of tensors must match except in dimension 1",
        ("Sizes of tensors must match except in dimension", "Tensors must have same number of dimensions"),
        cause="The operands of a concat differ in shape. The usual causes are a short last batch beside "
        "noise or labels of a fixed size, and a skip connection on a length that doesn't halve evenly.",
        fix=f"Size noise and labels by `len(real)`. {_MULTIPLE}",
        prevent="`safetrain.cat` lists every operand's shape and marks the odd one.",
    ),
    Known(
        "operand-shapes",
        "The size of tensor a (32) must match the size of tensor b (31) at non-singleton dimension 3",
        (
            "must match the size of tensor b",
            "must match the existing size",
            "doesn't match the broadcast shape",
        ),
        cause="Two operands differ in shape. In dimension 0 it is usually a short last batch beside noise "
        "or labels of a fixed size. In dimension 1 it is the channels. In a later one it is an image's side "
        "or a clip's length: it didn't come back to its size after halving and doubling, or the scale factor, "
        "sample rate or hop length isn't the network's.",
        fix=f"Size noise and labels by `len(real)`, or pass `drop_last=True`. {_MULTIPLE} Check that inputs "
        "and targets have the channels and the scale that the network was built for. If it fails while "
        "resuming, build the model with the checkpoint's options.",
        cases=(
            Case(
                "It came from `optimizer.step()`",
                clues.in_optimizer,
                cause="The optimizer's saved state doesn't have its parameters' shapes. It was loaded from "
                "another network's optimizer, or from a model with other sizes or another order of layers.",
                fix="Check that each optimizer loads its own entry of the checkpoint. If the model has "
                "changed, load only the weights, and start a new optimizer.",
            ),
            Case(
                "It came from copying saved weights",
                inside(r"copy_params_and_buffers|load_state_dict|load_network"),
                cause="The checkpoint's layers have other sizes than this model's.",
                fix="Build the model with the options of the run that saved the checkpoint: its resolution, "
                "width and classes. In StyleGAN3 that includes `--cfg` and `--cbase`.",
            ),
            Case(
                "One of the sizes is 0",
                says(r"(?:existing size|tensor [ab]) \(0\)"),
                cause="One operand is empty. Usually a slice began past the end: a clip is shorter than the "
                "segment, or cached features no longer match their files.",
                fix="Remove or pad the samples that are too short, and extract cached features again.",
            ),
            Case(
                "The sizes are 3 against 1 or 4 channels",
                says(
                    r"shape \[[14], \d+, \d+\] doesn't match the broadcast shape \[3,"
                    r"|\([134]\) must match [a-z ]+\([134]\) at non-singleton dimension 0"
                ),
                cause="An image is grey, or has an alpha channel, where RGB is expected. One such file in "
                "the dataset is enough. If these numbers are batch sizes, it is a short last batch.",
                fix=f"{_RGB} For a short batch, pass `drop_last=True`.",
            ),
        ),
    ),
    Known(
        "channels",
        "Expected input to have 3 channels, but got 1 channels instead",
        ("channels, but got 1 channels instead", "running_mean should contain 1 elements not"),
        cause="A layer got another number of channels than it was built for. The layer before it has "
        "another width, labels or a mask were concatenated to the input, or the input has its channels "
        "last.",
        fix="Make the layer's `in_channels` or `num_features` match what it gets, in the options too "
        "(`input_nc`, `label_nc`). Images must be (batch, channels, height, width), and audio (batch, channels, "
        "time). If vid2vid's or pix2pixHD's inputs are pictures, pass `--label_nc 0`.",
        cases=(
            Case(
                "The weight has three dimensions, as for audio",
                says(r"weight of size \[?\d+,? \d+,? \d+\]?, expected"),
                cause="A 1-D convolution takes (batch, channels, time). The channels are missing or come last, "
                "a stereo file was read where mono is expected, or the features have another number of mel bands.",
                fix="Use `x.unsqueeze(1)` for (batch, time), and `x.transpose(1, 2)` for (batch, time, channels). "
                "Mix stereo down to mono, and extract features with the settings that the network was built for.",
            ),
            Case(
                "The convolution has groups, and a batch of 1",
                says(r"groups=(?!1,).*expected input\[1,"),
                cause="A modulated convolution, as in StyleGAN2, makes one group for each sample. Its "
                "styles and its input have different batch sizes, as after a short last batch, or a fixed "
                "size under DataParallel.",
                fix="Take the batch size from the input, pass `drop_last=True`, and make the batch a "
                "multiple of the number of GPUs.",
            ),
            Case(
                "It has 1, 3 or 4 channels, and wants another of these",
                says(r"to have [134] channels, but got [134] channels"),
                cause="The images and the network disagree about channels: grey has 1, RGB has 3, and RGB "
                "with alpha or a mask has 4. One odd file in the dataset is enough.",
                fix=f"{_RGB} If a mask or a label is concatenated, count it in `in_channels`.",
            ),
        ),
    ),
    Known(
        "linear-shapes",
        "mat1 and mat2 shapes cannot be multiplied",
        (
            "mat1 and mat2 shapes cannot be multiplied",
            "size mismatch, m1",
            "mat1 dim 1 must match mat2 dim 0",
        ),
        cause="A Linear layer got another number of features than it was built for. After a flatten, that "
        "number depends on the input's size and channels. A label that is concatenated adds to it.",
        fix="Give the network images or clips of the size that it was written for, or set `in_features` to the "
        "first shape's second number. If the features aren't the last dimension, transpose them.",
    ),
    Known(
        "reshape",
        "Shape '[-1, 512]' is invalid for input of size 1000",
        ("is invalid for input of size", "is invalid for input with"),
        cause="A `view` or `reshape` has a fixed size that doesn't fit. The input's size or channels aren't "
        "what the network was written for, or the batch is short, or doesn't divide into the groups of a "
        "minibatch standard deviation.",
        fix="Use the input size that the network expects, write `x.view(len(x), -1)`, and pass "
        "`drop_last=True`. For StyleGAN, make each GPU's batch a multiple of the group size, usually 4.",
    ),
    Known(
        "view-strides",
        "View size is not compatible with input tensor's size and stride",
        ("view size is not compatible with input tensor's size and stride",),
        cause="`view` needs contiguous memory, and this tensor, often a penalty's gradient, is laid out otherwise.",
        fix="Use `.reshape(...)` in place of `.view(...)`.",
        certain=True,
    ),
    Known(
        "not-contiguous",
        "RuntimeError: input must be contiguous",
        ("must be contiguous", "must be a contiguous tensor", "tensor has to be contiguous"),
        cause="A compiled operation needs contiguous memory, and got a transposed, sliced or channels-last tensor.",
        fix="Call `.contiguous()` on the tensors that it gets, in a custom function's `backward` too.",
    ),
    Known(
        "dimensions",
        "Expected 3D (unbatched) or 4D (batched) input to conv2d",
        (
            "(unbatched) or 4D (batched) input to",
            "Expected 4-dimensional input for 4-dimensional weight",
            "expected 4D input (got 2D input)",
            "expected 2D or 3D input (got 4D input)",
            "Dimension out of range",
            "too many indices for tensor of dimension",
        ),
        cause="An operation got a tensor with too few or too many dimensions.",
        fix="A convolutional generator takes noise of shape `(batch, nz, 1, 1)`, and one image needs "
        "`x.unsqueeze(0)`. A 1-D convolution takes (batch, channels, time). A bare `.squeeze()` also "
        "removes a batch of 1, so name the dimension.",
    ),
    Known(
        "target-shape",
        "Using a target size that is different to the input size",
        (
            "that is different to the input size",
            "Target size ... must be the same as input size",
            "Target and input must have the same number of elements",
            "Expected input batch_size ... to match target batch_size",
            "multi-target not supported",
            "size mismatch (got input",
        ),
        cause="A loss's prediction and target differ in shape: (N, 1) against (N,), a short last batch, or "
        "a discriminator that gives a grid of scores because its input is larger than it was built for. "
        "Where this is only a warning, the loss broadcasts, and is wrong.",
        fix="Make real and fake labels with `torch.ones_like(score)` and `torch.zeros_like(score)`. If one "
        "score for each sample is meant, use the input size that the discriminator was built for.",
    ),
    Known(
        "image-too-small",
        "Kernel size can't be greater than actual input size",
        (
            "Kernel size can't be greater than actual input size",
            "Output size is too small",
            "Padding size should be less than the corresponding input dimension",
            "Expected more than 1 spatial element when training",
        ),
        cause="The input is too small for the network: after its strides, too little is left for a layer. Or its "
        "channels come last, as in a stereo clip, and are taken for its length.",
        fix="Print the input's shape. Put the channels first, and mix stereo down to mono. Use larger images or "
        "longer clips, and drop or pad those that are too short. Or use fewer downsampling layers.",
    ),
    Known(
        "batchnorm-one-value",
        "Expected more than 1 value per channel when training",
        ("Expected more than 1 value per channel when training",),
        cause="BatchNorm in train mode got one value for each channel, which has no variance. Usually the last "
        "batch, or one GPU's share of it, has a single sample.",
        fix="Pass `drop_last=True` to the DataLoader, with at least 2 samples for each GPU. To generate one "
        "sample, call `model.eval()` first. To train on single samples, use larger inputs, or no norm in "
        "that layer.",
        certain=True,
    ),
    Known(
        "sample-shapes",
        "Stack expects each tensor to be equal size",
        (
            "stack expects each tensor to be equal size",
            "Trying to resize storage that is not resizable",
            "each element in list of batch should be of equal size",
        ),
        cause="Tensors that are stacked, usually the samples of a batch, differ in size or in channels.",
        fix="Give every image one size, with `Resize((h, w))` or a crop; `Resize(n)` sets only the shorter "
        "side. Load each with `.convert('RGB')`. Crop or pad audio and other sequences to one length, in "
        "`__getitem__` or a `collate_fn`, and mix stereo down to mono.",
    ),
    Known(
        "too-many-elements",
        "Input tensor must fit into 32-bit index math",
        (
            "must fit into 32-bit index math",
            "with less than INT_MAX elements",
            "canUse32BitIndexMath",
            "sizes too large for THCDeviceTensor",
        ),
        cause="This kernel can't handle a tensor of more than 2**31 elements.",
        fix="Use a smaller batch, or process the input in tiles or chunks.",
        certain=True,
    ),
)

_LOAD_ON_CPU = (
    "Load with `torch.load(path, map_location='cpu')`, and let `load_state_dict` copy the weights over."
)

_NO_PICKLE = r"Unsupported operand (?:60|118)\b"  # "<" starts a web page, and "v" a Git LFS pointer.

_FILES = (
    Known(
        "state-dict",
        "Error(s) in loading state_dict",
        (
            "Error(s) in loading state_dict",
            "Missing key(s) in state_dict",
            "Unexpected key(s) in state_dict",
            "copying a param with shape",
            "copying a param of",
            "unexpected key ... in state_dict",
            "While copying the parameter named",
            "size mismatch for",
        ),
        when=unless(on_line(r"(?i)size mismatch for (?![\w.]+\.\w)(?![\w.]+: copying)")),
        cause="The checkpoint's layers aren't this model's. It was saved from another network, with other "
        "options, or by another version of the code.",
        fix="Build the model with the options and the code that the checkpoint was trained with, and check "
        "that it is the right file and entry. `strict=False` only hides the fault: missing layers stay "
        "random.",
        cases=(
            Case(
                "The keys start with `module.` or `_orig_mod.`",
                says(r"key(?:\(s\) in state_dict:)? \W*(?:module|_orig_mod)\."),
                cause="The checkpoint and the model differ by a wrapper. DataParallel and DDP put `module.` "
                "before each key, and `torch.compile` puts `_orig_mod.`.",
                fix="Load before wrapping, and strip the prefix: "
                "`{k.removeprefix('module.').removeprefix('_orig_mod.'): v for k, v in state.items()}`. "
                "`strict=False` would load nothing.",
            ),
            Case(
                "The unexpected keys are such as `state_dict`, `params` or `epoch`",
                says(
                    r"Unexpected key\(s\) in state_dict: \W*"
                    r"(?:state_dict|model|params|params_ema|generator|g|g_ema|epoch|iteration)[\"']"
                ),
                cause="The checkpoint is a dictionary that holds the weights under one of its keys.",
                fix="Print `checkpoint.keys()`, and load that entry, as in "
                "`model.load_state_dict(checkpoint['state_dict'])`.",
                certain=True,
            ),
            Case(
                "The shapes differ",
                says(r"^(?!.*key\(s\)).*(?:size mismatch for|copying (?:a|the) param)"),
                cause="The checkpoint's layers have other sizes than this model's. An option differs from "
                "the run that saved it: the width, the image size, the channels or the number of classes.",
                fix="Build the model with that run's options. To fine-tune with new sizes, delete those "
                "keys from the checkpoint, and pass `strict=False`.",
                certain=True,
            ),
        ),
    ),
    Known(
        "checkpoint-entry",
        "KeyError while resuming",
        (),
        patterns=(r"KeyError(?=: )",),
        when=clues.reads_checkpoint,
        cause="The checkpoint has no entry of this name. Released files often hold only the generator's "
        "weights, without the discriminator or the optimizers.",
        fix="Print `torch.load(path, map_location='cpu').keys()`. Resume from a file that the training "
        "script saved, or load the entries that are there and start the others anew.",
    ),
    Known(
        "checkpoint-kind",
        "'collections.OrderedDict' object has no attribute 'eval'",
        (
            *(
                f"OrderedDict' object has no attribute '{name}'"
                for name in ("eval", "to", "cuda", "state_dict")
            ),
            "OrderedDict' object is not callable",
            "Expected state_dict to be dict-like",
            "PytorchStreamReader failed locating file constants.pkl",
        ),
        cause="The file holds one kind of thing, and the code expects another: a dictionary of weights, a "
        "whole model, or a TorchScript archive.",
        fix="Print `type(torch.load(path))`. For a dictionary, build the model and call "
        "`model.load_state_dict(...)`. For a model, use it as it is. `torch.jit.load` reads only what "
        "`torch.jit.save` wrote.",
    ),
    Known(
        "optimizer-state",
        "Loaded state dict contains a parameter group that doesn't match the size of optimizer's group",
        (
            "parameter group that doesn't match the size of optimizer's group",
            "loaded state dict has a different number of parameter groups",
        ),
        cause="The saved optimizer held other parameters than this one. The model has changed, other layers "
        "are frozen, or the generator's and the discriminator's states were swapped.",
        fix="Build the optimizer exactly as the run that saved it did, and give each its own state. If the "
        "model has changed, load only the weights, and start a new optimizer.",
    ),
    Known(
        "state-on-gpu",
        "If capturable=False, state_steps should not be CUDA tensors",
        ("state_steps should not be CUDA tensors", "RNG state must be a torch.ByteTensor"),
        cause="Resuming put something on the GPU that must stay on the CPU: Adam's count of steps, or a "
        "random generator's state.",
        fix=f"{_LOAD_ON_CPU} torch 1.12.0 moves Adam's count by itself; 1.12.1 doesn't.",
        certain=True,
    ),
    Known(
        "scheduler-resume",
        "Param 'initial_lr' is not specified in param_groups when resuming an optimizer",
        ("param 'initial_lr' is not specified",),
        cause="A scheduler was built with `last_epoch`, for an optimizer whose state wasn't loaded.",
        fix="Build the scheduler without `last_epoch`, and then load the optimizer's and the scheduler's `state_dict`.",
        certain=True,
    ),
    Known(
        "weights-only",
        "Weights only load failed",
        ("Weights only load failed",),
        when=unless(clues.followed_by(_NO_PICKLE)),
        cause="Since torch 2.6, `torch.load` accepts only tensors and plain containers. This checkpoint "
        "holds other objects, such as its options or a whole model.",
        fix="Allow the class that the message names, with `torch.serialization.add_safe_globals([...])`. "
        "Pass `weights_only=False` only for a file that you trust, since it can then run any code.",
        certain=True,
    ),
    Known(
        "damaged-checkpoint",
        "PytorchStreamReader failed reading zip archive",
        (
            "PytorchStreamReader failed reading",
            "invalid load key",
            "pickle data was truncated",
            "unexpected EOF, expected 1 more bytes",
            "Invalid magic number; corrupt file",
            "storage has wrong size",
        ),
        patterns=(_NO_PICKLE,),
        cause="The file isn't a whole checkpoint. Its download or its save was cut short, or it is a web "
        "page, a Git LFS pointer or another program's format.",
        fix="Compare its size with the original's, and download it again or use the checkpoint before it. "
        "Save to a temporary name from one rank, and then rename.",
    ),
    Known(
        "missing-checkpoint",
        "FileNotFoundError or EOFError in torch.load",
        (),
        patterns=(r"FileNotFoundError(?=:)", r"EOFError(?=:|\s*$)"),
        when=either(clues.in_load, says(r"No such file[^,]{0,200}\.(?:pth|pt|ckpt)['\"]")),
        cause="The checkpoint isn't at this path, or the file is empty.",
        fix="Check the run's name, the epoch and the working folder against the files that are there. "
        "Download pretrained weights first. To start from scratch, leave out the option that resumes.",
    ),
    Known(
        "pickled-code",
        "ModuleNotFoundError, AttributeError or UnicodeDecodeError in torch.load",
        (),
        patterns=(r"No module named", r"Can't get attribute", r"UnicodeDecodeError(?=:)"),
        when=clues.in_unpickling,
        cause="The checkpoint holds Python objects, and the code that defines them can't be imported from here.",
        fix="Load it with the project that saved it on `PYTHONPATH`, and save its `state_dict()` for other programs.",
        cases=(
            Case(
                "It is a UnicodeDecodeError",
                says("UnicodeDecodeError"),
                cause="The checkpoint was saved by Python 2.",
                fix="Load it with `torch.load(path, encoding='latin1')`.",
            ),
        ),
    ),
    Known(
        "newer-checkpoint",
        "The checkpoint is a zip archive (did you mean to use torch.jit.load()?)",
        (
            "is a zip archive (did you mean to use torch.jit.load",
            "the maximum supported version for reading is",
        ),
        cause="The checkpoint was saved by a newer torch than the one that reads it.",
        fix="Upgrade torch, or save the file again from the newer one, with `_use_new_zipfile_serialization=False`.",
        certain=True,
    ),
    Known(
        "disk-full",
        "PytorchStreamWriter failed writing file",
        (
            "PytorchStreamWriter failed writing",
            "[Errno 28] No space left on device",
            "Disk quota exceeded",
            "inline_container ... unexpected pos",
        ),
        cause="A file couldn't be written, nearly always because the disk or your quota is full.",
        fix="Check with `df -h`, and keep fewer checkpoints and samples. Don't resume from the file that "
        "was being written.",
    ),
    Known(
        "empty-dataset",
        "num_samples should be a positive integer value, but got num_samples=0",
        (
            "num_samples should be a positive integ",
            "Found 0 files in subfolders",
            "Found 0 images in",
            "Couldn't find any class folder in",
            "Found no valid file for the classes",
            "a must be non-empty",
            "'a' cannot be empty unless no samples are taken",
            "a must be greater than 0 unless no samples are taken",
            "has no valid image file",
            "is not a valid directory",
            "No image files found in",
        ),
        when=unless(on_line(r"(?i)Found [1-9]")),
        cause="The dataset is empty: the path is wrong, the files have another extension, or they aren't in "
        "the folders that the loader expects.",
        fix="Print `len(dataset)` and the path. `ImageFolder` needs the images in a subfolder, as in `root/all/1.png`.",
    ),
    Known(
        "bad-image",
        "Cannot identify image file",
        ("cannot identify image file", "image file is truncated", "broken data stream when reading image"),
        cause="A file in the dataset is damaged, or isn't an image.",
        fix="Call `Image.open(path).load()` on each file once, and remove those that fail.",
    ),
    Known(
        "unread-image",
        "OpenCV: !_src.empty() in function 'cvtColor'",
        ("_src.empty() in function", "ssize.empty() in function"),
        patterns=(
            r"'NoneType' object has no attribute '(?:shape|astype)'",
            r"for [*/]: 'NoneType' and 'float'",
        ),
        cause="Something is empty, or `None`, where an array is expected. Often it is an image: `cv2.imread` "
        "returns `None`, with no error, for a wrong path or a damaged file.",
        fix="Print the path where `cv2.imread(path) is None`. If no image is read there, look for an unset option.",
    ),
    Known(
        "bad-audio",
        "Failed to load audio",
        ("Failed to load audio", "LibsndfileError", "NoBackendError", "File format ... not understood"),
        cause="A file in the dataset is missing, damaged or isn't audio, or its format needs `ffmpeg`.",
        fix="Load each file once, and remove those that fail. If all fail, check the path and install `ffmpeg`.",
    ),
    Known(
        "crop-too-large",
        "Required crop size is larger than input image size",
        ("Required crop size ... larger th", "empty range for randrange", "empty range in randrange"),
        cause="A random choice had nothing to choose from. Usually an image or a clip is smaller than the crop; an "
        "empty dataset does it too.",
        fix="Resize, pad or remove the samples that are smaller than the crop, and print `len(dataset)`.",
    ),
    Known(
        "transform-order",
        "img should be PIL Image. Got <class 'torch.Tensor'>",
        (
            "img should be PIL Image",
            "pic should be PIL Image or ndarray",
            "should be a torch tensor. Got",
            "tensor is not a torch image",
            "img should be Tensor Image",
        ),
        cause="A transform got the wrong kind of image.",
        fix="Order the transforms so: resize and crop the PIL image, then `ToTensor()`, then `Normalize`. "
        "Turn an array into a PIL image with `Image.fromarray`.",
    ),
    Known(
        "fid-root",
        "ValueError: Imaginary component",
        ("ValueError: Imaginary component",),
        cause="FID's matrix square root failed. The features' covariance is singular when there are fewer "
        "images than its 2,048 dimensions, or when they are all alike.",
        fix="Compute FID on at least 2,048 different images on each side. If you do, try another version of SciPy.",
    ),
)

_RANGE_GUARD = "`with safetrain.range_guard():` stops at the call, and names the values."

_NAN_SOURCES = (
    "Common sources are `log`, `sqrt` or a division at zero (a penalty's norm, a blank image that is normalised), "
    "float16 overflow, a bad sample, and too high a learning rate."
)
_FIND_NAN = (
    "Resume from a checkpoint from before the first NaN. Take losses from logits, add a small constant under "
    "`sqrt` and `log`, try float32 or bfloat16, and lower the learning rate. If it is there from the first step, "
    "check the data with `x.isfinite().all()`. `torch.autograd.set_detect_anomaly(True)` shows the operation."
)
_SKIP_NAN = "`safetrain.gan_step` skips such a step, so the weights survive it, and names the loss."
_AFTER_NAN = Case(
    "The losses were NaN before it",
    clues.after_nan,
    cause="Training had already diverged: the losses before this error are NaN, and a NaN is no "
    "probability or index.",
    fix=_FIND_NAN,
    prevent=_SKIP_NAN,
)

_VALUES = (
    Known(
        "index-range",
        "Assertion `indexValue >= 0 && indexValue < tensor.sizes[dim]` failed",
        (
            "indexValue >= 0 && indexValue <",
            "idx_dim >= 0 && idx_dim < index_size",
            "ind >= 0 && ind < ind_dim_size",
            "srcIndex < srcSelectDimSize",
            "dstIndex < dstAddDimSize",
            "index >= -sizes[i] && index < sizes[i]",
            "-sizes[i] <= index && index < sizes[i]",
            "index 0 is out of bounds for dimension",
            "index out of range in self",
            "Invalid index in scatter",
            "Invalid index in gather",
            "Class values must be smaller than num_classes",
            "Class values must be non-negative",
        ),
        cause="A label or index is outside the table that it selects from, in a scatter, gather, one-hot or "
        "embedding. With label maps, the usual causes are RGB or grey values (0 to 255) read as class "
        "numbers, a resize that interpolates, and too low a number of classes. On a GPU this kills the "
        "context, so any CUDA, cuBLAS or cuDNN error after it is only a consequence.",
        fix="Print `labels.min(), labels.max()`: they must lie from 0 to the number of classes less one. "
        "Store one class number a pixel, and resize by nearest neighbour. If vid2vid's or pix2pixHD's inputs "
        "are pictures, pass `--label_nc 0`.",
        prevent=f"{_RANGE_GUARD} `safetrain.check_labels(labels, num_classes)` checks one tensor.",
        certain=True,
        cases=(
            Case(
                "It is an IndexError, from plain indexing",
                on_line("IndexError.*out of bounds for dimension"),
                cause="An index is past the end of a tensor. It may be a label that is too high, or a loop that "
                "counts to the batch size while the last batch is short.",
                fix="Print the index and the tensor's shape. Count to `len(x)`, and number the classes from 0.",
                prevent=_RANGE_GUARD,
            ),
        ),
    ),
    Known(
        "class-range",
        "Assertion `t >= 0 && t < n_classes` failed",
        ("t >= 0 && t < n_classes", "cur_target >= 0 && cur_target < n_classes", "Target 0 is out of bounds"),
        cause="A class loss got a target that is negative, or not below the number of scores. Often the "
        "classes count from 1, or 255 marks unlabelled pixels.",
        fix="Number the classes from 0, give the last layer one output for each, and pass "
        "`ignore_index=255` for unlabelled pixels.",
        prevent=_RANGE_GUARD,
        certain=True,
    ),
    Known(
        "probability-range",
        "Assertion `input_val >= zero && input_val <= one` failed",
        (
            "input_val >= zero && input_val <= one",
            "target_val >= zero && target_val <= one",
            "input >= 0. && input <= 1.",
            "all elements of input should be between 0 and 1",
            "all elements of target should be between 0 and 1",
            "input value should be between 0~1",
        ),
        cause="`BCELoss` got a value that isn't a probability: raw scores without a sigmoid, a target "
        "outside 0 to 1, or NaN from a network that has diverged.",
        fix="Use `BCEWithLogitsLoss` on raw scores. If it fails only after many steps, look for NaN.",
        prevent=_RANGE_GUARD,
        cases=(_AFTER_NAN,),
    ),
    Known(
        "non-finite",
        "Function 'SomeBackward0' returned nan values in its 0th output",
        (
            "returned nan values in its",
            "is non-finite, so it cannot be clipped",
            "probability tensor contains either `inf`, `nan`",
            "cannot convert float NaN to integer",
            "autodetected range of [nan, nan] is not finite",
            "must not contain infs or NaNs",
            "Input contains NaN",
            "NaN or Inf found in input tensor",
            "Nan in summary histogram",
            "Audio buffer is not finite everywhere",
            "to satisfy the constraint ... but found invalid values: tensor([nan",
            "cannot be converted to type float without overflow",
        ),
        cause=f"A value or gradient became NaN or infinite. The log doesn't say why. {_NAN_SOURCES}",
        fix=_FIND_NAN,
        prevent=_SKIP_NAN,
    ),
    Known(
        "nan-loss",
        "No error, but the log shows loss: nan",
        (),
        patterns=tuple(rf"{word}(?<![A-Za-z_]{word})s?(?![a-z_])" for word in ("nan", "NaN", "inf")),
        when=either(
            on_line(r"(?i)\bnans? (?:detected|loss|encountered)|loss is nan\b"),
            clues.is_lasting_nan,
        ),
        cause="A loss became NaN or infinite, and stayed so. One such step ruins the weights, and torch "
        f"raises no error. {_NAN_SOURCES}",
        fix=_FIND_NAN,
        prevent=_SKIP_NAN,
        depth=Depth.AFTERMATH,
    ),
    Known(
        "nan-image",
        "RuntimeWarning: invalid value encountered in cast",
        ("invalid value encountered in cast",),
        cause="An array that is converted to integers, usually an image that is being saved, holds NaN or "
        "infinity. The weights have diverged, or the forward pass overflows float16.",
        fix="Run the network in float32. If the output is still NaN, use an earlier checkpoint.",
        depth=Depth.AFTERMATH,
    ),
    Known(
        "device-assert",
        "CUDA error: device-side assert triggered",
        (DEVICE_ASSERT,),
        cause="A kernel met a value out of range: a label, an index, or a probability for BCE. A line "
        "with `Assertion`, which is printed separately, says which. CUDA reports errors late, so the "
        "traceback may point at an innocent line.",
        fix="Look further up for a line with `Assertion`, or run `safetrain check --sync train.py`. Restart "
        "the process: the context is dead. If vid2vid's or pix2pixHD's inputs are pictures, pass `--label_nc 0`.",
        prevent=_RANGE_GUARD,
        depth=Depth.SYMPTOM,
        lasting=True,
        cases=(_AFTER_NAN,),
    ),
)


_DEVICES = (
    Known(
        "device-mismatch",
        "Expected all tensors to be on the same device",
        (
            "Expected all tensors to be on the same device",
            "All input tensors must be on the same device",
            "Tensors of the same index must be on the same device",
            "is not on the expected device",
            "arguments are located on different GPUs",
            "to have the same device as tensor for argument",
            "module must have its parameters and buffers on device",
            "indices should be either on cpu or on the same device",
            "Expected object of backend CUDA but got backend CPU",
            "Expected object of backend CPU but got backend CUDA",
            "Expected object of device type cuda but got device type cpu",
            "Expected object of device type cpu but got device type cuda",
            "Expected a Tensor of type ... but found a type",
            "Expected object of type torch ... but found type",
            "Input type ... type ... should be the same",
            "device type for generator but found",
            "expected device cpu but got device cuda",
            "expected device cuda:0 but got device",
            "is on CPU, but expected ... to be on GPU",
            "expected backend CPU and dtype ... but got backend CUDA",
            "expected backend CUDA and dtype ... but got backend CPU",
            "expected type torch.FloatTensor but got torch.cuda",
            "expected type torch.cuda.FloatTensor but got torch.FloatTensor",
            "and weight type ... should be the same",
            "but found at least two devices",
            "Broadcast function not implemented for CPU tensors",
        ),
        when=either(unless(says(r"(?:Input|weight|of) type (?!cuda|cpu)")), clues.names_two_devices),
        cause="One operand is on another device. At a concat, it is usually labels or noise made on the CPU. "
        "In a layer, the model wasn't moved, or that layer sits in a plain list or dict, which `.to()` doesn't "
        "see. Under DataParallel, it is a tensor that is neither a parameter nor a buffer. In "
        "`optimizer.step()`, the optimizer's state was loaded before the model moved.",
        fix="Create tensors with `device=x.device`. Keep layers in `nn.ModuleList` or `nn.ModuleDict`, and "
        "constants in `register_buffer`. Move the model first, then wrap it, build the optimizer and load its state.",
        prevent="`safetrain.check_devices(model, optimizer, batch)` and `safetrain.cat` name the stray "
        "tensor; `with safetrain.device_guard():` checks every call.",
    ),
    Known(
        "illegal-access",
        "CUDA error: an illegal memory access was encountered",
        BAD_ACCESS,
        cause="A kernel touched memory that it doesn't own, and the cause can't be told from the log. CUDA "
        "reports errors late, so the line in the traceback, often a concat or a copy, is probably innocent. "
        "Candidates: a compiled extension given a tensor on another GPU or of an unexpected shape, an index "
        "out of range, a tensor of over 2**31 elements, broken copies between GPUs, and failing hardware.",
        fix="Run `safetrain check --sync train.py` to find the true line, and `safetrain doctor` to test "
        "copies between GPUs. Try one GPU, with `CUDA_VISIBLE_DEVICES=0`. Restart the process: the context "
        "is dead.",
        prevent="`safetrain.cat`, `safetrain.device_guard()` and `safetrain.range_guard()` each rule out "
        "one cause, and no more.",
        lasting=True,
    ),
    Known(
        "no-kernel-image",
        "No kernel image is available for execution on the device",
        (
            "no kernel image is available",
            "invalid device function",
            "hipErrorNoBinaryForGpu",
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
        ),
        cause="Some compiled code wasn't built for this GPU. If torch's own operations work, it is an "
        "extension, such as FlowNet2's correlation layer, whose `setup.py` lists older architectures.",
        fix="Rebuild the extension with this GPU in `TORCH_CUDA_ARCH_LIST`, after deleting its `build` "
        "folder and any `-gencode` flags in its `setup.py`. If torch itself lacks the GPU, install a build "
        "that has it.",
        prevent="`safetrain doctor` names the file, and prints the list to rebuild with.",
        lasting=True,
    ),
    Known(
        "torch-architecture",
        "GPU with CUDA capability sm_120 is not compatible with the current PyTorch installation",
        ("is not compatible with the current PyTorch installation", "PyTorch no longer supports this GPU"),
        cause="This build of torch has no code for this GPU.",
        fix="Install a build of torch whose `torch.cuda.get_arch_list()` covers the GPU.",
        prevent="`safetrain doctor` compares the two.",
        certain=True,
        lasting=True,
    ),
    Known(
        "old-driver",
        "The NVIDIA driver on your system is too old",
        (
            "NVIDIA driver on your system is too old",
            "driver version is insufficient for CUDA runtime version",
            "PTX was compiled with an unsupported toolchain",
        ),
        cause="The driver is older than the CUDA toolkit that torch, Triton or an extension uses.",
        fix="Update the driver, or use builds for a CUDA version no newer than `nvidia-smi` shows.",
        certain=True,
        lasting=True,
    ),
    Known(
        "invalid-kernel",
        "Device kernel image is invalid",
        ("device kernel image is invalid",),
        cause="The driver can't load a kernel. Usually the driver is older than the CUDA toolkit that "
        "Triton or an extension compiled it with.",
        fix="Update the driver, or install a torch for a CUDA version no newer than `nvidia-smi` shows. "
        "Then delete `~/.triton` and rebuild extensions.",
    ),
    Known(
        "no-cuda",
        "Torch not compiled with CUDA enabled",
        (
            "Torch not compiled with CUDA enabled",
            "Found no NVIDIA driver on your system",
            "No CUDA GPUs are available",
            "Attempting to deserialize object on a CUDA device",
            "invalid device ordinal",
            "no CUDA-capable device is detected",
            "module 'torch._C' has no attribute '_cuda_setDevice'",
            "Invalid device id",
            "Cannot access accelerator device when none is available",
        ),
        cause="The program asks for a GPU that this process can't see: torch is a CPU build, there is no "
        "driver, or the GPU's number is too high. `CUDA_VISIBLE_DEVICES` renumbers GPUs from 0.",
        fix="Install a CUDA build of torch, or choose a device that exists. Load checkpoints with "
        "`map_location='cpu'`.",
        prevent="`safetrain doctor` shows the build and the GPUs that it sees.",
    ),
    Known(
        "cuda-start",
        "CUDA driver initialization failed",
        (
            "CUDA driver initialization failed",
            "CUDA unknown error",
            "Unexpected error from cudaGetDeviceCount",
            "Driver/library version mismatch",
            "cuda runtime error (999) : unknown error",
            "forward compatibility was attempted on non supported HW",
        ),
        cause="CUDA couldn't start. Often the driver was updated while the machine was running, the machine "
        "woke from sleep, or a container's libraries don't suit the host's driver.",
        fix="Reboot. If `nvidia-smi` still fails, install the driver again. Set `CUDA_VISIBLE_DEVICES` "
        "before torch is imported.",
        prevent="`safetrain doctor` tests the driver.",
    ),
    Known(
        "gpu-busy",
        "CUDA-capable device(s) is/are busy or unavailable",
        ("is/are busy or unavailable", "devices are busy or unavailable"),
        cause="Another process has the GPU to itself, or the driver has lost it.",
        fix="Look for the other job with `nvidia-smi`, and choose a free GPU with `CUDA_VISIBLE_DEVICES`. "
        "If there is none, reboot.",
        prevent="`safetrain doctor` runs a kernel on each GPU.",
    ),
    Known(
        "kernel-timeout",
        "The launch timed out and was terminated",
        ("launch timed out and was terminated",),
        cause="This GPU also drives a screen, so the system ends any kernel that runs for more than a few seconds.",
        fix="Use a smaller batch or another GPU. On Windows, raise `TdrDelay` in the registry.",
        lasting=True,
    ),
    Known(
        "toolkit-version",
        "nvcc fatal: Unsupported gpu architecture 'compute_86'",
        (
            "Unsupported gpu architecture",
            "is not defined for option 'gpu-architecture'",
            "invalid value for --gpu-architecture",
            "Unknown CUDA arch",
            "mismatches the version that was used to compile PyTorch",
        ),
        cause="The CUDA toolkit that compiles the code doesn't know this GPU, or isn't the version that "
        "torch was built with.",
        fix="Install a toolkit and a torch for the same CUDA version, new enough for the GPU; `nvcc "
        "--version` and `torch.version.cuda` show them. Remove fixed `-gencode` flags from `setup.py`.",
        prevent="`safetrain doctor --json` gives the `TORCH_CUDA_ARCH_LIST` to build with.",
    ),
    Known(
        "no-compiler",
        "Could not find MSVC/GCC/CLANG installation on this computer",
        (
            "Could not find MSVC/GCC/CLANG installation",
            "Command '['where', 'cl']' returned non-zero",
            "Microsoft Visual C++ 14.0 ... is required",
            "Cannot find compiler 'cl.exe'",
            "CUDA_HOME environment variable is not set",
            "nvcc: not found",
            "nvcc: No such file",
            "Ninja is required to load C++ extensions",
            "unsupported GNU version",
            "unsupported Microsoft Visual Studio version",
        ),
        cause="A CUDA extension is compiled at first use, and a tool for that is missing or has the wrong "
        "version. torch's own package has no compiler.",
        fix="Install `ninja`, the CUDA toolkit of `torch.version.cuda` with `CUDA_HOME` pointing to it, and "
        "a C++ compiler that this toolkit supports. On Windows that is Visual Studio's C++ tools; start "
        "from their x64 Native Tools prompt.",
    ),
    Known(
        "extension-build",
        "Error building extension",
        (
            "Error building extension",
            "Error compiling objects for extension",
            "Failed to build CUDA kernels for",
            "Command '['ninja', '-v']' returned non-zero",
            "ninja: build stopped",
            "No module named ... _plugin'",
            "No module named 'fused'",
            "No module named 'upfirdn2d'",
            "torch_extensions ... cannot open shared object file",
        ),
        patterns=(r'_plugin"\.\.\. Failed',),
        cause="A CUDA extension, such as StyleGAN's, didn't compile or load. Usually `nvcc` or the C++ "
        "compiler is missing, or doesn't suit this torch, or a failed build is still in the cache.",
        fix="Read the compiler's first `error` line. Check that `nvcc --version` agrees with "
        "`torch.version.cuda`, and that `g++` (on Windows, `cl`) and `ninja` run. Then delete the "
        "`torch_extensions` folder, in `~/.cache` or `AppData`.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "basicsr-extension",
        "NameError: name 'fused_act_ext' is not defined",
        (
            "name 'fused_act_ext' is not defined",
            "name 'upfirdn2d_ext' is not defined",
            "name 'deform_conv_ext' is not defined",
        ),
        cause="BasicSR was installed without its CUDA extensions.",
        fix="Set `BASICSR_JIT=True`, which compiles them at first use. That needs `nvcc` and a C++ compiler.",
        certain=True,
    ),
    Known(
        "library-mismatch",
        "ImportError: undefined symbol, or DLL load failed",
        (
            "undefined symbol",
            "DLL load failed",
            "[WinError 126] ... Error loading",
            "[WinError 127] ... Error loading",
            "libcu ... cannot open shared object file",
            "Could not load library libcudnn",
            "Could not locate cudnn",
            "operator torchvision::nms does not exist",
            "GLIBCXX_3.4 not found",
            "cuDNN version incompatibility",
            "cuDNN version mismatch",
            "compiled with different CUDA",
        ),
        # TensorFlow and torchvision warn in these words of parts that they can do without.
        when=unless(on_line(r"dlerror|Warning|warn\(")),
        cause="A compiled library doesn't suit those that it loads. An extension or torchvision was built "
        "for another torch or CUDA, or a library is missing from the path.",
        fix="Install torch and torchvision together, in a fresh environment, and rebuild each extension "
        "after deleting its `build` folder and `torch_extensions`. On Windows, install the Visual C++ "
        "Redistributable.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "two-openmp",
        "OMP: Error #15: Initializing libiomp5md.dll, but found it already initialized",
        ("OMP: Error #15: Initializing",),
        cause="Two packages each bring their own OpenMP, usually conda's NumPy and pip's torch.",
        fix="Install NumPy and torch with the same tool, in a fresh environment.",
        certain=True,
    ),
    Known(
        "numpy-version",
        "RuntimeError: Numpy is not available",
        (
            "RuntimeError: Numpy is not available",
            "numpy.dtype size changed",
            "numpy.core.multiarray failed to import",
        ),
        cause="NumPy is missing, or torch or another package was built for NumPy 1 and finds NumPy 2.",
        fix='Upgrade that package, or run `pip install "numpy<2"`.',
    ),
    Known(
        "native-crash",
        "Segmentation fault (core dumped)",
        (
            "Segmentation fault (core dumped)",
            "Fatal Python error: Segmentation fault",
            "terminated with signal SIGSEGV",
            "Signal 11 (SIGSEGV) received",
        ),
        patterns=(r"0xC0000005",),
        cause="Compiled code crashed, and the log doesn't say which. Often it is an extension that was "
        "built with another compiler or torch.",
        fix="Run `python -X faulthandler train.py`, which prints the Python line. Rebuild the extension that it shows.",
        depth=Depth.SYMPTOM,
        lasting=True,
    ),
    Known(
        "library-failure",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        (
            *(
                f"{library}_STATUS_{status}"
                for library in ("CUDNN", "CUBLAS")
                for status in ("EXECUTION_FAILED", "INTERNAL_ERROR", "MAPPING_ERROR", "NOT_INITIALIZED")
            ),
            "CUDNN_STATUS_NOT_SUPPORTED",
            "CUDNN_STATUS_BAD_PARAM",
            "CUBLAS_STATUS_INVALID_VALUE",
            "CUFFT_INTERNAL_ERROR",
            "cublas runtime error",
            "CUDA error: unknown error",
            "Unable to find a valid cuDNN algorithm",
            "unable to find an engine to execute this computation",
            "cuDNN error: CUDNN_STATUS",
            "CUDA error: CUBLAS_STATUS",
            "cuda runtime error",
            "THCudaCheck FAIL",
            "RuntimeError: CUDA error",
            "AcceleratorError: CUDA error",
        ),
        cause="CUDA, cuDNN or cuBLAS failed, and the cause can't be told from this message. It is "
        "often only the first call after an earlier kernel died on a bad label. Other candidates are a "
        "nearly full GPU, and a build that doesn't suit the GPU or the driver.",
        fix="Run `safetrain check --sync train.py`, then `safetrain doctor`, then try half the batch.",
        depth=Depth.AFTERMATH,
    ),
)


_LESS_MEMORY = (
    "If it fails only after many steps, something keeps graphs: store `loss.item()` rather than `loss`, drop "
    "`retain_graph=True`, and validate under `torch.no_grad()`."
)
_MOVE_ACTIVATIONS = (
    "Start the script as `safetrain run train.py`, or put `with safetrain.oom_guard():` around the loop. Both make "
    "room and retry the operation that failed, so your code runs once, with the same result. If that isn't enough, "
    "put `@safetrain.oom_guard(G, D, min_batch=1)` on a function of one batch, which allows it to split the batch. "
    "For images, `min_resolution=256` allows crops. These two can change what is learned."
)
_KEPT_GRAPHS = "`safetrain check train.py` finds graphs that are kept from step to step."
_HUGE = Case(
    "One tensor is larger than the whole memory",
    clues.exceeds_capacity,
    cause="One tensor is larger than the whole memory, so no freeing or moving can make room for it. Often "
    "a shape is wrong: (N, 1) was broadcast against (N,), or attention or a Linear layer got a whole image "
    "or recording.",
    fix="Print the shapes at the last line of your code in the traceback. If they are as meant, lower the "
    "resolution or the batch, or process the input in tiles or chunks.",
    certain=True,
)
_RECOVERED = Case(
    "It is a line from oom_guard that says how it goes on",
    says(r"ran out of memory.*\); now "),
    cause="A step ran out of memory, and `oom_guard` went on. This didn't end the run.",
    fix="Nothing is needed. A batch that fits as it is may be faster.",
    certain=True,
)

_PROCESSES = (
    Known(
        "device-memory",
        "CUDA out of memory",
        (
            *DEVICE_OUT_OF_MEMORY,
            "torch.OutOfMemoryError",
            "torch.cuda.OutOfMemoryError",
            "Allocation on device 0 would exceed allowed memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
        ),
        cause="The device has no room for the next tensor. The line that failed is only the last straw.",
        fix=f"{_MOVE_ACTIVATIONS} By hand, lower the batch or the resolution. {_LESS_MEMORY} `nvidia-smi` "
        "shows whether another process holds the memory.",
        prevent=_KEPT_GRAPHS,
        certain=True,
        cases=(
            _RECOVERED,
            Case(
                "It came from `torch.load`",
                clues.in_load,
                cause="`torch.load` puts each tensor on the GPU that it was saved from. That GPU may be "
                "busy, every rank may be loading onto it, and the copy comes on top of the model.",
                fix=f"{_LOAD_ON_CPU} Then `del` the checkpoint.",
                certain=True,
            ),
            _HUGE,
            Case(
                "Most of the GPU is neither free nor torch's",
                clues.others_hold_memory,
                cause="Another process holds most of this GPU: what torch has and what is free add up to "
                "less than half of it. It may be an earlier run, a notebook, another rank, or TensorFlow in "
                "this process.",
                fix="Find it with `nvidia-smi` and end it, or choose a free GPU with "
                "`CUDA_VISIBLE_DEVICES`. If it stays, lower the batch.",
            ),
            Case(
                "It came from `model.to(device)`",
                inside(r"module\.py[^\n]* in _apply\b"),
                cause="There is no room for the weights themselves, so the batch doesn't matter. Unless the "
                "model is very large, another process holds the GPU.",
                fix="Look with `nvidia-smi`, and end that process or choose a free GPU with "
                "`CUDA_VISIBLE_DEVICES`. If there is none, use a smaller model.",
            ),
            Case(
                "It came from `optimizer.step()`",
                clues.in_optimizer,
                cause="There is no room for the optimizer. Adam keeps twice the weights' size from its "
                "first step on, and by default needs their size again during each step.",
                fix="Build the optimizer with `fused=True` or `foreach=False`, and drop `retain_graph=True`, "
                "which keeps activations through the step. `safetrain run train.py` also moves an idle "
                "optimizer's state away. If that isn't enough, use a smaller model or shard it with FSDP.",
            ),
            Case(
                "It came from validation or inference",
                inside(
                    r"\bin (?:\w*_)?(?:test|validate|validation|validation_step|evaluate|inference|enhance)\b"
                ),
                cause="Validation or inference ran out of memory. It often uses whole images or recordings "
                "where training uses crops, or builds a graph that it doesn't need.",
                fix="Run it under `torch.no_grad()`, with a smaller batch, and process large inputs in "
                'tiles or chunks. `@safetrain.oom_guard(G, rungs=["tile"])` does that for a function from '
                "images to images.",
            ),
            Case(
                "Much more is reserved than allocated",
                clues.is_fragmented,
                cause="torch has reserved enough memory, but in pieces that are too small for this tensor. "
                "Batches of changing size cause that.",
                fix="Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before starting. If it still "
                "fails, lower the batch, or start the script as `safetrain run train.py`.",
            ),
        ),
    ),
    Known(
        "host-memory",
        "DefaultCPUAllocator: can't allocate memory",
        (*HOST_OUT_OF_MEMORY, "[Errno 12] Cannot allocate memory", "The paging file is too small"),
        patterns=(r"MemoryError(?<!OutOfMemoryError)(?=:|\s*$)", r"WinError 1455\b", r"error code: <1455>"),
        cause="The host has no room for the next allocation.",
        fix="Lower `num_workers`, and read samples from disk in `__getitem__` rather than all at once. If "
        f"the size asked for is absurd, check the shapes. {_LESS_MEMORY}",
        prevent="`safetrain doctor` shows the memory that the process may use.",
        certain=True,
        cases=(
            _RECOVERED,
            Case(
                "It is Windows' error 1455, about the paging file",
                says(r"WinError 1455|<1455>|paging file"),
                cause="Windows has no virtual memory left. Each DataLoader worker loads torch's CUDA "
                "libraries again, and reserves gigabytes for them.",
                fix="Lower `num_workers`, to 0 if need be, or enlarge the paging file in Windows' advanced "
                "system settings.",
                certain=True,
            ),
            _HUGE,
            Case(
                "It came from `torch.load`",
                clues.in_load,
                cause="The checkpoint doesn't fit in the host's free memory, or the file is damaged and "
                "gives a wrong size.",
                fix="Load it with `torch.load(path, map_location='cpu', mmap=True)`, and compare the file's "
                "size with the original's.",
            ),
            Case(
                "It came from torch, outside the DataLoader",
                both(says("DefaultCPUAllocator"), unless(inside(r"utils[/\\]data[/\\]"))),
                cause="The host has no room for the next tensor. The line that failed is only the last straw.",
                fix=f"If the model trains on the CPU: {_MOVE_ACTIVATIONS} By hand, lower the batch or the "
                f"resolution. {_LESS_MEMORY}",
                prevent=_KEPT_GRAPHS,
                certain=True,
            ),
        ),
    ),
    Known(
        "worker-killed",
        "DataLoader worker is killed by signal: Killed",
        ("is killed by signal: Killed",),
        cause="Something outside Python ended a DataLoader worker. Nearly always it is the kernel or the "
        "job scheduler, because the host's memory ran out.",
        fix="Lower `num_workers` and `prefetch_factor`. Keep a dataset's index in NumPy arrays: each worker "
        "slowly copies Python lists and dicts. `dmesg` confirms the cause.",
        prevent="`safetrain doctor` shows the memory that the process may use.",
        lasting=True,
    ),
    Known(
        "shared-memory",
        "DataLoader worker is killed by signal: Bus error",
        (
            "is killed by signal: Bus error",
            "Unexpected bus error encountered in worker",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
        ),
        cause="Workers hand over batches through `/dev/shm`, and it is full. Docker's default is 64 MB.",
        fix="Start the container with `--shm-size=8g` or `--ipc=host`, or set `num_workers=0`.",
        prevent="`safetrain doctor` shows the size of `/dev/shm`.",
        lasting=True,
    ),
    Known(
        "worker-files",
        "Received 0 items of ancdata",
        ("received 0 items of ancdata", "Too many open files"),
        cause="The process ran out of file descriptors. Each tensor from a DataLoader worker holds one for "
        "as long as it is kept.",
        fix="Keep `tensor.clone()` rather than a batch's own tensors, close files that the dataset opens, "
        "or raise `ulimit -n`.",
    ),
    Known(
        "worker-start",
        "An attempt has been made to start a new process before the current process has finished",
        ("start a new process before the current process has finished",),
        cause="Each worker imports the script again, and the script starts training when it is imported.",
        fix='Put the training under `if __name__ == "__main__":`.',
        certain=True,
    ),
    Known(
        "worker-pickle",
        "Can't pickle local object",
        (
            "Can't pickle",
            "cannot pickle ... object",
            "Can't get local object",
            "Can't get attribute ... on <module '__main__'",
        ),
        when=unless(either(clues.in_unpickling, inside(r"torch\.save|serialization\.py|deepcopy"))),
        cause="On Windows and macOS, and from Python 3.14, each DataLoader worker gets a pickled copy of "
        "the dataset. A lambda, an open file or database, or a class from a notebook can't be sent that "
        "way.",
        fix="Define transforms and the dataset at the top level of a `.py` file, and open files or LMDB in "
        "`__getitem__`. `num_workers=0` avoids the copy.",
    ),
    Known(
        "worker-pipe",
        "BrokenPipeError: [Errno 32] Broken pipe",
        ("[Errno 32] Broken pipe", "EOFError: Ran out of input"),
        when=either(clues.in_worker_start, unless(inside(r"\S"))),
        cause="The process at the other end of a pipe has died. On Windows it is nearly always a DataLoader "
        "worker that failed as it started: it imports the script again, and needs a pickled copy of the "
        "dataset.",
        fix='Put the training under `if __name__ == "__main__":`. In a notebook, or to see the real error, '
        "set `num_workers=0`.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "worker-cuda",
        "Cannot re-initialize CUDA in forked subprocess",
        ("Cannot re-initialize CUDA in forked subprocess",),
        cause="A forked worker used the GPU, usually in the dataset's `__getitem__`.",
        fix="Return CPU tensors from the dataset, and move them in the training loop.",
        certain=True,
    ),
    Known(
        "worker-exit",
        "DataLoader worker (pid(s) 1234) exited unexpectedly",
        (
            "DataLoader worker (pid(s) 0) exited unexpectedly",
            "DataLoader worker (pid 0) exited unexpectedly",
            "is killed by signal: Segmentation fault",
            "is killed by signal: Aborted",
            "is killed by signal: Terminated",
            "Pin memory thread exited unexpectedly",
        ),
        cause="A DataLoader worker died, and this text doesn't say why. Candidates are the host's memory, a "
        "full `/dev/shm`, and a crash in an image or video decoder.",
        fix="Run once with `num_workers=0`, which shows the real error.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "process-killed",
        "Killed",
        (
            "Signal 9 (SIGKILL) received",
            "terminated with signal SIGKILL",
            "oom-kill event",
            "OOMKilled",
            "Out of memory: Killed process",
        ),
        cause="The process was ended from outside, with no exception. Most often the host's or the "
        "container's memory ran out; a scheduler's time limit looks the same.",
        fix=f"`dmesg` or the scheduler's log confirms the cause. Lower `num_workers` and the batch. {_LESS_MEMORY}",
        prevent="If the model trains on the CPU, `safetrain run train.py` makes room before the kernel acts.",
        depth=Depth.SYMPTOM,
        patterns=(r"Killed(?<![A-Za-z]Killed)(?<![A-Za-z:] Killed)(?=\s*$|\s+(?:python|torchrun))",),
        lasting=True,
    ),
    Known(
        "ddp-unused",
        "Expected to have finished reduction in the prior iteration before starting a new one",
        (
            "Expected to have finished reduction in the prior iteration",
            "has parameters that were not used in producing the loss",
        ),
        cause="DDP waits for a gradient for every parameter that it wraps, and some got none. In a GAN, one "
        "wrapper usually holds both networks, while each backward pass trains only one.",
        fix="Wrap each network in its own `DistributedDataParallel`, or pass `find_unused_parameters=True` "
        "(in Lightning, `strategy='ddp_find_unused_parameters_true'`).",
        prevent="`safetrain.gan_step` and the callback `safetrain.lightning.GANStep` average the gradients "
        "themselves.",
    ),
    Known(
        "ddp-twice",
        "Expected to mark a variable ready only once",
        ("Expected to mark a variable ready only once", "has been marked as ready twice"),
        cause="A parameter got two gradients in one of DDP's iterations: from two `backward()` calls for one "
        "forward pass, from reentrant checkpointing, or from a use outside the wrapper's `forward`. Under "
        "`find_unused_parameters=True`, two forward passes that use different layers do it too.",
        fix="Add the losses and call `backward()` once, and checkpoint with `use_reentrant=False`. Under "
        "`find_unused_parameters=True`, call `backward()` after each forward pass, or join the inputs into one batch.",
        prevent="`safetrain.gan_step` averages the gradients once a phase.",
    ),
    Known(
        "ddp-models-differ",
        "DDP expects same model across all ranks",
        ("DDP expects same model across all ranks", "appears not to match sizes of the same param"),
        cause="The ranks built different models, or one rank died before it had built its own.",
        fix="Build the model from the same settings on every rank, and read each rank's log.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "ddp-port",
        "The server socket has failed to listen: address already in use",
        ("server socket has failed to listen", "RuntimeError: Address already in use", "EADDRINUSE"),
        cause="Another job, or what is left of the last one, holds the port where the ranks meet.",
        fix="End that job, or choose another port: `torchrun --master-port 29501`.",
        certain=True,
    ),
    Known(
        "ddp-no-group",
        "Default process group has not been initialized",
        (
            "Default process group has not been initialized",
            "environment variable RANK expected, but not set",
            "Default process group is not initialized",
        ),
        cause="Distributed code, such as DDP or `SyncBatchNorm`, ran in a process that belongs to no group.",
        fix="Start the script with `torchrun`, and call `torch.distributed.init_process_group()` first. On "
        "one GPU, use `BatchNorm2d` in place of `SyncBatchNorm`.",
        certain=True,
    ),
    Known(
        "ddp-same-gpu",
        "Duplicate GPU detected",
        ("Duplicate GPU detected",),
        cause="Two ranks use one GPU.",
        fix="Call `torch.cuda.set_device(int(os.environ['LOCAL_RANK']))` first, and start no more ranks "
        "than there are GPUs.",
        certain=True,
    ),
    Known(
        "nccl-usage",
        "NCCL error: invalid usage",
        ("ncclInvalidUsage", "invalid usage, NCCL version", "NCCL error: invalid usage"),
        cause="NCCL refused the set-up. Most often two ranks use one GPU, because there are more ranks than GPUs.",
        fix="Set `--nproc-per-node` to the number of GPUs, and call `torch.cuda.set_device(local_rank)` "
        "first. `NCCL_DEBUG=INFO` gives the reason.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "no-nccl",
        "Distributed package doesn't have NCCL built in",
        ("package doesn't have NCCL",),
        cause="NCCL exists only in torch's CUDA builds for Linux.",
        fix="On Windows or macOS, call `init_process_group('gloo')`. With one GPU, run the script without a "
        "distributed launcher.",
        certain=True,
    ),
    Known(
        "ddp-windows",
        "use_libuv was requested but PyTorch was built without libuv support",
        (
            "without libuv support",
            "No rendezvous handler for",
            "module 'torch.distributed' has no attribute 'init_process_group'",
            "unsupported gloo device",
        ),
        cause="This build of torch, usually one for Windows, lacks a part of `torch.distributed`.",
        fix="With one GPU, run without a process group. Otherwise set `USE_LIBUV=0` and use the `gloo` "
        "backend, with a recent torch, or train under WSL.",
    ),
    Known(
        "ddp-wrapper",
        "'Generator' object has no attribute 'module'",
        ("object has no attribute 'module'", "DataParallel' object has no attribute"),
        when=says(r"attribute .module\b|DataParallel. object has no attribute .[a-z]"),
        cause="The code and the model disagree about a wrapper. DataParallel and DDP keep the network in "
        "`.module`, and on one GPU there is often no wrapper.",
        fix="Reach the network with `getattr(model, 'module', model)`.",
    ),
    Known(
        "data-parallel",
        "Caught StopIteration in replica 0 on device 0",
        ("Caught StopIteration in replica",),
        cause="Inside `DataParallel`, a module's `parameters()` is empty, so `next(self.parameters())` fails.",
        fix="Take the device and dtype from the input, or use `DistributedDataParallel`.",
        certain=True,
    ),
    Known(
        "local-rank",
        "Unrecognized arguments: --local-rank=0",
        ("unrecognized arguments: --local-rank",),
        cause="The launcher passes an argument that the script doesn't accept. Since torch 2.0 it is "
        "spelled with a hyphen.",
        fix="Start with `torchrun`, and read `int(os.environ['LOCAL_RANK'])`.",
        certain=True,
    ),
    Known(
        "ddp-timeout",
        "Watchdog caught collective operation timeout",
        (
            "Watchdog caught collective operation timeout",
            "Timed out waiting 0ms for recv operation",
            "Timed out waiting 0ms for send operation",
            "Detected mismatch between collectives on ranks",
        ),
        cause="The ranks stopped making the same collective calls, and this text doesn't say why. Usually "
        "one rank skipped a batch (after a NaN, or short of memory), had fewer batches, or spent a long time "
        "validating or saving alone.",
        fix="Make every rank skip or none: reduce a flag first. Give all ranks the same number of batches. "
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL` shows where they part.",
        prevent="With `safetrain.gan_step` and `safetrain.oom_guard`, ranks skip and give up together.",
        depth=Depth.SYMPTOM,
    ),
    Known(
        "ddp-other-rank",
        "ChildFailedError, or connection closed by peer",
        (
            "ChildFailedError",
            "ProcessExitedException",
            "Connection closed by peer",
            "ncclRemoteError",
            "ncclSystemError",
            "ncclInternalError",
            "ncclUnhandledCudaError",
            "NCCL error in",
            "--local_rank ... returned non-zero exit status",
            "Timed out initializing process group",
            "RuntimeError: Socket Timeout",
            "gloo ... Connection reset by peer",
        ),
        cause="A rank failed, or the link to it did. This is only the report of the launcher or of another "
        "rank.",
        fix="Find the first traceback, in the log of the rank that failed first; `torchrun --tee 3` labels "
        "each rank's lines. If there is none, run again with `NCCL_DEBUG=INFO`.",
        depth=Depth.AFTERMATH,
    ),
)

_LIBRARY = "(?:torch|torchvision|torchaudio|pytorch_lightning|lightning|numpy|scipy|skimage|PIL|librosa|apex)"
_LIBRARY_CHANGED = (
    rf"module '{_LIBRARY}[.'].*has no attribute|cannot import name .* from '{_LIBRARY}[.']"
    rf"|No module named '{_LIBRARY}\.|(?:Trainer|DataParallel)' (?:object )?has no attribute '(?:_|add_argparse)"
    r"|(?:Trainer.__init__|\bcuda|save_image|make_grid)\(\) got an unexpected"
)

_OLD_CODE = (
    Known(
        "old-indexing",
        "Invalid index of a 0-dim tensor",
        ("invalid index of a 0-dim tensor",),
        cause="Code for torch 0.3 reads a loss as `loss.data[0]`. A loss is now a scalar.",
        fix="Write `loss.item()`.",
        certain=True,
    ),
    Known(
        "old-async",
        "SyntaxError at async=True",
        (),
        patterns=(r"SyntaxError(?=:)",),
        when=inside(r"\basync\s*="),
        cause="`async` has been a keyword since Python 3.7.",
        fix="Write `non_blocking=True`.",
        certain=True,
    ),
    Known(
        "old-python",
        "TypeError: 'type' object is not subscriptable",
        ("'type' object is not subscriptable", "unsupported operand type(s) for |: 'type'"),
        cause="Usually the code is for a newer Python: `tuple[int]` needs 3.9, and `int | None` needs 3.10.",
        fix="Use a newer Python, or start that file with `from __future__ import annotations`.",
    ),
    Known(
        "old-generator",
        "RuntimeError: generator raised StopIteration",
        ("generator raised StopIteration",),
        cause="Since Python 3.7, a `StopIteration` inside a generator function is an error. It comes from a "
        "`raise`, or from `next()` on a loader that has run out.",
        fix="End the generator with `return`, and catch `StopIteration` around `next()`.",
    ),
    Known(
        "old-function",
        "Legacy autograd function with non-static forward method is deprecated",
        ("Legacy autograd function with non-static forward",),
        cause="A custom `torch.autograd.Function` is written in a style that torch has removed.",
        fix="Make `forward` and `backward` static methods that take `ctx`, and call `MyFunction.apply(x)`.",
        certain=True,
    ),
    Known(
        "library-version",
        "Module 'torch' has no attribute, or cannot import name from it",
        ("has no attribute", "cannot import name", "No module named", "unexpected keyword argument"),
        when=either(
            on_line(_LIBRARY_CHANGED), both(on_line("cannot import"), inside(rf"from {_LIBRARY}\b.*\s*$"))
        ),
        cause="The code uses a name that this version of the library doesn't have. It was written for an "
        "older or a newer one.",
        fix="Compare `pip list` with the project's requirements, and install those versions in a fresh "
        "environment. torch, torchvision and Lightning must suit each other.",
        depth=Depth.SYMPTOM,
    ),
    *(
        Known(
            f"removed-{name}",
            symptom,
            (symptom, *phrases),
            cause="The code was written for another version of this library.",
            fix=fix,
            certain=name not in ("scipy-misc", "sampler-source"),  # Other code fails in their words too.
        )
        for name, fix, symptom, *phrases in (
            (
                "scipy-misc",
                "Read, write and resize images with Pillow or imageio.",
                "Module 'scipy.misc' has no attribute",
                "cannot import name 'imread'",
                "cannot import name 'imresize'",
                "cannot import name 'imsave'",
            ),
            (
                "numpy-alias",
                "Write `float`, `int`, `bool` or `str`, without `np.`.",
                "Module 'numpy' has no attribute 'float'",
                *(
                    f"module 'numpy' has no attribute '{name}'"
                    for name in ("int", "bool", "str", "object", "complex")
                ),
            ),
            (
                "functional-tensor",
                "Import from `torchvision.transforms.functional`.",
                "No module named 'torchvision.transforms.functional_tensor'",
            ),
            (
                "torch-six",
                "Use `math.inf`, `str` and `collections.abc`.",
                "No module named 'torch._six'",
                "cannot import name ... from 'torch._six'",
            ),
            ("loader-next", "Write `next(iterator)`.", "DataLoaderIter' object has no attribute 'next'"),
            (
                "yaml-loader",
                "Use `yaml.safe_load(file)`.",
                "load() missing 1 required positional argument: 'Loader'",
            ),
            (
                "sampler-source",
                "In a `Sampler`, call `super().__init__()` without the dataset.",
                "object.__init__() takes exactly one argument",
            ),
            (
                "cudnn-backward",
                "Set `conv2d_gradfix.enabled = False`, so that torch's own convolution is used.",
                "No such operator aten::cudnn_convolution_backward_weight",
                "No such operator aten::cudnn_convolution_transpose_backward_weight",
            ),
            (
                "skimage-measure",
                "Use the functions of `skimage.metrics`.",
                "Cannot import name 'compare_psnr'",
                "cannot import name 'compare_ssim'",
            ),
            (
                "librosa-positions",
                "Pass librosa's arguments by name: `mel(sr=sr, n_fft=n_fft)`.",
                "mel() takes 0 positional arguments",
            ),
            (
                "lightning-utilities",
                "Import `rank_zero_only` from `pytorch_lightning.utilities`.",
                "No module named 'pytorch_lightning.utilities.distributed'",
            ),
            (
                "integer-division",
                "Use `//` for whole numbers, or upgrade torch.",
                "Integer division of tensors using div or / is no longer supported",
            ),
            (
                "integer-fill",
                "Write the label as a float: `torch.full(size, 1.0)`.",
                "Providing a bool or integral fill value without setting",
            ),
            (
                "bool-minus",
                "Use `~mask`, or `1 - mask.float()`.",
                "Subtraction, the `-` operator, with a bool tensor is not supported",
            ),
            (
                "gcd",
                "Use `math.gcd`.",
                "Module 'fractions' has no attribute 'gcd'",
                "cannot import name 'gcd' from 'fractions'",
            ),
            ("scale", "Use `transforms.Resize`.", "Module 'torchvision.transforms' has no attribute 'Scale'"),
            ("antialias", "Use `Image.LANCZOS`.", "Module 'PIL.Image' has no attribute 'ANTIALIAS'"),
            (
                "real-stft",
                "Call `torch.view_as_real(torch.stft(..., return_complex=True))`.",
                "stft requires the return_complex parameter",
            ),
            (
                "integer-betas",
                "Write both as floats: `betas=(0.0, 0.99)`.",
                "Betas must be either both floats or both Tensors",
            ),
        )
    ),
)


SECTIONS = {
    "Graphs and gradients": _GRAPHS,
    "NaN, labels and values": _VALUES,
    "Shapes": _SHAPES,
    "Mixed precision and torch.compile": _PRECISION_AND_COMPILE,
    "Checkpoints and data": _FILES,
    "Devices and builds": _DEVICES,
    "Memory, workers and ranks": _PROCESSES,
    "Old code": _OLD_CODE,
}
KNOWN = (*(row for rows in SECTIONS.values() for row in rows), *OWN)
