import json


def events_in(text):
    return [json.loads(line.removeprefix("data:")) for line in text.splitlines() if line.startswith("data:")]


async def read_until(response, kind):
    events = []
    async for line in response.aiter_lines():
        events += events_in(line)
        if events and events[-1]["type"] == kind:
            return events
    raise AssertionError(f"no {kind} among {events}")
