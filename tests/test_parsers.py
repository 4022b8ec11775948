"""Pure parsers and rules that get too many generated inputs for each to go through a chat, a server or a command."""

import json
import shlex
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given
from hypothesis import strategies as st

from agentflow import Budget, BudgetExceeded, Usage
from agentflow._executors.folders import BadFileName, inside, save
from agentflow._group.auto_speaker import mentions
from agentflow._models import prices
from agentflow._queue.output_type import output_type_for
from agentflow._store import limits
from agentflow._values.budget import Quote, Spend, admit
from agentflow.mcp._address import address_of


def containers(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3)


@given(containers(st.recursive(st.integers(0, 99), containers, max_leaves=5)), st.sampled_from(["", "Here: "]))
def test_no_fragment_of_unfinished_json_passes_for_the_answer(value, prose):
    wanted, text = output_type_for(Any), prose + json.dumps(value)
    assert wanted.parse(text) == value
    for end in range(len(text)):
        with pytest.raises(ValueError, match="not JSON"):
            wanted.parse(text[:end])


@given(st.lists(st.from_regex(r"[a-z][a-z0-9_.+-]{0,6}[a-z]", fullmatch=True), min_size=1), st.text())
def test_a_name_is_found_as_a_word_and_never_inside_one(names, noise):
    assert names[0] in mentions(f"{noise} {names[0]}, {noise}", names)
    assert names[0] not in mentions(f"X{names[0]}X", names[:1])


def test_models_spell_underscores_in_three_ways():
    assert mentions(r"code_critic, code critic, code\_critic", ["code_critic", "critic_2"]) == {"code_critic": 3}


class OneRow:
    now, saved = 1000.0, None

    def lock(self, *names):
        pass

    execute = lock

    def row(self, *_):
        return self.saved

    def insert(self, table, rows, conflict):
        self.saved = rows[0][1:]


@given(st.lists(st.tuples(st.floats(0, 0.6), st.lists(st.floats(0.05, 2), min_size=3, max_size=9)), min_size=1))
def test_turns_keep_their_distance_and_no_minute_has_more_than_its_tokens(asks):
    tx, calls = OneRow(), []
    for pause, costs in asks * (400 // len(asks)):
        tx.now += pause
        delays, _ = limits.take_turns(tx, "limit", [(0.1, cost) for cost in costs], 0)
        calls += [(tx.now + delay, cost) for delay, cost in zip(delays, costs, strict=False)]
    assert all(later - earlier > 0.0999 for (earlier, _), (later, _) in pairwise(calls))
    for start, _ in calls[::20]:
        minute = [cost for moment, cost in calls if start <= moment < start + 60]
        assert sum(minute[:-1]) <= 60


def test_tokens_that_were_not_used_are_given_back():
    tx = OneRow()
    assert limits.take_turns(tx, "limit", [(0, 30), (0, 30)], 0)[0] == [0]
    assert limits.take_turns(tx, "limit", [(0, 30)], -29)[0] == [0]


def test_a_modest_budget_still_runs_many_calls_at_once():
    quote = Quote(500, None, lambda sent, written: (sent * 2 + written * 10) / 1e6, most_output=32_000)
    in_flight = Spend()
    while grant := admit(Budget(usd=5), quote, Spend(), in_flight):
        in_flight += grant.reserved
    assert in_flight.calls > 100 and in_flight.usd <= 5


@given(st.integers(0, 10**6), st.integers(0, 10**6), st.integers(16, 128_000), st.none() | st.integers(16, 10**5))
def test_a_grant_always_fits(cap, held, most, cut_off_at):
    quote = Quote(100, None, None, cut_off_at, most_output=most)
    try:
        grant = admit(Budget(tokens=cap), quote, Spend(), Spend(tokens=held))
    except BudgetExceeded:
        assert cap < 116
    else:
        assert (held + grant.reserved.tokens <= cap and 16 <= grant.output_limit <= most) if grant else held


def test_a_folder_swapped_for_a_link_after_the_check_is_refused(tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    path = inside(work, "sub/x.py")
    (work / "sub").symlink_to(tmp_path)
    with pytest.raises(BadFileName):
        save(work, path, "code")
    assert not (tmp_path / "x.py").exists()


@given(st.lists(st.sampled_from(["..", ".", "", "a", "work", "\0", "x" * 300]), max_size=6).map("/".join))
def test_an_accepted_name_stays_below_the_folder(name):
    try:
        path = inside(Path("/absent/work"), name)
    except BadFileName as error:
        assert str(error) == "Filename is not in the workspace"
    else:
        assert path.parts and not path.is_absolute() and ".." not in path.parts


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting")
@given(st.lists(st.text()))
def test_a_quoted_command_is_its_words(arguments):
    assert address_of(shlex.join(["run", *arguments]), {}, {}, None).words == ["run", *arguments]


SOLD = [
    (seller.id, model)
    for seller in get_snapshot().providers
    if seller.id in ("openai", "anthropic", "google", "deepseek", "groq", "mistral")
    for model in seller.models
    if model.prices
]


@pytest.mark.parametrize(("scale", "tier"), [(1, None), (300, None), (300, "priority")])
def test_costs_agree_with_the_library_for_every_model_of_the_big_vendors(scale, tier):
    counts = {"input": 1000, "output": 200, "cache_read": 300, "cache_write": 100, "output_reasoning": 50}
    counts = {f"{name}_tokens": count * scale for name, count in counts.items()}
    ours = Usage("", counts["input_tokens"], counts["output_tokens"], 0, *list(counts.values())[2:])
    context = {"service_tier": tier} if tier else None
    sellers = {seller.id: seller for seller in get_snapshot().providers}
    assert len(SOLD) > 100
    for seller, model in SOLD:
        theirs = model.calc_price(genai_prices.Usage(**counts), sellers[seller], price_context=context).total_price
        assert prices._ListedPrice(model, context).cost(ours) == pytest.approx(float(theirs)), model.id


@given(st.sampled_from(SOLD), st.lists(st.integers(0, 150_000), min_size=6, max_size=6))
def test_the_ceiling_is_never_below_the_cost(sold, counts):
    fresh, read, written, spoken, reasoning, slack = counts
    usage = Usage("", fresh + read + written, spoken + reasoning, 0, read, written, reasoning)
    price = prices._ListedPrice(sold[1])
    assert price.cost(usage) <= price.ceiling(usage.prompt_tokens + slack, usage.completion_tokens) + 1e-9
