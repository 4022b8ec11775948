import asyncio
import subprocess
import sys
from dataclasses import dataclass, field

import pytest

import agentflow
from agentflow import Budget, BudgetExceeded, ConfigError, Runtime, UpdateSystemMessage, current_chat
from agentflow.agentchat import a_initiate_group_chat, a_run_group_chat_iter, initiate_group_chat, run_group_chat
from agentflow.agentchat.group import (
    AgentNameTarget,
    AgentTarget,
    ContextVariables,
    FunctionTarget,
    FunctionTargetResult,
    GroupChatConfig,
    GroupChatTarget,
    NestedChatTarget,
    OnCondition,
    OnContextCondition,
    ReplyResult,
    RevertToUserTarget,
    StayTarget,
    StringAvailableCondition,
    StringContextCondition,
    StringLLMCondition,
)
from agentflow.agentchat.group.guardrails import LLMGuardrail, RegexGuardrail
from agentflow.agentchat.group.patterns import AutoPattern, DefaultPattern, ManualPattern, RandomPattern
from agentflow.agentchat.group.targets.group_manager_target import GroupManagerSelectionMessageContextStr
from agentflow.testing import ScriptedModel, tool_call
from tests.support.lab import CALL_COST, contents, eventually, paid, tool_calls
from tests.support.python import ROOT, run_python

pytestmark = pytest.mark.anyio


def call(name, **arguments):
    return tool_calls((name, arguments))


def when(target, **more):
    return OnCondition(target=target, condition=StringLLMCondition("If it fits."), **more)


def speakers(result):
    return [
        message.get("name") for message in result.chat_history[1:] if message["role"] != "tool" and message["content"]
    ]


def add(item: str, context_variables: ContextVariables) -> str:
    """Add an item."""
    context_variables["items"] = [*context_variables.get("items", []), item]
    return "added"


def of_kind(events, kind, *fields):
    return [tuple(getattr(event, name) for name in fields) for event in events if event.type == kind]


@pytest.mark.parametrize("is_stored", [False, True])
async def test_concurrent_swarms_never_mix_and_change_nothing_that_they_share(is_stored):
    shared = ContextVariables({"items": []})

    async def take(item: str) -> ReplyResult:
        """Take an item."""
        shared["items"].append(item)
        await asyncio.sleep(0)
        return ReplyResult(message="taken", target=AgentNameTarget("clerk"))

    def bot(name, reply, **options):
        return agentflow.ConversableAgent(name, "Plain.", llm_config=ScriptedModel(default=reply).llm_config, **options)

    desk = bot("desk", lambda request: tool_call("take", item=request["messages"][1]["content"]), functions=[take])
    update = UpdateSystemMessage("{items}")
    clerk = bot("clerk", lambda request: request["messages"][0]["content"], update_agent_state_before_reply=update)
    desk.handoffs.add(when(AgentTarget(clerk)))
    pattern, count = DefaultPattern(desk, [desk, clerk], context_variables=shared), 20 if is_stored else 200
    options = {"store": "runs.db"} if is_stored else {}
    ended = await asyncio.gather(*(a_initiate_group_chat(pattern, f"item{n}", **options) for n in range(count)))
    assert [(result.summary, variables["items"], last) for result, variables, last in ended] == [
        (f"['item{n}']", [f"item{n}"], clerk) for n in range(count)
    ]
    assert (shared.to_dict(), clerk.system_message, desk.context_variables.to_dict()) == ({"items": []}, "Plain.", {})
    assert [tool.name for tool in desk.tools] == ["take"]
    assert not any(desk.hook_lists.values())
    assert len(desk._reply_func_list) == len(bot("new", "")._reply_func_list)


def test_agents_that_are_used_again_get_the_new_variables_and_an_empty_set_is_kept(lab):
    shop = lab.bot("shop", call("add", item="tea"), "done", call("add", item="jam"), "done", functions=[add])
    first, second = ContextVariables(), ContextVariables()
    for given in (first, second):
        assert initiate_group_chat(DefaultPattern(shop, [shop], context_variables=given), "hi")[1] is given
    assert (first["items"], second["items"]) == (["tea"], ["jam"])


def test_objects_may_be_variables_without_a_store_and_are_refused_with_one(lab):
    @dataclass
    class Cart:
        items: list = field(default_factory=list)

    def put(context_variables: dict) -> None:
        """Put something in."""
        context_variables["cart"].items.append("tea")

    cart, shop = Cart(), lab.bot("shop", call("put"), "done", functions=[put])
    pattern = DefaultPattern(shop, [shop], context_variables=ContextVariables({"cart": cart}))
    assert initiate_group_chat(pattern, "hi", scope="kim")[1]["cart"] == Cart(["tea"])
    assert cart == Cart()
    assert lab.requests["shop"][0]["tools"][0]["function"]["parameters"]["properties"] == {}
    with pytest.raises(ConfigError, match=r"\['cart'\] is of type Cart"):
        initiate_group_chat(pattern, "hi", store="runs.db")
    assert lab.calls == 2


KILLED = """
import os, sys
from agentflow import ConversableAgent, UpdateSystemMessage
from agentflow.agentchat import ContextVariables, ReplyResult, initiate_group_chat
from agentflow.agentchat.group import AgentNameTarget
from agentflow.agentchat.group.patterns import DefaultPattern

def pay(context_variables: ContextVariables) -> ReplyResult:
    "Pay."
    print("PAID", flush=True)
    context_variables["paid"] += 5
    return ReplyResult(message="paid", target=AgentNameTarget("clerk"))

def bot(name, **options):
    config = {"model": name, "base_url": sys.argv[1], "api_key": "key", "price": [0, 0]}
    return ConversableAgent(name, llm_config={"config_list": [config]}, **options)

hooks = [lambda *_: sys.argv[2:] and os.kill(os.getpid(), 9), UpdateSystemMessage("Paid {paid}.")]
desk, clerk = bot("desk", functions=[pay]), bot("clerk", update_agent_state_before_reply=hooks)
pattern = DefaultPattern(desk, [desk, clerk], context_variables=ContextVariables({"paid": 0}))
_, variables, last = initiate_group_chat(pattern, "hi", store="runs.db", run_id="one")
print("END", variables["paid"], last.name)
"""


def test_a_killed_swarm_resumes_with_its_variables_and_speaker(lab, tmp_path):
    lab.config("desk", call("pay"))
    (tmp_path / "killed.py").write_text(KILLED)
    killed = run_python(tmp_path / "killed.py", lab.url, "die")
    resumed = run_python(tmp_path / "killed.py", lab.url)
    assert (killed.returncode, "PAID" in killed.stdout, "PAID" in resumed.stdout) == (-9, True, False)
    assert resumed.stdout.endswith("END 5 clerk\n"), resumed.stderr
    assert [len(lab.requests["desk"]), lab.requests["clerk"][0]["messages"][0]["content"]] == [1, "Paid 5."]


async def test_a_parked_swarm_goes_on_under_another_runtime_and_tells_of_each_change_once(lab):
    desk = lab.bot("desk", call("add", item="tea"), call("transfer_to_clerk_1"), functions=[add])
    clerk = lab.bot(
        "clerk", "Which size?", "Large it is.", update_agent_state_before_reply=UpdateSystemMessage("{items}")
    )
    desk.handoffs.add(when(AgentTarget(clerk)))
    clerk.handoffs.set_after_work(RevertToUserTarget())
    pattern = DefaultPattern(desk, [desk, clerk], lab.plain("user", human_input_mode="ALWAYS"))
    auditor = lab.bot("auditor", update_agent_state_before_reply=UpdateSystemMessage("Audit {items}"))
    flows = {
        "shop": [
            {"chat_id": "sell", "pattern": pattern, "message": "I am {who}.", "max_rounds": 8},
            {
                "chat_id": "audit",
                "prerequisites": ["sell"],
                "pattern": DefaultPattern(auditor, [auditor]),
                "message": "?",
            },
        ]
    }
    async with Runtime(flows, store="runs.db") as runtime:
        run = await runtime.start("shop", inputs={"who": "Kim"}, run_id="one")
        [question] = await eventually(run.questions)
    async with Runtime(flows, store="runs.db") as runtime:
        run = await runtime.get("one")
        await run.answer(question.id, "large")
        results = await run.result()
        events = [event async for event in run.events() if event.chat_id == "sell"]
    assert contents(results["sell"])[::5] == ["I am Kim.", "Which size?"]
    assert [request["messages"][0]["content"] for request in lab.requests["clerk"]] == ["['tea']"] * 2
    assert lab.requests["auditor"][0]["messages"][0]["content"] == "Audit ['tea']"
    assert of_kind(events, "variables", "values") == [({"items": ["tea"]},)]
    handoffs = [("desk", "clerk", "model"), ("clerk", "user", "after_work")]
    assert of_kind(events, "handoff", "source", "target", "reason") == handoffs


def test_the_example_keeps_each_customers_agent_and_variables(lab, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from support_swarm import answer

    first = [call("transfer_to_orders_1"), call("find_order", number="A17"), "It came on Monday."]
    model = lab.config("desk", *first, "Hello.", call("transfer_to_refunds_1"), call("refund"), "Refunded.")
    assert answer("kim", "Where is A17?", model)[2].name == "orders"
    _, variables, last = answer("lee", "Hi.", model)
    assert (last.name, variables["order"]) == ("triage", None)
    _, variables, last = answer("kim", "Refund it.", model)
    assert (last.name, variables["refunded"]) == ("refunds", ["A17"])
    assert "It came on Monday." in [message.get("content") for message in lab.requests["desk"][-1]["messages"]]


def test_a_swarm_is_capped_and_costed_with_its_guardrails_model(lab):
    poet, officer = lab.bot("poet"), lab.bot("officer", "handled")
    poet.handoffs.set_after_work(StayTarget())
    with pytest.raises(BudgetExceeded):
        initiate_group_chat(DefaultPattern(poet, [poet]), "go", budget=Budget(calls=3))
    assert lab.calls == 3
    judge = lab.config("judge", '{"activated": false}', '{"activated": true, "justification": "rude"}')
    poet.register_output_guardrail(
        LLMGuardrail("tone", "It is rude.", AgentTarget(officer), {"config_list": [judge]}, "No.")
    )
    result, _, _ = initiate_group_chat(DefaultPattern(poet, [poet, officer]), "go")
    assert contents(result)[2:] == ["No.\nJustification: rude", "handled"]
    assert (paid(result), result.stop_reason) == (round(5 * CALL_COST, 6), "terminate_target")


def test_a_regex_guardrail_lets_calls_pass_and_does_not_repeat_what_it_held_back(lab):
    teller, officer = lab.bot("teller", call("add", item="x"), "It is 4711.", functions=[add]), lab.bot("officer")
    teller.register_output_guardrail(RegexGuardrail("pin", r"\d{4}", AgentTarget(officer)))
    teller.register_input_guardrail(RegexGuardrail("never", "absent", AgentTarget(officer)))
    result, variables, last = initiate_group_chat(DefaultPattern(teller, [teller, officer]), "go")
    assert (variables["items"], last) == (["x"], officer)
    assert "4711" not in str(result.chat_history)


def test_a_guardrail_that_a_tool_adds_holds_in_its_own_run_and_in_no_other_tenants(lab):
    def lock() -> str:
        """Hold back numbers from now on."""
        teller.register_output_guardrail(RegexGuardrail("pin", r"\d{4}", AgentTarget(officer), "Held."))
        return "Locked."

    teller = lab.bot("teller", call("lock"), "It is 4711.", "It is 4712.", functions=[lock])
    officer = lab.bot("officer", "handled")
    first, second = (
        initiate_group_chat(DefaultPattern(teller, [teller, officer]), "go", scope=name)[0] for name in ("kim", "lee")
    )
    assert "4711" not in str(first.chat_history)
    assert (second.summary, teller.output_guardrails) == ("It is 4712.", [])


def test_a_guardrail_replaces_a_reply_in_a_plain_group(lab):
    user, teller = lab.plain("user"), lab.bot("teller", "It is 4711.")
    teller.register_output_guardrail(RegexGuardrail("pin", r"\d{4}", StayTarget(), "Held."))
    group = agentflow.GroupChat([user, teller], max_round=2, speaker_selection_method="round_robin")
    assert user.initiate_chat(agentflow.GroupChatManager(group), message="go").summary.startswith("Held.")


def test_any_target_works_from_a_tool_a_condition_and_an_after_work(lab):
    def stay() -> ReplyResult:
        """Stay."""
        return ReplyResult(message="stayed", target=StayTarget())

    def choose(text, variables):
        return FunctionTargetResult(target=AgentNameTarget("b"), messages="psst", context_variables={"chosen": True})

    a = lab.bot("a", call("stay"), call("transfer_to_choose_1"), functions=[stay])
    b = lab.bot("b", "b1")
    a.handoffs.add(when(FunctionTarget(choose)))
    queue = [{"recipient": lab.bot("helper", "h1", "h2"), "max_turns": 2}]
    b.handoffs.set_after_work(NestedChatTarget(nested_chat_config={"chat_queue": queue}))
    result, variables, last = initiate_group_chat(DefaultPattern(a, [a, b]), "go", max_rounds=8)
    assert contents(result)[5:7] == ["b1", "h2"]
    assert (variables.to_dict(), last) == ({"chosen": True}, b)
    assert "psst" in lab.requests["b"][0]["messages"][-1]["content"]


@pytest.mark.parametrize("options", [{}, {"store": "runs.db"}])
def test_a_swarm_inside_a_swarm_has_its_own_variables(lab, options):
    expert = lab.bot("expert", call("add", item="inner"), "the answer", functions=[add])
    inner = DefaultPattern(expert, [expert])
    lead = lab.bot("lead", call("add", item="outer"), call("transfer_to_wrapped_group_lead_1_1"), "ok", functions=[add])
    lead.handoffs.add(when(GroupChatTarget(group_chat_config=GroupChatConfig(pattern=inner, messages="Solve it."))))
    result, variables, _ = initiate_group_chat(DefaultPattern(lead, [lead]), "go", **options)
    assert contents(result)[-2:] == ["the answer", "ok"]
    assert (variables["items"], inner.context_variables.to_dict()) == (["outer"], {})
    assert lab.requests["expert"][0]["messages"][1]["content"].startswith("Solve it.\nContext:")


def test_a_model_cannot_take_a_closed_handoff_or_call_another_agents_tool(lab):
    desk, vault = (
        lab.bot("desk", call("transfer_to_vault_1"), call("add", item="x"), "no"),
        lab.bot("vault", functions=[add]),
    )
    desk.handoffs.add(when(AgentTarget(vault), available=StringAvailableCondition("known")))
    result, variables, last = initiate_group_chat(DefaultPattern(desk, [desk, vault]), "go")
    assert (last, variables.to_dict()) == (desk, {})
    assert ["not found" in text for text in contents(result)[2:5:2]] == [True, True]


def test_a_tool_keeps_its_need_for_approval_and_namesakes_stay_apart(lab):
    def tool(answer):
        def act() -> str:
            """Act."""
            return answer

        return act

    a, b, user = lab.bot("a", call("act"), "a1"), lab.bot("b", call("act"), "b1"), lab.plain("user")
    b.register_for_llm()(tool("b's"))
    agentflow.register_function(tool("a's"), caller=a, executor=a, needs_approval=True)
    a.handoffs.set_after_work(AgentTarget(b))
    result, _, _ = initiate_group_chat(DefaultPattern(a, [a, b], user), "go", human=lambda question: "no")
    assert ["not approved" in contents(result)[2], contents(result)[5]] == [True, "b's"]


def test_a_random_order_is_the_same_when_the_run_is_read_back(lab):
    team = [lab.bot(name, lambda _: "hm") for name in "abcd"]
    orders = [
        speakers(initiate_group_chat(RandomPattern(team[0], team), "go", 12, store="runs.db", run_id="one")[0])
        for _ in range(2)
    ]
    assert (orders[0], lab.calls) == (orders[1], 11)
    assert all(first != second for first, second in zip(orders[0], orders[0][1:], strict=False))


def test_a_person_or_a_model_picks_among_the_real_members(lab):
    a, b = lab.bot("a"), lab.bot("b")
    assert initiate_group_chat(ManualPattern(a, [a, b]), "go", 3, human=lambda question: "2")[2] is b
    question = GroupManagerSelectionMessageContextStr(context_str_template="For {topic}: {agentlist}")
    manager = {"llm_config": {"config_list": [lab.config("chair", "b")]}}
    pattern = AutoPattern(a, [a, b], lab.plain("user"), manager, ContextVariables({"topic": "{x}"}), question)
    assert initiate_group_chat(pattern, "go", 3)[2] is b
    assert lab.requests["chair"][0]["messages"][-1]["content"].endswith("For {x}: ['a', 'b', 'user']")


def test_a_results_history_can_start_the_next_swarm(lab):
    shop = lab.bot("shop", call("add", item="tea"), "done", "again", functions=[add])
    pattern = DefaultPattern(shop, [shop])
    history = initiate_group_chat(pattern, "hi")[0].chat_history
    result, _, _ = initiate_group_chat(pattern, [*history, {"role": "user", "content": "more"}])
    assert contents(result) == ["hi", "", "added", "done", "more", "again"]
    roles = [message["role"] for message in lab.requests["shop"][-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "user"]


def test_a_hook_changes_handoffs_for_its_own_swarm_only(lab):
    b = lab.bot("b")
    a = lab.bot("a", update_agent_state_before_reply=lambda agent, _: agent.handoffs.set_after_work(AgentTarget(b)))
    assert initiate_group_chat(DefaultPattern(a, [a, b]), "go")[2] is b
    assert a.handoffs.after_works == []


def test_an_agents_own_variables_are_each_tenants_own_outside_a_swarm(lab):
    user = lab.plain("user", context_variables=ContextVariables({"items": ["old"]}))
    bot = lab.bot("bot", lambda request: call("add", item=request["messages"][1]["content"]))
    agentflow.register_function(add, caller=bot, executor=user)
    entry = {"sender": user, "recipient": bot, "max_turns": 2, "summary_method": lambda *_: str(current_chat().state)}
    summaries = [
        agentflow.initiate_chats([entry | {"message": name}], scope=name)[0].summary for name in ("kim", "lee")
    ]
    assert summaries == [str({"context_variables": {"items": ["old", name]}}) for name in ("kim", "lee")]
    assert user.context_variables["items"] == ["old"]


async def test_the_responses_give_transition_events(lab):
    a, b = lab.bot("a"), lab.bot("b")
    a.handoffs.add(OnContextCondition(target=AgentTarget(b), condition=StringContextCondition(variable_name="on")))
    pattern = DefaultPattern(a, [a, b], context_variables=ContextVariables({"on": True}))
    response = a_run_group_chat_iter(pattern, "go")
    [event] = [event async for event in response if event.type == "on_context_condition_transition"]
    assert (event.content.source_agent, response.last_speaker) == (a, "b")
    assert "Transfer to b" in event.model_dump_json()
    assert await asyncio.to_thread(lambda: run_group_chat(pattern, "go").context_variables["on"])


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda a, keys: a.handoffs.set_after_work(AgentNameTarget("biling")), "Did you mean 'billing'"),
        (lambda a, keys: keys["pattern"].agents.append(agentflow.ConversableAgent("a")), "2 agents .* named 'a'"),
        (lambda a, keys: keys["pattern"].agents.remove(a), "`initial_agent` must be"),
        (lambda a, keys: keys.update(pattern=AutoPattern(a, [a])), "manager needs a model"),
        (lambda a, keys: keys.update(message=[]), "at least one message"),
        (lambda a, keys: keys.update(message=[{"content": "hi", "name": "x"}]), "'x', who is not in the swarm"),
        (lambda a, keys: keys.update(max_rounds=0), "`max_rounds` must be"),
        (lambda a, keys: keys.update(max_turns=2), "Use `max_rounds`"),
    ],
)
def test_a_wrong_swarm_is_refused_before_any_call(lab, change, fault):
    a = lab.bot("a")
    keys = {"pattern": DefaultPattern(a, [a, lab.bot("billing")]), "message": "go"}
    change(a, keys)
    with pytest.raises(ConfigError, match=fault):
        agentflow.initiate_chats([keys])
    assert lab.calls == 0


def test_policies_narrow_the_speakers_and_end_the_chat_when_nobody_is_left(lab):
    class NotB:
        def is_eligible(self, agent, ctx):
            return agent.name != "b" and ctx.round < 3

    a, b, c = (lab.bot(name) for name in "abc")
    group = agentflow.GroupChat([a, b, c], speaker_selection_method="round_robin", eligibility_policies=[NotB()])
    result = a.initiate_chat(agentflow.GroupChatManager(group), message="go")
    assert (speakers(result), result.stop_reason) == (["c", "a"], "no_eligible_speaker")
    guard = agentflow.AgentDescriptionGuard(b)
    guard.mark_unavailable()
    guard.mark_unavailable()
    assert b.description == "[UNAVAILABLE] You are b."
    guard.mark_available()
    assert b.description == "You are b."


def test_importing_agentflow_loads_none_of_this():
    check = (
        "import sys, agentflow; agentflow.ConversableAgent('a'); assert 'agentflow.agentchat.group' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", check], cwd=ROOT).returncode == 0


def test_a_later_patterns_own_values_win_over_those_of_the_chats_before_it(lab):
    bot = lab.bot("bot", update_agent_state_before_reply=UpdateSystemMessage("{who} {shop}"))
    given = [{"who": "kim", "shop": "north"}, {"who": "lee"}]
    agentflow.initiate_chats(
        [{"pattern": DefaultPattern(bot, [bot], None, None, one), "message": "hi"} for one in given]
    )
    assert [request["messages"][0]["content"] for request in lab.requests["bot"]] == ["kim north", "lee north"]


def shopping(lab):
    def reply(request):
        last = request["messages"][-1]
        return "done" if last["role"] == "tool" else call("add", item=last["content"])

    desk, shop = lab.bot("desk", lambda _: "over to you"), lab.bot("shop", reply, functions=[add])
    desk.handoffs.add(OnContextCondition(target=AgentTarget(shop)))
    return desk, shop


async def test_a_woken_flow_gets_each_ended_swarms_own_variables_and_speaker(lab):
    _, shop = shopping(lab)
    user = lab.plain("user")

    @agentflow.flow
    async def flow():
        ended = await asyncio.gather(*(a_initiate_group_chat(DefaultPattern(shop, [shop]), item) for item in "ab"))
        await user.a_get_human_input("Go on?")
        return [[variables.to_dict(), last.name] for _, variables, last in ended]

    async with Runtime({"shop": flow}, store="runs.db") as runtime:
        [question] = await eventually((await runtime.start("shop", run_id="one")).questions)
    async with Runtime({"shop": flow}, store="runs.db") as runtime:
        run = await runtime.get("one")
        await run.answer(question.id, "yes")
        assert await run.result() == [[{"items": [item]}, "shop"] for item in "ab"]
    assert lab.calls == 4


async def test_a_flows_session_keeps_its_swarms_variables_and_agent(lab):
    desk, shop = shopping(lab)

    @agentflow.flow
    async def flow(item: str):
        result, variables, _ = await a_initiate_group_chat(DefaultPattern(desk, [desk, shop]), item)
        return [variables["items"][1:], speakers(result).count("desk")]

    async with Runtime({"shop": flow}, store="runs.db") as runtime:
        for item in "abc":
            outcome = await (await runtime.start("shop", inputs={"item": item}, session="kim")).result()
    assert outcome == [["b", "c"], 1]


def test_a_program_may_start_the_prepared_manager_itself(lab):
    _, shop = shopping(lab)
    parts = DefaultPattern(shop, [shop]).prepare_group_chat(max_rounds=9, messages="tea")
    variables, (manager, messages, opener) = parts[3], parts[8:11]
    assert opener.initiate_chat(manager, message=messages[0]).summary == "done"
    assert (variables["items"], manager.last_speaker) == (["tea"], shop)


@pytest.mark.parametrize("options", [{}, {"store": "runs.db"}])
def test_each_item_of_a_for_each_is_a_swarm_of_its_own(lab, options):
    _, shop = shopping(lab)
    pattern = DefaultPattern(shop, [shop], summary_method=lambda *_: str(shop.context_variables["items"]))
    queue = [{"pattern": pattern, "for_each": ["tea", "jam"], "message": "{item}"}]
    assert [item.summary for item in agentflow.initiate_chats(queue, **options)[0].items] == ["['tea']", "['jam']"]


def test_a_nested_queue_may_hold_a_pattern(lab):
    _, shop = shopping(lab)
    user, front = lab.plain("user"), lab.plain("front")
    front.register_nested_chats([{"pattern": DefaultPattern(shop, [shop]), "max_rounds": 5}], user)
    assert contents(user.initiate_chat(front, message="tea", max_turns=1)) == ["tea", "done"]
