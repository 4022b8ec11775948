"""One measurement, in a contestant's own environment: python child.py MODULE [tuned] < TASK

It writes what it measured, as JSON, to the file that the task names. Frameworks print to stdout.
"""

import sys
import time

# Before any other import, so that the contestant pays for all that it needs.
BEGAN = time.perf_counter(), time.process_time()
MODULE = __import__(f"contestants.{sys.argv[1]}", fromlist=["Contestant"])
CONTESTANT = MODULE.Contestant(tuned="tuned" in sys.argv[2:])
BUILT = time.perf_counter(), time.process_time()

import asyncio  # noqa: E402
import json  # noqa: E402

from tasks import perform  # noqa: E402

asyncio.run(perform(CONTESTANT, json.loads(sys.stdin.readline()), BEGAN, BUILT))
