"""What the worker processes import: one chat of three turns, and one that follows it."""

import os

from agentflow import ConversableAgent, Runtime
from agentflow.temporal import Temporal
from tests.support.lab import PRICE, entry


def flows(url):
    model = {"model": "bot", "base_url": url, "api_key": "lab-secret-key", "price": PRICE}
    user = ConversableAgent("user", llm_config=False, human_input_mode="NEVER", default_auto_reply="more")
    bot = ConversableAgent("bot", llm_config={"config_list": [model]}, human_input_mode="NEVER")
    return {"f": [entry(user, bot, "begin", max_turns=3), entry(user, bot, "end")]}


if "LAB_URL" in os.environ:
    engine = Temporal(os.environ["TEMPORAL_ADDRESS"], task_queue=os.environ["TASK_QUEUE"])
    runtime = Runtime(flows(os.environ["LAB_URL"]), engine=engine, drain_timeout=float(os.environ["DRAIN"]))
