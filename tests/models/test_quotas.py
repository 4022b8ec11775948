"""Limits that the server's headers reveal, on a loop whose clock jumps ahead."""

import asyncio
import math

import httpx
import pytest

from tests.models.test_limits import REPLY, chats, run  # noqa: F401


class Server:
    """Allows `most` of a unit in each `period`. It is 15 ms away, and says what is left as OpenAI does."""

    def __init__(self, style, most, period, *, unit="requests", latency=0.2, stated=None):
        self.style, self.most, self.period, self.unit, self.latency = style, most, period, unit, latency
        self.cost, self.stated = 90 if unit == "tokens" else 1, stated or most * 60 // period
        self.level, self.filled, self.accepted, self.refused = most, 0, [], []

    def room(self, now):
        """What is left, and the seconds until all is back."""
        if self.style == "bucket":
            self.level, self.filled = min(self.most, self.level + (now - self.filled) * self.most / self.period), now
            return self.level, (self.most - self.level) * self.period / self.most
        began = now - (now % self.period if self.style == "fixed" else self.period)
        counted = [moment for moment in self.accepted[-self.most :] if moment >= began]
        last = began if self.style == "fixed" else max(counted, default=began)
        return self.most - self.cost * len(counted), last + self.period - now

    async def answer(self, request):
        await asyncio.sleep(0.015)
        now = asyncio.get_running_loop().time()
        has_room = self.room(now)[0] >= self.cost
        self.refused += [now] * (not has_room)
        self.accepted += [now] * has_room
        self.level -= self.cost * has_room
        left, reset = self.room(now)
        values = {"limit": self.stated, "remaining": int(left), "reset": f"{math.ceil(reset * 1000)}ms"}
        headers = {f"x-ratelimit-{name}-{self.unit}": str(value) for name, value in values.items()}
        await asyncio.sleep(0.015 + self.latency * has_room)
        if has_room:
            return httpx.Response(200, json=REPLY, headers=headers)
        return httpx.Response(429, json={"error": "Slow down."}, headers=headers | {"retry-after": "1"})

    def config(self):
        client = httpx.MockTransport(self.answer)
        return {"model": "m", "base_url": "http://127.0.0.1:1/v1", "price": [0, 0], "http_client": client}


@pytest.mark.parametrize(
    ("style", "most", "period", "more"),
    [
        ("bucket", 80, 1, {}),
        ("bucket", 80, 1, {"stated": 80, "latency": 0.5}),
        ("bucket", 7200, 60, {"unit": "tokens", "latency": 0.1}),
        ("fixed", 80, 1, {}),
        ("fixed", 80, 60, {}),
        ("sliding", 80, 1, {"stated": 80}),
    ],
)
def test_the_limit_is_reached_with_few_refusals_after_the_opening(run, style, most, period, more):  # noqa: F811
    server = Server(style, most, period, **more)
    assert run(chats(server.config(), 120, calls=3)) == [None] * 120
    later = [moment for moment in server.refused if moment > 0.2]
    assert len(server.refused) < 20 and len(later) < 0.01 * 360
    assert server.accepted[-1] < 360 * server.cost / (most / period) / 0.9


def test_a_limit_that_is_far_off_holds_nothing_back(run):  # noqa: F811
    server = Server("bucket", 10_000, 60)
    run(chats(server.config(), 50, calls=3))
    assert round(server.accepted[-1], 2) == 0.48
