"""What servers reveal in use: quirks by refusing a request, and faults by replies that only look whole."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from .._values.errors import ContextOverflow, ModelError, ModelUnavailable
from .._values.messages import Message, text_of
from .._values.usage import Usage
from .config import Target
from .failures import Failure
from .history import TOOL_FILES
from .output_limit import AskAgain
from .providers import Answer
from .quirks import SAMPLING, Quirks, amended

MAX_REMEMBERED = 1024
SMALLEST_WINDOW = 1024
UNSTATED_ENDS = 2
"""A server whose first streams all end without a finish reason is asked for no more after so many."""

_OWN_TRIMMING = ("truncation", "truncate_prompt_tokens", "context_management", "transforms")
_UNSPACED = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]{4}")


_DISPENSABLE = SAMPLING | {"stop", "seed", "logit_bias", "parallel_tool_calls", "user"}
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|does not support|unrecognized|unknown (field|name|param)|deprecated"
)
_TURNS = re.compile(
    r"must alternate|assistant messages at the end|message prefill|must end with a user|expected last role"
    r"|system message must be at the beginning"
)
_NO_EFFORT = re.compile(
    r"does not support thinking|reasoning_effort.{0,40}not (supported|enabled)"
    r"|(unsupported|unrecognized).{0,40}reasoning_effort"
)
_NAME = re.compile(r"messages(\[\d+\]|\.\d+)\.name\b")
_REASONING = re.compile(
    r"invalid.{0,20}signature|thinking.{0,80}(bound|prefix|cannot be modified)|encrypted.content"
    r"|reasoning_(content|details)|extra_content|messages\W.{0,60}\breasoning\b"
)
_FILES = re.compile(r"image|audio|pdf|document\b|\bfile|vision|multi-?modal|content.{0,40}must be a string")
_SCHEMA = re.compile(r"response_format|json_schema|output_config|text\.format|response_?json_?schema|with union types")

_learned: dict[tuple[int, str], list[dict[str, Any]]] = {}


def quirks_for(target: Target) -> Quirks:
    """The table cannot know what hides behind a name or a URL, so this adds what the server has shown."""
    quirks = target.quirks
    for lesson in _learned.get((target.account, target.model), ()):
        quirks = amended(quirks, lesson)
    return quirks


def mended(target: Target, quirks: Quirks, failure: Failure, body: dict[str, Any]) -> Quirks | None:
    """Quirks under which this request might pass, or None. What holds for every request is remembered."""
    if failure.kind not in (ModelError, ModelUnavailable) or failure.meant_status not in (400, 404, 422, 500):
        return None
    lasting = _about_the_model(target, failure, body)
    lesson = lasting or _about_the_request(failure, body)
    if not lesson or (better := amended(quirks, lesson)) == quirks:
        return None
    if lasting:
        if len(_learned) >= MAX_REMEMBERED:
            _learned.clear()
        if lesson not in (known := _learned.setdefault((target.account, target.model), [])):
            known.append(lesson)
    return better


def _about_the_model(target: Target, failure: Failure, body: dict[str, Any]) -> dict[str, Any] | None:
    said = failure.details
    if failure.meant_status == 404 and "." in (target.endpoint.deployment or ""):
        return {"strip_dots": False}
    if _TURNS.search(said):  # llama.cpp reports a template's complaint as a 500
        return {"strict_turns": True, "names": "text"}
    if failure.meant_status == 500:
        return None
    if "messages" in body and re.search(r"(use|only supported in) (the )?/?v1/responses", said):
        return {"tools_api": "responses"} if "tools" in body else {"api": "responses"}
    if "chatcompletion operation does not work with" in said:  # Azure
        return {"api": "responses"}
    if re.search(r"missing .?reasoning_content|reasoning_content.{0,60}(missing|must be passed)", said):
        return {"reasoning": "required"}
    if re.search(r"missing.{0,20}thought.?signature", said):
        return {"thought_signatures": True}
    if _NAME.search(said):
        return {"names": "ascii" if "does not match" in said else "text"}
    if "stream_options" in body and "stream_options" in said:
        return {"stream_usage": False}
    if "reasoning_effort" in body and _NO_EFFORT.search(said) and "value" not in said:
        return {"refused": {"reasoning_effort"}}
    if not _UNSUPPORTED.search(said):
        return None
    if "max_tokens" in body and "max_completion_tokens" in said:
        return {"limit_name": "max_completion_tokens"}
    named = {name for name in _DISPENSABLE.intersection(body) if re.search(rf"""(['"`]|: |body\.){name}\b""", said)}
    return {"refused": named} if named else None


def _about_the_request(failure: Failure, body: dict[str, Any]) -> dict[str, Any] | None:
    if _FILES.search(failure.details) and TOOL_FILES in str(body):
        return {"tool_files": False}
    if failure.meant_status == 500:
        return None
    if _REASONING.search(failure.details):
        return {"reasoning": "none"}
    asks_for_json = not {"response_format", "text", "output_config", "generationConfig"}.isdisjoint(body)
    return {"schema": "prompt"} if asks_for_json and _SCHEMA.search(failure.details) else None


@dataclass(slots=True)
class _Streams:
    state_their_end: bool = False
    unstated_ends: int = 0


_streams: dict[tuple[int, str], _Streams] = {}


class StreamEnds:
    """Judges one call's streams. `[DONE]` alone proves nothing, since a gateway sends it after a break too."""

    def __init__(self, target: Target) -> None:
        if len(_streams) >= MAX_REMEMBERED:
            _streams.clear()
        self._known = _streams.setdefault((target.account, target.model), _Streams())
        self._doubted: object = None

    @property
    def can_be_judged(self) -> bool:
        """If not, a plain response is asked for, whose JSON shows where it ends."""
        known = self._known
        return known.state_their_end or (self._doubted is None and known.unstated_ends < UNSTATED_ENDS)

    def check(self, answer: Answer) -> None:
        known = self._known
        if answer.stream_end == "reason":
            known.state_their_end = True
        if answer.stream_end in (None, "reason"):
            return
        text = "its stream was cut off: nothing in it says that the model had finished."
        if known.state_their_end:
            raise Failure(text)
        said = answer.message["content"], [call["function"] for call in answer.message.get("tool_calls", ())]
        # A server that streams whatever it is asked does not break off twice at the same character.
        if answer.stream_end == "usage" or said == self._doubted:
            return
        # This server may never give a finish reason, so the next attempt does without a stream.
        kind = AskAgain if self._doubted is None else Failure
        self._doubted = said
        known.unstated_ends += 1
        raise kind(text)


def cut_prompt(target: Target, messages: list[Message], size: int, usage: Usage | None) -> Failure | None:
    """The failure, if the server counted fewer tokens than these messages, sent as `size` bytes, can have."""
    if usage is None or not usage.prompt_tokens or size < 5 * max(usage.prompt_tokens, SMALLEST_WINDOW):
        return None
    given = {**target.parameters, **target.parameters.get("extra_body", {})}
    if any(given.get(name) not in (None, [], "disabled") for name in _OWN_TRIMMING):
        return None
    # Some gateways leave cached tokens out of the prompt's count.
    read = usage.prompt_tokens
    if read < usage.cache_read_tokens + usage.cache_write_tokens:
        read += usage.cache_read_tokens + usage.cache_write_tokens
    # Ollama drops whole messages, so it may read very little. Elsewhere, so low a count is a placeholder.
    is_ollama = target.endpoint.provider.name == "ollama"
    if read < SMALLEST_WINDOW and not is_ollama:
        return None
    text = " ".join(text_of(message["content"]) for message in messages)
    # No tokenizer joins two words, or four Chinese or Japanese characters, more than rarely.
    fewest = min(len(text.split()) + len(_UNSPACED.findall(text)), len(text.encode(errors="replace")) // 5)
    is_too_few = fewest > SMALLEST_WINDOW and read < fewest * 0.9
    fills_a_window = is_ollama and read >= SMALLEST_WINDOW and read.bit_count() == 1 and len(text) > 5 * read
    if not (is_too_few or fills_a_window):
        return None
    advice = "Raise OLLAMA_CONTEXT_LENGTH on the server" if is_ollama else "Give the server a larger window"
    why = f"the server cut the prompt: it read {read:,} tokens of {len(text):,} characters. {advice}, or set `trim`."
    return Failure(why, ContextOverflow, retry=False)
