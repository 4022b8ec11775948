import dataclasses
import datetime
import enum
import json
import random

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentflow import Usage
from agentflow._store import texts as shared
from agentflow._store.codec import chat_key, dumps, event_data, loads
from agentflow._store.requests import Differences, _Bodies, _parsed
from agentflow._values.events import MessageSent
from agentflow._values.records import Charge, Sent
from tests.store.test_texts import prose

any_text = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\0\\\ud800"))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | any_text
json_values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(any_text, inner), max_leaves=10)
odd_keys = scalars | st.binary() | st.tuples(st.integers()) | st.dates() | st.frozensets(st.integers())
odd_values = st.recursive(
    odd_keys | st.builds(object) | st.complex_numbers() | st.floats(),
    lambda inner: st.lists(inner) | st.dictionaries(odd_keys, inner),
    max_leaves=10,
)


@given(json_values)
def test_json_reads_back_as_it_was(value):
    text = dumps(value)
    assert loads(text.encode().decode()) == value and "\0" not in text


@given(odd_values)
def test_any_value_gives_json_that_is_stable(value):
    text = dumps(value)
    assert json.dumps(loads(dumps(loads(text)))) == json.dumps(loads(text.encode()))


@given(st.dictionaries(st.sampled_from(["content", "name"]), json_values | odd_values))
def test_an_event_is_stored_as_any_other_value_is(message):
    text = event_data(MessageSent(sender="a", recipient="b", message=message))
    assert json.dumps(loads(text.encode())["message"]) == json.dumps(loads(dumps(message))) and "\0" not in text


@given(st.integers() | any_text)
def test_a_chat_id_keeps_its_type(chat_id):
    assert loads(chat_key(chat_id)) == chat_id


class Order(pydantic.BaseModel):
    due_on: datetime.date = pydantic.Field(alias="dueOn")


@dataclasses.dataclass
class Client:
    url: str
    key: str = dataclasses.field(repr=False)


class Hostile(dict):
    def items(self):
        raise RuntimeError


class Talkative:
    def __repr__(self):
        return "Talkative(api_key='secret')"


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (Order(dueOn="2030-01-02"), {"dueOn": "2030-01-02"}),
        (Client("u", "secret"), {"url": "u"}),
        (enum.Enum("Colour", {"RED": "red"}).RED, "red"),
        (datetime.date(2030, 1, 2), "2030-01-02"),
        (Talkative(), "<Talkative>"),
        ([Hostile(a=1), 1], ["<Hostile>", 1]),
        pytest.param([10**5000], ["<int>"], id="huge"),
    ],
)
def test_objects_are_stored_as_plain_data_or_a_mark(value, stored):
    assert loads(dumps(value)) == stored


def test_a_huge_number_in_a_message_leaves_its_event_readable():
    text = event_data(MessageSent(sender="a", recipient="b", message={"content": 10**5000}))
    assert loads(text)["message"] == {"content": "<int>"}


def test_great_depth_is_cut_off():
    value = []
    for _ in range(50_000):
        value = [value]
    assert '"<list>"' in dumps(value)


def test_an_iterator_is_not_consumed():
    numbers = iter([1])
    dumps({"numbers": numbers})
    assert list(numbers) == [1]


def test_a_dense_web_of_cycles_is_walked_once():
    nodes = [{"name": f"node {number}."} for number in range(25)]
    for node in nodes:
        node["peers"] = list(nodes)
    assert [dumps(nodes[0]).count(node["name"]) for node in nodes] == [1] * 25


awkward = st.text(st.sampled_from('"\\\n\0\1\2 .,}n\u00e9\U0001f600\ud800a'), max_size=8)


long_text = st.lists(st.tuples(awkward, st.integers(1, 1500)), max_size=4).map(
    lambda runs: "".join(text * count for text, count in runs)
)


class Texts:
    """As much of a transaction as reading needs."""

    def __init__(self, stored):
        self.stored = stored

    def rows_among(self, _, ids):
        return [(text_id, self.stored[text_id].decode()) for text_id in ids]


@given(st.lists(long_text | st.dictionaries(awkward, long_text, max_size=2), max_size=3), st.integers(1, 40))
def test_any_json_reads_back_as_it_was(value, repeats):
    data = dumps([value, [{"n": number, "pad": "p" * 100} for number in range(repeats)]])
    packer = shared.Packer(shared.of_run("", 1), set())
    packed = packer.pack(data)
    assert list(shared.unpacked(Texts(packer.new), [(packed,)])) == [(data,)]
    assert len(packed) <= shared.LONGEST_UNCUT


@pytest.mark.parametrize(
    "carried",
    [
        lambda count: "\n".join(prose(n, 500) for n in range(count)),
        lambda count: "\n".join(prose(n, 500, line=500) for n in range(count)),
        lambda count: " ".join(prose(n, 500, line=500) for n in range(count)),
        lambda count: "\n".join(["the same answer"] * 30 * count),
        lambda count: [{"role": "user", "content": prose(n, 50)} for n in range(6 * count)],
    ],
)
def test_a_value_that_continues_another_adds_little(carried):
    first = shared.Packer(shared.of_run("", 1), set())
    first.pack(json.dumps(["Step 9", carried(400)]))
    second = shared.Packer(first.holder, set(first.new))
    data = json.dumps(["A later step", carried(401)])
    added = len(second.pack(data)) + sum(map(len, second.new.values()))
    assert added < 6000 < len(data) / 30


def test_any_series_of_bodies_reads_back_in_any_order():
    rng, differences, text, bodies, rows = random.Random(1), Differences(), "", {}, {}
    for number in map(str, range(2000)):
        start, end = sorted(rng.randint(0, len(text)) for _ in range(2))
        text = text[:start] + "".join(rng.choices('aa"\\\u00e9\u00e8,', k=rng.randrange(12))) + text[end:]
        bodies[number] = text.encode()
        charge = Charge(number, rng.randrange(3), rng.choice("ab"), "paid", Usage(""))
        rows[number] = _parsed(differences.row(charge, Sent(bodies[number], "k", 0, 0)))
    stored = _Bodies(rows)
    for number in [*bodies, *rng.sample(list(bodies), 100)]:
        assert stored.whole(number) == bodies[number]
