"""Building a `config_list` from files and environment variables, and filtering one."""

from __future__ import annotations

import errno
import json
import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from .._models.endpoints import is_own_address, takes_openai_key
from .._values.errors import ConfigAssertion, ConfigError
from .._values.left_out import NO_SUBMODULES, explaining_missing
from ._config_files import load_env_file, parse_config_list, read_text

__all__ = [
    "DEFAULT_AZURE_API_VERSION",
    "NON_CACHE_KEY",
    "config_list_from_dotenv",
    "config_list_from_json",
    "config_list_from_models",
    "config_list_gpt4_gpt35",
    "config_list_openai_aoai",
    "filter_config",
    "get_config",
    "get_config_list",
    "get_first_llm_config",
    "get_key",
]
__path__ = NO_SUBMODULES

DEFAULT_AZURE_API_VERSION = "2024-02-01"
NON_CACHE_KEY = [
    "api_key",
    "base_url",
    "api_type",
    "api_version",
    "azure_ad_token",
    "azure_ad_token_provider",
    "credentials",
    "tool_config",
]

_Config = dict[str, Any]
_DEFAULT_MODELS = ("gpt-4", "gpt-3.5-turbo")
_log = logging.getLogger(__name__)


def config_list_from_json(
    env_or_file: str | os.PathLike[str], file_location: str | None = "", filter_dict: Mapping[str, Any] | None = None
) -> list[_Config]:
    """The models in the environment variable of this name (JSON, or a file's path), or else in the file."""
    name = os.fspath(env_or_file)
    setting = os.environ.get(name)
    path = setting or os.path.join(file_location or "", name)
    if setting and not os.path.exists(setting):
        if "{" not in setting and "[" not in setting:
            raise ConfigError(f"The environment variable {name} holds neither JSON nor the path of a file.")
        configs = parse_config_list(setting, f"The environment variable {name}")
    elif os.path.exists(path):
        configs = parse_config_list(read_text(path), path)
    elif "{" in name:
        raise ConfigError("config_list_from_json takes the name of a variable or a file, not the JSON itself.")
    else:
        raise FileNotFoundError(errno.ENOENT, "No environment variable or file has this name", path)
    return filter_config(configs, filter_dict)


def filter_config(
    config_list: list[_Config], filter_dict: Mapping[str, Any] | None, exclude: bool = False
) -> list[_Config]:
    """The entries that have one of the accepted values for every key, or with `exclude` the others."""
    if not filter_dict:
        return config_list
    return [
        config
        for config in config_list
        if all(_accepted(config.get(key), values) for key, values in filter_dict.items()) != exclude
    ]


def _accepted(value: Any, accepted: Any) -> bool:
    choices = list(accepted) if isinstance(accepted, Collection) and not isinstance(accepted, str) else [accepted]
    if isinstance(value, list):
        return any(item in choices for item in value)
    return value is not None and value in choices


def get_config(
    api_key: str | None, base_url: str | None = None, api_type: str | None = None, api_version: str | None = None
) -> _Config:
    """One entry of a `config_list`, without the optional settings that are empty."""
    optional = {"base_url": base_url, "api_type": api_type, "api_version": api_version}
    return {"api_key": api_key, **{key: value for key, value in optional.items() if value}}


def get_config_list(
    api_keys: Sequence[str],
    base_urls: Sequence[str] | None = None,
    api_type: str | None = None,
    api_version: str | None = None,
) -> list[_Config]:
    """An entry for each key that is not blank."""
    if base_urls is not None and len(base_urls) != len(api_keys):
        raise ConfigAssertion(f"There are {len(api_keys)} keys but {len(base_urls)} base URLs.")
    pairs = zip(api_keys, base_urls or [""] * len(api_keys), strict=True)
    return [get_config(key, url, api_type, api_version) for key, url in pairs if key.strip()]


def config_list_openai_aoai(
    key_file_path: str | None = ".",
    openai_api_key_file: str | None = "key_openai.txt",
    aoai_api_key_file: str | None = "key_aoai.txt",
    openai_api_base_file: str | None = "base_openai.txt",
    aoai_api_base_file: str | None = "base_aoai.txt",
    exclude: str | None = None,
) -> list[_Config]:
    """Entries for OpenAI and Azure OpenAI keys, one a line, from these files or else the usual variables."""
    configs = []
    if exclude != "openai":
        configs += _entries_of("openai", key_file_path, openai_api_key_file, openai_api_base_file)
    if exclude != "aoai":
        configs += _entries_of("azure", key_file_path, aoai_api_key_file, aoai_api_base_file)
    return configs


def _entries_of(api_type: str, folder: str | None, key_file: str | None, url_file: str | None) -> list[_Config]:
    prefix = "AZURE_OPENAI" if api_type == "azure" else "OPENAI"
    saved_keys = _file_text(folder, key_file)
    saved_urls = _file_text(folder, url_file)
    keys = _lines(saved_keys, f"{prefix}_API_KEY")
    urls = _lines(saved_urls, f"{prefix}_API_BASE")
    if not keys:
        return []
    if saved_keys is None and saved_urls is not None:
        named = _lines(None, f"{prefix}_API_BASE")
        if any(url and url not in named and not is_own_address(api_type, urlsplit(url)) for url in urls):
            raise ConfigError(
                f"{prefix}_API_KEY is not sent to the address in {url_file}, which is not its vendor's. "
                f"Put that server's key in {key_file or 'a file'}, or the address in {prefix}_API_BASE."
            )
    if api_type == "azure":
        return get_config_list(keys, urls or None, "azure", DEFAULT_AZURE_API_VERSION)
    return get_config_list(keys, urls or None)


def _file_text(folder: str | None, file: str | None) -> str | None:
    if folder is None or not file or not os.path.exists(os.path.join(folder, file)):
        return None
    return read_text(os.path.join(folder, file))


def _lines(text: str | None, variable: str) -> list[str]:
    if text is None:
        text = os.environ.get(variable, "")
    return [line.strip() for line in text.strip().splitlines()]


def config_list_from_models(
    key_file_path: str | None = ".",
    openai_api_key_file: str | None = "key_openai.txt",
    aoai_api_key_file: str | None = "key_aoai.txt",
    aoai_api_base_file: str | None = "base_aoai.txt",
    exclude: str | None = None,
    model_list: Iterable[str] | None = None,
) -> list[_Config]:
    """Each model with each entry of `config_list_openai_aoai`."""
    configs = config_list_openai_aoai(
        key_file_path, openai_api_key_file, aoai_api_key_file, aoai_api_base_file=aoai_api_base_file, exclude=exclude
    )
    return [{**config, "model": model} for model in model_list for config in configs] if model_list else configs


def config_list_gpt4_gpt35(
    key_file_path: str | None = ".",
    openai_api_key_file: str | None = "key_openai.txt",
    aoai_api_key_file: str | None = "key_aoai.txt",
    aoai_api_base_file: str | None = "base_aoai.txt",
    exclude: str | None = None,
) -> list[_Config]:
    """`config_list_from_models` for GPT-4 and GPT-3.5."""
    return config_list_from_models(
        key_file_path, openai_api_key_file, aoai_api_key_file, aoai_api_base_file, exclude, _DEFAULT_MODELS
    )


def config_list_from_dotenv(
    dotenv_file_path: str | os.PathLike[str] | None = None,
    model_api_key_map: Mapping[str, Any] | None = None,
    filter_dict: Mapping[str, Any] | None = None,
) -> list[_Config]:
    """Load a `.env` file into the environment, then give an entry for each model whose key is set.

    A model maps to the name of its key's variable, or to an entry with that name as `api_key_env_var`.
    An entry that names no variable gets OPENAI_API_KEY only if its address is OpenAI's.
    """
    from dotenv import find_dotenv

    path = dotenv_file_path or find_dotenv(usecwd=True)
    if os.path.exists(path):
        load_env_file(path)
    else:
        _log.warning("Found no %s, so keys come from the environment alone.", path or ".env file")
    configs = []
    for model, given in (dict.fromkeys(_DEFAULT_MODELS, "OPENAI_API_KEY") | dict(model_api_key_map or {})).items():
        options = {"api_key_env_var": given} if isinstance(given, str) else dict(given)
        variable = options.pop("api_key_env_var", None)
        entry = {name: value for name, value in options.items() if value is not None} | {"model": model}
        key = os.environ.get(variable or "OPENAI_API_KEY", "")
        if variable is None and not takes_openai_key(entry):
            configs.append(entry)
        elif key.strip():
            configs.append({"api_key": key, **entry})
        elif model in (model_api_key_map or ()):
            _log.warning("The model %s is left out, because its key's variable is not set.", model)
    return filter_config(configs, filter_dict)


def get_first_llm_config(llm_config: Mapping[str, Any]) -> _Config:
    """A copy of the first entry, or of the config itself if it names one model."""
    entries = llm_config.get("config_list", [llm_config] if "model" in llm_config else [])
    if not entries:
        raise ConfigError("This llm_config names no model.")
    return dict(entries[0])


def get_key(config: Mapping[str, Any]) -> str:
    """A request as a cache key, without its credentials and endpoint."""
    return json.dumps({key: value for key, value in config.items() if key not in NON_CACHE_KEY}, sort_keys=True)


__getattr__ = explaining_missing(__name__)
