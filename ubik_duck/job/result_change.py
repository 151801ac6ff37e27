"""What a changed job does to its results: those that were delivered, and those that wait."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..checkpoint import manifest, provisional
from ..checkpoint.identity import Refusal
from ..checkpoint.manifest import Manifest, StateTable
from ..checkpoint.outbox import Outbox
from ..checkpoint.progress import OutputProgress
from ..checkpoint.store import Store
from ..connectors.sink import Target
from ..duck.datatypes import has_unknown
from ..duck.quoting import fold, unique
from ..plan.output import Output, Plan
from .emission import Emission
from .widening import is_widening

_NEW_SINK = "Give it a new sink, with to (--to) or after a copy's TO. The old one keeps what it has."
_DELIVER_FIRST = "Run the job as it was until they are delivered, and then change it."


@dataclass(frozen=True)
class ResultChange:
    """One output before and after. A column is known by its name."""

    before: Plan
    emission: Emission
    has_new_sink: bool

    @property
    def old(self) -> Output:
        return self.before.result

    @property
    def new(self) -> Output:
        return self.emission.output

    @property
    def into_table(self) -> bool:
        return self.emission.into_table

    def carry(self, store: Store, progress: OutputProgress) -> None:
        """Make the output's progress as it is to be for the new result, or refuse the change."""
        target = self.emission.target
        if self.starts_anew and self.emission.changes and not self.emission.is_relation:
            progress.delivered = progress.produced  # the whole result comes again, so what waits is out of date
        if self.has_new_sink:
            progress.receipt, progress.provisional_from, progress.cuts = {}, None, []
        elif target and (progress.produced > store.job.outputs[self.new.name].sink_from or progress.receipt):
            self._check_sink(target, store)
        if progress.produced > (0 if self.emission.retains else progress.delivered) and not self.has_same_columns:
            self._check_waiting(store)

    @property
    def has_same_columns(self) -> bool:
        return (self.old.names, self.old.types) == (self.new.names, self.new.types)

    @property
    def starts_anew(self) -> bool:
        """Whether what takes the results has no use for those that came before."""
        return self.has_new_sink or not (self.has_same_columns or self.into_table)

    def _check_sink(self, target: Target, store: Store) -> None:
        old, new, name = self.old, self.new, target.name
        if not (self.into_table or self.has_same_columns):
            raise Refusal(store.path, f"the columns of {name} would change", _NEW_SINK)
        if old.properties.changes and not self.emission.changes and not target.only_appends(old.key_columns):
            raise Refusal(
                store.path, f"{name} has a result that changes, and the new one would only add to it", _NEW_SINK
            )
        is_replaced = self.into_table and self.emission.changes
        revises = self.emission.updates if self.into_table else not target.only_appends(old.key_columns)
        if revises and not is_replaced and (_keys(old), old.retracts) != (_keys(new), new.retracts):
            raise Refusal(store.path, f"the rows in {name} would be revised in another way", _NEW_SINK)
        before = _columns(old)
        for column, kind in _columns(new).items():
            was = before.get(column, kind)
            may_spoil_rows = not is_replaced and not has_unknown(was)  # as a cast to DOUBLE or to text would
            if was != kind and (may_spoil_rows or not is_widening(was, kind)):
                cause = f"the column {column} of {name} is {was}, and would be {kind}"
                raise Refusal(store.path, cause, "Give the column another name, or the job a new sink.")

    def _check_waiting(self, store: Store) -> None:
        before, now = set(_columns(self.old).items()), set(_columns(self.new).items())
        if before - now and now - before and not self.emission.changes:
            cause = f"results wait in it, and would lose their column {min(before - now)[0]}"
            raise Refusal(store.path, cause, _DELIVER_FIRST)
        if self.into_table and not self.has_new_sink and Outbox(store, self.new.name).takes_several_deliveries():
            raise Refusal(store.path, "results wait in it, and the table may have staged some", _DELIVER_FIRST)

    def carried_tables(self, stored: Manifest) -> Iterator[StateTable]:
        """Yield the stored tables of results that are still of use, in the terms of the new plan."""
        before = {column: f"c{i}" for i, column in enumerate(_columns(self.old).items())}
        results = {f"c{i}": before.get(column) for i, column in enumerate(_columns(self.new).items())}
        pairs = {name: origin for name, origin in results.items() if origin}
        old = {table.name: table for table in self.before.manifest}
        for table in self.emission.own_tables:
            is_kept = table.name in old and not self.starts_anew
            if table.operator == "outbox" or (table.operator == provisional.name_of(self.new.name) and is_kept):
                own = {column.name: column.name for column in table.columns if column.name not in results}
                yield from manifest.relabelled(stored, old[table.name], table, own | pairs)
            elif is_kept:
                yield from manifest.relabelled(stored, old[table.name], table, pairs)

    def describe(self) -> Iterator[str]:
        before, now = _columns(self.old), _columns(self.new)
        if self.has_new_sink:
            yield "the new sink gets the results from here on"
        elif self.into_table:
            yield from (f"the table gains the column {name}" for name in now if name not in before)
        if self.emission.changes:
            yield "the result is computed again from the state"


def _columns(result: Output) -> dict[str, str]:
    return dict(zip(map(fold, unique(result.names)), result.types, strict=True))


def _keys(result: Output) -> list[str]:
    return [result.names[number] for number in result.key_columns or ()]
