"""Random AutoGen programs, as JSON data. One seed always gives the same program."""

import json
import random

TOOLS = ("add", "shout", "fail", "record")
HOOKS = ("process_message_before_send", "process_last_received_message", "process_all_messages_before_reply")
OVERRIDES = ("send", "receive", "generate_reply", "get_human_input", "generate_init_message", "execute_function")
TRIGGERS = ("class", "class_or_none", "name", "agent", "callable", "list")
SUMMARIES = ("last_msg", "last_msg", "last_msg", "reflection_with_llm", "callable", None)
TYPED = ("", "", "go on", "exit", "TERMINATE", "try again", "clear history", "ok clear history 1", "clear history b 2")
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ARGUMENTS = {"add": {"a": 1, "b": 2}, "shout": {"text": "é\nhi"}, "fail": {}, "record": {"item": {"name": "x"}}}


def program(seed):
    return _Generator(seed).program()


class _Generator(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def some(self, items, probability):
        return [item for item in items if self.chance(probability)]

    def options(self, **choices):
        """Each is given as (probability, values)."""
        return {key: self.choice(values) for key, (chance, values) in choices.items() if self.chance(chance)}

    def program(self):
        self.names = ["a", "b", "c_1", "d"][: self.randint(2, 4)]
        self.is_graph, self.has_group = self.chance(0.08), self.chance(0.4)
        self.has_group &= not self.is_graph
        self.agents = {}
        for name in ["inner1", "inner2", *self.names]:
            self.agents[name] = self.agent(name)
        group = self.group() if self.has_group else None
        steps = [self.graph()] if self.is_graph else [self.step() for _ in range(self.randint(1, 4))]
        typed = [self.choice(TYPED) for _ in range(self.randint(0, 6))]
        return {"agents": list(self.agents.values()), "group": group, "steps": steps, "typed": typed}

    def agent(self, name):
        is_simple, others = self.is_graph, [other for other in self.names if other != name]
        has_model = self.chance(0.7)
        spec = {
            "name": name,
            "class": self.choice(["ConversableAgent", "ConversableAgent", "AssistantAgent", "UserProxyAgent"]),
            "options": {
                "human_input_mode": "NEVER" if is_simple else self.choice(["NEVER"] * 4 + ["ALWAYS", "TERMINATE"]),
                "max_consecutive_auto_reply": self.choice([0, 1, 2, 3, 3, 5, 5]),
                **self.options(default_auto_reply=(0.6, ["more", "more", None, {"content": "dict"}, "TERMINATE"])),
            },
            "stops_at": self.choice([None, None, "DONE"]),
            "script": [self.reply(name, turn) for turn in range(self.randint(0, 5))] if has_model else None,
            "offers": self.some(TOOLS, 0.3) if has_model else [],
            "api_style": self.choice(["tool", "tool", "function"]),
            "runs": self.some(TOOLS, 0.7) if self.chance(0.6) else [],
            "scans_for_code": self.choice([None] * 6 + ["auto", "auto", 1, 3]),
            "typed_tools": self.chance(0.7),
            "hooks": [] if is_simple else self.some(HOOKS, 0.15),
            "overrides": [] if is_simple else self.some(OVERRIDES, 0.12),
            "patched": self.chance(0.4),
            "replies": [self.reply_function(others) for _ in range(0 if is_simple else self.choice([0, 0, 0, 1, 2]))],
        }
        if not is_simple and name in self.names and self.chance(0.2):
            entries = [self.nested_entry(position) for position in range(self.randint(1, 3))]
            spec["nested"] = {"trigger": self.choice([*others, "chat_manager"]), "queue": entries}
            spec["nested"] |= self.options(position=(0.2, [3, 6]))
        return spec

    def reply(self, name, turn):
        kind = self.random()
        if kind < 0.25:
            names = self.choices([*TOOLS, "missing"], k=self.choice([1, 1, 2, 3]))
            calls = [
                {"id": f"{name}{turn}{n}", "type": "function", "function": self.call(t)} for n, t in enumerate(names)
            ]
            return {"role": "assistant", "content": self.choice([None, None, "calling"]), "tool_calls": calls}
        if kind < 0.31:
            return {"role": "assistant", "content": None, "function_call": self.call(self.choice(TOOLS))}
        if kind < 0.43:
            return f"Run this:\n```{self.choice(['python', 'sh'])}\necho {name}{turn}\n```"
        return self.choice([f"{name} says {turn}"] * 8 + ["TERMINATE", "all DONE", "answer TERMINATE", "", None])

    def call(self, name):
        return {"name": name, "arguments": "{oops" if self.chance(0.1) else json.dumps(ARGUMENTS.get(name, {}))}

    def reply_function(self, others):
        return {
            "trigger": self.choice(TRIGGERS),
            "peer": self.choice(others),
            "position": self.choice([0, 0, 1, 2, 3, 6, 20]),
            "times": self.randint(0, 2),
            "gives": self.choice(["text", "dict", "none", "chat", "model", "note"]),
        }

    def nested_entry(self, position):
        recipient = self.choice(["inner1", "inner2"])
        entry = self.chat_keys(None, recipient) | {"recipient": recipient}
        entry["message"] = self.choice([None, f"nested {position}", "<callable>"])
        return entry

    def chat_keys(self, sender, recipient):
        keys = self.options(
            max_turns=(0.6, [1, 1, 2, 3]),
            clear_history=(0.3, [False]),
            summary_method=(0.5, SUMMARIES),
            carryover=(0.2, ["earlier", ["one", "two"], []]),
        )
        if keys.get("summary_method") == "reflection_with_llm":
            keys["summary_args"] = {"summary_prompt": "Sum up.", "summary_role": self.choice(["system", "user"])}
            if not any(self.agents.get(name, {}).get("script") is not None for name in (sender, recipient)):
                keys["summary_method"] = "last_msg"
        messages = ["hello"] * 5 + ["TERMINATE", "", {"content": "in a dict", "role": "user"}]
        if not self.is_graph:
            messages += [None, "<callable>"]
        if not (self.has_group or any("nested" in spec for spec in self.agents.values())):
            # AutoGen's groups drop images, and its nested chats fail on them.
            messages.append({"content": [{"type": "text", "text": "look"}, IMAGE]})
        return keys | {"message": self.choice(messages)}

    def chat(self):
        sender, recipient = self.sample(self.names, 2)
        if self.has_group and self.chance(0.75):
            sender, recipient = ("chat_manager", sender) if self.chance(0.1) else (sender, "chat_manager")
        return self.chat_keys(sender, recipient) | {"sender": sender, "recipient": recipient}

    def step(self):
        one, other = self.sample(self.names, 2)
        kind = self.choice(["chat"] * 9 + ["queue"] * 3 + ["send", "send", "reply", "clear", "reset", "change"])
        if self.has_group and self.chance(0.1):
            speakers = self.choices(self.members, k=self.randint(1, 3))
            saved = [{"role": "user", "name": name, "content": f"saved {name} TERMINATE"} for name in speakers]
            return {"do": "resume", "saved": saved, **self.options(remove=(0.7, ["TERMINATE"]), as_text=(0.5, [True]))}
        if kind == "chat":
            return {"do": "chat", "keys": self.chat()}
        if kind == "queue":
            queue = [self.chat() for _ in range(self.randint(1, 3))]
            if self.chance(0.3):
                queue[-1]["finished_chat_indexes_to_exclude_from_carryover"] = [0]
            return {"do": "queue", "queue": queue}
        detail = self.choice([None, True, False] if kind == "send" else [None, 0, 1, 2])
        return {"do": kind, "agent": one, "peer": other if self.chance(0.7) or kind == "send" else None, "with": detail}

    def graph(self):
        """AutoGen's concurrent chats disturb each other through shared agents, so each has its own."""
        queue = []
        for chat_id in range(self.randint(2, 5)):
            sender, recipient = f"s{chat_id}", f"r{chat_id}"
            self.agents |= {name: self.agent(name) for name in (sender, recipient)}
            needed = self.sample(range(chat_id), self.randint(0, chat_id))
            keys = {"sender": sender, "recipient": recipient, "chat_id": chat_id, "prerequisites": needed}
            queue.append(self.chat_keys(sender, recipient) | keys)
        return {"do": "graph", "queue": queue}

    def group(self):
        self.members = self.names[1:] if len(self.names) > 2 and self.chance(0.15) else self.names
        members = self.members
        method = self.choice(["auto", "auto", "auto", "round_robin", "round_robin", "random", "manual", "<callable>"])
        options = self.options(
            send_introductions=(0.2, [True]),
            enable_clear_history=(0.3, [True]),
            func_call_filter=(0.2, [False]),
            max_retries_for_selecting_speaker=(0.4, [0, 1]),
            role_for_select_speaker_messages=(0.3, ["user"]),
        )
        if self.chance(0.3):
            transitions = {name: self.some(members, 0.6) for name in self.some(members, 0.85)}
            options["allowed_or_disallowed_speaker_transitions"] = transitions
            options["speaker_transitions_type"] = self.choice(["allowed", "disallowed"])
        elif self.chance(0.4):
            options["allow_repeat_speaker"] = self.choice([False, self.some(members, 0.5)])
        picks = [*members, "Next: c 1.", "nobody", "a or b", r"c\_1"]
        return {
            "members": members,
            "options": options | {"max_round": self.randint(1, 8), "speaker_selection_method": method},
            "prompt": self.choice(["Pick from {agentlist}"] * 3 + [None]),
            "script": self.choices(picks, k=12) if self.chance(0.85) else None,
            "choices": self.choices([*members, *members, "round_robin", "random", "auto", None], k=8),
            "numbers": self.choices(["1", "2", "2", "9", "", "q", "?"], k=12),
            "stops_at": self.choice([None, "DONE"]),
            "overrides": self.some(["select_speaker", "select_speaker_msg", "append", "next_agent"], 0.1),
            "transforms": self.chance(0.1),
        }
