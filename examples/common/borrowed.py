"""What the examples share with `safetrain wrap`, which reads the same files and takes the same memory flags.

These names aren't part of safetrain's public interface, and may change in any release. They are imported only
here, so that you can see what to copy if you turn an example into a project of your own.
"""

from safetrain._text import printable
from safetrain._wrap.shared import vgg
from safetrain._wrap.shared.chunks import run_chunks
from safetrain._wrap.shared.flow import MIN_SIZE as MIN_FLOW_SIZE
from safetrain._wrap.shared.flow import reference_flow, trust, warp
from safetrain._wrap.shared.images import SUFFIXES, natural_order, open_image, read_edges, read_rgb, reading
from safetrain._wrap.shared.maps import check_pairs, class_numbers
from safetrain._wrap.shared.memory import add_limit_flags, add_memory_flags, advising, ways_to_crop
from safetrain._wrap.shared.memory import limit as memory_limit
from safetrain._wrap.shared.terminal import at_least, run, warn

__all__ = [
    "MIN_FLOW_SIZE",
    "SUFFIXES",
    "add_limit_flags",
    "add_memory_flags",
    "advising",
    "at_least",
    "check_pairs",
    "class_numbers",
    "memory_limit",
    "natural_order",
    "open_image",
    "printable",
    "read_edges",
    "read_rgb",
    "reading",
    "reference_flow",
    "run",
    "run_chunks",
    "trust",
    "vgg",
    "warn",
    "warp",
    "ways_to_crop",
]
