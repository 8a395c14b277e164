"""A reply that is on its way."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from runtime.answers.results import Reply


@dataclass(frozen=True)
class Pending:
    reply: "Future[Reply]" = field(default_factory=Future)

    def cancel(self) -> None:
        """Frees its slot and pages at the next step. Any thread may call this, at any time."""
        self.reply.cancel()
