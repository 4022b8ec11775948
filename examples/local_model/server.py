"""`python server.py FILE.gguf NAME` serves a model with llama.cpp, prints its address, and ends when stdin closes."""

import os
import signal
import sys
from pathlib import Path

import xllamacpp

SLOTS = 4
TOKENS_PER_SLOT = 4096
LONGEST_REPLY = 160
"""A model this small does not always know when to stop."""


def main(model_file: str, name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends us
    params = xllamacpp.CommonParams()
    params.model.path = model_file
    params.model_alias = {name}
    params.hostnames, params.port = ["127.0.0.1"], 0
    params.n_parallel, params.n_ctx = SLOTS, SLOTS * TOKENS_PER_SLOT
    params.n_predict = LONGEST_REPLY
    params.sampling.temp = 0.0
    # The model's own template drops tools without a word.
    params.chat_template = Path(__file__).with_name("chat_template.jinja").read_text(encoding="utf-8")
    # Its threads spin while they wait for each other, so one that has no core of its own slows them all.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = max(1, min(cores - 1, 4))

    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    sys.stdin.read()
    os._exit(0)  # an orderly stop would wait for replies that nobody will read


if __name__ == "__main__":
    main(*sys.argv[1:])
