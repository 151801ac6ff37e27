"""Checks results, then measures. Data and the peers' environments are kept in .cache/benchmarks."""

import argparse

from . import (
    compare,
    costs,
    data,
    join,
    kafka,
    live,
    on_ray,
    postgres,
    readers,
    refresh,
    replication,
    script,
    speed,
    tpc,
    trickle,
)
from .nexmark import race

PARTS = {
    part.__name__: part
    for part in (
        *(speed.speed, speed.dirty, speed.suffix, costs.startup, costs.latency),
        *(costs.memory, costs.windows, costs.state, live.live, live.updates, live.again, kafka.kafka, kafka.avro),
        *(
            on_ray.ray,
            join.join,
            postgres.postgres,
            replication.replication,
            readers.readers,
            race.nexmark,
            script.script,
            refresh.refresh,
            tpc.tpch,
            tpc.tpcds,
            trickle.trickle,
            trickle.revisions,
        ),
    )
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument(
    "parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all. Or compare COMMIT [WORKLOAD ...]"
)
parser.add_argument("--rows", type=int, help="by default 10 million, and 5 million for nexmark")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--queries", nargs="+", metavar="qN", help="of Nexmark or a TPC suite; by default all")
parser.add_argument("--scale", type=float, default=1, help="of TPC-H, for trickle and revisions")
nexmark = parser.add_argument_group("nexmark", "What is not measured is shown as it was last measured with these rows.")
nexmark.add_argument(
    "--engines",
    nargs="*",
    choices=race.ENGINES,
    default=race.USUAL_ENGINES,
    help=f"by default {', '.join(race.USUAL_ENGINES)}; with none, only the table is printed",
)
args = parser.parse_args()
data.CACHE.mkdir(parents=True, exist_ok=True)
if args.parts[:1] == ["compare"]:
    if not args.parts[1:]:
        parser.error("compare needs a commit")
    compare.compare(args.parts[1], args.parts[2:], args.rows or 10_000_000, args.repeats)
    parser.exit()
if unknown := set(args.parts) - set(PARTS):
    parser.error(f"there is no part {unknown.pop()}")
for name in args.parts or PARTS:
    print(f"\n## {name}\n", flush=True)
    rows = args.rows or (5_000_000 if name == "nexmark" else 10_000_000)
    PARTS[name](argparse.Namespace(**vars(args) | {"rows": rows}))
