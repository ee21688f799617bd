"""Names the first cause of an error."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from io import BytesIO

from safetrain._errors import UsageError
from safetrain._explain import logs, wrappers
from safetrain._explain.known import Depth
from safetrain._explain.logs import Log, Sighting
from safetrain._text import paragraph


@dataclass(frozen=True)
class Explanation:
    """The first cause in a log. `str()` lays it out for reading.

    `id` names the error, and the texts are for the cause that the frames, shapes and sizes around it point to.
    `certain` is false where the log allows several causes. `line` and `quote` show where it stands, and `also`
    quotes the other known errors in the log, with their lines.
    """

    id: str
    symptom: str
    cause: str
    fix: str
    prevent: str
    certain: bool
    line: int
    quote: str
    also: tuple[tuple[str, int], ...]

    def advice(self) -> str:
        """The cause, the fix and the prevention."""
        parts = {"Cause:   ": self.cause, "Fix:     ": self.fix, "Prevent: ": self.prevent}
        return "\n".join(paragraph(text, label) for label, text in parts.items() if text)

    def __str__(self) -> str:
        lines = [paragraph(self.quote, f"Line {self.line}: ", indent=0), self.advice()]
        if not self.certain:
            lines.append("The log alone doesn't prove this cause.")
        if self.also:
            lines.append("Also in the log:")
            lines += [paragraph(quote, f"line {line}: ") for quote, line in self.also]
        return "\n".join(lines)


def explain(error_or_text: BaseException | str | bytes) -> Explanation | None:
    """Say what caused a PyTorch training error, and how to fix it.

    Args:
        error_or_text: An exception, or a log as text or bytes. The exceptions that led to this one are read too.
            In a log, the first cause wins over the errors that follow from it.

    Returns:
        An `Explanation`, which prints as the cause, the fix and the safetrain call that prevents it. Its `certain`
        is false if the text allows several causes. `None` if the error isn't a known one.

    Example:
        >>> log = "RuntimeError: grad can be implicitly created only for scalar outputs"
        >>> found = safetrain.explain(log)
        >>> found.id, found.certain
        ('not-scalar', True)
        >>> found.fix
        'Call `loss.mean().backward()`.'
        >>> safetrain.explain("KeyError: 'colour'") is None
        True
    """
    if isinstance(error_or_text, BaseException):
        error_or_text = "\n".join(reversed([describe(error) for error in _chain(error_or_text, set())]))
    if isinstance(error_or_text, str):
        error_or_text = error_or_text.encode(errors="replace")
    if not isinstance(error_or_text, bytes):
        raise UsageError(
            f"explain() takes an exception or the text of a log, not a {type(error_or_text).__name__}. "
            "For a file, pass path.read_bytes(), or run `safetrain explain LOG`."
        )
    return explain_log(logs.read(BytesIO(error_or_text)))


def explain_log(chunks: Iterable[bytes]) -> Explanation | None:
    """The first cause in a log that comes in chunks of UTF-8, with a word on the project that it comes from."""
    frames = wrappers.ProjectFrames()
    found = _first_cause(logs.scan(frames.noting(chunks)))
    if (frame := frames.first()) is None:
        return found
    advice = wrappers.advice(frame.project, found.id if found else None)
    if found is not None:
        return replace(found, fix=f"{found.fix}\n{advice}")
    symptom, cause = (
        f"An error in {frame.project}",
        f"{frame.project} fails in several ways with today's libraries.",
    )
    return Explanation("old-project", symptom, cause, advice, "", False, frame.line, frame.quote, ())


def _first_cause(log: Log) -> Explanation | None:
    """An error that the run survived is no cause."""
    fatal = [sighting for sighting in log.sightings if not _was_survived(sighting, log)]
    if not fatal:
        return None
    first = min(fatal, key=lambda sighting: sighting.known.depth)
    if not first.lasting:
        # safetrain raises its own error from torch's, and knows more than a log can show.
        own = (s for s in fatal if s.known.own and (s.known.depth is Depth.CAUSE or s.line == first.line))
        first = next(own, first)
    row = first.known
    others: dict[str, Sighting] = {}
    for other in log.sightings:
        if other.known.id != row.id and other.line != first.line:
            others.setdefault(other.known.id, other)
    faults = [other for other in others.values() if _is_another_fault(other, log)]
    fix = "\n".join(
        [row.fix, *(f"Line {f.line} needs a fix too. {f.known.cause} {f.known.fix}" for f in faults)]
    )
    follows_a_fault = not first.lasting and any(fault.offset < first.offset for fault in faults)
    certain = row.certain and not follows_a_fault and not _may_have_been_caught(first, log)
    also = tuple((other.quote, other.line) for other in others.values())
    return Explanation(
        row.id, row.symptom, row.cause, fix, row.prevent, certain, first.line, first.quote, also
    )


def _is_another_fault(sighting: Sighting, log: Log) -> bool:
    """A failed GPU assertion, or a build that doesn't suit the GPU, is never harmless."""
    if sighting.known.id == "device-assert":  # It says no more than the assertion's own line does.
        return not any(other.is_assertion for other in log.sightings if other.known.depth is Depth.CAUSE)
    return sighting.lasting and sighting.known.depth is Depth.CAUSE


def _was_survived(sighting: Sighting, log: Log) -> bool:
    """Whether the run went on after this error, and was ended by something else."""
    if sighting.lasting:
        return False
    later = [other for other in log.sightings if other.line > sighting.line]
    if sighting.warned:
        return log.traceback > sighting.offset or any(not other.warned for other in later)
    causes = [other for other in later if other.raised and other.known.depth is Depth.CAUSE]
    # Progress alone proves nothing. It is also printed after a fatal error: from a buffer, or by another rank.
    return any(not sighting.raised or other.progress > sighting.offset for other in causes)


def _may_have_been_caught(sighting: Sighting, log: Log) -> bool:
    """Whether the log ends with an unknown error, which may be the one that ended the run."""
    ends_unknown = log.traceback > log.sightings[-1].offset
    return ends_unknown and not sighting.lasting and (not sighting.raised or log.progress > sighting.offset)


def describe(error: BaseException) -> str:
    """An exception as Python prints it, without its notes or the exceptions that led to it."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{headline(error)}" if frames else headline(error)


def headline(error: BaseException) -> str:
    """An exception's type and message, without its notes."""
    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        return f"{module}{kind.__qualname__}: {error}"
    except Exception:  # A broken __str__ must not replace the error that is being explained.
        return f"{module}{kind.__qualname__}"


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """An exception and what led to it, latest first."""
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            for member in reversed(error.exceptions):
                yield from _chain(member, seen)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
