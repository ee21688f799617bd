"""Names the first cause of an error."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO

from safetrain._errors import UsageError
from safetrain._explain import logs
from safetrain._explain.wrappers import pointing_to_wrappers
from safetrain._text import paragraph


@dataclass(frozen=True)
class Explanation:
    """The first cause in a log. `str()` lays it out for reading.

    `certain` is false where the message allows several causes. `line` and `quote` show where it stands,
    and `also` lists the symptoms of the other known errors in the log, with their lines.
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
        if self.also:
            lines.append("Also in the log, and perhaps survived or only a consequence:")
            lines += [paragraph(symptom, f"line {line}: ") for symptom, line in self.also]
        return "\n".join(lines)


def explain(error_or_text: BaseException | str | bytes) -> Explanation | None:
    """The first cause of a PyTorch training error, or `None` if it isn't a known one.

    Takes an exception, whose chain of causes is read too, or the text of a log.
    """
    if isinstance(error_or_text, BaseException):
        error_or_text = "\n".join(reversed([headline(error) for error in _chain(error_or_text, set())]))
    if isinstance(error_or_text, str):
        error_or_text = error_or_text.encode(errors="replace")
    if not isinstance(error_or_text, bytes):
        raise UsageError(
            f"explain() takes an exception or the text of a log, not a {type(error_or_text).__name__}. "
            "For a file, pass path.read_bytes(), or run `safetrain explain LOG`."
        )
    return explain_log(logs.read(BytesIO(error_or_text)))


@pointing_to_wrappers(Explanation)
def explain_log(chunks: Iterable[bytes]) -> Explanation | None:
    """The first cause in a log that comes in chunks of UTF-8. An error that the run survived is none."""
    log = logs.scan(chunks)
    fatal = [sighting for sighting in log.sightings if not log.survived(sighting)]
    if not fatal:
        return None
    first = min(fatal, key=lambda sighting: sighting.known.depth)
    row = first.known
    others: dict[str, int] = {}
    for other in log.sightings:
        if other.known is not row and other.line != first.line:
            others.setdefault(other.known.symptom, other.line)
    also = tuple(others.items())
    return Explanation(
        row.id, row.symptom, row.cause, row.fix, row.prevent, row.certain, first.line, first.quote, also
    )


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
