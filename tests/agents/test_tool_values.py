"""A tool gets what its hints name, as in AG2 0.14.1, and may read records by key, as in AutoGen 0.2.40."""

import copy
import dataclasses
import datetime
import enum
import json
import pickle
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, TypeAdapter

from agentflow import ConversableAgent
from agentflow.function_utils import get_function_schema, serialize_to_str


class Colour(enum.Enum):
    RED = "red"


class Item(BaseModel):
    count: int
    note: str | None = None


class Order(BaseModel):
    items: list[Item]
    sender: str = Field("shop", alias="from")


class Tag(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")
    name: str


@dataclasses.dataclass
class Line:
    count: int
    note: str | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class FixedLine:
    count: int
    note: str | None = None


class Point(NamedTuple):
    x: int


def argument_of(hint, given):
    """What a tool gets for a parameter with this hint."""

    def tool(value: hint) -> str:
        got.append(value)
        return ""

    got = []
    call(tool, value=given)
    return got[0]


def call(tool, **arguments):
    agent = ConversableAgent("runner")
    agent.register_for_execution()(tool)
    return agent.execute_function({"name": tool.__name__, "arguments": json.dumps(arguments)})[1]["content"]


def received(annotation, given):
    seen = []

    def tool(value):
        seen.append(value)

    tool.__annotations__["value"] = annotation
    assert call(tool, value=given) == "null"
    return seen[0]


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (list[Item], [{"count": "2"}], [Item(count=2)]),
        (list[Item], '[{"count": 2}]', [Item(count=2)]),
        (Annotated[Item | None, "An item"], {"count": 2}, Item(count=2)),
        (Item | None, None, None),
        (Item | str, "two", "two"),
        (dict[int, list[Item]], {"1": [{"count": 2}]}, {1: [Item(count=2)]}),
        (tuple[Item, int], [{"count": 2}, 1], (Item(count=2), 1)),
        (set[Tag], [{"name": "a"}], {Tag(name="a")}),
        (Line, {"count": 2}, Line(2)),
        (list[FixedLine], [{"count": 2}], [FixedLine(2)]),
        (Point, [1], Point(1)),
        (list[Colour], ["red"], [Colour.RED]),
        (datetime.date, "2020-01-02", datetime.date(2020, 1, 2)),
        (Decimal, "1.5", Decimal("1.5")),
        (Path, "a/b", Path("a/b")),
        (dict[str, Any], {"a": [{"b": 1}]}, {"a": [{"b": 1}]}),
        (dict[str, list[float]], {"a": [1, 1.5]}, {"a": [1, 1.5]}),  # AG2 makes it 1.0
    ],
)
def test_a_tool_gets_what_its_hints_name(annotation, given, expected):
    value = received(annotation, given)
    assert value == expected and expected == value
    assert repr(value) == repr(expected) and isinstance(value, type(expected))
    assert serialize_to_str(value) == serialize_to_str(expected)


@pytest.mark.parametrize("cls", [Item, Line, FixedLine])
def test_a_record_that_autogen_left_as_a_dict_answers_to_keys(cls):
    first, second, same = received(list[cls], [{"count": 2}, {"count": 3, "note": "hot"}, {"count": 2}])
    assert (first["count"], first.count, first.get("note", ""), second.get("note", "")) == (2, 2, "", "hot")
    assert ("note" in first, "note" in second, "other" in second) == (False, True, False)
    assert dict(second.items()) == {**second} == {"count": 3, "note": "hot"}
    assert cls(**first) == first == same != second
    for duplicate in (copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert duplicate == first
    with pytest.raises(KeyError):
        first["other"]


def test_keys_go_all_the_way_down_and_never_hide_a_field():
    order = received(Order | None, {"items": [{"count": 2}], "from": "me"})
    order["items"][0]["count"] = 5
    assert (order.items, order["from"], order.sender) == ([Item(count=5)], "me", "me")
    assert Order(items=order.items).model_dump() == {"items": [{"count": 5, "note": None}], "sender": "shop"}


def test_a_frozen_record_keeps_its_hash_and_its_extra_keys():
    [tag] = received(list[Tag], [{"name": "a", "more": 1}])
    assert (tag["more"], tag in {Tag(name="a", more=1)}) == (1, True)


def test_a_whole_parameter_is_of_exactly_its_class():
    order = received(Order, {"items": [{"count": 2}]})
    assert (type(order), type(order.items[0])) == (Order, Item)


def test_a_class_that_watches_its_subclasses_gets_none():
    class Watchful(BaseModel):
        def __init_subclass__(cls):
            pytest.fail("subclassed")

    class Mapped(BaseModel, metaclass=type("Mapper", (type(BaseModel),), {})): ...

    assert [type(received(cls | None, {})) for cls in (Watchful, Mapped)] == [Watchful, Mapped]


def test_a_default_may_be_a_field():
    def search(
        words: str = Field(description="What to find"),
        limit: int = Field(3, gt=0),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return [words, limit, tags]

    assert call(search, words="tea") == call(search, words="tea", limit=None) == '["tea", 3, []]'
    assert "words is missing; limit: Input should be greater than 0" in call(search, limit=0)
    assert get_function_schema(search, description="")["function"]["parameters"] == {
        "type": "object",
        "required": ["words"],
        "properties": {
            "words": {"type": "string", "description": "What to find"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "default": 3, "description": "limit"},
            "tags": {"type": "array", "items": {"type": "string"}, "description": "tags"},
        },
    }


@pytest.mark.parametrize(
    ("hint", "given", "key"),
    [(dict[Colour, Item], {"red": {"count": 1}}, Colour.RED), (list[RootModel[dict[str, int]]], [{"count": 1}], 0)],
)
def test_records_under_enum_keys_and_root_models_answer_to_keys(hint, given, key):
    assert argument_of(hint, given)[key]["count"] == 1


def test_a_loop_over_a_dataclass_gives_its_keys():
    point = dataclasses.make_dataclass("Point", ["x", "y"])
    assert list(argument_of(point, {"x": 1, "y": 2})) == ["x", "y"]


def test_a_root_model_answers_as_its_dict_does():
    given = [{"tea": {"count": 1}, "none": None}]
    valid = TypeAdapter(list[RootModel[dict[str, Item | None]]]).validate_python(given)
    [stock] = argument_of(list[RootModel[dict[str, Item | None]]], given)
    assert stock == valid[0]
    assert (stock["tea"]["count"], "none" in stock, "root" in stock, stock.get("root", default=7)) == (
        1,
        True,
        False,
        7,
    )
    stock["ink"] = None
    assert list(stock.keys()) == list(stock.model_dump()) == ["tea", "none", "ink"]
