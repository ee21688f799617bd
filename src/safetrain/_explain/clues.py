"""Reads the frames, shapes and sizes around a message, to tell apart the causes that share it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable

from safetrain._explain.lines import AFTER, BEFORE, Context

Clue = Callable[[Context], object]


def says(pattern: str) -> Clue:
    """The message has `pattern`, in any case."""
    return lambda context: re.search(pattern, context.message, re.IGNORECASE)


def on_line(pattern: str) -> Clue:
    """The line of the words has `pattern`."""
    return lambda context: re.search(pattern, context.line)


def followed_by(pattern: str) -> Clue:
    """The next few dozen lines have `pattern`."""
    return lambda context: re.search(pattern, context.after())


def inside(pattern: str) -> Clue:
    """The traceback has `pattern`, in a file's name, a function's name or a line that ran."""
    return lambda context: re.search(pattern, context.frames)


def either(*clues: Clue) -> Clue:
    return lambda context: any(clue(context) for clue in clues)


def both(first: Clue, second: Clue) -> Clue:
    return lambda context: first(context) and second(context)


def unless(clue: Clue) -> Clue:
    return lambda context: not clue(context)


in_optimizer = inside(r"torch[/\\]optim[/\\](?!optimizer|lr_sched)\w+\.py[^\n]*\n(?![\s\S]*closure)")
in_worker_start = inside(r"multiprocessing[/\\](?:spawn|reduction|popen_spawn)|ForkingPickler|w\.start\(\)")


def names_two_devices(context: Context) -> bool:
    """The message compares types such as torch.FloatTensor and torch.cuda.FloatTensor, which differ in device."""
    types = re.findall(r"torch\.(cuda\.)?\w+Tensor|(CUDA|MPS)\w+Type|CPU\w+Type", context.message)[:2]
    return len({any(device) for device in types}) == 2


def in_load(context: Context) -> bool:
    """The error came from inside `torch.load`."""
    if re.search(r"torch[/\\]serialization\.py", context.frames):
        return not re.search(r"torch\.save\(|\bin (?:_legacy)?_?save\b", context.frames)
    return "torch.load(" in context.last_call


def in_unpickling(context: Context) -> bool:
    """A saved file was being unpickled. A worker that starts unpickles too, but no file."""
    return in_load(context) or ("pickle.load(" in context.last_call and not in_worker_start(context))


def reads_checkpoint(context: Context) -> bool:
    """The failing line takes an entry from a checkpoint."""
    names = (
        r"load_state_dict\(|torch\.load\(|\b\w*(?:ckpt|checkpoint|check_dict|state_dict|resume_state)\w*\["
    )
    return bool(re.search(names, context.last_call))


# A tensor that changed between the forward and the backward pass. torch describes it as in
# "[torch.FloatTensor [8, 4]], which is output 0 of ReluBackward0, is at version 1; expected version 0".

_CHANGED = re.compile(
    r"Tensor \[(?P<shape>[\d, ]*)\]\](?:, which is output \d+ of (?:torch::autograd::)?(?P<node>\w+),)?"
    r"(?: is at version \d+; expected version (?P<expected>\d+))?"
)
_VIEW = re.compile(r"(?:AsStrided|T|Transpose|View|Unsqueeze|Squeeze|Permute|Expand|Slice)(?:Backward)?\d*")


def changed_tensor(context: Context) -> str:
    """What it is: "activation", "unwritten", "weight", "vector", or "" if the message doesn't tell."""
    found = _CHANGED.search(context.message)
    if found is None:
        return ""
    sizes, node = re.findall(r"\d+", found["shape"]), found["node"]
    if node and not _VIEW.fullmatch(node):
        return "activation"
    if found["expected"] is None:  # The paste was cut short.
        return ""
    if not node and len(sizes) == 1:
        return "vector"
    # Initialising a layer writes to its weight, so version 0 is hardly ever a weight. weight_norm's magnitudes
    # are an exception, and have a shape such as [512, 1, 1].
    if found["expected"] == "0":
        return "" if sizes[1:] in (["1"], ["1", "1"], ["1", "1", "1"]) else "unwritten"
    # Linear saves a view of its weight, which looks just like a view of an activation.
    return "" if node else "weight"


def changed_is(kind: str) -> Clue:
    return lambda context: changed_tensor(context) == kind


def ddp_rewrote_buffer(context: Context) -> bool:
    """A vector changed, under DDP. Anomaly mode names BatchNorm in a traceback of its own, before this one."""
    around = context.before() + context.lead
    has_ranks = re.search(
        r"\[rank\d|parallel[/\\]distributed\.py|DistributedDataParallel|ProcessRaised", around
    )
    last_node = re.findall(r"Error detected in (\w+)", around)[-1:]
    return (
        bool(has_ranks) and changed_tensor(context) == "vector" and all("BatchNorm" in n for n in last_node)
    )


# Running out of memory. CUDA's allocator has worded its figures in three ways over the years.

_SIZE = r"\b(\d{1,30}(?:\.\d+)?) ?(bytes|[KMGTPE]i?B)"
_UNITS = "bKMGTPE"
_ABSURD = 1 << 38  # 256 GiB: more than a training machine has for one tensor.


def _figure(context: Context, *patterns: str) -> float | None:
    for pattern in patterns:
        if found := re.search(pattern.format(_SIZE), context.message):
            return float(found[1]) * 1024 ** _UNITS.index(found[2][0])
    return None


def _asked(context: Context) -> float:
    return _figure(context, "to allocate (?:more than )?{}") or 0


def _capacity(context: Context) -> float:
    return _figure(context, "{} total capacity", "total capaci?ty of {}") or 0


def _allocated(context: Context) -> float | None:
    return _figure(context, "{} already allocated", "{} is allocated by PyTorch")


def _cached(context: Context) -> float | None:
    """What torch has reserved and no tensor uses."""
    if (reserved := _figure(context, "{} reserved in total")) is not None:
        return reserved - (_allocated(context) or 0)
    return _figure(context, "{} cached", "{} is reserved by PyTorch but unallocated")


def exceeds_capacity(context: Context) -> bool:
    """One tensor is larger than the whole device, or on Apple's GPUs than the largest buffer."""
    return "Invalid buffer size" in context.message or _asked(context) > (_capacity(context) or _ABSURD)


def others_hold_memory(context: Context) -> bool:
    """More than half of the GPU is neither free nor torch's. CUDA's own context takes up to about 2 GiB."""
    parts = [_allocated(context), _cached(context), _figure(context, "{} (?:is )?free")]
    known = [part for part in parts if part is not None]
    return len(known) == len(parts) and _capacity(context) - sum(known) > max(_capacity(context) / 2, 2 << 30)


def is_fragmented(context: Context) -> bool:
    """The tensor would fit in what torch has reserved and doesn't use, and that is over a quarter of the GPU."""
    return (_cached(context) or 0) > max(_asked(context), _capacity(context) / 4) > 0


# Losses that are printed as NaN.

# What stands before a value. It takes in the word before the name, since "D loss" and "G loss" are two losses.
_LABEL = re.compile(
    r"""(?i)\b(?:(?!nan|inf)[a-z]+ )?(?P<name>[a-z][\w/.()-]*)['"\]]?\s*[:=]?\s*\[*(?=[-+]?$)"""
)
_LOSS = re.compile(
    r"(?i)loss|cost|penalty|(?<![a-z])(?:err)?(?:[dg]|gp|gan|gen|generator|dis|disc|discriminator|critic|adv|real|"
    r"fake|rec|recon|l1|l2|mse|kl|kld|mel|fm|feat|vgg|cyc|cycle|idt|r1|wasserstein|total|tensor)(?![a-z])"
)
# These start as NaN or infinity on purpose, or overflow routinely under a GradScaler.
_NO_LOSS = re.compile(r"(?i)best|min|max|clip|limit|thresh|norm|scale|lambda|weight")


def _is_loss(name: str) -> bool:
    return _LOSS.search(name) is not None and _NO_LOSS.search(name) is None


def _column(context: Context) -> tuple[str, list[str]] | None:
    """If the words are a cell of a table with a header, as in a CSV file: the column's name, and its later cells."""
    for separator in ",;\t|":
        width, place = context.line.count(separator), context.lead.count(separator)
        if not width or context.line.split(separator)[place].strip(' "-') != context.words:
            continue
        above, below = (
            [
                row.split(separator)[place].strip(' "')
                for row in text.splitlines()
                if row.count(separator) == width
            ]
            for text in (
                context.before().removesuffix(context.lead),
                context.after().removeprefix(context.rest),
            )
        )
        if name := next(
            (cell for cell in reversed(above) if re.match(r"(?i)(?!nan$|inf$)[a-z]", cell)), None
        ):
            return name, below
    return None


def is_lasting_nan(context: Context) -> bool:
    """The words are a loss's value, and the lines that follow don't show that loss as a number again."""
    if (column := _column(context)) is not None:
        name, later = column
        return _is_loss(name) and not any(re.match(r"[-+]?\.?\d", value) for value in later)
    if not re.search(r"(?i)[a-z]", re.sub(r"(?i)nan|(?<=\d)e|^.*\b(?:INFO|DEBUG)\b", "", context.line)):
        # A row of bare numbers, in a table or a list. The lines above must say that these are losses.
        return bool(
            re.search(r"\d", context.line) and re.search(r"(?i)loss|train epoch", context.before(AFTER))
        )
    label = _LABEL.search(context.lead[-80:])
    if label is None or not _is_loss(label["name"]):
        return False
    return not re.search(rf"(?<![\w/]){re.escape(label[0].rstrip())}\s*[-+]?\d", context.after())


def after_nan(context: Context) -> bool:
    """A loss was printed as NaN shortly before this error."""
    values = re.compile(rb"(?i)\bnan\b").finditer(context.text, max(context.start - BEFORE, 0), context.start)
    return any(is_lasting_nan(Context(context.text, *value.span())) for value in deque(values, maxlen=10))
