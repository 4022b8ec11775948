"""What a chat gives back, and how Jupyter shows it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from .messages import Message, text_of
from .usage import Cost, cost_of

Output = TypeVar("Output", default=Any)

ChatId = int | str
ChatStatus = Literal["done", "failed", "skipped"]
RunStatus = Literal["running", "waiting", "crashed", "over_budget", "cancelled", "failed", "done"]

MESSAGES_SHOWN = 100
LONGEST_TEXT = 10_000
ITEMS_SHOWN = 20

_TEXT = "margin:0;padding:0;background:none;white-space:pre-wrap;overflow-wrap:anywhere"
_BLOCK = "margin:8px 0;padding-left:10px;border-left:3px solid #8886"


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
        """Jupyter shows this transcript. Whatever a user or a model wrote is escaped, and nothing is fetched."""
        # The classes keep Jupyter from reading what stands between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore" style="text-align:left">{"".join(_parts(self))}</div>'


def _parts(result: ChatResult[Any]) -> Iterator[str]:
    yield f"<strong>{_escaped(_title(result))}</strong>"
    history = result.chat_history
    half = MESSAGES_SHOWN // 2
    if len(history) > MESSAGES_SHOWN:
        yield from map(_message, history[:half])
        yield f"<p><em>{len(history) - MESSAGES_SHOWN:,} more messages are in chat_history.</em></p>"
        history = history[-half:]
    yield from map(_message, history)
    for item in result.items[:ITEMS_SHOWN]:
        yield f"<details><summary>{_escaped(_title(item))}</summary>{item._repr_html_()}</details>"
    if len(result.items) > ITEMS_SHOWN:
        yield f"<p><em>{len(result.items) - ITEMS_SHOWN:,} more chats are in items.</em></p>"
    if result.error is not None:
        yield _block("Error", f"{type(result.error).__name__}: {result.error}")
    if result.output is not None:
        yield _block("Output", repr(result.output))
    elif result.summary not in ("", None, *(message.get("content") for message in history[-1:])):
        yield _block("Summary", str(result.summary))


def _title(result: ChatResult[Any]) -> str:
    usd = result.cost.get("usage_excluding_cached_inference", {}).get("total_cost", 0)
    facts = ["Chat" if result.chat_id is None else f"Chat {result.chat_id}", result.status]
    facts.append(f"${usd:,.6f}".rstrip("0").rstrip(".") + (" + unpriced" if result.unpriced_calls else ""))
    if result.truncated:
        facts.append("cut off at the token limit")
    return " · ".join(facts)


def _message(message: Message) -> str:
    lines = [text_of(message.get("content"))]
    calls = [call.get("function") for call in message.get("tool_calls") or () if isinstance(call, dict)]
    for call in (*calls, message.get("function_call")):
        if isinstance(call, dict):
            lines.append(f"→ {call.get('name')}({call.get('arguments') or ''})")
    # A message that calls tools has the role "assistant", whoever sent it.
    speaker = str(message.get("name") or ("Tool call" if lines[1:] else message.get("role")))
    if message.get("role") in ("tool", "function"):
        speaker = "Tool result"
    return _block(speaker, "\n".join(filter(None, lines)))


def _block(label: str, text: str) -> str:
    if len(text) > LONGEST_TEXT:
        text = f"{text[:LONGEST_TEXT]}… ({len(text) - LONGEST_TEXT:,} more characters)"
    return f'<div style="{_BLOCK}"><b>{_escaped(label)}</b><pre style="{_TEXT}">{_escaped(text)}</pre></div>'


def _escaped(text: str) -> str:
    """A notebook cannot be saved with half of a surrogate pair in it."""
    return escape(text.encode(errors="backslashreplace").decode())
