"""Checks results, then measures. Data and the peer's environment are kept in .cache/benchmarks."""

import argparse

from . import costs, data, kafka, live, speed

PARTS = {
    part.__name__: part
    for part in (
        *(speed.speed, speed.dirty, speed.suffix, costs.startup, costs.latency),
        *(costs.memory, costs.windows, costs.state, live.live, live.updates, kafka.kafka, speed.ray),
    )
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--rows", type=int, default=10_000_000)
parser.add_argument("--repeats", type=int, default=3)
args = parser.parse_args()
if unknown := set(args.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
data.CACHE.mkdir(parents=True, exist_ok=True)
for name in args.parts or PARTS:
    print(f"\n## {name}\n", flush=True)
    PARTS[name](args)
