"""On a real Ray cluster of several nodes. `make crashes` has a longer run."""

import collections
import contextlib
import importlib.util
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor

import pytest

if not importlib.util.find_spec("ray"):
    pytest.skip("needs the ray extra", allow_module_level=True)

from crash.harness import torture
from crash.on_ray import plans

from scripts import local_ray

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("ray")]


def count_nodes_with_shards():
    from ubik_duck.runtime.shards.actors import Actors, ray

    counts = []
    for _ in range(3):  # chance would pass once in five times
        with contextlib.closing(Actors(3)) as shards:
            asked = [a.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()) for a in shards._actors]
            counts.append(len(set(ray.get(asked))))
    return counts


def test_shards_are_spread_over_the_nodes():
    """The driver is a process of its own, as Ray keeps the token of a cluster that this one has joined."""
    with local_ray.Nodes(2), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
        assert driver.submit(count_nodes_with_shards).result() == [3, 3, 3]


def test_losing_an_actor_a_node_and_the_driver_loses_no_result():
    killed = collections.Counter()
    with local_ray.Nodes(2) as nodes:
        drivers = torture("ndjson", "counts", 1, plans(nodes, random.Random(1), 3, killed), rows=4000)
    assert (drivers, killed) == (3, {"actor": 1, "node": 1})
