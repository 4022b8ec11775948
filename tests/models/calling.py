"""Calls to the model service, made as the engine makes them."""

from agentflow._models import Models
from agentflow._values.calls import NATIVE, Caller, ModelRequest
from tests.models.vendors import Raw

HI = [{"role": "user", "content": "hi"}]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": NUMBERS}}
AT_ONCE = {"Retry-After-Ms": "1"}
ENDINGS = {"paid": "succeeded", "failed": "not billed", "possibly_billed": "possibly billed", "unsent": "withdrawn"}


class Watcher(Caller):
    def __init__(self, stream=False, limit=None):
        self.wants_tokens, self.limit = stream, limit
        self.log, self.tokens, self.quotes, self.delays = [], [], [], []

    async def wait(self):
        pass

    async def send(self, attempt, send):
        await self.wait()
        self.log.append("starting")
        self.quotes.append(attempt.quote)
        try:
            reply = await send(self.limit)
        except BaseException as error:
            self.log.append(ENDINGS[attempt.billing(error)])
            raise
        self.log.append("succeeded")
        return reply

    async def token(self, *pieces):
        self.tokens += pieces

    def retrying(self, error, delay):
        self.log.append("retrying")
        self.delays.append(delay)
        self.tokens.clear()


async def ask(config, messages=HI, watcher=None, schema=None, **options):
    models = Models({"config_list": config} if isinstance(config, list) else config)
    return await models.complete(ModelRequest(messages, options, schema), watcher)


def error(status, message="no", headers=AT_ONCE, **fields):
    return Raw({"error": {"message": message, **fields}}, status, headers)


def with_results(messages, reply):
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in reply.message["tool_calls"]]
    return [*messages, reply.message | {NATIVE: reply.native}, *results]
