"""`python -m tests.differential COUNT [FIRST_SEED]` compares that many programs, and lists those that differ."""

import sys
from collections import Counter

from .comparison import differences
from .oracle import ask_oracle

count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
seeds = list(range(first, first + count))
totals = Counter(programs=count, differing=0)
for seed, reference in zip(seeds, ask_oracle("reference", seeds), strict=True):
    totals.update(f"with the difference: {name}" for name in reference["applied"])
    totals["ending in an error on both"] += "error" in reference["seen"]["steps"][-1]
    totals["model requests"] += sum(map(len, reference["seen"]["requests"].values()))
    if found := differences(seed, reference["seen"]):
        totals["differing"] += 1
        print(f"seed {seed}, {found[0]}")
print("\n".join(f"{number:6} {what}" for what, number in totals.items()))
sys.exit(totals["differing"] > 0)
