"""Errors from autograd, modes and gradient scaling."""

from safetrain._explain.known.entry import Known

ROWS = (
    Known(
        "freed-graph",
        "Trying to backward through the graph a second time",
        ("backward through the graph a second time", "backward through the graph second time"),
        cause="Two losses share part of a graph, and the first `backward()` freed it. Usually the "
        "discriminator's loss was built on an undetached fake, one generator feeds another, or a tensor is "
        "carried over from the last iteration.",
        fix="Detach what the first loss shouldn't train (`D(fake.detach())`) and whatever is carried between "
        "iterations. If both losses should train the shared part, add them and call `backward()` once. "
        "`retain_graph=True` only hides the fault: it keeps the activations, and lets one loss leak into the "
        "other's network.",
        prevent="`safetrain.gan_step(D=(loss_d, opt_d), G=(loss_g, opt_g))` keeps a graph just as long as "
        "it is needed.",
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
        certain=False,
    ),
    Known(
        "stale-graph",
        "One of the variables needed for gradient computation has been modified by an inplace operation",
        ("modified by an inplace operation",),
        cause="A tensor changed between the forward pass and its backward pass. If the message gives the "
        "shape of a weight, an optimizer stepped in between: typically the discriminator's, before the "
        "generator's `backward()`. Before torch 1.5 such a loop ran, with wrong gradients. If it gives the "
        "shape of an activation, an in-place operation (`+=`, `inplace=True`) overwrote it.",
        fix="For a weight, run the discriminator on the fake again after it has stepped. Don't just move "
        "both `step()` calls to the end: the generator's loss then leaks into the discriminator's update. "
        "For an activation, write the operation out of place; "
        "`torch.autograd.set_detect_anomaly(True)` shows which.",
        prevent="`safetrain.gan_step` differentiates every loss before any optimizer steps, and "
        "`safetrain check train.py` names the step that came between.",
    ),
    Known(
        "no-graph",
        "Element 0 of tensors does not require grad and does not have a grad_fn",
        ("does not require grad and does not have a grad_fn", "differentiated Tensors does not require grad"),
        cause="What is differentiated has no graph. It was computed under `no_grad`, from detached tensors, "
        "through `.item()` or NumPy, or by a network that is still frozen.",
        fix="Remove the `detach` or `no_grad` on the way to the loss, or unfreeze the network. A gradient "
        "penalty needs `requires_grad_()` on its input and `create_graph=True`. Don't call "
        "`requires_grad_()` on the loss: that runs, and trains nothing.",
        prevent="`safetrain.gan_step` needs no freezing, and names the loss that has no graph.",
    ),
    Known(
        "not-scalar",
        "Grad can be implicitly created only for scalar outputs",
        ("implicitly created only for scalar outputs",),
        cause="The loss has several elements: `reduction='none'`, or one value for each GPU from "
        "`DataParallel`.",
        fix="Call `loss.mean().backward()`.",
        prevent="`safetrain.gan_step` names the loss and its shape.",
    ),
    Known(
        "donated-buffer",
        "This backward function was compiled with non-empty donated buffers",
        ("compiled with non-empty donated buffers",),
        cause="A compiled module's backward pass was built to run once, and is now asked to keep its graph.",
        fix="Set `torch._functorch.config.donated_buffer = False` before the first forward pass.",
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
    ),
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
        "lightning-optimizers",
        "Training with multiple optimizers is only supported with manual optimization",
        (
            "multiple optimizers is only supported with manual optimization",
            "Automatic gradient clipping is not supported for manual optimization",
            "Automatic gradient accumulation is not supported for manual optimization",
        ),
        cause="Lightning steps only one optimizer by itself. With two, the loop is manual, and the Trainer's "
        "`gradient_clip_val` and `accumulate_grad_batches` no longer apply.",
        fix="Set `self.automatic_optimization = False`, remove those Trainer arguments, and clip and "
        "accumulate in `training_step`.",
        prevent="The callback `safetrain.lightning.GANStep(G=0, D=1, clip_norm=1.0, accumulate=4)` does all "
        "of it.",
    ),
)
