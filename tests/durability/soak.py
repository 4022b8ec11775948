"""Kill runs at random moments and audit each one: python -m tests.durability.soak --kills 1000"""

import argparse
import random
import tempfile
from collections import Counter

from tests.durability.crashes import Trial, clean_trial
from tests.support.lab import Lab

MOST_KILLS_OF_ONE_RUN = 5


def soak(lab, folder, kills, seed, store=None):
    """Any loss or repeat fails an assertion."""
    dice, clean, totals = random.Random(seed), clean_trial(lab, folder), Counter()
    length = clean.outcome()["seconds"]
    while totals["kills"] < kills:
        trial = Trial(lab, f"run{totals['runs']}", folder, store)
        for _ in range(min(MOST_KILLS_OF_ONE_RUN, kills - totals["kills"])):
            # The clock can stop a commit half-way; boundaries reach the late steps, however busy the machine is.
            by_clock = dice.random() < 0.7
            moment = {"seconds": dice.uniform(0, length)} if by_clock else {"boundary": dice.randrange(60)}
            if not trial.attempt(**moment):
                break
            totals["kills"] += 1
        trial.finish_and_audit(clean)
        totals.update({"runs": 1, "tools in doubt": trial.in_doubt, "calls in flight repeated": trial.repeated_calls})
    return totals


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", help="a PostgreSQL URL; by default each run has a SQLite file")
    arguments = parser.parse_args()
    with Lab() as lab, tempfile.TemporaryDirectory() as folder:
        print(dict(soak(lab, folder, arguments.kills, arguments.seed, arguments.store)))
