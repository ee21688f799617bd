"""Judges values against a range, and guesses what wrong labels really are."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._errors import RangeError, UsageError
from safetrain._guards.base import kind_of
from safetrain._guards.cat import summary
from safetrain._torch.guard_hooks import readable

_MAX_VALUES = 8


def check_labels(labels: Any, num_classes: int, ignore: int | Iterable[int] | None = None) -> None:
    """Raise `RangeError` unless every label is a whole number from 0 to `num_classes - 1`, or in `ignore`.

    This waits for the device.

    Example:
        A label map with a void class::

            check_labels(torch.tensor([0, 34, 255]), 35, ignore=255)  # passes
            check_labels(torch.tensor([0, 34, 255]), 35)  # RangeError, which gives the value 255 and its place

    Args:
        labels: A tensor, array or list of any shape, of integers or floats.
        num_classes: How many classes there are.
        ignore: One or several further values that are allowed.
    """
    count = _whole(num_classes, "num_classes")
    if count < 1:
        raise UsageError(f"check_labels needs num_classes of 1 or more, but got {count}.")
    if ignore is None:
        ignore = ()
    several = isinstance(ignore, Iterable) and getattr(ignore, "ndim", 1) > 0
    ignored = [_whole(value, "ignore") for value in (ignore if several else [ignore])]  # type: ignore[union-attr]
    if (fault := label_fault(labels, count, ignored, "num_classes", "ignore")) is not None:
        raise fault


def label_fault(
    labels: Any, count: int, ignored: Sequence[int], count_name: str, ignore_name: str = ""
) -> RangeError | None:
    """The finding for labels out of range. Its advice calls the two settings by these names, which may be flags."""
    values = readable(_as_tensor(labels))
    if values is None or (bad := offenders(values, 0, count - 1, ignored)) is None:
        return None
    allowed = f"whole numbers from 0 to {count - 1}" + "".join(f" or {value}" for value in ignored)
    return RangeError._with_fix(
        f"Labels for {count} classes must be {allowed}, but {account(values, bad)}.",
        label_advice(values, bad, count, ignore_name) or f"Correct the labels, or {count_name}.",
    )


def _whole(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"check_labels takes whole numbers for {name}, but got {value!r}.") from None


def _as_tensor(labels: Any) -> Tensor:
    if not isinstance(labels, Tensor):
        if hasattr(labels, "__array_interface__"):
            import numpy

            # Arrays from image files are often flipped, read-only or big-endian, all of which torch refuses.
            array = numpy.asarray(labels)
            labels = array.astype(array.dtype.newbyteorder("="), order="C")
        try:
            labels = torch.as_tensor(labels)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"check_labels takes one tensor, array or list of numbers, but got {kind_of(labels)} ({error})."
            ) from None
    if labels.is_complex() or labels.layout != torch.strided or labels.is_nested:
        raise UsageError(
            f"check_labels takes dense, real labels, but got {summary(labels)}, {labels.layout}."
        )
    return labels


def offenders(
    values: Tensor, low: int, high: int, ignored: Sequence[int] = (), *, whole: bool = True
) -> Tensor | None:
    """A mask of the values outside `low` to `high` inclusive, NaN among them, or None if there are none."""
    if values.numel() == 0:
        return None
    # In a narrow dtype the limits themselves would wrap or round.
    if not values.is_floating_point():
        values = values.long()
    elif values.dtype != torch.float64:
        values = values.float()
    fractions = whole and values.is_floating_point()
    if not fractions:  # One pass and one wait settle the usual case.
        least, most = torch.aminmax(values)
        if (least >= low) & (most <= high):
            return None
    good = (values >= low) & (values <= high)
    if fractions:
        good &= values == values.round()
    for value in ignored:
        good |= values == value
    return None if good.all() else ~good


def account(values: Tensor, bad: Tensor) -> str:
    """The count of offending values, the values, and the first position."""
    values, bad = values.cpu(), bad.cpu()
    wrong = _wide(values)[bad]
    distinct = wrong[~wrong.isnan()].unique()
    shown = ["NaN"] if wrong.isnan().any() else []
    shown += [_number(value, values) for value in distinct[:_MAX_VALUES].tolist()]
    if len(distinct) > _MAX_VALUES:
        shown[-1] = f"... {_number(distinct[-1].item(), values)}"
    first = bad.flatten().byte().argmax()
    position = [int(index) for index in torch.unravel_index(first, bad.shape)] if bad.dim() else []
    return (
        f"{len(wrong):,} of {values.numel():,} in {summary(values)} {'is' if len(wrong) == 1 else 'are'} not: "
        f"{', '.join(shown)}. The first is {_number(wrong[0].item(), values)}, at {position}"
    )


def _wide(values: Tensor) -> Tensor:
    return values.double() if values.is_floating_point() else values.long()


def _number(value: float, source: Tensor) -> str:
    """The shortest text that reads back as `value` in the source's dtype: 1.0000001 is never shown as 1."""
    if not source.is_floating_point():
        return str(value)
    if value != value:
        return "NaN"
    texts = (f"{value:.{digits}g}" for digits in range(4, 18))
    return next(
        text for text in texts if torch.tensor(float(text), dtype=source.dtype, device="cpu").item() == value
    )


def label_advice(values: Tensor, bad: Tensor, num_classes: int, ignore_keyword: str = "") -> str:
    """What the offending labels look like and what to do about it, or "" without a good guess."""
    values = _wide(values.cpu())
    wrong = values[bad.cpu()].unique()
    if not wrong.isfinite().all():
        return "NaN and infinity are no labels. Look at the code that loads or transforms them."
    least, most = values.min().item(), values.max().item()
    if values.is_floating_point() and (wrong != wrong.round()).any():
        if least >= 0 and most <= 1:
            return (
                "They look like an image normalised to [0, 1], as ToTensor makes by dividing by 255. "
                "Load label maps unscaled, with torch.from_numpy(numpy.array(image))."
            )
        if -5 < least < 0 and most < 5:
            return "They look like a normalised image. Leave Normalize and ToTensor out of the labels' transform."
        if not _like_colours(values, wrong, least, most):
            return 'They look interpolated. Resize label maps with mode="nearest".'
    if _like_colours(values, wrong, least, most):
        return (
            "They look like the pixels of an RGB or greyscale image, not class numbers. Map each colour to its "
            "class, or load the one-channel label map, without .convert('RGB')."
        )
    if wrong.tolist() == [num_classes] and num_classes != 255:
        return f"If the classes count from 1, subtract 1. If there are {num_classes + 1} of them, make room for that."
    if len(wrong) == 1 and (marker := int(wrong.item())) in (255, -1, -100):
        cure = (
            f"pass {ignore_keyword}={marker}" if ignore_keyword else "give those a class of their own first"
        )
        return f"If {marker} marks what has no label, {cure}."
    return ""


def _like_colours(values: Tensor, wrong: Tensor, least: float, most: float) -> bool:
    if values.dim() < 2 or least < 0 or not 100 <= most <= 255:
        return False
    three_channels = values.dim() >= 3 and 3 in (values.shape[-3], values.shape[-1])
    # With one offender, three channels are more likely a batch of three maps with a void label.
    return len(wrong) >= (2 if three_channels else 5) or (three_channels and values.dim() == 4)
