"""A due-diligence run with scripted texts. `python -m tests.viewer.scene FILE.png` photographs it for the README."""

import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

import agentflow
from tests.support.lab import Lab, tool_calls
from tests.viewer.harness import browsing, serving, settled

MEMO = (
    "Recommend a second meeting. Revenue grew 41% to $18.2M at a 64% margin, in a market that is still "
    "fragmented. The main risk: one customer is 38% of revenue, and its contract renews in March."
)
EMAIL = {"to": "committee@example.com", "subject": "Acme Robotics: recommend a second meeting", "attach_memo": True}


def due_diligence(lab, pace=0.0):
    """`pace` scales the scripted models' seconds."""
    numbers = itertools.count(1)

    def after(seconds, reply):
        return lambda _: time.sleep(seconds * pace) or reply

    def bot(name, *replies):
        config = lab.config(f"scripted-{next(numbers)}", *replies) | {"price": [0.03, 0.15]}
        return lab.plain(name, llm_config={"config_list": [config]})

    async def fetch_filings(company: str, years: int) -> str:
        await asyncio.sleep(0.9 * pace)
        return "2025: revenue $18.2M, gross margin 64%\n2024: revenue $12.9M, gross margin 61%"

    def send_memo(to: str, subject: str, attach_memo: bool) -> str:
        return f"Sent to {to}."

    def chat(chat_id, recipient, message, *prerequisites, turns=1):
        keys = {"chat_id": chat_id, "prerequisites": list(prerequisites), "max_turns": turns}
        return {"sender": lead, "recipient": recipient, "message": message, **keys}

    lead = lab.plain("lead")
    market = bot("researcher", after(1.7, "The market is fragmented: no vendor has over 9%."))
    filings = tool_calls(("fetch_filings", {"company": "Acme Robotics", "years": 2}))
    analyst = bot("analyst", after(0.7, filings), after(1.3, "Revenue grew 41% to $18.2M, at a 64% margin."))
    counsel = bot("counsel", after(0.5, 503), after(1.6, "One customer is 38% of revenue, and renews in March."))
    writer = bot("writer", after(1.5, MEMO))
    critic = bot("critic", after(0.8, "Say when the large contract renews."))
    writer.register_nested_chats(
        [
            {"recipient": critic, "message": "Review the findings.", "max_turns": 1},
            {"recipient": bot("editor", after(1.4, MEMO)), "message": "Write the memo.", "max_turns": 1},
        ],
        trigger=lead,
    )
    assistant = bot("assistant", after(0.8, tool_calls(("send_memo", EMAIL))), after(0.4, "The memo is sent."))
    agentflow.register_function(fetch_filings, caller=analyst, executor=lead, description="Reads filings.")
    agentflow.register_function(send_memo, caller=assistant, executor=lead, description="Mails.", needs_approval=True)
    return [
        chat("market", market, "Size up the market of {company}."),
        chat("financials", analyst, "Assess the finances of {company}.", turns=2),
        chat("legal", counsel, "List the contract risks of {company}."),
        chat("memo", writer, "Draft a memo on {company}.", "market", "financials", "legal"),
        chat("sign-off", assistant, "Send the memo to the investment committee.", "memo", turns=2),
        chat("follow-up", bot("planner", after(0.6, "Ask for the contract.")), "Plan the next meeting.", "sign-off"),
    ]


async def stage(store):
    """Runs in several states. The last waits for its approval."""
    earlier = {"initech": "done", "globex": "over_budget", "umbrella": "cancelled", "hooli": "done", "vandelay": "done"}
    for name, fate in (earlier | {"acme-robotics": "waiting"}).items():
        with Lab() as lab:
            flow = due_diligence(lab, pace=1.0 if fate == "waiting" else 0.05)
            async with agentflow.Runtime({"due-diligence": flow}, store=store) as runtime:
                budget = agentflow.Budget(calls=3 if fate == "over_budget" else 50)
                inputs = {"company": name.replace("-", " ").title()}
                run = await runtime.start("due-diligence", run_id=name, inputs=inputs, budget=budget)
                await settled(run)
                if fate == "cancelled":
                    await run.cancel()
                elif fate == "done":
                    await run.answer((await run.questions())[0].id, "yes")
                    await run.result()


async def photograph(file):
    with tempfile.TemporaryDirectory() as folder:
        await stage(store := Path(folder, "runs.db"))
        with serving(store) as url:
            async with browsing(device_scale_factor=1.5) as page:
                await page.goto(url)
                await page.get_by_role("button", name="Approve").wait_for()
                await page.wait_for_timeout(3000)
                await page.screenshot(path=file)


if __name__ == "__main__":
    asyncio.run(photograph(sys.argv[1]))
