import itertools
import random

import pytest
from crash import changing, provisional
from crash.harness import QUERIES, SINKS, at_random, torture
from support import every


@pytest.mark.parametrize("sink", every(5, SINKS))
@pytest.mark.long
def test_a_kill_at_one_step_after_another(sink):
    assert torture(sink, "counts", 1, ({"step": step} for step in range(1, 17))) >= 12


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sink"), every(9, zip(list(QUERIES)[:-1], itertools.cycle(SINKS))))
def test_kills_at_random(name, sink):
    assert torture(sink, name, 2, at_random(random.Random(name), 4)) >= 1


@pytest.mark.parametrize(("name", "sink"), list(zip(changing.QUERIES, itertools.cycle(reversed(SINKS)))))
@pytest.mark.long
def test_changes_arrive_once(name, sink):
    assert changing.torture(sink, name, 3, ({"step": step} for step in (9, 14, 19))) == 3


@pytest.mark.parametrize(("name", "sink"), list(zip(itertools.cycle(provisional.QUERIES), SINKS)))
@pytest.mark.long
def test_provisional_results_are_replaced_once(name, sink):
    assert provisional.torture(sink, name, 4, ({"step": step} for step in (3, 4, 7, 10))) == 4


@pytest.mark.long
@pytest.mark.xdist_group("kafka")
def test_a_join_of_a_file_and_a_topic(cluster):
    from crash import joining  # needs the Kafka client

    if not cluster.broker:
        pytest.skip("needs a real broker, and so Java and Maven")
    assert joining.torture(cluster, 4)["results"]
