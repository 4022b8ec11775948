"""Azure's deployments on both of its APIs, through the public API."""

import re

import pytest

from tests.models.calling import error
from tests.models.test_contract import TWO_CALLS, Verdict, agent, run, with_add
from tests.models.vendors import Vendor, chat, responses
from tests.support.lab import entry

pytestmark = pytest.mark.anyio

_PATH = re.compile(
    r"/openai/(?:v1/(?:responses|chat/completions)|deployments/([\w.-]+)/chat/completions\?api-version=[\w-]+)"
)
DATED = {"api_version": "2024-10-21"}


class Resource(Vendor):
    """One deployment, which the path names on the dated API and the body on the other."""

    def __init__(self, deployment, *script, has_chat=True):
        super().__init__("responses", *script)
        self.deployment, self.has_chat, self.paths = deployment, has_chat, []

    def config(self, path="", **more):
        url = f"http://127.0.0.1:{self._server.server_port}{path}"
        return super().config(api_type="azure", base_url=url, **more)

    def respond(self, path, headers, body):
        self.paths.append(path)
        if not (match := _PATH.fullmatch(path)) or headers.get("api-key") != self.key:
            return error(404, "Resource not found")
        if (match[1] or body["model"]) != self.deployment:
            return error(404, code="DeploymentNotFound")
        is_chat = "/chat/" in path
        if is_chat and not self.has_chat:
            return error(400, "The chatCompletion operation does not work with the specified model, o3-pro.")
        self.name, self.api = ("openai", chat) if is_chat else ("responses", responses)
        as_openai = "/v1/chat/completions" if is_chat else "/v1/responses"
        return super().respond(as_openai, {"authorization": f"Bearer {self.key}"}, body)


async def reply_of(config):
    return (await run(entry(agent("user"), agent("bot", config)))).summary


@pytest.mark.parametrize("version", [{}, DATED], ids=["v1", "dated"])
@pytest.mark.parametrize(("model", "api"), [("gpt-4o", "/chat/completions"), ("o3-pro", "/responses")])
@pytest.mark.parametrize("deployment", ["prod", "prod-1.2"])
@pytest.mark.parametrize("place", ["key", "url"])
async def test_the_deployment_is_the_one_that_was_named(place, deployment, model, api, version):
    named = {"azure_deployment": deployment} if place == "key" else {"path": f"/openai/deployments/{deployment}"}
    with Resource(deployment) as azure:
        assert await reply_of(azure.config(model=model, **named, **version)) == "fine"
    assert api in azure.paths[-1]


async def test_dots_stay_where_there_is_no_version():
    with Resource("gpt-4.1") as azure:
        assert await reply_of(azure.config(model="gpt-4.1", azure_deployment="gpt-4.1")) == "fine"
    assert len(azure.paths) == 1


@pytest.mark.parametrize(
    "path",
    [
        "/openai/",
        "/openai/v1/",
        "/openai/v1/responses",
        "/openai/v1/chat/completions",
        "/openai/responses?api-version=2025-04-01-preview",
        "/openai/deployments/o3-pro/chat/completions?api-version=2025-01-01-preview",
    ],
)
async def test_a_whole_target_uri_is_a_base_url(path):
    with Resource("o3-pro") as azure:
        assert await reply_of(azure.config(path, model="o3-pro")) == "fine"
    assert azure.paths == ["/openai/v1/responses"]


async def test_a_deployment_without_chat_completions_is_found_out_once():
    with Resource("prod", has_chat=False) as azure:
        assert [await reply_of(azure.config(model="prod", **DATED)) for _ in range(2)] == ["fine", "fine"]
    assert azure.paths[1:] == ["/openai/v1/responses"] * 2


@pytest.mark.parametrize("stream", [False, True])
async def test_tools_reasoning_and_structured_output_on_responses(stream):
    with Resource("prod", TWO_CALLS, '{"score": 7}') as azure:
        config = azure.config(model="gpt-6", azure_deployment="prod", stream=stream, **DATED)
        result = await run(entry(*with_add(agent("bot", config), agent("user")), max_turns=2, output_type=Verdict))
    assert (result.output, azure.seen[1].results) == (Verdict(score=7), ["3", "70"])
    assert any(signature in azure.seen[1].text for signature in azure.signatures)
