"""The agents of a generated program, built on either library. Every callback writes what it sees in a log."""

import copy
import importlib
import json
from types import SimpleNamespace

from pydantic import BaseModel


class Item(BaseModel):
    name: str
    count: int = 1


def add(a: int, b: int) -> int:
    return a + b


def shout(text: str, times: int = 2) -> str:
    return text.upper() * times


def fail() -> str:
    raise ValueError("no such row")


def record(item: dict) -> Item:
    return Item(**item)


TOOLS = {tool.__name__: tool for tool in (add, shout, fail, record)}


class Model:
    """A model client that follows a script. Each call costs 1."""

    def __init__(self, config, cast):
        self.name, self.cast = config["model"], cast

    def create(self, params):
        requests = self.cast.requests.setdefault(self.name, [])
        script = self.cast.scripts[self.name]
        said = script[len(requests)] if len(requests) < len(script) else f"{self.name} goes on {len(requests)}"
        requests.append(copy.deepcopy({key: params.get(key) for key in ("messages", "tools", "functions")}))
        return SimpleNamespace(said=copy.deepcopy(said), model=self.name, choices=[])

    def message_retrieval(self, response):
        return [response.said]

    def cost(self, response):
        return 1

    @staticmethod
    def get_usage(response):
        return {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3, "cost": 1, "model": response.model}


class KeepLastTwo:
    def apply_transform(self, messages):
        return messages[-2:]


def text_of(message):
    content = message.get("content") if isinstance(message, dict) else message
    return content if isinstance(content, str) else ""


def as_async(function):
    async def twin(*args, **kwargs):
        return function(*args, **kwargs)

    return twin


class Cast:
    """With `async_callbacks`, each callback and override has its async form."""

    def __init__(self, library, program, async_callbacks):
        self.library, self.async_callbacks = library, async_callbacks
        self.log, self.requests, self.scripts, self.agents, self.group = [], {}, {}, {}, None
        for spec in program["agents"]:
            self.agents[spec["name"]] = self.agent(spec)
        if program["group"]:
            self.add_group(program["group"])
        for spec in program["agents"]:
            self.add_callbacks(self.agents[spec["name"]], spec)

    def note(self, *facts):
        self.log.append(json.loads(json.dumps(facts, default=lambda agent: agent.name)))

    def callback(self, function):
        return as_async(function) if self.async_callbacks else function

    def llm_config(self, name, script):
        self.scripts[name] = script
        return script is not None and {
            "config_list": [{"model": name, "model_client_cls": "Model"}],
            "cache_seed": None,
        }

    def code_config(self, last_n_messages):
        if last_n_messages is None:
            return False
        coding = importlib.import_module(f"{self.library.__name__}.coding")

        def execute(blocks):
            output = " ".join(block.code for block in blocks)
            return coding.CodeResult(exit_code=int(blocks[0].language == "sh"), output=output)

        executor = SimpleNamespace(
            code_extractor=coding.MarkdownCodeExtractor(), execute_code_blocks=execute, restart=id
        )
        return {"executor": executor, "last_n_messages": last_n_messages}

    @staticmethod
    def stop_option(word):
        return {"is_termination_msg": lambda message: word in text_of(message)} if word else {}

    def agent(self, spec):
        name, cls = spec["name"], getattr(self.library, spec["class"])
        overrides = {name: form for method in spec["overrides"] for name, form in self.overrides(cls, method).items()}
        agent = (cls if spec["patched"] else type("Own", (cls,), overrides))(
            name,
            system_message=f"You are {name}.",
            description=f"About {name}.",
            code_execution_config=self.code_config(spec["scans_for_code"]),
            llm_config=self.llm_config(name, spec["script"]),
            **copy.deepcopy(spec["options"]) | self.stop_option(spec["stops_at"]),
        )
        if spec["patched"]:
            vars(agent).update({method: function.__get__(agent) for method, function in overrides.items()})
        for tool in spec["offers"]:
            agent.register_for_llm(description=tool, api_style=spec["api_style"])(TOOLS[tool])
        for tool in spec["runs"]:
            if spec["typed_tools"]:
                agent.register_for_execution()(TOOLS[tool])
            else:
                agent.register_function({tool: TOOLS[tool]})
        if spec["script"] is not None:
            agent.register_model_client(Model, cast=self)
        return agent

    def overrides(self, cls, method):
        def before(agent, args):
            if method in ("send", "receive"):
                self.note(method, agent, args[0], args[1])
            elif method != "execute_function":  # one message's calls run in any order
                self.note(method, agent)

        def after(value):
            if method == "execute_function":
                return value[0], value[1] | {"content": f"{value[1]['content']} [checked]"}
            return f"{value}~" if isinstance(value, str) and value not in ("", "exit") else value

        def plain(agent, *args, **kwargs):
            before(agent, args)
            return after(getattr(cls, method)(agent, *args, **kwargs))

        async def awaited(agent, *args, **kwargs):
            before(agent, args)
            return after(await getattr(cls, f"a_{method}")(agent, *args, **kwargs))

        if not self.async_callbacks:
            return {method: plain}
        # The stock a_get_human_input would call the plain override too.
        return {f"a_{method}": awaited} | ({} if method == "get_human_input" else {method: plain})

    def add_callbacks(self, agent, spec):
        for point in spec["hooks"]:
            agent.register_hook(point, self.callback(getattr(self, point)))
        if nested := spec.get("nested"):
            queue = [self.entry(keys, self.nested_message) for keys in nested["queue"]]
            agent.register_nested_chats(
                queue,
                trigger=lambda sender: getattr(sender, "name", "") == nested["trigger"],
                position=nested.get("position", 2),
            )
        for reply in spec["replies"]:
            function = self.callback(self.reply_function(reply["gives"]))
            agent.register_reply(self.trigger(reply), function, reply["position"], config={"left": reply["times"]})

    def process_message_before_send(self, sender, message, recipient, silent):
        self.note("before send", sender, message, recipient)
        return f"{message}!" if isinstance(message, str) else message

    def process_last_received_message(self, content):
        self.note("last received", content)
        return f"<{content}>" if isinstance(content, str) else content

    def process_all_messages_before_reply(self, messages):
        self.note("all messages", messages)
        return messages[-2:]

    def trigger(self, reply):
        peer, any_agent = self.agents[reply["peer"]], self.library.Agent
        return {
            "class": any_agent,
            "class_or_none": [any_agent, None],
            "name": peer.name,
            "agent": peer,
            "callable": lambda sender: sender is not peer,
            "list": [None, peer, "chat_manager"],
        }[reply["trigger"]]

    def reply_function(self, gives):
        def reply(recipient, messages=None, sender=None, config=None):
            self.note("reply function", recipient, sender, messages, config)
            if not config["left"]:
                return False, None
            config["left"] -= 1
            if gives == "chat":
                return True, recipient.initiate_chat(self.agents["inner1"], message="help", max_turns=1).summary
            if gives == "model":
                return recipient.generate_oai_reply(messages[-1:], sender)
            if gives == "note":
                if sender is not None:
                    recipient.send("a note", sender, request_reply=False)
                return False, None
            return True, {"text": "own text", "dict": {"content": "own dict", "name": "alias"}, "none": None}[gives]

        return reply

    def entry(self, keys, message=None):
        entry = copy.deepcopy(keys)
        entry |= {side: self.agents[keys[side]] for side in ("sender", "recipient") if side in keys}
        if keys["message"] == "<callable>":
            entry["message"] = self.callback(message or self.opening)
        if keys.get("summary_method") == "callable":
            entry["summary_method"] = self.summary
        return entry

    def opening(self, sender, recipient, context):
        self.note("opening", sender, recipient, context.get("carryover"))
        return f"from {sender.name}, carrying {len(context.get('carryover') or ())}"

    def nested_message(self, recipient, messages, sender, config):
        return f"about {text_of(messages[-1])}"

    def summary(self, sender, recipient, summary_args):
        self.note("summary", sender.chat_messages[recipient], recipient.chat_messages_for_summary(sender))
        return f"{len(sender.chat_messages[recipient])} messages"

    def add_group(self, spec):
        library, options = self.library, dict(spec["options"])
        if isinstance(repeaters := options.get("allow_repeat_speaker"), list):
            options["allow_repeat_speaker"] = [self.agents[name] for name in repeaters]
        if (graph := options.get("allowed_or_disallowed_speaker_transitions")) is not None:
            graph = {self.agents[name]: [self.agents[to] for to in names] for name, names in graph.items()}
            options["allowed_or_disallowed_speaker_transitions"] = graph
        if options["speaker_selection_method"] == "<callable>":
            options["speaker_selection_method"] = self.callback(self.chooser(list(spec["choices"])))
        if spec["transforms"]:
            module = importlib.import_module(f"{library.__name__}.agentchat.contrib.capabilities.transform_messages")
            transforms = module.TransformMessages(transforms=[KeepLastTwo()], verbose=False)
            options["select_speaker_transform_messages"] = transforms
        members = {name: self.group_override(name) for name in spec["overrides"]} | {"DEFAULT_INTRO_MSG": "Meet:"}
        model = type("Model", (Model,), {"__init__": lambda client, config: Model.__init__(client, config, self)})
        self.group = type("OwnGroup", (library.GroupChat,), members)(
            [self.agents[name] for name in spec["members"]],
            [],
            select_speaker_message_template="Roles: {roles} Names: {agentlist}",
            select_speaker_prompt_template=spec["prompt"],
            select_speaker_auto_multiple_template="Only one of {agentlist}",
            select_speaker_auto_none_template="One of {agentlist}",
            select_speaker_auto_model_client_cls=model,
            select_speaker_auto_llm_config=self.llm_config("chair", spec["script"]) or None,
            **options,
        )
        stops = self.stop_option(spec["stops_at"])
        self.agents["chat_manager"] = library.GroupChatManager(self.group, llm_config=False, **stops)

    def chooser(self, choices):
        def choose(last_speaker, group):
            self.note("choose", last_speaker, group.messages, self.agents["chat_manager"].last_speaker)
            choice = choices.pop() if choices else None
            return self.agents.get(choice, choice)

        return choose

    def group_override(self, method):
        def override(group, *args):
            self.note(method, *args)
            return getattr(self.library.GroupChat, method)(group, *args)

        return override
