"""`OpenAIWrapper`: the models of an `llm_config`, whichever their provider, and what they have cost."""

from __future__ import annotations

import copy
import threading
from abc import ABCMeta
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from .._chat.model_call import call_model
from .._console.listener import report
from .._models import Models
from .._queue.participant import stock_methods
from .._run.api import awaited, blocking
from .._values.calls import ModelRequest
from .._values.errors import ConfigError
from .._values.left_out import NO_SUBMODULES, explain_missing
from .._values.messages import copied
from .._values.usage import Usage, UsageSummary, add_usage
from ._parts import TextOrMessage, TextOrParts

if TYPE_CHECKING:
    from ._response import Completion

__all__ = ["ModelClient", "OpenAIWrapper"]
__path__ = NO_SUBMODULES

_usage_lock = threading.Lock()
_GIVE_MESSAGES = ("anthropic", "bedrock", "cerebras", "cohere", "google", "groq", "mistral", "ollama", "together")


class _Response(Protocol):
    choices: list[Any]
    model: str


if TYPE_CHECKING:

    class _WithUsageKeys(ABCMeta):
        """Type checkers would demand an attribute of the protocol itself from every client."""

        RESPONSE_USAGE_KEYS: list[str]
else:
    _WithUsageKeys = type(Protocol)


class ModelClient(Protocol, metaclass=_WithUsageKeys):
    """A program's own way to call a model, named in a config by `model_client_cls`."""

    # Unlike a nested class, an alias is not demanded of a client.
    ModelClientResponseProtocol: TypeAlias = _Response  # type: ignore[misc]

    def create(self, params: dict[str, Any]) -> Any:
        """Call the model. `params` holds `messages` and the config's other keys."""

    def message_retrieval(self, response: Any) -> list[Any]:
        """The text or the message of each choice in the response."""

    def cost(self, response: Any) -> float:
        """What the response cost, in dollars."""

    @staticmethod
    def get_usage(response: Any) -> dict[str, Any]:
        """The response's `prompt_tokens`, `completion_tokens`, `total_tokens`, `cost` and `model`."""


ModelClient.RESPONSE_USAGE_KEYS = ["prompt_tokens", "completion_tokens", "total_tokens", "cost", "model"]


@stock_methods
class OpenAIWrapper:
    """Calls the models of a `config_list`, of any provider, without an agent, and counts what they cost."""

    def __init__(self, *, config_list: Any = None, **base_config: Any) -> None:
        self._models = Models({"config_list": config_list, **base_config} if config_list else base_config)
        self.wrapper_id = id(self)
        self._own_clients: list[tuple[type, dict[str, Any]]] = []
        self._usage: dict[str, UsageSummary] = {}
        self._unpriced: set[str] = set()

    def _reconfigured(self, llm_config: Mapping[str, Any]) -> OpenAIWrapper:
        """A client with another config, which goes on with this one's usage and model clients."""
        client = copy.copy(self)
        client._models = Models(llm_config)
        for model_client_cls, kwargs in self._own_clients:
            client._models.register_client(model_client_cls, **kwargs)
        return client

    @property
    def _config_list(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in config.items() if key != "api_key"} for config in self._models.configs]

    def _as_content(self, text: Any, config_index: int) -> Any:
        """Programs for AG2 read a reply of the Responses API as a list of parts."""
        configs = self._models.configs[config_index : config_index + 1]  # A resumed run may have fewer.
        if not (configs and isinstance(text, str) and str(configs[0].get("api_type")).startswith("responses")):
            return text
        return TextOrParts(text)

    def _as_summary(self, text: str) -> str:
        if not any(config.get("api_type") in _GIVE_MESSAGES for config in self._models.configs):
            return text
        return TextOrMessage(text)

    def register_model_client(self, model_client_cls: type, **kwargs: Any) -> None:
        """Serve the configs whose `model_client_cls` names this class. `kwargs` go to its constructor."""
        self._models.register_client(model_client_cls, **kwargs)
        self._own_clients = [*self._own_clients, (model_client_cls, kwargs)]

    def create(self, **config: Any) -> Any:
        """One call, with `messages` or a `prompt`. In a chat it is charged, capped and journalled like the others."""
        return blocking(self._create, config)

    async def a_create(self, **config: Any) -> Any:
        """The async form of `create`."""
        return await awaited(self._create, config)

    async def _create(self, config: dict[str, Any]) -> Completion | Any:
        from ._response import completion_of

        cache = config.pop("cache", None)
        agent = config.pop("agent", None)
        messages = config.pop("messages", None)
        if messages is None:
            if "prompt" not in config:
                raise ConfigError("OpenAIWrapper.create needs `messages` or a `prompt`.")
            messages = [{"role": "user", "content": config.pop("prompt")}]
        request = ModelRequest([_as_data(message) for message in messages], config)
        reply = await call_model(self, getattr(agent, "name", ""), request, cache)
        return completion_of(reply)

    @classmethod
    def extract_text_or_completion_object(cls, response: Any) -> list[Any]:
        """For each choice its text, or its whole message if that calls tools."""
        from ._response import texts_or_messages

        retrieve = getattr(response, "message_retrieval_function", None) or texts_or_messages
        return list(retrieve(response))

    @classmethod
    def instantiate(
        cls,
        template: str | Callable[..., str] | None,
        context: dict[str, Any] | None = None,
        allow_format_str_template: bool | None = False,
    ) -> Any:
        """Fill a template from `context`. Text is formatted only with `allow_format_str_template`."""
        if not context or template is None:
            return template
        if isinstance(template, str):
            return template.format(**context) if allow_format_str_template else template
        return template(context)

    def _count(self, usage: Usage) -> None:
        if usage.is_blank:
            return
        with _usage_lock:
            if usage.unpriced:
                self._unpriced.add(usage.model)
            for kind in ("total",) if usage.cached else ("total", "actual"):
                add_usage(self._usage.setdefault(kind, {"total_cost": 0}), usage)

    @property
    def total_usage_summary(self) -> UsageSummary | None:
        """Cost and tokens by model, with cached replies, or None before the first call."""
        with _usage_lock:
            return copied(self._usage.get("total"))

    @total_usage_summary.setter
    def total_usage_summary(self, summary: UsageSummary | None) -> None:
        self._set_usage("total", summary)

    @property
    def actual_usage_summary(self) -> UsageSummary | None:
        """Cost and tokens by model, without cached replies, or None before the first paid call."""
        with _usage_lock:
            return copied(self._usage.get("actual"))

    @actual_usage_summary.setter
    def actual_usage_summary(self, summary: UsageSummary | None) -> None:
        self._set_usage("actual", summary)

    def _set_usage(self, kind: str, summary: UsageSummary | None) -> None:
        with _usage_lock:
            if summary is None:
                self._usage.pop(kind, None)
            else:
                self._usage[kind] = {"total_cost": 0} | copied(summary)

    def clear_usage_summary(self) -> None:
        """Forget the usage that has been counted so far."""
        with _usage_lock:
            self._usage.clear()

    def print_usage_summary(self, mode: str | list[str] = ["actual", "total"]) -> None:  # noqa: B006
        """Print cost and tokens by model: "actual" leaves out cached replies, and "total" includes them."""
        kinds = [mode] if isinstance(mode, str) else mode
        titles = {"actual": "Paid for", "total": "With cached replies"}
        if not kinds or not set(kinds) <= titles.keys():
            raise ConfigError(f"`mode` is 'actual', 'total' or a list of them, not {mode!r}.")
        lines = []
        for kind in kinds:
            summary = (self.actual_usage_summary if kind == "actual" else self.total_usage_summary) or {}
            total = summary.pop("total_cost", 0)
            lines.append(f"{titles[kind]}: {_dollars(total, not self._unpriced.isdisjoint(summary))}")
            lines += [
                f"  {model}: {_dollars(row['cost'], model in self._unpriced)}, {row['prompt_tokens']} prompt and "
                f"{row['completion_tokens']} completion tokens"
                for model, row in summary.items()
            ]
        report(
            "usage_summary",
            "\n".join(lines),
            actual_usage_summary=self.actual_usage_summary,
            total_usage_summary=self.total_usage_summary,
            mode="both" if len(set(kinds)) > 1 else kinds[0],
        )


def _dollars(usd: float, is_unpriced: bool) -> str:
    if not is_unpriced:
        return f"${usd:.5f}"
    return f"${usd:.5f} + unpriced" if usd else "unpriced"


def _as_data(value: Any) -> Any:
    """Programs send a response's message back, whole or in parts."""
    if hasattr(value, "model_dump"):
        data = value.model_dump(exclude_none=True)
        if hasattr(value, "content"):
            data["content"] = value.content
        return data
    if type(value) is dict:
        return {key: _as_data(item) for key, item in value.items()}
    if type(value) is list:
        return [_as_data(item) for item in value]
    return value


def __getattr__(name: str) -> object:
    if name.endswith("LLMConfigEntry"):
        from . import _entries

        if hasattr(_entries, name):
            return getattr(_entries, name)
    raise explain_missing(__name__, name)
