"""Floating-point statistics: moments, merged by the formulas of Chan and Pébay, and compensated and weighted sums."""

from __future__ import annotations

from ..duck.quoting import struct
from .bases import Base
from .interface import Column, Feed, Part

# n is the count, x and y are means, and xx, yy and xy are sums of products of deviations.
OF_ONE = {
    "var_pop": "CASE WHEN {n} = 1 THEN 0 ELSE {xx} / {n} END",
    "var_samp": "CASE WHEN {n} > 1 THEN {xx} / ({n} - 1) END",
    "stddev_pop": "CASE WHEN {n} = 1 THEN 0 ELSE sqrt({xx} / {n}) END",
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
    "regr_sxx": "CASE WHEN {n} = 1 THEN 0 ELSE {xx} END",
    "regr_syy": "CASE WHEN {n} = 1 THEN 0 ELSE {yy} END",
    "regr_sxy": "{xy}",
    "regr_slope": "{xy} / {xx}",
    "regr_intercept": "CASE WHEN {xx} <> 0 AND NOT isnan({xy} / {xx}) THEN {y} - {xy} / {xx} * {x} END",
    "regr_r2": "CASE WHEN {n} = 1 OR {xx} = 0 THEN NULL WHEN {yy} = 0 THEN 1 ELSE pow({xy} / sqrt({xx}) / sqrt({yy}), 2) END",
}
# m2, m3 and m4 are sums of powers of deviations. The last four are ClickHouse's.
_SKEW, _KURTOSIS = "({m3} / {n} / pow({m2} / {n}, 1.5))", "({m4} / {n} / pow({m2} / {n}, 2))"
OF_SHAPE = {
    "skewness": "CASE WHEN {n} > 2 AND {m2} <> 0 THEN sqrt({n} * ({n} - 1)) / ({n} - 2) * " + _SKEW + " END",
    "kurtosis": "CASE WHEN {n} > 3 AND {m2} <> 0 THEN ({n} - 1) / ({n} - 2) / ({n} - 3) * (({n} + 1) * "
    + _KURTOSIS
    + " - 3 * ({n} - 1)) END",
    "kurtosis_pop": "CASE WHEN {n} > 1 AND {m2} <> 0 THEN " + _KURTOSIS + " - 3 END",
    "skewPop": _SKEW,
    "skewSamp": "{m3} / {n} / pow({m2} / ({n} - 1), 1.5)",
    "kurtPop": _KURTOSIS,
    "kurtSamp": "{m4} / {n} / pow({m2} / ({n} - 1), 2)",
}


class Moments(Base):
    """Variance, covariance and regression."""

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
            update.append((name, f"{feed.call('covar_pop', args[q], args[p])} * {count}"))
            shift = f"(b.{p} - a.{p}) * (b.{q} - a.{q}) * (a.n / (a.n + b.n) * b.n)"
            merge.append((name, f"a.{name} + b.{name} + {shift}"))
        merged = f"list_reduce(list({{0}}) FILTER (WHERE {{0}}.n > 0), lambda a, b: {struct(merge)})"
        return [Part(feed, (Column(f"CASE WHEN {count} > 0 THEN {struct(update)} END", merged),))]

    def value(self, columns: list[list[str]]) -> str:
        fields = {name: f"({columns[0][0]}).{name}" for name in ("n", *self._means, *self._products)}
        return self.cast((OF_ONE | OF_TWO)[self.name].format(**fields))


class HigherMoments(Base):
    """Skewness and kurtosis.

    The mean is kept as its distance from one of the values, so that a large offset costs it no digits.
    """

    keeps = "a count, a mean and sums of powers of deviations"
    function = "skewness"  # for the types

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        sums = [(f"m{k}", f"list_sum(list_transform(xs, lambda x: pow(x - xs[1] - mean, {k})))") for k in (2, 3, 4)]
        state = struct([("n", "len(xs)::DOUBLE"), ("origin", "xs[1]"), ("mean", "mean"), *sums])
        about_mean = f"list_transform([list_avg(list_transform(xs, lambda x: x - xs[1]))], lambda mean: {state})[1]"
        values = feed.call("list", f"{feed.args[0]}::DOUBLE")
        update = f"list_transform([{values}], lambda xs: CASE WHEN len(xs) > 0 THEN {about_mean} END)[1]"
        d, p, q = "(b.origin - a.origin + b.mean - a.mean)", "(a.n / (a.n + b.n))", "(b.n / (a.n + b.n))"
        merged = {
            "n": "a.n + b.n",
            "origin": "a.origin",
            "mean": f"a.mean + {d} * {q}",
            "m2": f"a.m2 + b.m2 + pow({d}, 2) * a.n * {q}",
            "m3": f"a.m3 + b.m3 + pow({d}, 3) * a.n * {q} * ({p} - {q}) + 3 * {d} * ({p} * b.m2 - {q} * a.m2)",
            "m4": f"a.m4 + b.m4 + pow({d}, 4) * a.n * {q} * (1 - 3 * {p} * {q})"
            f" + 6 * pow({d}, 2) * ({p} * {p} * b.m2 + {q} * {q} * a.m2) + 4 * {d} * ({p} * b.m3 - {q} * a.m3)",
        }
        merge = f"list_reduce(list({{0}}) FILTER (WHERE {{0}} IS NOT NULL), lambda a, b: {struct(merged.items())})"
        return [Part(feed, (Column(update, merge),))]

    def value(self, columns: list[list[str]]) -> str:
        return OF_SHAPE[self.name].format(**{name: f"({columns[0][0]}).{name}" for name in ("n", "m2", "m3", "m4")})


def _compensated(values: str) -> str:
    """Return SQL for a list's sum, and what rounding took from that."""
    rest = "list_aggregate(list_append(terms, -total), 'fsum')"
    both = f"list_transform([list_aggregate(terms, 'fsum')], lambda total: [total, CASE WHEN isfinite(total) THEN {rest} ELSE 0 END])"
    return f"list_transform([{values}], lambda terms: CASE WHEN len(terms) > 0 THEN {both}[1] END)[1]"


class CompensatedSum(Base):
    keeps = "a sum, its compensation and a count"
    is_mean = False

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        total = Column(_compensated(feed.call("list", f"{feed.args[0]}::DOUBLE")), _compensated("flatten(list({0}))"))
        return [Part(feed, (total, Column(feed.call("count", "*"), "sum({1})::BIGINT")))]

    def value(self, columns: list[list[str]]) -> str:
        total, count = columns[0]
        return f"({total}[1] + {total}[2])" + (f" / {count}" if self.is_mean else "")


class WeightedMean(Base):
    keeps = "two sums"
    function = "covar_pop"  # which takes the same arguments, and has the same type

    def parts(self, feed: Feed) -> list[Part]:
        feed = feed.without_nulls()
        value, weight = (f"{arg}::DOUBLE" for arg in feed.args)
        products = Column(feed.call("sum", f"{value} * {weight}"), "sum({0})")
        return [Part(feed, (products, Column(feed.call("sum", weight), "sum({1})")))]

    def value(self, columns: list[list[str]]) -> str:
        return "{} / {}".format(*columns[0])
