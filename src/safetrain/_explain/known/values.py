"""Errors from labels, indices and values that are out of range."""

from safetrain._explain.known.entry import Depth, Known
from safetrain._shortage import DEVICE_ASSERT

_RANGE_GUARD = "`with safetrain.range_guard():` stops at the call, and names the values."

ROWS = (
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
    ),
    Known(
        "non-finite",
        "Function 'SomeBackward0' returned nan values in its 0th output",
        (
            "returned nan values in its",
            "is non-finite, so it cannot be clipped",
            "probability tensor contains either `inf`, `nan`",
        ),
        cause="A value or gradient became NaN or infinite. The log doesn't say why. Common sources are "
        "`log`, `sqrt` or a division at zero, float16 overflow, a bad sample, and too high a learning rate.",
        fix="Take losses from logits, add a small constant under `sqrt` and `log`, and resume from a "
        "checkpoint whose weights are finite.",
        prevent="`safetrain.gan_step` skips such a step, so the weights survive it.",
        certain=False,
    ),
    Known(
        "device-assert",
        "CUDA error: device-side assert triggered",
        (DEVICE_ASSERT,),
        cause="A kernel met a value out of range: a label, an index, or a probability for BCE. The line "
        "that says which is printed separately, and isn't in this text. CUDA reports errors late, so the "
        "traceback may point at an innocent line.",
        fix="Look further up for a line with `Assertion`, or run `safetrain check --sync train.py`. Restart "
        "the process: the context is dead.",
        prevent=_RANGE_GUARD,
        depth=Depth.SYMPTOM,
        certain=False,
        lasting=True,
    ),
)
