"""The pure rule that decides whether a call fits a budget."""

from hypothesis import given
from hypothesis import strategies as st

from agentflow import Budget, BudgetExceeded
from agentflow._values.budget import Quote, Spend, admit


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
