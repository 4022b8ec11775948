"""What a chat gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from .messages import Message
from .notebook import as_html
from .usage import Cost, cost_of

Output = TypeVar("Output", default=Any)

ChatId = int | str
ChatStatus = Literal["done", "failed", "skipped"]
RunStatus = Literal["running", "waiting", "crashed", "over_budget", "cancelled", "failed", "done"]


@dataclass
class ChatResult(Generic[Output]):
    """One chat's outcome. It shares nothing with the agents, so it never changes.

    A done chat's `stop_reason` is `termination_message`, `max_turns`, `max_consecutive_auto_reply`, `max_round`,
    `no_eligible_speaker`, `terminate_target`, `human_exit`, `output`, `no_reply`, `answer` or `items`. A failed one's
    is `error`. A skipped one's is `when`, `prerequisite_failed` or `prerequisites_skipped`.
    """

    chat_id: ChatId | None = None
    chat_history: list[Message] = field(default_factory=list)
    summary: Any = ""
    """A str, unless a callable `summary_method` returned something else."""
    cost: Cost = field(default_factory=lambda: cost_of(()))
    human_input: list[str] = field(default_factory=list)
    status: ChatStatus = "done"
    error: BaseException | None = None
    """Why it failed. Read from a store, this is an `AgentflowError` with the original's text."""
    stop_reason: str | None = None
    truncated: bool = False
    output: Output = None  # type: ignore[assignment]
    """The answer as the chat's `output_type`."""
    run_id: str | None = None
    unpriced_calls: int = 0
    """How many paid calls had no known price. They add nothing to `cost`."""
    items: list[ChatResult] = field(default_factory=list, repr=False)
    """For an entry with `for_each`, the result of each item's chat."""

    def _repr_html_(self) -> str:
        """Jupyter shows this transcript in place of the repr."""
        return as_html(self)
