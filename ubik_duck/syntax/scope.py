"""The columns that a block's FROM offers, and which of them a name or a star means."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp
from sqlglot.optimizer.resolver import Resolver
from sqlglot.optimizer.scope import Scope as SqlglotScope
from sqlglot.schema import MappingSchema

from ..duck import datatypes
from ..duck.datatypes import Type
from ..duck.quoting import fold, unique
from ..operators.columns import PREFIX
from . import relations, tree
from .describe import Describer
from .tree import Expr

Owned = tuple[str, str]  # a table and one of its columns; no table, for the USING column of a FULL join


def is_bound(node: Expr) -> bool:
    """Return whether a node is a column that has been found in the block's FROM."""
    return isinstance(node, exp.Column) and bool(node.meta_get("is_bound"))


def bound_column(table: str, name: str) -> exp.Column:
    column = tree.column(name, table)
    column.meta["is_bound"] = True
    return column


def rebound(expression: Expr, table: Expr, columns: Sequence[str], alias: str) -> Expr:
    """Return a bound expression of one table, which may rename its `columns`, over their own names under another alias."""
    renamed = table.alias_column_names
    own = dict(zip(unique([*renamed, *columns[len(renamed) :]]), columns, strict=True))
    return tree.rewrite(expression, lambda part: bound_column(alias, own[part.name]) if is_bound(part) else None)


def over_from(select: Expr, items: list[Expr]) -> exp.Select:
    """Return a SELECT of other expressions over a SELECT's FROM."""
    other = exp.Select(expressions=[item.copy() for item in items])
    for clause in ("with_", "from_"):
        if select.args.get(clause):
            other.set(clause, select.args[clause].copy())
    other.set("joins", [join.copy() for join in select.args.get("joins") or []])
    return other


def beside(outer: Expr, inner: exp.Select) -> exp.Select:
    """Return the inner SELECT's columns, where it may refer to the outer one's."""
    both = over_from(outer, [tree.scalar(f"{PREFIX}inner.*")])
    return _crossed(both, inner.subquery(tree.identifier(f"{PREFIX}inner")))


def _crossed(select: exp.Select, table: Expr) -> exp.Select:
    """Add a table to a SELECT's FROM, in place."""
    if select.args.get("from_"):
        return select.join(table, join_type="cross", copy=False)
    return select.from_(table, copy=False)


class Scope:
    """The tables and columns of a SELECT's FROM. In place, it gives a name of its own to each table that has none."""

    def __init__(self, select: exp.Select, describer: Describer) -> None:
        self._select, self._describer = select, describer
        self.tables: dict[str, dict[str, tuple[str, Type]]] = {}  # each column's spelling and type, by folded name
        self._using: dict[str, Owned] = {}
        self._only_tested: set[str] = set()  # the tables on the right of SEMI and ANTI joins
        self._before = exp.Select()
        for leaf in list(relations.leaves(select)):
            self._add(leaf)
        self.all = self._visible(select)
        self._resolver = self._new_resolver()

    def _new_resolver(self) -> Resolver:
        """Return sqlglot's resolver over an outline of the FROM, in folded names, since it tells letter case apart."""
        shown = [name for name, columns in self.tables.items() if columns and name not in self._only_tested]
        outline = exp.Select(joins=[exp.Join(this=tree.table(name)) for name in shown])
        schema = MappingSchema({name: dict.fromkeys(self.tables[name], "UNKNOWN") for name in shown}, normalize=False)
        return Resolver(SqlglotScope(outline, {name: tree.table(name) for name in shown}), schema)

    def _add(self, leaf: Expr) -> None:
        name = fold(tree.table_name(leaf))
        if not name or name in self.tables:
            is_first = not name and "unnamed_subquery" not in self.tables
            name = "unnamed_subquery" if is_first else f"{PREFIX}table_{len(self.tables)}"
            if leaf.meta_get("opaque"):
                leaf = leaf.replace(exp.Subquery(this=tree.select([tree.scalar("*")], leaf.copy())))
            leaf.set("alias", tree.table_alias(name, leaf.alias_column_names))
        alone = relations.alone(leaf)
        whole = tree.select([tree.scalar("*")], alone)
        columns = self._describer.columns(beside(self._before, whole) if self.tables else whole)
        self.tables[name] = {fold(column): (column, kind) for column, kind in columns if not column.startswith(PREFIX)}
        _crossed(self._before, alone.copy())

    def _visible(self, joined: Expr) -> list[Owned]:
        """Return what `*` means."""
        first, joins = relations.sides(joined)
        columns = self._columns_of(first)
        for join in joins:
            if join.kind in ("SEMI", "ANTI"):
                self._only_tested |= {fold(tree.table_name(leaf)) for leaf in relations.joined_leaves(join)}
                continue
            right = self._visible(join.this) if relations.is_nested_join(join.this) else self._columns_of(join.this)
            on_right = {fold(name): (table, name) for table, name in right}
            common = {fold(name) for _, name in columns} & on_right.keys()
            using = {fold(name.name) for name in join.args.get("using") or []}
            merged = common if join.method == "NATURAL" else common & using
            for number, (table, name) in enumerate(columns):
                if fold(name) in merged:
                    owner = {"RIGHT": on_right[fold(name)], "FULL": ("", name)}.get(join.side, (table, name))
                    columns[number] = self._using[fold(name)] = owner
            columns += [(table, name) for table, name in right if fold(name) not in merged]
        return columns

    def _columns_of(self, leaf: Expr) -> list[Owned]:
        table = fold(tree.table_name(leaf))
        return [(table, name) for name, _ in self.tables[table].values()]

    def owner(self, name: str) -> Owned | None:
        """Return the table that has a column, or None if none does or several do."""
        if fold(name) in self._using:
            return self._using[fold(name)]
        table = self._resolver.get_table(tree.identifier(fold(name)))
        return None if table is None else (table.name, self.tables[table.name][fold(name)][0])

    def is_ambiguous(self, name: str) -> bool:
        return not self.owner(name) and fold(name) in self._resolver.all_columns

    def resolve(self, path: list[str]) -> Expr | None:
        """Resolve a dotted name to a column and the fields in it."""
        table = fold(path[0])
        if len(path) > 1 and table not in self._only_tested and fold(path[1]) in self.tables.get(table, {}):
            return self._with_fields((table, self.tables[table][fold(path[1])][0]), path[2:])
        if not (owned := self.owner(path[0])):
            return None
        kind = self.tables[owned[0]][table][1] if owned[0] and len(path) > 1 else None
        # If the column has no fields, the first name is an outer table's, or else wrong.
        is_outer = kind and not (datatypes.has_fields(kind) or datatypes.is_unknown(kind))
        return None if is_outer else self._with_fields(owned, path[1:])

    def _with_fields(self, owned: Owned, names: list[str]) -> Expr:
        """Take fields of a column. A struct's is the same in any letter case, and a key of JSON or of a map is not."""
        node: Expr = bound_column(*owned)
        kind = self.tables[owned[0]][fold(owned[1])][1] if owned[0] else None
        for name in names:
            members = (
                {fold(field): child for field, child in datatypes.fields(kind)} if kind and kind.id == "struct" else {}
            )
            is_exact = bool(kind and kind.id in ("varchar", "map", "variant"))
            node = tree.fields(node, [fold(name) if fold(name) in members else name])
            node.meta["is_exact"] = is_exact
            kind = kind if is_exact else members.get(fold(name))
        return node

    def expand(self, star: Expr, alias: str = "") -> list[tuple[Expr, str]]:
        """Return each column that a star means, and its name. A replacement is given as it was written."""
        details: tree.StarDetails = star.meta["details"]
        written = tree.scalar(tree.filled(star.this.this, ["NULL"] * len(star.expressions)))
        plain = self._names(tree.scalar(star.meta["plain"]))
        shown = self._names(tree.named(written, alias) if alias else written) if alias or details.renames else plain
        replaced = dict(zip(map(fold, details.replaced), star.expressions, strict=True))
        excluded = {(fold(table), fold(name)) for table, name in details.excluded}
        offered = [owned for owned in self._under(details.table) if (owned[0], fold(owned[1])) not in excluded]
        columns = []
        for name, label in zip(plain, shown, strict=True):
            if PREFIX in name:
                continue
            if owned := next((each for each in offered if fold(each[1]) == fold(name)), None):
                offered.remove(owned)
                column: Expr = bound_column(*owned)
            else:
                column = tree.fields(tree.column(details.table), [name]) if details.table else tree.column(name)
            columns.append((replaced[fold(name)].copy() if fold(name) in replaced else column, label))
        return columns

    def _under(self, table: str) -> list[Owned]:
        if not table:
            return self.all
        return [(fold(table), name) for name, _ in self.tables.get(fold(table), {}).values()]

    def _names(self, item: Expr) -> list[str]:
        return [name for name, _ in self._describer.columns(over_from(self._select, [item]))]
