"""Real data, through the examples."""

import copy

import nbclient
import nbformat
import pytest
from support import ROOT, assert_close, every, oracle, query, run_rows

from examples import flights

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flights")]


@pytest.fixture(scope="module")
def departures(tmp_path_factory):
    return flights.departures(tmp_path_factory.mktemp("flights"))


@pytest.mark.parametrize(("minutes", "batch_rows"), every(2, [(60, 30_000), (0, None)]))
@pytest.mark.parametrize("window", every(2, flights.WINDOWS))
def test_results_and_late_counts_equal_duckdbs(departures, window, minutes, batch_rows):
    results, late = flights.streamed(departures, window, minutes, batch_rows)
    assert late
    assert (results, late) == flights.in_one_shot(departures, flights.WINDOWS[window], minutes)


def test_the_csv_file_runs_as_it_is(tmp_path):
    path, con = flights.flights_csv(tmp_path), oracle()
    con.read_csv(path, na_values="NA").create_view("flights")
    sql = "SELECT origin, avg(dep_delay), count(dep_delay), count(*), max(time_hour) FROM flights GROUP BY origin ORDER BY origin"
    assert_close(run_rows(sql, path), query(con, sql))


@pytest.mark.long
def test_the_notebook_runs_in_a_real_kernel_with_each_cell_twice(departures):
    notebook = nbformat.read(ROOT / "examples" / "flights.ipynb", 4)
    notebook.cells = [copy.deepcopy(cell) for cell in notebook.cells for _ in range(2)]
    nbclient.execute(notebook, cwd=str(ROOT / "examples"), timeout=120)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    ((days, worst),) = query(
        oracle(),
        f"SELECT count(*), round(max(d), 1) FROM (SELECT avg(dep_delay) AS d FROM '{departures}' GROUP BY origin, ts::DATE)",
    )
    assert f"{days} days by airport; the worst: {worst}\n" in [output.get("text") for output in outputs]
    assert outputs[-1]["text"] == "running [('JFK', 2)]\n"
    shown = [output["data"] for output in outputs if "data" in output]
    assert any("image/png" in data for data in shown)
    assert [("TUMBLE" in html, "57979" in html) for data in shown if (html := data.get("text/html"))] == [
        *[(True, False)] * 2,
        *[(False, True)] * 2,
    ]
