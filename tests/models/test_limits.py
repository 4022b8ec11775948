"""The gates, on a loop whose clock jumps ahead whenever every task is asleep."""

import asyncio
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from itertools import pairwise

import httpx
import pytest

from agentflow import ModelError, ModelUnavailable, OpenAIWrapper
from agentflow._models import gate, pace, rate_limit
from tests.models.calling import HI, as_llm_config, create, refuse
from tests.models.vendors import Vendor

REPLY = {"choices": [{"message": {"content": "ok"}}], "usage": {"prompt_tokens": 90, "completion_tokens": 10}}


class JumpingLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def __init__(self):
        super().__init__()
        select = self._selector.select

        def jump(timeout):
            self.now += timeout + 1e-6 if timeout else 0
            return select(None if timeout is None else 0)

        self._selector.select = jump

    def time(self):
        return self.now


class Server:
    """A token bucket. Every accepted call takes half a second."""

    def __init__(self, rate=1e9, burst=1e9, headers=None, chance=0):
        self.chance, self.dice = chance, random.Random(0)
        self.rate, self.burst, self.tokens, self.filled = rate, burst, burst, 0.0
        self.headers = headers
        self.accepted, self.refused, self.open, self.most_open = [], [], 0, 0

    def refill(self, now):
        self.tokens, self.filled = min(self.burst, self.tokens + (now - self.filled) * self.rate), now

    async def answer(self, request):
        now = asyncio.get_running_loop().time()
        self.refill(now)
        if self.tokens < 1 or self.dice.random() < self.chance:
            self.refused.append(now)
            await asyncio.sleep(0.02)
            return httpx.Response(429, json={"error": {"message": "slow down"}}, headers=self.headers)
        self.tokens -= 1
        self.accepted.append(now)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(0.5)
        self.open -= 1
        return httpx.Response(200, json=REPLY)

    def config(self, **more):
        entry = {"model": "m", "base_url": "http://127.0.0.1:1/v1", "price": [0, 0]}
        return entry | {"http_client": httpx.MockTransport(self.answer)} | more


class FixedWindow(Server):
    def refill(self, now):
        self.tokens = self.burst - sum(moment >= math.floor(now) for moment in self.accepted[-self.burst :])


class SlidingWindow(Server):
    def refill(self, now):
        self.tokens = self.burst - sum(moment > now - 1 for moment in self.accepted[-self.burst :])


@pytest.fixture
def run(monkeypatch):
    with pytest.raises(LookupError):  # The first call imports in a thread, during which the clock would jump.
        asyncio.run(create(Server().config(http_client=httpx.MockTransport(refuse))))
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        for module in (gate, pace, rate_limit):
            monkeypatch.setattr(module, "monotonic", runner.get_loop().time)
        monkeypatch.setattr(gate, "_gates", {})
        monkeypatch.setattr(pace, "random", random.Random(0))
        yield runner.run


async def chats(config, number, calls=1):
    async def chat():
        for _ in range(calls):
            await client.a_create(messages=HI)

    client = OpenAIWrapper(**as_llm_config(config))
    return await asyncio.gather(*(chat() for _ in range(number)), return_exceptions=True)


def test_nothing_is_limited_by_default(run):
    server = Server()
    run(chats(server.config(), 1000))
    assert server.most_open == 1000


def test_calls_in_flight(run):
    server = Server()
    run(chats(server.config(max_in_flight=7), 70))
    assert (server.most_open, round(server.accepted[-1], 1)) == (7, 4.5)


def test_requests_per_minute(run):
    server = Server(rate=2, burst=2)
    assert run(chats(server.config(requests_per_minute=120), 50, calls=2)) == [None] * 50
    assert (server.refused, round(server.accepted[-1])) == ([], 49)


def test_tokens_per_minute_go_by_what_was_used(run):
    server = Server()
    run(chats(server.config(tokens_per_minute=6000, max_tokens=500), 100))
    assert 85 < server.accepted[-1] < 100  # 100 tokens a second, of which ten seconds' worth may go at once


def busiest_minute(moments):
    return max(sum(start <= moment <= start + 60 for moment in moments) for start in moments)


@pytest.mark.parametrize("pause", [None, "45", "100"])
def test_no_minute_has_more_tokens_than_stated(run, pause):
    async def main():
        await create(config)
        await asyncio.sleep(200)
        if pause:
            server.rate = server.tokens = 0
            asyncio.get_running_loop().call_later(1, setattr, server, "rate", 1e9)
        await chats(config, 150)

    server = Server(headers={"retry-after": pause or "0"})
    config = server.config(tokens_per_minute=6000, max_tokens=100)
    run(main())
    assert len(server.accepted) == 151 and 57 <= busiest_minute(server.accepted) <= 60  # of 100 tokens each


def test_a_call_above_the_limit_on_tokens_goes_alone(run):
    server = Server()
    assert run(chats(server.config(tokens_per_minute=80, max_tokens=100), 3)) == [None] * 3
    assert busiest_minute(server.accepted) == 1


def test_calls_that_never_go_leave_their_tokens_to_others(run):
    async def main():
        calls = [asyncio.create_task(create(config | {"api_key": SlowKey(30).get})) for _ in range(5)]
        await asyncio.sleep(20)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        await create(config)

    server = Server()
    config = server.config(tokens_per_minute=600, max_tokens=250)
    run(main())
    assert len(server.accepted) == 1 and server.accepted[0] < 60


class SlowKey:
    """Holds a call between the gate and the wire, as a store or a new connection does."""

    def __init__(self, seconds):
        self.seconds, self.uses = seconds, 0

    async def get(self):
        self.uses += 1
        await asyncio.sleep(self.seconds)
        self.seconds = 0
        return "key"


async def opening_burst(config, number, calls=1):
    """All pass the gate at once, and then reach the wire a millisecond apart."""

    async def own_key():
        return await keys.get().get()

    keys = ContextVar("key")
    client = OpenAIWrapper(**config, api_key=own_key)

    async def chat(key):
        keys.set(key)
        for _ in range(calls):
            await client.a_create(messages=HI)
        return key

    return await asyncio.gather(*(chat(SlowKey(place / 1000)) for place in range(number)))


def test_calls_that_a_429_overtakes_are_not_sent_and_use_no_retry(run):
    server = Server(rate=50, burst=50, headers={"retry-after": "1"})
    keys = run(opening_burst(server.config(), 250))
    assert len([moment for moment in server.refused if moment < 1]) <= 21  # those sent before the first came back
    assert keys[-1].uses == 2 and max(moment for moment in server.refused if moment < 1) < 0.249


def test_a_429_stops_a_burst_however_quickly_its_calls_start(run):
    server = Server(rate=100, burst=100, headers={"retry-after": "1"})
    assert run(chats(server.config(), 500)) == [None] * 500
    assert len([moment for moment in server.refused if moment < 1]) <= 0.02 * pace.OPENING_RATE + 1


def test_only_the_first_large_burst_waits_and_only_for_a_moment(run):
    server = Server()
    run(chats(server.config(), 300))
    run(chats(server.config(), 300))
    moments = [round(moment, 3) for moment in server.accepted]
    assert (moments.count(0), moments[299], set(moments[300:])) == (64, 0.2, {0.7})


@pytest.mark.parametrize("headers", [None, {"retry-after": "1"}])
@pytest.mark.parametrize("kind", [Server, FixedWindow, SlidingWindow])
def test_a_burst_of_chats_gets_most_of_an_unstated_rate_with_few_refusals(run, kind, headers):
    server = kind(rate=25, burst=25, headers=headers)
    run(opening_burst(server.config(), 250, calls=3))
    assert len(server.refused) < 0.05 * 750 and server.accepted[-1] < 750 / 25 / 0.9


def test_one_refusal_at_a_rate_that_held_barely_slows_it(run):
    async def main():
        asyncio.get_running_loop().call_later(8, server.accepted.extend, [8] * 3)  # someone else's calls
        await opening_burst(server.config(), 250, calls=3)

    server = SlidingWindow(rate=25, burst=25, headers={"retry-after": "1"})
    run(main())
    assert any(8 <= moment < 9 for moment in server.refused)
    assert sum(12 <= moment < 22 for moment in server.accepted) > 0.93 * 250


def test_a_limit_that_rises_is_found(run):
    async def main():
        asyncio.get_running_loop().call_later(10, vars(server).update, {"rate": 1e9, "burst": 1000})
        await opening_burst(server.config(), 300, calls=3)

    server = SlidingWindow(rate=10, burst=10, headers={"retry-after": "1"})
    run(main())
    assert server.accepted[-1] < 65  # of 90 s at the old rate


def test_a_window_of_a_minute_that_names_no_wait_is_not_pestered(run):
    async def main():
        asyncio.get_running_loop().call_later(60, vars(server).update, {"rate": 1e9, "burst": 1e9})
        await opening_burst(server.config(), 100)

    server = Server(rate=0, burst=30)
    run(main())
    assert len(server.accepted) == 100 and len([moment for moment in server.refused if moment > 1]) < 25


@pytest.mark.parametrize("headers", [None, {"retry-after": "1"}, {"retry-after-ms": "20"}])
@pytest.mark.parametrize(("rate", "burst"), [(1, 5), (20, 20), (5, 100)])
def test_an_unstated_rate_is_learned(run, rate, burst, headers):
    server = Server(rate, burst, headers)
    assert run(chats(server.config(), 200, calls=3)) == [None] * 200
    after_the_burst = [moment for moment in server.refused if moment > 0.01]
    assert len(after_the_burst) < 0.05 * 600
    assert server.accepted[-1] < (600 - burst) / rate / 0.9


def test_one_429_holds_back_other_calls_to_that_model_only(run):
    async def main():
        first = asyncio.create_task(create(server.config()))
        await asyncio.sleep(1)
        await asyncio.gather(first, create(server.config()), create(server.config(model="other")))

    server = Server(headers={"retry-after": "30"})
    server.tokens = 0
    run(main())
    assert [round(moment) for moment in server.accepted] == [1, 30, 30]


def test_a_server_that_refuses_everything_meets_no_storm_and_nobody_waits_for_ever(run):
    server = Server(rate=0, burst=0)
    outcomes = run(chats(server.config(), 300))
    assert all(isinstance(outcome, ModelUnavailable) and outcome.status == 429 for outcome in outcomes)
    assert len(server.refused) < 300 + 3 * 65 and 60 < server.refused[-1] < 75


def test_refusals_that_owe_nothing_to_the_rate_do_not_bring_it_to_a_crawl(run):
    server = Server(headers={"retry-after-ms": "20"}, chance=0.1)
    assert run(chats(server.config(), 200, calls=3)) == [None] * 200
    assert server.accepted[-1] < 15


def test_the_pace_is_forgotten_once_it_is_quiet(run):
    server = Server(rate=1, burst=1)
    run(chats(server.config(), 10))
    server = Server()
    run(chats(server.config(), 100))
    assert server.most_open == 100


def test_a_cancelled_waiter_does_not_hold_up_the_line(run):
    async def main():
        calls = [asyncio.create_task(create(server.config(max_in_flight=1))) for _ in range(4)]
        await asyncio.sleep(0.1)
        calls[1].cancel()
        await asyncio.wait(calls)

    server = Server()
    run(main())
    assert [round(moment, 1) for moment in server.accepted] == [0, 0.5, 1]


def test_threads_with_loops_of_their_own_share_a_limit():
    alone = threading.Lock()

    def answer(seen):
        if not alone.acquire(blocking=False):
            return "crowded"
        vendor.closing.wait(0.005)
        alone.release()
        return "alone"

    with Vendor("openai") as vendor, ThreadPoolExecutor(6) as pool:
        vendor.otherwise = answer
        made = list(pool.map(lambda _: asyncio.run(create(vendor.config(max_in_flight=1))), range(18)))
    assert {reply.choices[0].text for reply in made} == {"alone"}


def refusing(headers, **more):
    first, second = Server(rate=0, burst=0, headers=headers), Server()
    return first, second, [first.config(**more), second.config(model="fallback")]


@pytest.mark.parametrize(
    ("headers", "more", "seconds"),
    [
        ({"retry-after": "20"}, {"max_retries": 0}, 1),
        ({"retry-after": "20"}, {"max_retries": 0, "filter_func": lambda **_: True}, 1),
        ({"retry-after": "1"}, {}, 5),
        (None, {}, 4),
    ],
)
def test_an_entry_that_refuses_everything_holds_a_call_no_longer_than_its_retries(run, headers, more, seconds):
    _, second, configs = refusing(headers, **more)
    assert run(chats(configs, 30, calls=2)) == [None] * 30
    assert len(second.accepted) == 60 and second.accepted[-1] < seconds


def test_a_paused_entry_is_skipped_past_those_who_wait_for_it_and_is_tried_again_later(run):
    async def main():
        alone = asyncio.gather(*(create(first.config(requests_per_minute=30)) for _ in range(4)))
        await asyncio.sleep(5)
        await create(configs)
        first.rate = first.burst = 100
        await alone
        return (await create(configs)).config_id

    first, second, configs = refusing({"retry-after": "20"}, max_retries=0, requests_per_minute=30)
    assert (run(main()), [round(moment) for moment in second.accepted]) == (0, [5])


def test_a_stated_rate_holds_after_a_pause(run):
    server = Server(headers={"retry-after": "5"})
    server.tokens = 0
    assert run(chats(server.config(requests_per_minute=120), 12)) == [None] * 12
    assert min(later - earlier for earlier, later in pairwise(server.accepted)) > 0.39


@pytest.mark.parametrize(("header", "most_open"), [("X-Title", 1), ("Ocp-Apim-Subscription-Key", 5)])
def test_only_another_key_makes_another_account(run, header, most_open):
    async def main():
        await asyncio.gather(
            *(create(server.config(max_in_flight=1, default_headers={header: f"agent{n}"})) for n in range(5))
        )

    server = Server()
    run(main())
    assert server.most_open == most_open


@pytest.mark.parametrize("stated", [{"max_in_flight": 1}, {"tokens_per_minute": 6000}])
def test_a_call_gives_up_behind_one_that_holds_the_limit_and_is_never_sent(run, stated):
    async def main():
        holder = asyncio.create_task(create(config | {"api_key": SlowKey(10**5).get, "timeout": 10**6}))
        await asyncio.sleep(1)
        with pytest.raises(ModelError, match=next(iter(stated))):
            await asyncio.wait_for(create(config | {"timeout": 1, "max_retries": 0}), 3600)
        holder.cancel()
        await asyncio.wait([holder])

    server = Server()
    config = server.config(max_tokens=4000, **stated)
    run(main())
    assert not server.accepted
