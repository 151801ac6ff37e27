"""The suites of SQL cases. Each is some data, and the checks that run a case over it."""

from collections.abc import Callable
from dataclasses import dataclass

from . import changes, cron, events, joins, over, recorded, small


@dataclass(frozen=True)
class Check:
    run: Callable  # takes a case and an empty folder
    step: int  # `make test` runs one of so many cases in each file, or none if this is 0
    takes: Callable = lambda case: not case.get("error")


def _has_error(case):
    return bool(case.get("error"))


_CRON = Check(cron.run_again_and_again, 30, cron.can_check)
_JOINS = [Check(joins.across_restarts, 20), Check(joins.in_one_run, 20), Check(joins.refused, 1, _has_error), _CRON]
SUITES = {
    "events": [
        Check(events.whole_and_across_a_restart, 8),
        Check(events.at_another_batch_size, 0),
        Check(events.refused, 1, _has_error),
    ],
    "small": [Check(small.streamed, 2)],
    "one-off": [Check(small.one_off, 1)],
    "flushed": [Check(changes.at_the_flush_and_live, 15), _CRON],
    "changes": [Check(changes.after_every_commit, 32), _CRON],
    "closed windows": [Check(changes.as_windows_close, 5), _CRON],
    "over": [Check(over.each_row_once, 16), _CRON],
    "over, then changing": [Check(over.then_changing, 14), _CRON],
    "final": _JOINS,
    "changing": _JOINS,
    "command": [Check(recorded.printed, 10), Check(recorded.printed_error, 5, _has_error)],
    "restarts": [Check(recorded.across_restarts, 2), Check(recorded.across_restarts_row_by_row, 0)],
    "clickhouse": [
        Check(recorded.one_off, 4),
        Check(recorded.one_off_refused, 1, _has_error),
        Check(recorded.across_a_restart, 25, lambda case: not case.get("states")),
    ],
}
