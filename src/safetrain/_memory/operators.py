"""What the guard must know about each of torch's operators: how to undo a failed try, and what it allocates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain._torch import modes, schemas
from safetrain._torch.calls import is_dense, leaves, substitute, tensors_in

Undo = Callable[[], None]
Args = Sequence[Any]
Kwargs = Mapping[str, Any]

CPU = torch.device("cpu")


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Their results can dwarf their operands, so on a CPU their sizes are worked out beforehand.
_LAYERS = _names("conv _conv mm bmm addmm baddbmm matmul linear einsum upsample _upsample")
_EXPANDING = _LAYERS + _names(
    "embedding repeat tile one_hot _cdist cat stack empty new_ zeros ones full rand"
)
# These write their result, and only then allocate. torch's other in-place kernels allocate first.
_WRITE_FIRST = _names("scatter_reduce index_reduce _cudnn_rnn_backward miopen_rnn_backward")
_LARGEST_BACKUP = 2**20  # bytes. What other operators write beside their results is statistics, and small.
# A raw kernel may fill a blank tensor, and an RNN's kernels have state of their own.
_NEVER_REPLAYED = _names("empty new_ _like _rnn lstm gru set_ resize _foreach")
# On a GPU these add up in whatever order the threads arrive, as most backward kernels do.
_UNORDERED = _names("index_add index_put scatter put cumsum bincount _embedding_bag segment_reduce _ctc_loss")
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
_MOST_SIZES = 1024  # that are remembered for one operator


class Operator:
    def __init__(self, op: Any, schema: schemas.Schema | None = None) -> None:
        self.op, self.schema = op, (schema := schema or schemas.read(op))
        self.call, self.name, self.is_view = schema.call, (name := schema.name), schema.is_view
        self.targets, self.in_place, self.draws = schema.targets, schema.in_place, schema.draws
        self.is_layer = name.startswith(_LAYERS)
        self.is_convolution = "conv" in name and "convert" not in name
        self.expands = name.startswith(_EXPANDING) or self.is_convolution
        self.communicates = "c10d" in schema.namespace
        self.is_foreach = self.in_place and name.startswith("_foreach")
        self.is_batch_norm = "running_mean" in self.targets and "training" in schema.arguments
        is_ours = schema.namespace == "aten" or self.communicates
        self._writes_first = name.startswith(_WRITE_FIRST)
        self._at_risk = bool(self.targets) and (self._writes_first or not (self.in_place and is_ours))
        self.has_effects = self._at_risk or self.draws
        self.is_special = self.has_effects or self.expands or self.communicates
        """Whether it needs a look beforehand even while there is room."""
        self.is_replayable = (
            schema.namespace == "aten"
            and not any(part in name for part in _NEVER_REPLAYED)
            and (not self.targets or name in _BATCH_NORMS or (self.in_place and self.targets == ("self",)))
        )
        self._is_unordered = name.lstrip("_").startswith(_UNORDERED) or (
            "backward" in name and not (schema.is_pointwise or "norm" in name or "relu" in name)
        )
        self.sizes: dict[object, int] = {}
        """The bytes of its results, by the bytes of its operands."""

    def argument(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        names = self.schema.arguments
        return args[names.index(name)] if name in names[: len(args)] else kwargs.get(name)

    def written(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        if not self.targets or (self.is_batch_norm and not self.argument("training", args, kwargs)):
            return []
        found: list[Tensor] = []
        for name in self.targets:
            value = self.argument(name, args, kwargs)
            found += [value] if isinstance(value, Tensor) else value or ()
        return found

    def is_random(self, args: Args, kwargs: Kwargs) -> bool:
        """Attention is marked as random for the sake of its dropout, which may be off."""
        return self.draws and not (
            "dropout_p" in self.schema.arguments and not self.argument("dropout_p", args, kwargs)
        )

    def repeats_exactly(self, args: Args, kwargs: Kwargs, device: torch.device) -> bool:
        """Whether calling it again on the same values is certain to give the same bits."""
        if self.draws and self.is_random(args, kwargs):
            return False
        if device.type == "cpu":
            return not (self.name.startswith("index_put") and self.argument("accumulate", args, kwargs))
        cudnn = torch.backends.cudnn
        if self.is_convolution and cudnn.is_available():
            # Each thread times cuDNN's algorithms for itself, and may choose another.
            is_unordered = self._is_unordered or self.argument("transposed", args, kwargs)
            return not cudnn.benchmark and (cudnn.deterministic or not is_unordered)
        return self.is_convolution or not self._is_unordered

    def _can_back_up(self, tensor: Tensor) -> bool:
        return tensor.layout is torch.strided and (self._writes_first or tensor.nbytes <= _LARGEST_BACKUP)

    def prepare(self, args: Args, kwargs: Kwargs) -> Undo:
        """Note what a failed try could leave changed: a random generator, or what it writes early."""
        at_risk = self.written(args, kwargs) if self._at_risk else ()
        copies = [(tensor, tensor.clone()) for tensor in at_risk if self._can_back_up(tensor)]
        generator = _generator(args, kwargs) if self.draws else None
        state = None if generator is None else generator[0]()

        def undo() -> None:
            for tensor, copy in copies:
                tensor.copy_(copy)
            # Only if it moved, since setting it makes cuDNN's RNNs seed their dropout afresh.
            if generator is not None and not torch.equal(state, generator[0]()):  # type: ignore[arg-type]
                generator[1](state)

        return undo

    def can_repeat(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a failed try has changed nothing that `prepare` can't put back."""
        if self._at_risk and not all(map(self._can_back_up, self.written(args, kwargs))):
            return False
        if self.is_foreach:
            # A CPU goes through the list one by one, and allocates on the way if it has to convert.
            lists = [[t for t in tensors_in(each) if t.is_cpu] for each in args if isinstance(each, list)]
            return all(len({t.dtype for t in row}) == 1 for row in zip(*lists, strict=False))
        # A collective that starts twice no longer pairs with the others.
        return self.schema.namespace != "c10d"

    def on_meta(self, args: Args, kwargs: Kwargs) -> int:
        """The bytes of its results, found by a call on the meta device, where tensors have shapes and no data."""
        given = tensors_in(args, kwargs)
        if not all(map(is_dense, given)):
            return 0
        kwargs = {name: value for name, value in kwargs.items() if name not in ("generator", "pin_memory")}
        kwargs |= {"device": "meta"} if "device" in kwargs or not given else {}
        try:
            with modes.without_dispatch():
                hollow = {id(t): torch.empty(t.shape, dtype=t.dtype, device="meta") for t in given}
                args, kwargs = substitute((args, kwargs), hollow)
                return sum(math.prod(t.shape) * t.itemsize for t in tensors_in(self.op(*args, **kwargs)))
        except Exception:  # the real call reports its own mistakes
            return 0

    def remember(self, key: object, size: int) -> None:
        if len(self.sizes) > _MOST_SIZES:
            self.sizes.clear()
        self.sizes[key] = size


OPERATORS: dict[int, Operator] = {}  # by id, since an operator's own hash is slow
COMPILED = Operator(
    None, schemas.Schema(list, "inductor", "graph", ("written",), is_view=False, targets=("written",))
)
"""Stands for a whole graph of Inductor's, whose one argument lists the tensors that it writes."""


def device_of(args: Args, kwargs: Kwargs) -> torch.device:
    """Where an operation allocates."""
    if (named := kwargs.get("device")) is None:
        return next((tensor.device for tensor in tensors_in(args, kwargs) if not tensor.is_cpu), CPU)
    device = torch.device(named)
    if device.index is None and device.type not in ("cpu", "meta"):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return CPU if device.type == "cpu" else device


def own_generator(args: Args, kwargs: Kwargs) -> torch.Generator | None:
    return next((each for each in leaves((args, kwargs)) if isinstance(each, torch.Generator)), None)


Access = tuple[Callable[[], Any], Callable[[Any], Any]]


def default_generator(device: torch.device) -> Access | None:
    """How to get and set the state of the device's own generator."""
    if device.type == "cpu":
        return torch.default_generator.get_state, torch.default_generator.set_state
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "get_rng_state") or is_capturing(device):
        return None
    return lambda: backend.get_rng_state(device), lambda state: backend.set_rng_state(state, device)  # type: ignore[union-attr]


def _generator(args: Args, kwargs: Kwargs) -> Access | None:
    own = own_generator(args, kwargs)
    return default_generator(device_of(args, kwargs)) if own is None else (own.get_state, own.set_state)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded. Its tensors must stay where they are, and nothing may wait."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
