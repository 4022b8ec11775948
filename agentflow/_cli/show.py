"""`agentflow show RUN`."""

from __future__ import annotations

import argparse
import json
import re
from dataclasses import fields, replace

from .._console import transcript
from .._console.text import counted, dollars, duration, one_line, shown
from .._store import StoredChat, StoredRequest, StoredRun
from .._values.errors import RunNotFound
from . import documents, output, stores, summaries
from .exits import Exit

_ENCODED = re.compile(r'(?<=[",])[A-Za-z0-9+/]{2000,}+={0,2}(?=")')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    stores.add_run_arguments(parser)
    parser.add_argument("--messages", action="store_true", help="with every message")
    parser.add_argument("--requests", action="store_true", help="every request to a model, as it was sent")
    parser.add_argument("--chat", metavar="ID", help="only this chat, with its messages")


def run(arguments: argparse.Namespace) -> int:
    whole = stores.load(arguments)
    store = stores.chosen(arguments)
    stored = whole if arguments.chat is None else _only(whole, arguments.chat)
    if arguments.requests:
        chat_id = None if arguments.chat is None else next(iter(stored.chats))
        found = stores.consult(arguments, lambda at: at.requests(whole.run_id, chat_id=chat_id, scope=whole.scope))
        _write_requests(found, as_json=arguments.json)
        return Exit.DONE
    messages = arguments.messages or arguments.chat is not None
    if arguments.json:
        output.write_json(documents.of_run(stored, store, messages=messages))
        return Exit.DONE
    output.write(f"Run {one_line(stored.run_id)}: {summaries.totals(whole)}")
    for name, value in facts(stored).items():
        output.write(f"{name:8} {one_line(value)}")
    output.write()
    output.write_table(HEADINGS, [row_of(chat) for chat in stored.chats.values()])
    for chat in stored.chats.values():
        _write_chat(stored, chat, messages)
    if stored.value is not None and arguments.chat is None:
        output.write(f"\nValue:\n{summaries.indented(stored.value)}")
    if cut_off := stored.possibly_billed:
        usd = sum(call.usd for call in cut_off)
        most = dollars(usd) if usd else counted(sum(call.tokens for call in cut_off), "token")
        output.write(f"\nCut off and possibly billed: {counted(len(cut_off), 'model call')}, at most {most}.")
    if stored.in_doubt and stored.status != "done":
        output.write(f"\n{summaries.doubts(stored, arguments, store)}")
    return Exit.DONE


HEADINGS = ("chat", "agents", "status", "time", "tokens", "cost")


def row_of(chat: StoredChat) -> list[str]:
    tokens, usd = summaries.paid_by(chat)
    time = "" if chat.seconds is None else duration(chat.seconds)
    return [
        str(chat.chat_id),
        f"{chat.sender} to {chat.recipient}",
        chat.status,
        time,
        f"{tokens:,}",
        dollars(usd, chat.unpriced_calls),
    ]


def facts(stored: StoredRun) -> dict[str, str]:
    known = {
        "started": output.local_time(stored.created_at),
        "source": stored.spec.source,
        "flow": stored.flow or stored.spec.function,
        "scope": stored.scope,
        "session": stored.session,
        "inputs": json.dumps(stored.spec.inputs, ensure_ascii=False) if stored.spec.inputs else None,
        "error": stored.error,
    }
    return {name: value for name, value in known.items() if value}


def _only(stored: StoredRun, wanted: str) -> StoredRun:
    chats = {chat_id: chat for chat_id, chat in stored.chats.items() if str(chat_id) == wanted}
    if not chats:
        raise RunNotFound(f"Run {stored.run_id!r} has no chat {wanted!r}.")
    return replace(stored, chats=chats)


def _write_requests(requests: list[StoredRequest], *, as_json: bool) -> None:
    if as_json:
        names = [*(field.name for field in fields(StoredRequest) if field.repr), "body"]
        output.write_json({"requests": [{name: getattr(request, name) for name in names} for request in requests]})
        return
    output.write(f"{counted(len(requests), 'request')} to a model.")
    for number, request in enumerate(requests, 1):
        about = f"chat {request.chat_id}, {request.agent} to {request.model}, {request.status.replace('_', ' ')}"
        tokens = counted(request.prompt_tokens + request.completion_tokens, "token")
        cost = dollars(request.usd, request.unpriced)
        output.write(f"\nRequest {number}: {one_line(about)}, {tokens}, {cost}, {duration(request.seconds)}")
        body = json.dumps(request.body, ensure_ascii=False, indent=2)
        output.write(shown(_ENCODED.sub(lambda data: f"<{len(data[0]):,} characters of base64>", body)))
        if request.reply is not None:
            output.write(f"Reply:\n{transcript.body(request.reply)}")


def _write_chat(stored: StoredRun, chat: StoredChat, messages: bool) -> None:
    for title, events in (("Replaced messages", chat.replaced), ("Messages", chat.messages)):
        if messages and events:
            output.write(f"\n{title} of chat {one_line(chat.chat_id)}:\n")
            for event in events:
                heading = transcript.heading(event.sender, event.recipient)
                text = transcript.block(heading, transcript.body(event.message))
                output.write("\n".join(("| " * event.depth + line) for line in text.split("\n")))
    if chat.error:
        output.write(f"\nError in chat {one_line(chat.chat_id)}:\n{summaries.indented(chat.error)}")
    elif chat.status == "done" and chat.chat_id in stored.results:
        output.write(f"\n{summaries.result_of(stored.results[chat.chat_id])}")
