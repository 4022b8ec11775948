"""The parts of AutoGen and AG2 that agentflow leaves out, and what to use in their place."""

from __future__ import annotations

import sys
from collections.abc import Callable

_GROUPS = "Use initiate_group_chat from agentflow.agentchat, with the patterns and handoffs of its `group`."
_TOOLS = "Register a plain function as a tool, with register_function or functions=[...]."
_MCP = "Use agentflow.mcp for the tools of an MCP server."
_RETRIEVAL = "Use RetrieveUserProxyAgent, with its own store or any object that follows the VectorDB protocol."
_IMAGES = "Use MultimodalConversableAgent."
_TRACING = "Use instrument_agent, or agentflow.otel."
_INNER = "It is an inner helper there, so write the few lines that you need of it."
_A_DICT = "Use a plain dict."
_SCHEMA_HELPERS = """Function Parameters ToolFunction get_default_values get_load_param_if_needed_function
    get_missing_annotations get_param_annotations get_parameter_json_schema get_parameters get_required_params
    get_typed_annotation get_typed_return_annotation get_typed_signature"""
_EXECUTORS = "Use an executor from agentflow.coding, or any object that follows CodeExecutor."
_PROVIDERS = "Give a config_list entry an api_type or a base_url, or use register_model_client."
_WRAPPER = "Use OpenAIWrapper.create, or an agent."
_ASSISTANT = "Use AssistantAgent with tools."
_OWN_AGENT = "Subclass ConversableAgent, or give one a reply function with register_reply."
_SERVING = "Serve runs with Runtime and agentflow.fastapi."
_EVENTS = "Use the classes of agentflow.events, such as TextEvent."
_TRANSFORMS = "Use TransformMessages with MessageHistoryLimiter or MessageTokenLimiter."
_CONTAINER = "Run a Jupyter server in a container, and give JupyterCodeExecutor its JupyterConnectionInfo."
_BY_HAND = "Use AgentBuilder, or build the agents in your own code."
_PROVIDER_MODULES = "anthropic bedrock cerebras cohere gemini groq mistral ollama together"
_CONTRIB = "agentchat.contrib."
_CAPABILITY = "agentchat.contrib.capabilities."

NO_SUBMODULES: list[str] = []
"""As a module's `__path__`, it lets `_LastFinder` explain the names that `from module import` misses."""


def _table(*rows: tuple[str, str, str]) -> dict[str, str]:
    return {prefix + name: advice for prefix, names, advice in rows for name in names.split()}


MODULES = _table(
    ("opentelemetry.", "consts instrumentators setup utils instrument_a2a_server", _TRACING),
    ("", "fast_depends", "Use Depends from agentflow.tools."),
    ("", "import_utils json_utils agentchat.utils.consolidate_chat_info coding.utils.format_chat_result", _INNER),
    ("agentchat.conversable_agent.", "message_to_dict normilize_message_to_oai", _INNER),
    ("agentchat.", "agent.LLMMessageType chat.CostDict", _A_DICT),
    ("", "exception_utils.ModelToolNotSupportedError", "Catch agentflow.ModelError."),
    ("function_utils.", _SCHEMA_HELPERS, "Use get_function_schema."),
    ("tools.function_utils.", _SCHEMA_HELPERS, "Use get_function_schema."),
    ("tools.dependency_injection.", "get_context_params inject_params remove_params", "Make a Tool of the function."),
    ("events.", "deprecated_by base_event.camel2snake agent_events.create_received_event_model", _INNER),
    ("events.", "agent_events.AsyncInputRequestEvent", "Use InputRequestEvent."),
    ("", "version", "Use agentflow.__version__."),
    ("agentchat.group.targets.function_target.", "broadcast construct_broadcast_messages_list validate_fn_sig", _INNER),
    ("agentchat.group.targets.", "group_manager_target.prepare_groupchat_auto_speaker", _INNER),
    ("io.", "base.AsyncIOStreamProtocol base.AsyncInputStream", "Subclass IOStream. Its methods may be async."),
    ("io.", "run_response.RunInfoProtocol websockets.ServerConnection websockets.WebSocketServer", _INNER),
    ("llm_config.", "client ModelClient config", "Import LLMConfig and ModelClient from agentflow."),
    ("llm_config.", "entry types utils LLMConfigEntry", _A_DICT),
    ("logger.", "file_logger.safe_serialize sqlite_logger.safe_serialize logger_utils.redact", "Use to_dict."),
    ("logger.logger_utils.", "EventStreamHandler event_print get_event_logger", "Set an IOStream of your own."),
    ("logger.logger_utils.", "get_sensitive_exclude_keys", "Use to_dict, which hides credentials."),
    ("mcp.", "helpers mcp_client.MCPClient mcp_client.BasicSessionConfig mcp_client.SessionConfigProtocol", _MCP),
    ("oai.", "client.PlaceHolderClient client.log_cache_seed_value openai_utils.is_valid_api_key", _INNER),
    ("oai.", "gemini_types oai_models", _A_DICT),
    ("testing.", "TestAgent ToolCall tools_message messages test_agent", "Use ScriptedModel and tool_call from here."),
    ("", "browser_utils math_utils tools.contrib tools.experimental interop", _TOOLS),
    ("", "agents beta extensions", _OWN_AGENT),
    ("", "a2a ag_ui agentchat.remote agentchat.realtime", _SERVING),
    ("", "messages events.helpers", _EVENTS),
    ("io.", "thread_io_stream step_controller", "Use the `events` of an agent's `run`, or `run_iter`."),
    ("", "environments coding.kubernetes", _EXECUTORS),
    ("coding.", "jupyter.docker_jupyter_server", _CONTAINER),
    ("coding.", "jupyter.import_utils", "Install agentflow-chats[jupyter]."),
    (_CONTRIB, "captainagent.tools", _TOOLS),
    ("coding.", "daytona_code_executor remyx_code_executor yepcode_code_executor", _EXECUTORS),
    ("", "llm_clients", _PROVIDERS),
    ("oai.", "client_utils openai_responses rate_limiters", _PROVIDERS),
    ("oai.", "completion", _WRAPPER),
    ("mcp.", "mcp_proxy", _MCP),
    ("agentchat.", "contrib.swarm_agent group.group_utils group.targets.transition_utils", _GROUPS),
    ("agentchat.", "group.safeguards", "Use guardrails, hooks, and tools that need approval."),
    (_CONTRIB, "qdrant_retrieve_user_proxy_agent graph_rag rag", _RETRIEVAL),
    (_CONTRIB, "vectordb.couchbase vectordb.mongodb vectordb.pgvectordb vectordb.qdrant", _RETRIEVAL),
    (_CONTRIB, "llava_agent", _IMAGES),
    (_CONTRIB, "gpt_assistant_agent web_surfer math_user_proxy_agent", _ASSISTANT),
    (_CONTRIB, "agent_optimizer agent_eval captainagent.tool_retriever", _BY_HAND),
    (_CONTRIB, "llamaindex_conversable_agent nlip_agent reasoning_agent", _OWN_AGENT),
    (_CONTRIB, "compressible_agent capabilities.context_handling", _TRANSFORMS),
    (_CAPABILITY, "generate_images", _TOOLS),
)
"""By path below the package. A module's submodules go with it."""

NAMES = _table(
    ("", "Completion ChatCompletion", _WRAPPER),
    ("", "generate_code improve_function improve_code generate_assertions implement", _WRAPPER),
    ("", "eval_function_completions PassAssertionFilter timeout_handler get_powershell_command", _EXECUTORS),
    ("", "WORKING_DIR", "Give `work_dir`; without it code gets a temporary folder."),
    ("", "SwarmAgent SwarmResult initiate_swarm_chat a_initiate_swarm_chat run_swarm a_run_swarm", _GROUPS),
    ("", "AFTER_WORK ON_CONDITION AfterWork AfterWorkOption register_hand_off", _GROUPS),
    ("", "UPDATE_SYSTEM_MESSAGE", "Use UpdateSystemMessage."),
    ("", "ReasoningAgent ThinkNode", _OWN_AGENT),
    ("", "CaptainUserProxyAgent ToolBuilder format_ag2_tool get_full_tool_description", _BY_HAND),
    ("", "DockerJupyterServer", _CONTAINER),
    ("", "ColoredLogger", "Use logging.getLogger."),
    ("", "LLMLingua", "Pass TextMessageCompressor an object of your own with compress_text."),
    ("", "OpenAIClient", _PROVIDERS),
    ("", "OAI_PRICE1K", "Give a config_list entry its own `price`."),
    ("", "retrieve_assistants_by_name detect_gpt_assistant_api_version", _ASSISTANT),
    ("", "create_gpt_vector_store create_gpt_assistant update_gpt_assistant", _ASSISTANT),
    ("", "LocalCommandlineCodeExecutor CommandlineCodeResult", "Spell it with `CommandLine`."),
    ("YepCode", "CodeExecutor CodeResult", _EXECUTORS),
    ("Remyx", "CodeExecutor CodeResult", _EXECUTORS),
    ("Daytona", "CodeExecutor CodeResult SandboxResources", _EXECUTORS),
)
"""By name, in whichever module it is looked for."""


def advice_for(path: str) -> str | None:
    """What to use in place of a dotted path below the package, if that path or a part of it is left out."""
    parts = path.split(".")
    for length, name in enumerate(parts, 1):
        if advice := MODULES.get(".".join(parts[:length])) or NAMES.get(name):
            return advice
        if name.endswith("EntryDict"):
            return _A_DICT
    module, _, name = path.rpartition(".")
    if module.removeprefix("oai.") in _PROVIDER_MODULES.split() and not name.endswith("LLMConfigEntry"):
        return _PROVIDERS
    return None


def explain_missing(module: str, name: str) -> AttributeError:
    """What a module's `__getattr__` raises."""
    text = _explanation(f"{module}.{name}") or f"module {module!r} has no attribute {name!r}"
    return AttributeError(text, name=name, obj=sys.modules.get(module))


def explaining_missing(module: str) -> Callable[[str], object]:
    """The `__getattr__` of a module that has no names besides its own."""

    def look_up(name: str) -> object:
        raise explain_missing(module, name)

    return look_up


def _explanation(name: str) -> str | None:
    package, _, path = name.partition(".")
    advice = advice_for(path) if package == "agentflow" else None
    return advice and f"agentflow leaves out AutoGen's `{path}`. {advice}"


class _LastFinder:
    """Python asks it about modules that no other finder has, and about names that `from package import` misses."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if explanation := _explanation(name):
            raise ModuleNotFoundError(explanation)


sys.meta_path.append(_LastFinder)
