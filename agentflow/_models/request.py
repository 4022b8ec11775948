"""A request fitted to one model, in terms that no single API owns."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from .._values.calls import ModelRequest
from .._values.errors import ConfigError
from .._values.messages import Message, copied, text_of
from .built_in_tools import built_in_tools
from .config import LIMIT_NAMES, Target
from .effort import fit_effort
from .history import GO_ON, History, with_instruction
from .quirks import KNOWN, SAMPLING, SYSTEM, Quirks, check_honoured
from .schemas import Schema, closed, inlined, unions_in, with_items

ANTHROPIC_MAX_UNIONS = 16

_TOOL_PARAMETERS = ("tool_choice", "parallel_tool_calls")
_BLIND_TO_REFERENCES = re.compile(r"(?i)gpt-oss|llama|qwen|qwq|glm|minimax|nova-|[a-z]stral|gemma")
"""Models whose chat templates leave out a tool's `$defs`."""
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True, slots=True)
class Output:
    """The JSON that a reply must be. With no schema, any object will do."""

    schema: Schema | None
    name: str = "output"
    strict: bool = False


@dataclass(slots=True)
class Draft:
    model: str
    quirks: Quirks
    origin: str
    url: str
    tools: list[Message]
    parameters: dict[str, Any]
    """In Chat Completions' names. The API's module may take them apart."""
    limit: int | None
    stream: bool
    output: Output | None = None
    instructions: list[str] = field(default_factory=list)
    """These are added to the system message."""
    least_limit: int = 0
    """The API refuses an output limit below this."""
    messages: list[Message] = field(init=False)
    history: History = field(init=False)

    def copy(self) -> Draft:
        """For one call, which adds its messages."""
        where = self.model, self.quirks, self.origin, self.url
        return Draft(
            *where, self.tools, copied(self.parameters), self.limit, self.stream, self.output, self.instructions
        )

    @property
    def is_anthropics(self) -> bool:
        """Anthropic's rules hold: for the output limit, for schemas and for the tokens that tools add."""
        return self.quirks.api == "messages" or (self.quirks.api == "converse" and "claude" in self.model)

    def drop(self, *names: str) -> None:
        for name in names:
            value = self.parameters.pop(name, None)
            self._refuse_to_lose(name, value)
            if value is not None:
                warn_once(self.model, f"The model {self.model!r} does not take `{name}` here, so it is not sent.")

    def drop_the_rest(self) -> None:
        """What an API's module has left. Only tuning that the API lacks, or a key that no API has, may be lost."""
        check_honoured(self.parameters, self.quirks.api)
        for name, value in self.parameters.items():
            self._refuse_to_lose(name, value)
            if value is not False or name == "parallel_tool_calls":
                advice = "" if name in KNOWN else " To send it all the same, put it in `extra_body`."
                text = f"The {self.quirks.api.title()} API has no `{name}`, so it is not sent to {self.model!r}."
                warn_once(self.model, text + advice)
        self.parameters.clear()

    def _refuse_to_lose(self, name: str, value: Any) -> None:
        """Without one of these, the reply would not be of the kind that the program asked for."""
        if name in ("stop", "stop_sequences", "n", "tool_choice") and value and value not in (1, "auto"):
            raise ConfigError(
                f"agentflow cannot send this `{name}` to {self.model!r} on the {self.quirks.api.title()} API with "
                "these settings. Give it only to the entries that take it."
            )

    def take(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Remove these parameters, and return them under an API's own names."""
        return {theirs: self.parameters.pop(ours) for ours, theirs in names.items() if ours in self.parameters}


def warn_once(model: str, text: str) -> None:
    if (model, text) not in _warned:
        _warned.add((model, text))
        warnings.warn(text, stacklevel=3)


def draft_for(
    target: Target, quirks: Quirks, request: ModelRequest, histories: dict[str, History], *, stream: bool
) -> Draft:
    """`request.options` holds the tools and functions that apply to this target."""
    tools, functions = request.options.get("tools") or (), request.options.get("functions")
    if (tools or functions) and _are_hidden(target.config.get("hide_tools"), tools, request.messages):
        tools, functions = (), None
    # An agent asks with the same settings call after call, so they are fitted once.
    settings = [quirks, tools, functions, request.output_schema]
    known, made = target.prepared.get(stream, (None, None))
    if settings != known:
        made = _without_messages(target, quirks, list(tools), functions, request.output_schema, stream=stream)
        target.prepared[stream] = copied(settings), made
    draft: Draft = made.copy()

    # No message has an empty origin, so none keeps its reasoning.
    replayed = draft.origin if draft.quirks.reasoning != "none" else ""
    rules = (draft.quirks, replayed, bool(draft.tools), request.is_in_group)
    history = histories.pop(draft.origin, None)  # It is taken out, so that no other thread extends it meanwhile.
    if history is None or history.rules != rules or not history.is_continued_by(request.messages):
        history = History(*rules)
    history.extend(request.messages)
    draft.history, draft.messages = history, history.fitted or [{"role": "user", "content": GO_ON}]
    histories[draft.origin] = history
    for instruction in draft.instructions:
        draft.messages = with_instruction(draft.messages, instruction)
    return draft


def _without_messages(
    target: Target, quirks: Quirks, tools: list[Message], functions: Any, schema: Schema | None, *, stream: bool
) -> Draft:
    if (tools or functions) and target.config.get("native_tool_calls") is False:
        raise ConfigError(
            "agentflow does not support `native_tool_calls=False`, which describes tools in the prompt. "
            "Remove it, and use a model that can call tools."
        )
    endpoint, parameters = target.endpoint, dict(target.parameters)
    parameters.pop("extra_body", None)
    built_in = parameters.pop("built_in_tools", None)
    if built_in and quirks.api == "chat" and endpoint.provider.name in ("openai", "azure.ai.openai"):
        quirks = replace(quirks, api="responses")
    fit_effort(parameters, quirks, target.own_limit)
    quirks = _for_api(quirks, parameters, has_tools=bool(tools or functions))
    if built_in:
        tools += built_in_tools(built_in, quirks.api, target.model)
    draft = Draft(
        model=endpoint.model_name(target.model, quirks),
        quirks=quirks,
        origin=f"{endpoint.provider.name} {endpoint.host} {quirks.api} {target.model}",
        url=endpoint.url(quirks.api, target.model, quirks, stream=stream),
        tools=tools,
        parameters=parameters,
        limit=target.own_limit,
        stream=stream,
    )
    _fit_tools(draft, functions)
    _fit_parameters(draft)
    if quirks.api != "chat":
        draft.instructions += [text_of(parameters.pop(name)) for name in SYSTEM if name in parameters]
    # Whether to ask for the usage is ours to decide, since some servers refuse that.
    options = dict(target.config.get("stream_options") or ())
    options.pop("include_usage", None)
    if options and stream and quirks.api in ("chat", "responses"):
        parameters["stream_options"] = options
    if schema or "response_format" in parameters:
        _fit_output(draft, schema)
    return draft


def _are_hidden(rule: Any, tools: Sequence[Message], messages: list[Message]) -> bool:
    """AutoGen's `hide_tools`, for small models that would call a tool for ever."""
    if rule in (None, "never"):
        return False
    called = {call["function"]["name"] for message in messages for call in message.get("tool_calls") or ()}
    offered = {tool["function"]["name"] for tool in tools if "function" in tool}
    return bool(called & offered) if rule == "if_any_run" else offered <= called


def _for_api(quirks: Quirks, parameters: dict[str, Any], *, has_tools: bool) -> Quirks:
    effort = parameters.get("reasoning_effort")
    needs_responses = quirks.tools_api == "responses" or (quirks.tools_api == "responses_with_effort" and effort)
    if needs_responses and has_tools and quirks.api == "chat" and effort != "none":
        quirks = replace(quirks, api="responses")
    if quirks.reasons and effort not in (None, "none"):
        quirks = replace(quirks, refused=quirks.refused | SAMPLING)
    return quirks if quirks.api == "chat" else _beyond_chat(quirks)


@lru_cache(maxsize=64)
def _beyond_chat(quirks: Quirks) -> Quirks:
    """What every other API demands, whichever row or override chose it."""
    quirks = replace(quirks, names="text", functions=False, call_ids="unique")
    return quirks if quirks.api == "responses" else replace(quirks, strict_turns=True)


def _fit_tools(draft: Draft, functions: Any) -> None:
    parameters, quirks = draft.parameters, draft.quirks
    if not all(isinstance(tool, Mapping) for tool in (*draft.tools, *(functions or ()))):
        raise ConfigError("Each item of `tools` and `functions` must be a dict that describes it.")
    if functions and quirks.functions:
        parameters["functions"] = [_fitted_function(function, draft) for function in functions]
    else:
        draft.tools += [{"type": "function", "function": function} for function in functions or ()]
        if (choice := parameters.pop("function_call", None)) and functions:
            parameters["tool_choice"] = choice if isinstance(choice, str) else {"type": "function", "function": choice}
    if not draft.tools:
        for name in _TOOL_PARAMETERS:
            parameters.pop(name, None)
    if not quirks.forced_tools and parameters.get("tool_choice") not in (None, "auto", "none"):
        draft.drop("tool_choice")
    draft.tools = [
        tool | {"function": _fitted_function(tool["function"], draft)} if "function" in tool else tool
        for tool in draft.tools
    ]


def _fitted_function(function: Message, draft: Draft) -> Message:
    fitted = dict(function)
    if not draft.quirks.strict_tools:
        fitted.pop("strict", None)
    if isinstance(schema := fitted.get("parameters"), dict):
        fitted["parameters"] = with_items(inlined(schema) if _BLIND_TO_REFERENCES.search(draft.model) else schema)
    return fitted


def _fit_parameters(draft: Draft) -> None:
    parameters, quirks = draft.parameters, draft.quirks
    if "n" in quirks.refused and parameters.get("n") == 1:
        del parameters["n"]
    draft.drop(*sorted(quirks.refused.intersection(parameters)))
    if "seed" in parameters:
        parameters[quirks.seed_name] = parameters.pop("seed")
    if "max_completion_tokens" in parameters and quirks.limit_name == "as_given":
        draft.quirks = replace(quirks, limit_name="max_completion_tokens")
    for name in LIMIT_NAMES:
        parameters.pop(name, None)


def _fit_output(draft: Draft, schema: Schema | None) -> None:
    quirks, given = draft.quirks, draft.parameters.pop("response_format", None)
    mode = quirks.schema if quirks.schema_with_tools or not draft.tools else "prompt"
    is_wire_format = not schema and isinstance(given, Mapping) and given.get("type") not in (None, "object")
    if is_wire_format and quirks.api == "chat":
        is_plain_json = given["type"] == "json_object" and (quirks.schema_with_tools or not draft.tools)
        if mode == "native" or is_plain_json or given["type"] == "text":
            draft.parameters["response_format"] = given
            return
    if (wanted := Output(schema) if schema else _output_of(given)) is None:
        return
    if mode in ("native", "described"):
        draft.output = _native_output(wanted, quirks.api)
    elif mode == "object":
        draft.output = Output(None)
    if mode != "native" or draft.output is None or draft.output.schema is None:
        draft.instructions.append(_instruction(wanted.schema))


def _output_of(given: Any) -> Output | None:
    if not isinstance(given, Mapping):
        return Output(given.model_json_schema(), re.sub(r"[^a-zA-Z0-9_-]", "_", given.__name__)[:64])
    match given.get("type"):
        case "text":
            return None
        case "json_object":
            return Output(given.get("schema"))
        case "json_schema":
            details = given.get("json_schema") or given
            return Output(details.get("schema"), details.get("name", "output"))
    return Output(dict(given))


def _native_output(wanted: Output, api: str) -> Output | None:
    if api == "gemini":
        return wanted
    is_anthropic = api in ("messages", "converse")
    strict = wanted.schema and closed(wanted.schema, bounds=not is_anthropic, recursion=not is_anthropic)
    if strict and not (is_anthropic and unions_in(strict) > ANTHROPIC_MAX_UNIONS):
        return Output(strict, wanted.name, strict=True)
    return None if is_anthropic else replace(wanted, schema=with_items(wanted.schema))


def _instruction(schema: Schema | None) -> str:
    text = "Give your answer as one JSON object, with nothing before or after it."
    return f"{text} It must follow this JSON schema:\n{json.dumps(schema, ensure_ascii=False)}" if schema else text
