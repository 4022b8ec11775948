"""AG2's `LLMConfig`: an `llm_config` dict with a constructor, filters and a `with` block."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, Self

from ._values.errors import ConfigError
from ._values.left_out import NO_SUBMODULES, explaining_missing
from ._values.messages import copied

__all__ = ["LLMConfig"]
__path__ = NO_SUBMODULES

_SHARED_OPTIONS = {
    *("temperature", "top_p", "max_tokens", "seed", "response_format", "tools", "functions", "parallel_tool_calls"),
    *("timeout", "cache_seed", "check_every_ms", "allow_format_str_template", "routing_method"),
}
_SECRET = re.compile(r"key|secret|password|credential|headers|query|token$", re.IGNORECASE)
_entered: ContextVar[tuple[LLMConfig, ...]] = ContextVar("agentflow_llm_config", default=())


class _Entry(dict[str, Any]):
    """One model. Its keys can be read as attributes, and its secrets do not print."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This config_list entry has no {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return repr(_masked(self))

    def model_dump(self, **_: Any) -> dict[str, Any]:
        """The entry as a plain dict."""
        return copied(dict(self))


class LLMConfig(MutableMapping[str, Any]):
    """Models to try in order, and options for all of them.

    `LLMConfig({"model": "a"}, {"model": "b"}, temperature=0)`, `LLMConfig(config_list=[...])` and
    `LLMConfig(model="a", api_key=...)` all work. `dict(config)` is the same as an `llm_config` dict.

    Beside the keys that the manual's page on models lists, a config may have these:

    - `max_response_bytes` (64 MiB): a longer response is an error.
    - `default_headers`, `default_query`: the same as `extra_headers` and `extra_query`.
    - `filter_func(context, response)`: a reply that it rejects moves on to the next entry.
    - `routing_method`: `"round_robin"` starts each call at the next entry.
    - `context`, `allow_format_str_template`: AutoGen's templates for a message's content.
    - `hide_tools`: `"if_any_run"` or `"if_all_run"` stops offering tools to a model that would call them for ever.
    - `organization`, `project`: OpenAI's, by default from `OPENAI_ORG_ID` and `OPENAI_PROJECT_ID`.

    `trim` leaves out the oldest turns, then the oldest carryover, then the middle of the longest texts. Its summary is
    held to 2,000 tokens. If the provider still reports an overflow, the request is cut further, up to eight times.
    """

    _values: dict[str, Any]

    def __init__(self, *configs: Mapping[str, Any] | Iterable[Mapping[str, Any]], **options: Any) -> None:
        given = (*configs, options.pop("config_list", None) or ())
        entries = [entry for group in given for entry in _entries(group)]
        options = {key: copied(value) for key, value in options.items() if value is not None}
        if not entries and "model" in options:
            entries = [_Entry({key: options.pop(key) for key in list(options) if key not in _SHARED_OPTIONS})]
        if not entries:
            raise ConfigError("LLMConfig needs at least one model, as in LLMConfig({'model': 'gpt-4o'}).")
        object.__setattr__(self, "_values", {**options, "config_list": entries})

    @classmethod
    def ensure_config(cls, config: Mapping[str, Any] | Iterable[Mapping[str, Any]], /) -> Self:
        """A new `LLMConfig` from another, an `llm_config` dict, one entry or a list of them."""
        return cls(**config) if isinstance(config, Mapping) and "config_list" in config else cls(config)

    @classmethod
    def from_json(
        cls,
        *,
        env: str | None = None,
        path: str | os.PathLike[str] | None = None,
        file_location: str | None = None,
        filter_dict: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Read the models as `config_list_from_json` does. Other arguments are options."""
        from .oai.openai_utils import config_list_from_json

        if (env is None) == (path is None):
            raise ConfigError("LLMConfig.from_json takes either `env` or `path`.")
        return cls(config_list_from_json(env or path or "", file_location, filter_dict), **kwargs)

    def where(self, *, exclude: bool = False, **kwargs: Any) -> Self:
        """A copy with only the models that match, or with `exclude` only the others."""
        from .oai.openai_utils import filter_config

        entries = filter_config(self["config_list"], kwargs, exclude)
        if not entries:
            raise ConfigError(f"No model is left by the filter {_masked(kwargs)}.")
        return type(self)(**{**self, "config_list": entries})

    @classmethod
    def get_current_llm_config(cls, llm_config: Any = None) -> Any:
        """`llm_config` if it is given, or else a copy of the config whose `with` block this is in, or None."""
        if llm_config is not None:
            return llm_config
        entered = _entered.get()
        return entered[-1].copy() if entered else None

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def model_dump(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Plain dicts and lists, with the keys in the clear."""
        return copied({**self, "config_list": [dict(entry) for entry in self["config_list"]]})

    def model_dump_json(self, *_: Any, **__: Any) -> str:
        """The result of `model_dump`, as JSON text."""
        return json.dumps(self.model_dump())

    def copy(self) -> Self:
        """A new config with the same settings."""
        return type(self)(**self)

    def deepcopy(self, memo: object = None) -> Self:
        """The same as `copy`."""
        return self.copy()

    __copy__ = copy
    __deepcopy__ = deepcopy

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = _entries(value) if key == "config_list" else value

    def __delitem__(self, key: str) -> None:
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and (name in self._values or name in _SHARED_OPTIONS):
            return self._values.get(name, [] if name in ("tools", "functions") else None)
        raise AttributeError(f"LLMConfig has no {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __repr__(self) -> str:
        return f"LLMConfig({', '.join(f'{key}={value!r}' for key, value in _masked(self._values).items())})"


def _entries(group: Any) -> list[_Entry]:
    entries = list(group) if isinstance(group, Iterable) and not isinstance(group, Mapping) else [group]
    for entry in entries:
        if not isinstance(entry, Mapping):
            raise ConfigError(f"Each model of an LLMConfig must be a dict, not {type(entry).__name__}.")
        if "config_list" in entry:
            raise ConfigError("This dict is a whole llm_config, not one model: write LLMConfig(**config).")
    return [_Entry(copied(dict(entry))) for entry in entries]


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: "**********" if _SECRET.search(str(key)) else _masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return re.sub(r"://[^/\s]*@", "://**********@", value) if isinstance(value, str) else value


__getattr__ = explaining_missing(__name__)
