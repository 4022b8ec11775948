"""Transforms for `TransformMessages`. None changes its input, and none parts a tool call from its result."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from ...._models.tokens import count_tokens, first_tokens
from ...._values.errors import ConfigAssertion, ConfigError
from ...._values.left_out import explain_missing
from ...._values.messages import Message, copied
from . import transforms_util as util
from .text_compressors import TextCompressor

if TYPE_CHECKING:
    from ....cache import AbstractCache

__all__ = [
    "MessageHistoryLimiter",
    "MessageTokenLimiter",
    "MessageTransform",
    "TextMessageCompressor",
    "TextMessageContentName",
]


class MessageTransform(Protocol):
    """A change to the messages that an agent replies to. Pass a list of them to `TransformMessages`."""

    def apply_transform(self, messages: list[Message]) -> list[Message]:
        """The messages to use in place of these."""

    def get_logs(
        self, pre_transform_messages: list[Message], post_transform_messages: list[Message]
    ) -> tuple[str, bool]:
        """A line about what changed, and whether anything did."""


class MessageHistoryLimiter:
    """Keeps the last `max_messages` messages, of which one may be the first of all.

    Those of the agents in `exclude_names` go first. A tool call and its results stay or go together.
    """

    def __init__(
        self,
        max_messages: int | None = None,
        keep_first_message: bool = False,
        exclude_names: Sequence[str] | None = None,
    ) -> None:
        _check_at_least(1, max_messages=max_messages)
        self._max_messages = max_messages
        self._keep_first_message = keep_first_message
        self._exclude_names = [exclude_names] if isinstance(exclude_names, str) else list(exclude_names or ())

    def apply_transform(self, messages: list[Message]) -> list[Message]:
        """The latest messages. A tool's result is never kept without its call."""
        if self._exclude_names:
            messages = _without(self._exclude_names, messages)
        if self._max_messages is None or len(messages) <= self._max_messages:
            return messages
        kept_first = _past_results(messages, 1) if self._keep_first_message else 0
        start = _whole_exchanges_from(messages, len(messages) - max(0, self._max_messages - kept_first))
        return messages[:kept_first] + messages[max(start, kept_first) :]

    def get_logs(
        self, pre_transform_messages: list[Message], post_transform_messages: list[Message]
    ) -> tuple[str, bool]:
        """A line that says how many messages were kept, and whether any were dropped."""
        before = len(pre_transform_messages)
        after = len(post_transform_messages)
        return f"Kept {after} of {before} messages.", after < before


class MessageTokenLimiter:
    """Cuts each message to `max_tokens_per_message`, and keeps the newest that fit in `max_tokens`.

    Does nothing below `min_tokens`. Messages that match `filter_dict` are spared, or are the only ones cut if
    `exclude_filter` is False.
    """

    def __init__(
        self,
        max_tokens_per_message: int | None = None,
        max_tokens: int | None = None,
        min_tokens: int | None = None,
        model: str = "gpt-3.5-turbo-0613",
        filter_dict: Mapping[str, Any] | None = None,
        exclude_filter: bool = True,
    ) -> None:
        _check_at_least(0, max_tokens_per_message=max_tokens_per_message, max_tokens=max_tokens, min_tokens=min_tokens)
        if min_tokens is not None and max_tokens is not None and min_tokens > max_tokens:
            raise ConfigError(f"`min_tokens` ({min_tokens}) cannot be more than `max_tokens` ({max_tokens}).")
        self._max_tokens_per_message = max_tokens_per_message
        self._max_tokens = max_tokens
        self._min_tokens = min_tokens
        self._model = model
        self._filter_dict, self._exclude_filter = filter_dict, exclude_filter

    def apply_transform(self, messages: list[Message]) -> list[Message]:
        """Copies of the latest messages, cut to fit the limits on tokens."""
        if not util.min_tokens_reached(messages, self._min_tokens):
            return messages
        messages = copied(list(messages))
        start = self._cut_from_the_end(messages)
        return messages[_whole_exchanges_from(messages, start) :]

    def get_logs(
        self, pre_transform_messages: list[Message], post_transform_messages: list[Message]
    ) -> tuple[str, bool]:
        """A line that says how many tokens were kept, and whether any were dropped."""
        before, after = (sum(map(self._size, group)) for group in (pre_transform_messages, post_transform_messages))
        return f"Kept {after} of {before} tokens.", after < before

    def _cut_from_the_end(self, messages: list[Message]) -> int:
        """Gives the position of the oldest message that fits."""
        left = self._max_tokens
        for position in reversed(range(len(messages))):
            message = messages[position]
            if _applies_to(message, self._filter_dict, self._exclude_filter):
                limit = self._size(message) if self._max_tokens_per_message is None else self._max_tokens_per_message
                if left is not None and left < limit:
                    self._cut(message, left)
                    return position
                self._cut(message, limit)
            if left is not None:
                left -= self._size(message)
        return 0

    def _cut(self, message: Message, limit: int) -> None:
        cut = partial(first_tokens, model=self._model)
        message["content"] = _with_text(message["content"], partial(cut, limit=limit))
        # These, not the joined content, are what a model is sent. The short ones leave their share to the rest.
        results = sorted(message.get("tool_responses") or (), key=self._size)
        for done, result in enumerate(results):
            result["content"] = _with_text(result.get("content"), partial(cut, limit=limit // (len(results) - done)))
            limit -= self._size(result)

    def _size(self, message: Message) -> int:
        return sum(count_tokens(text, self._model) for text in util._texts(message.get("content")))


class TextMessageCompressor:
    """Shortens each message's text with `text_compressor`. With a `cache`, each text is compressed once."""

    def __init__(
        self,
        text_compressor: TextCompressor | None = None,
        min_tokens: int | None = None,
        compression_params: Mapping[str, Any] | None = None,
        cache: AbstractCache | None = None,
        filter_dict: Mapping[str, Any] | None = None,
        exclude_filter: bool = True,
    ) -> None:
        if text_compressor is None:
            raise explain_missing("agentflow.agentchat.contrib.capabilities.text_compressors", "LLMLingua")
        _check_at_least(1, min_tokens=min_tokens)
        self._text_compressor = text_compressor
        self._compression_params = dict(compression_params or {})
        self._min_tokens, self._cache = min_tokens, cache
        self._filter_dict, self._exclude_filter = filter_dict, exclude_filter

    def apply_transform(self, messages: list[Message]) -> list[Message]:
        """The messages, with the text compressed in those that the filter selects."""
        if not util.min_tokens_reached(messages, self._min_tokens):
            return messages
        return [
            {**message, "content": _with_text(message["content"], self._compress)}
            if _applies_to(message, self._filter_dict, self._exclude_filter)
            else message
            for message in messages
        ]

    def get_logs(
        self, pre_transform_messages: list[Message], post_transform_messages: list[Message]
    ) -> tuple[str, bool]:
        """A line with the tokens before and after, and whether any were saved."""
        before, after = (
            sum(util.count_text_tokens(message.get("content")) for message in group)
            for group in (pre_transform_messages, post_transform_messages)
        )
        return f"Compressed {before} tokens to {after}.", after < before

    def _compress(self, text: str) -> str:
        if not text:
            return text
        key = json.dumps([type(self._text_compressor).__name__, self._compression_params, text], default=repr)
        if kept := util.cache_content_get(self._cache, key):
            return str(kept[0])
        shorter: str = self._text_compressor.compress_text(text, **self._compression_params)["compressed_prompt"]
        util.cache_content_set(self._cache, key, shorter)
        return shorter


class TextMessageContentName:
    """Writes each speaker's name into the text, for models that ignore a message's `name`."""

    def __init__(
        self,
        position: str = "start",
        format_string: str = "{name}:\n",
        deduplicate: bool = True,
        filter_dict: Mapping[str, Any] | None = None,
        exclude_filter: bool = True,
    ) -> None:
        if position not in ("start", "end"):
            raise ConfigAssertion(f"`position` must be 'start' or 'end', not {position!r}.")
        if "{name}" not in format_string:
            raise ConfigAssertion("`format_string` must contain {name}.")
        self._position, self._format_string, self._deduplicate = position, format_string, deduplicate
        self._filter_dict, self._exclude_filter = filter_dict, exclude_filter

    def apply_transform(self, messages: list[Message]) -> list[Message]:
        """The messages, with the speaker's name in the text of those that the filter selects."""
        return [
            {**message, "content": _with_text(message["content"], partial(self._signed, message["name"]))}
            if message.get("name") and _applies_to(message, self._filter_dict, self._exclude_filter)
            else message
            for message in messages
        ]

    def get_logs(
        self, pre_transform_messages: list[Message], post_transform_messages: list[Message]
    ) -> tuple[str, bool]:
        """A line that says how many messages got a name, and whether any did."""
        changed = sum(old != new for old, new in zip(pre_transform_messages, post_transform_messages, strict=False))
        return f"Added the speaker's name to {changed} messages.", changed > 0

    def _signed(self, name: str, text: str) -> str:
        label = self._format_string.format(name=name)
        at_start = self._position == "start"
        if not text or (self._deduplicate and (text.startswith(label) if at_start else text.endswith(label))):
            return text
        return label + text if at_start else text + label


def _check_at_least(minimum: int, **limits: int | None) -> None:
    for name, value in limits.items():
        if value is not None and value < minimum:
            raise ConfigError(f"`{name}` must be None or at least {minimum}, not {value}.")


def _applies_to(message: Message, filter_dict: Mapping[str, Any] | None, exclude: bool) -> bool:
    has_text = util.is_content_right_type(message.get("content"))
    return has_text and util.should_transform_message(message, filter_dict, exclude)


def _with_text(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return change(content)
    if isinstance(content, list):
        return [_with_text(part, change) for part in content]
    if isinstance(content, dict) and "text" in content:
        return {**content, "text": _with_text(content["text"], change)}
    return content


def _is_result(message: Message) -> bool:
    return message.get("role") in ("tool", "function") or bool(message.get("tool_responses"))


def _without(names: Sequence[str], messages: list[Message]) -> list[Message]:
    kept, start = [], 0
    while start < len(messages):
        exchange = messages[start : _past_results(messages, start + 1)]
        if not any(message.get("name") in names for message in exchange):
            kept += exchange
        start += len(exchange)
    return kept


def _past_results(messages: Sequence[Message], position: int) -> int:
    while position < len(messages) and _is_result(messages[position]):
        position += 1
    return position


def _whole_exchanges_from(messages: Sequence[Message], start: int) -> int:
    """Move a cut off a tool's results: past them, or back to their call if they are the newest messages."""
    later = _past_results(messages, start)
    if later < len(messages) or later == start:
        return later
    while start > 0 and _is_result(messages[start]):
        start -= 1
    return start
