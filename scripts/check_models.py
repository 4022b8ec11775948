"""Compare the quirks table, and the model names in the docs and examples, with what others publish.

The facts come from the vendors' SDKs and from pydantic-ai's profiles, so run it with their newest releases:

    uv run --upgrade-package openai --upgrade-package anthropic --with pydantic-ai-slim python scripts/check_models.py

It prints each difference, and exits with 1 if there is any. It calls no provider.
"""

import re
import sys
import typing
from pathlib import Path

from anthropic.types import Model as AnthropicModel
from openai.types import ChatModel
from pydantic_ai.models import known_model_names
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from agentflow._models.output_limit import listed_maximum
from agentflow._models.quirks import quirks_of

ROOT = Path(__file__).parent.parent
NAME = re.compile(r'"((?:gpt-\d|o\d\b|claude-|gemini-\d)[\w.-]*)"')
PROVIDERS = {"openai": OpenAIProvider, "anthropic": AnthropicProvider, "google": GoogleProvider}
NOT_FOR_CHAT = re.compile(r"audio|search|realtime|image|banana|tts|live|embedding|latest$|computer-use|transcribe")


def literals(hint):
    if isinstance(hint, str):
        return [hint]
    return [name for part in typing.get_args(hint) for name in literals(part)]


def listed_models():
    google = [name.partition(":")[2] for name in known_model_names() if name.startswith("google:gemini-")]
    return {"openai": literals(ChatModel), "anthropic": literals(AnthropicModel), "google": google}


def openai_facts(model, quirks, profile):
    yield "reasons", quirks.reasons, profile.get("openai_supports_reasoning", False)
    if quirks.reasons:
        yield "efforts", quirks.efforts, profile.get("openai_reasoning_efforts")
        yield "effort none", "none" in quirks.efforts, profile.get("openai_supports_reasoning_effort_none")
        yield "effort minimal", "minimal" in quirks.efforts, profile.get("openai_supports_minimal_reasoning_effort")
        yield "refuses sampling", "temperature" in quirks.refused, profile.get("thinking_enabled_by_default")
    if profile.get("openai_chat_function_tools_require_reasoning_off"):
        yield "tools need Responses", quirks.api == "responses" or quirks.tools_api != "same", True


def anthropic_facts(model, quirks, profile):
    is_adaptive = quirks.thinking == "adaptive"
    yield "adaptive thinking", is_adaptive, profile.get("anthropic_supports_adaptive_thinking")
    if is_adaptive:
        yield "effort xhigh", "xhigh" in quirks.efforts, profile.get("anthropic_supports_xhigh_effort")
        yield "effort max", "max" in quirks.efforts, profile.get("anthropic_supports_max_effort")
    yield "refuses sampling", "temperature" in quirks.refused, profile.get("anthropic_disallows_sampling_settings")
    yield "forced tools", quirks.forced_tools, profile.get("supports_forced_tool_choice")
    yield "native schema", quirks.schema == "native", profile.get("supports_json_schema_output")
    yield "most output", listed_maximum(model), profile.get("anthropic_max_output_tokens")


def google_facts(model, quirks, profile):
    if "reasoning_effort" not in quirks.refused:
        yield "thinking levels", quirks.thinking == "effort", profile.get("google_supports_thinking_level")
    if levels := profile.get("google_thinking_levels"):
        yield "efforts", quirks.efforts, {level.lower() for level in levels}
    yield "schema with tools", quirks.schema_with_tools, profile.get("google_supports_tool_combination")


FACTS = {"openai": openai_facts, "anthropic": anthropic_facts, "google": google_facts}


def quirk_differences(listed):
    for vendor, models in listed.items():
        is_published = {}
        for model in models:
            profile = PROVIDERS[vendor].model_profile(model)
            if NOT_FOR_CHAT.search(model) or profile.get("deprecation"):
                continue
            for fact, ours, theirs in FACTS[vendor](model, quirks_of(vendor, model), profile):
                is_published[fact] = is_published.get(fact) or theirs is not None
                if theirs is not None and ours != theirs:
                    yield f"{model}: {fact} is {shown(ours)} here, and {shown(theirs)} in pydantic-ai"
        for fact in is_published:
            if not is_published[fact]:
                yield f"{vendor}: pydantic-ai no longer says anything about {fact}, so it was not checked"


def shown(value):
    return sorted(value) if isinstance(value, set | frozenset) else value


def name_differences(listed):
    vendors = {model: vendor for vendor, models in listed.items() for model in models}
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]:
        for model in sorted(set(NAME.findall(path.read_text(encoding="utf-8")))):
            if model not in vendors:
                yield f"{path.relative_to(ROOT)}: {model} is in no vendor's list"
            elif notice := PROVIDERS[vendors[model]].model_profile(model).get("deprecation"):
                yield f"{path.relative_to(ROOT)}: {model} is deprecated, and retires on {notice.retirement_date}"


if __name__ == "__main__":
    listed = listed_models()
    differences = [*quirk_differences(listed), *name_differences(listed)]
    print(*differences, f"{len(differences)} differences in {sum(map(len, listed.values()))} models.", sep="\n")
    sys.exit(bool(differences))
