"""Where a key from the environment may go. A mock stands in for the network, so nothing reaches these hosts."""

import os
from pathlib import Path

import httpx
import pytest

from agentflow import ConfigError, ModelAccessDenied, config_list_from_dotenv, config_list_openai_aoai
from tests.models.calling import create
from tests.models.vendors import ALL

pytestmark = pytest.mark.anyio

OTHERS = ("AZURE_OPENAI_AD_TOKEN", "ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")
VENDORS = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "responses": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "azure": ("https://mine.openai.azure.com", "AZURE_OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "google": ("https://generativelanguage.googleapis.com/v1beta", "GOOGLE_GEMINI_API_KEY"),
    "google_openai": ("https://generativelanguage.googleapis.com/v1beta/openai", "GOOGLE_GEMINI_API_KEY"),
    "openrouter": ("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "deepseek": ("https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    "groq": ("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "mistral": ("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "together": ("https://api.together.xyz/v1", "TOGETHER_API_KEY"),
    "cerebras": ("https://api.cerebras.ai/v1", "CEREBRAS_API_KEY"),
    "cohere": ("https://api.cohere.ai/compatibility/v1", "COHERE_API_KEY"),
    "ollama": ("http://localhost:11434", "OLLAMA_API_KEY"),
    "vllm": ("http://localhost:8000/v1", "VLLM_API_KEY"),
    "llama.cpp": ("http://localhost:8080/v1", "LLAMA_API_KEY"),
}
SECOND_NAMES = ("GEMINI_API_KEY", "GOOGLE_API_KEY", "AWS_BEARER_TOKEN_BEDROCK")


@pytest.fixture(autouse=True)
def every_key(monkeypatch):
    for name in (*OTHERS, *SECOND_NAMES, *(name for _, name in VENDORS.values())):
        monkeypatch.setenv(name, f"value-of-{name}")


async def refused(**config):
    """The headers that a server saw, and the error that its 401 became."""
    seen = []

    def refuse(request):
        seen.extend(request.headers.values())
        return httpx.Response(401, json={"error": {"message": "Who are you?"}})

    with pytest.raises(ModelAccessDenied) as caught:
        await create({"model": "m", "price": [0, 0], "http_client": httpx.MockTransport(refuse)} | config)
    return " ".join(seen), str(caught.value)


@pytest.mark.parametrize("api_type", ALL)
async def test_another_server_gets_no_key_and_its_401_says_to_pass_one(api_type):
    headers, error = await refused(api_type=api_type, base_url="https://other.test/v1")
    assert "value-of" not in headers
    assert "pass `api_key`" in error


@pytest.mark.parametrize("api_type", ALL)
async def test_the_vendor_gets_its_own_key(api_type):
    url, variable = VENDORS[api_type]
    headers, error = await refused(api_type=api_type, base_url=url)
    assert f"value-of-{variable}" in headers
    assert "pass `api_key`" not in error


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        ("https://eu.api.openai.com/v1", True),
        ("https://gateway.test:443/openai", True),
        ("https://gateway.test/groq/v1", False),
        ("https://gateway.test/openai2/v1", False),
        ("https://gateway.test:8443/openai/v1", False),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.other.test/v1", False),
        ("https://api.groq.com/openai/v1", False),
        ("http://127.0.0.1:11434/v1", False),
    ],
)
async def test_openais_key_goes_to_openai_and_to_its_own_variables_address(url, is_sent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.test/openai/v1")
    monkeypatch.delenv("GROQ_API_KEY")
    monkeypatch.delenv("OLLAMA_API_KEY")
    headers, _ = await refused(base_url=url)
    assert ("value-of-OPENAI" in headers) is is_sent


def test_the_dotenv_helper_gives_openais_key_to_no_other_server():
    Path(".env").touch()
    models = {"a": {"base_url": "https://other.test"}, "b": {"api_type": "anthropic"}, "c": {"tags": ["x"]}}
    keys = {entry["model"]: entry.get("api_key") for entry in config_list_from_dotenv(".env", models)}
    assert (keys["a"], keys["b"], keys["c"]) == (None, None, os.environ["OPENAI_API_KEY"])


def test_a_file_of_addresses_does_not_get_the_environments_key():
    Path("base_openai.txt").write_text("https://other.test/v1")
    with pytest.raises(ConfigError, match=r"OPENAI_API_KEY is not sent.*key_openai\.txt"):
        config_list_openai_aoai(exclude="aoai")
    Path("key_openai.txt").write_text("its-own")
    assert config_list_openai_aoai(exclude="aoai") == [{"api_key": "its-own", "base_url": "https://other.test/v1"}]
