"""Sketches: a DataSketches HyperLogLog and a DDSketch. Their sizes and encodings are part of the state format."""

from __future__ import annotations

import collections
import importlib.util
import math
from decimal import Decimal
from typing import Any

import pyarrow as pa

from ..duck import datatypes
from ..duck.quoting import commas, literal, same_keys
from ..errors import UbikError, unsupported
from ..native import compiled
from .bases import Base, Call, InPython
from .interface import Column, Feed, Part, Scope
from .python import Functions

_LG_K = 14  # 16,384 registers: a standard error of 0.81%


def _hll_update(values: pa.Array) -> bytes:
    import datasketches

    integers = memoryview(values.buffers()[1]).cast("B").cast("q")[values.offset : values.offset + len(values)]
    if compiled:
        return _hll_merge([_hll_image(run) for run in compiled.coupons(integers)])
    sketch = datasketches.hll_sketch(_LG_K, datasketches.HLL_8)
    collections.deque(map(sketch.update, integers), maxlen=0)
    return bytes(sketch.serialize_compact())


def _hll_image(coupons: bytes) -> bytes:
    """Return DataSketches' compact image of an HLL_8 sketch with these distinct coupons: a list of few, or a set."""
    count, version, family, is_compact, hll_8 = len(coupons) // 4, 1, 7, 0b1000, 0b1000
    is_set = count >= 8
    lg_slots = max(5, ((4 * count - 1) // 3).bit_length()) if is_set else 3  # a set is at most three quarters full
    preamble = bytes([2 + is_set, version, family, _LG_K, lg_slots, is_compact, 0 if is_set else count, hll_8 | is_set])
    return preamble + (count.to_bytes(4, "little") if is_set else b"") + coupons


def _hll_union(*states: bytes) -> Any:
    import datasketches

    union = datasketches.hll_union(_LG_K)
    for state in states:
        union.update(datasketches.hll_sketch.deserialize(state))
    return union


def _hll_merge(states: list[bytes]) -> bytes:
    import datasketches

    if len(states) == 1:
        return states[0]
    return bytes(_hll_union(*states).get_result(datasketches.HLL_8).serialize_compact())


def _hll_estimate(state: bytes) -> int:
    import datasketches

    # Once a sketch has registers, its estimate depends on the order of its input until it is in a union with itself.
    has_registers = len(state) >= 2**_LG_K
    sketch = _hll_union(state, state) if has_registers else datasketches.hll_sketch.deserialize(state)
    return round(sketch.get_estimate())


class HyperLogLog(InPython):
    functions = Functions(
        "approx_count_distinct", _hll_update, _hll_merge, _hll_estimate, "BLOB", "BIGINT", empty=0, token="hll"
    )
    keeps = "a HyperLogLog of at most 16 KB"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        if not importlib.util.find_spec("datasketches"):
            message = (
                "approx_count_distinct and uniq need the package datasketches, which has no build for this Python."
            )
            hint = "Use count(DISTINCT x) or Python 3.13, or build it with a C++ compiler: pip install datasketches."
            raise unsupported(message, hint)

    def parts(self, feed: Feed) -> list[Part]:
        """Return the sketch's part. Several arguments count as one tuple."""
        return super().parts(feed.without_nulls().given([f"row({commas(feed.args)})"]) if feed.args[1:] else feed)

    def encode(self, arg: str) -> str:
        """Return SQL for the integer that the sketch is fed.

        A whole number is itself, in any type, so widening a column keeps its count. The rest is hashed.
        """
        kind = self.types[0]
        whole = f"TRY_CAST({arg} AS BIGINT)"
        hashed = f"(md5_number_lower({arg}::VARCHAR)::HUGEINT - 9223372036854775808)::BIGINT"
        if self.types[1:]:
            return hashed
        if kind.id in datatypes.INTEGERS:
            return f"coalesce({whole}, {hashed})"
        if kind.id in datatypes.NUMBERS:
            return f"CASE WHEN {arg} = trunc({arg}) AND {whole} IS NOT NULL THEN {whole} ELSE {hashed} END"
        if str(kind) == "VARCHAR":
            return f"CASE WHEN {whole}::VARCHAR = {arg} THEN {whole} ELSE {hashed} END"
        return hashed


_ALPHA = 0.0097
_LOG_GAMMA = math.log((1 + _ALPHA) / (1 - _ALPHA))
_RUN_BITS = 5  # the finish looks at buckets in runs of 32


class DDSketch(Base):
    """Buckets of relative width 2 * alpha, each with its count, least and greatest value."""

    keeps = "a DDSketch: a count and two values for each 2% of range"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        if self.types[0].id not in datatypes.NUMBERS:
            message = f"approx_quantile takes numbers, not {self.types[0]}: its error is relative to the value."
            raise UbikError("ILLEGAL_TYPE_OF_ARGUMENT", message, "Use quantile, which is exact, for dates and times.")
        (level,) = self.parameters
        self._levels = level if isinstance(level, list) else [level]
        if not all(isinstance(q, int | float | Decimal) and 0 <= q <= 1 for q in self._levels):
            message = f"approx_quantile's level must be between 0 and 1, not {level}."
            raise UbikError("ARGUMENT_OUT_OF_BOUND", message, "Write 0.99 for the 99th percentile.")
        self.result_type = (
            datatypes.parse(f"{self.types[0]}[]") if isinstance(self.parameters[0], list) else self.types[0]
        )

    def parts(self, feed: Feed) -> list[Part]:
        (value,) = feed.args
        x = f"{value}::DOUBLE"
        # The smallest doubles lie further apart than a bucket is wide, so each is a bucket. Most values take the first branch.
        usual = f"45000 + ceil(ln(abs({x})) / {literal(_LOG_GAMMA)})"
        bucket = f"""CASE WHEN {x} BETWEEN 2e-320 AND 1e308 THEN {usual} WHEN isnan({x}) THEN 100001
            ELSE sign({x}) * CASE WHEN isinf({x}) THEN 100000 WHEN abs({x}) < 2e-320 THEN abs({x}) / 5e-324 ELSE {usual} END
            END::INTEGER"""
        feed = feed.without_nulls().keyed(" ".join(bucket.split()))
        count = Column(feed.call("count", "*"), "sum({0})::BIGINT")
        least, most = Column(feed.call("min", value), "min({1})"), Column(feed.call("max", value), "max({2})")
        return [Part(feed, (count, least, most), finishes_unmerged=True)]

    def finish(self, scope: Scope, states: list[str]) -> str:
        """Find the run of buckets that holds each rank, and merge and sort only those."""
        keys, bucket = scope.listed, scope.next_key
        ranks = [f"greatest(1, __n - floor(__n - __n * {literal(level)}))" for level in self._levels]
        runs = f"""SELECT {keys}, {bucket} >> {_RUN_BITS} AS __run, sum(__c0)::BIGINT AS __size,
            (sum(__size) OVER (PARTITION BY {keys} ORDER BY __run))::BIGINT - __size AS __before,
            (sum(__size) OVER (PARTITION BY {keys}))::BIGINT AS __n FROM {states[0]} GROUP BY {keys}, __run"""
        wanted = " OR ".join(f"({rank} > __before AND {rank} <= __before + __size)" for rank in ranks)
        match = f"{same_keys('s', 'r', scope.keys)} AND s.{bucket} >> {_RUN_BITS} = r.__run"
        buckets = f"""SELECT {keys}, {bucket}, __run, __before, __n,
            sum(__c0)::BIGINT AS __c0, min(__c1) AS __c1, max(__c2) AS __c2
            FROM (SELECT s.*, __run, __before, __n FROM {states[0]} s JOIN (FROM ({runs}) WHERE {wanted}) r ON {match})
            GROUP BY ALL"""
        ranked = f"""(SELECT *, __before + (sum(__c0) OVER (PARTITION BY {keys}, __run ORDER BY {bucket}))::BIGINT AS __upto
            FROM ({buckets}))"""
        picks = [self._at(rank) for rank in ranks]
        return scope.folded(self.cast(f"[{commas(picks)}]" if self.result_type.id == "list" else picks[0]), ranked)

    def _at(self, rank: str) -> str:
        # The harmonic mean is equally far, relatively, from both ends of the bucket.
        middle = f"TRY_CAST(__c1::DOUBLE * (2 / (1 + __c1::DOUBLE / __c2::DOUBLE)) AS {self.types[0]})"
        value = f"""CASE WHEN {rank} = __upto OR __c1 = __c2 THEN __c2 WHEN {rank} = __upto - __c0 + 1 THEN __c1
            ELSE least(greatest({middle}, __c1), __c2) END"""
        return f"any_value({value}) FILTER (WHERE {rank} > __upto - __c0 AND {rank} <= __upto)"
