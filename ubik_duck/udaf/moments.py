"""The variance, covariance and regression family, merged by Chan's formula."""

from __future__ import annotations

from ..duck.quoting import struct
from .bases import Base
from .interface import Column, Feed, Part

# n is the count, x and y are means, and xx, yy and xy are sums of products of deviations.
OF_ONE = {
    "var_pop": "{xx} / {n}",
    "var_samp": "CASE WHEN {n} > 1 THEN {xx} / ({n} - 1) END",
    "stddev_pop": "sqrt({xx} / {n})",
    "stddev_samp": "CASE WHEN {n} > 1 THEN sqrt({xx} / ({n} - 1)) END",
    "sem": "sqrt({xx} / {n}) / sqrt({n})",
}
OF_TWO = {
    "covar_pop": "{xy} / {n}",
    "covar_samp": "CASE WHEN {n} > 1 THEN {xy} / ({n} - 1) END",
    "corr": "{xy} / (sqrt({xx}) * sqrt({yy}))",
    "regr_count": "coalesce({n}, 0)",
    "regr_avgx": "{x}",
    "regr_avgy": "{y}",
    "regr_sxx": "{xx}",
    "regr_syy": "{yy}",
    "regr_sxy": "{xy}",
    "regr_slope": "{xy} / {xx}",
    "regr_intercept": "CASE WHEN {xx} <> 0 THEN {y} - {xy} / {xx} * {x} END",
    "regr_r2": "CASE WHEN {xx} = 0 THEN NULL WHEN {yy} = 0 THEN 1 ELSE pow({xy} / sqrt({xx}) / sqrt({yy}), 2) END",
}


class Moments(Base):
    keeps = "a count, means and sums of squared deviations"

    @property
    def _means(self) -> list[str]:
        return ["x"] if len(self.types) == 1 else ["y", "x"]

    @property
    def _products(self) -> list[str]:
        return ["xx"] if len(self.types) == 1 else ["xx", "yy", "xy"]

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        args = {name: f"{arg}::DOUBLE" for name, arg in zip(self._means, feed.args, strict=True)}
        count = feed.call("count", "*")
        update, merge = [("n", count)], [("n", "a.n + b.n")]
        for name, arg in args.items():
            # A constant's mean must be exact, or merging would give it a variance.
            least, most = feed.call("min", arg), feed.call("max", arg)
            update.append((name, f"CASE WHEN {least} = {most} THEN {least} ELSE {feed.call('avg', arg)} END"))
            merge.append((name, f"a.{name} + (b.{name} - a.{name}) * (b.n / (a.n + b.n))"))
        for name in self._products:
            p, q = name[0], name[1]
            update.append((name, f"{feed.call('covar_pop', args[p], args[q])} * {count}"))
            shift = f"(b.{p} - a.{p}) * (b.{q} - a.{q}) * (a.n / (a.n + b.n) * b.n)"
            merge.append((name, f"a.{name} + b.{name} + {shift}"))
        merged = f"list_reduce(list({{0}}) FILTER (WHERE {{0}}.n > 0), lambda a, b: {struct(merge)})"
        return [Part(feed, (Column(f"CASE WHEN {count} > 0 THEN {struct(update)} END", merged),))]

    def value(self, columns: list[list[str]]) -> str:
        fields = {name: f"({columns[0][0]}).{name}" for name in ("n", *self._means, *self._products)}
        return self.cast((OF_ONE | OF_TWO)[self.name].format(**fields))
