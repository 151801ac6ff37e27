"""The long crash run: every step of the protocol for each sink, then seeded random kills."""

import argparse
import itertools
import random

from . import changing
from .harness import QUERIES, SINKS, at_random, torture

parser = argparse.ArgumentParser("python -m crash", description=__doc__)
parser.add_argument("--kills", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

kills = 0
for sink in SINKS:
    steps = 0
    while torture(sink, "tumble", args.seed, [{"step": steps + 1, "batch_rows": 60}], rows=60):
        steps += 1
    kills += steps
    print(f"{sink}: killed at each of its {steps} steps", flush=True)
rng = random.Random(args.seed)
for name, sink in itertools.cycle(itertools.product(QUERIES, SINKS)):
    if kills >= args.kills:
        break
    kills += torture(sink, name, rng.getrandbits(32), at_random(rng, 30), rows=3000)
    print(f"{name} into {sink}: {kills} kills so far", flush=True)
for name, sink in itertools.product(changing.QUERIES, SINKS):
    kills += changing.torture(sink, name, rng.getrandbits(32), at_random(rng, args.kills // 100), rows=1000)
    print(f"{name} into {sink}: {kills} kills so far", flush=True)
print(f"{kills} kills lost and repeated nothing")
