"""Evaluate one factor of a formula, a node of its syntax tree at a time.

Python's `eval` would do it at once, but each step needs a rule: what the fit learnt is reused, a
gap stays a gap, a lag stays within its group, and a column never hides a function of its name.
"""
# mypy: disable-error-code="import-untyped"

import ast
import builtins
import collections
import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues

from . import gaps, operations, transforms
from .columns import Columns, typed
from .dependence import follows_order
from .expressions import Expression, as_python_reads
from .keys import sort_rows
from .named_columns import is_single
from .plain_calls import LOOKUPS, ORDERED, Method, PlainCall, known_name
from .transforms import FUNCTIONS, Transform
from .width import Limit

ACCESSORS = ("str", "dt", "cat")


@dataclasses.dataclass
class Lesson:
    """What is noted while the rows of the fit are read."""

    limit: Limit
    is_windowed: bool
    widths: dict[str, int] = dataclasses.field(default_factory=dict)
    # Of the factor in hand: a part that learnt from all rows, and whether any part may read others.
    learner: str | None = None
    may_cross_rows: bool = False


@dataclasses.dataclass(frozen=True)
class Interpreter:
    expression: Expression
    columns: Columns
    context: Mapping[str, Any]
    learnt: dict[str, Any]  # by the text of a node
    lesson: Lesson | None = None  # None once the fit has been made
    rows: np.ndarray | None = None  # the frame's rows that are in view, if not all
    is_grouped: bool = True  # False if those are known to be one series
    as_labels: bool = False  # inside C(...), where large integers must not be rounded
    read: set[str] = dataclasses.field(default_factory=set)  # the columns that have been read

    def on(self, rows: np.ndarray, **changes: Any) -> Interpreter:
        """The same for some of the rows in view, with nothing more to learn."""
        rows = rows if self.rows is None else self.rows[rows]
        return dataclasses.replace(self, rows=rows, lesson=None, **changes)

    @property
    def n(self) -> int:
        return self.columns.rows if self.rows is None else len(self.rows)

    @property
    def index(self) -> Any:
        return self.columns.index if self.rows is None else self.columns.index[self.rows]

    @property
    def codes(self) -> np.ndarray | None:
        codes = self.columns.codes if self.is_grouped else None
        return codes if codes is None or self.rows is None else codes[self.rows]

    def run(self) -> Any:
        value = self.value(self.expression.tree)
        return self.column(np.array(value, object) if isinstance(value, list) else value)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self.variable(self.expression.name_of(node))
            case ast.BinOp():
                return self._operate(node.op, node.left, node.right)
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in operations.OPERATORS:
                return self._operate(op, node.left, right)
            case ast.UnaryOp() if type(node.op) in operations.OPERATORS:
                return operations.OPERATORS[type(node.op)](self.value(node.operand))
            case ast.List() | ast.Tuple():
                items = self._each(node.elts)
                return items if isinstance(node, ast.List) else tuple(items)
            case ast.Slice():
                return slice(*(p and self.value(p) for p in (node.lower, node.upper, node.step)))
            case ast.Attribute():
                return self._remembered(node, self._attribute)
            case ast.Subscript() | ast.Call():
                return self._in_row_order(self._link(node))
        return self._remembered(node, self._by_python)

    def _link(self, node: ast.expr) -> Any:
        """A step in a chain such as `x.sort_values().diff()`, in the order that it gives."""
        match node:
            case ast.Subscript():
                return self._remembered(node, self._subscript)
            case ast.Call():
                return self._remembered(node, self._call)
        return self.value(node)

    def _each(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values.extend(self.value(node.value))
            else:
                values.append(self.value(node))
        return values

    # Names

    def _column_named(self, name: str) -> str | None:
        if name in self.columns:
            return name
        if name in self.context or name in FUNCTIONS:
            return None
        return next((own for own in self.columns if as_python_reads(own) == name), None)

    def variable(self, name: str) -> Any:
        """A column, or else an entry of the context, or else a function."""
        if (own := self._column_named(name)) is not None:
            self.read.add(own)
            column = self.columns[own]
            # A function that works in place must not change the user's frame.
            return column.copy() if self.rows is None else column.iloc[self.rows]
        value = self._outside(name)
        if self.rows is None or not gaps.has_rows(value, self.columns.rows):
            return value
        return value.iloc[self.rows] if hasattr(value, "iloc") else np.asarray(value)[self.rows]

    def _outside(self, name: str) -> Any:
        for names in (self.context, FUNCTIONS, vars(builtins)):
            if name in names:
                return names[name]
        raise NameError(f"{name!r} is neither a column of the frame nor in the context")

    def _tool(self, node: ast.expr, is_wanted: Callable[[Any], bool]) -> Any:
        """The function, class or module that `node` names, even if a column has the same name."""
        if not isinstance(node, ast.Name):
            return None
        name, scopes = self.expression.name_of(node), (self.context, FUNCTIONS, vars(builtins))
        return next((s[name] for s in scopes if name in s and is_wanted(s[name])), None)

    def _namespace(self, node: ast.Attribute) -> Any:
        """The module or class in a name such as `np.log` or `contr.sum`, if it is one."""

        def has_it(tool: Any) -> bool:
            return (inspect.ismodule(tool) or inspect.isclass(tool)) and hasattr(tool, node.attr)

        return self._tool(node.value, has_it)

    def _reads_frame(self, node: ast.AST) -> bool:
        if "Q" in (names := self.expression.names(node)):
            return True
        return any(self._column_named(name) in self.read for name in names)

    def _reads_rows(self, node: ast.AST) -> bool:
        """Whether `node` reads the frame, or an entry of the context that is as long."""
        entries = (self.context.get(name) for name in self.expression.names(node))
        return self._reads_frame(node) or any(gaps.has_rows(e, self.columns.rows) for e in entries)

    def _table(self, node: ast.expr) -> Any:
        """An argument that is not divided among the rows, even if it is as long as the frame."""
        if self._reads_frame(node):
            return self.value(node)
        return dataclasses.replace(self, rows=None).value(node)

    # Columns

    def column(self, value: Any) -> Any:
        """`value` as a typed series, if it is one column with a value for each row."""
        values, metadata = gaps.unwrapped(value)
        is_arrow = hasattr(values, "to_pylist") and not hasattr(values, "columns")
        is_column = getattr(values, "shape", None) == (self.n,) or (
            is_arrow and len(values) == self.n
        )
        if metadata is not None or not is_column:
            return value
        self.columns.check_index("a series in the formula", values, self.rows)
        return typed("a column", values, self.index)

    def _in_row_order(self, result: Any) -> Any:
        """A function may return its rows in another order, or on a new default index."""
        if type(result) not in (pd.Series, pd.DataFrame) or len(result) != self.n:
            return result
        if result.index.equals(index := self.index):
            return result
        is_new = isinstance(result.index, pd.RangeIndex) and result.index.equals(
            pd.RangeIndex(self.n)
        )
        if is_new:
            return result.set_axis(index)
        return result.reindex(index) if self._is_reordered(result) else result

    def _is_reordered(self, value: Any) -> bool:
        """Whether `value` has the rows in view, in another order."""
        if type(value) not in (pd.Series, pd.DataFrame) or len(value) != self.n:
            return False
        index, own = self.index, value.index
        if own.equals(index) or not index.is_unique or own.nlevels != index.nlevels:
            return False
        return bool(index.isin(own).all())

    def _operate(self, op: ast.AST, *nodes: ast.expr) -> Any:
        given = [self.value(node) for node in nodes]
        sides = [self.column(side) for side in given]
        lengths = {len(side) for side in sides if isinstance(side, pd.Series)}
        if len(lengths) > 1:
            raise ValueError(f"a series must have a value for each of the {self.n} rows")
        result = operations.apply(operations.OPERATORS[type(op)], *sides)
        if not gaps.has_rows(result, self.n):
            return result
        result = self.column(result)
        if isinstance(op, ast.cmpop | ast.Pow):  # NaN is unequal to 2, and its power of 0 is 1.
            result = gaps.mask(result, gaps.gaps_among(sides, self.n), self.index)
        is_plain = type(result) is pd.Series and isinstance(result.dtype, np.dtype)
        had_series = any(isinstance(side, pd.Series) for side in given)
        return result.to_numpy() if is_plain and not had_series else result

    # What the fit learns

    def _remembered(self, node: Any, evaluate: Callable[[Any], Any]) -> Any:
        """A summary of the rows, such as `x.mean()`, keeps the value that it had in the fit."""
        key = ast.unparse(node)
        known = self.learnt.get(key, {})
        if "summary" in known:
            return known["summary"]
        if known.get("by_group") and self.codes is not None:
            return self._by_group(node)
        result = evaluate(node)
        if self._is_summary(node, result):
            text = self.expression.text_of(node)
            if self.lesson is None:
                raise ValueError(f"the fit did not keep {text}; fit again, or use center or scale")
            self.learnt[key], self.lesson.learner = {"summary": result}, text
        return result

    def _is_summary(self, node: ast.expr, result: Any) -> bool:
        """Whether `result` comes from the rows, with a size that their number does not change."""
        if type(result) is np.ndarray and result.ndim:
            if self.lesson is None or len(result) == self.n or not self._reads_frame(node):
                return False
            longer = self.on(np.arange(self.n).repeat(2)).value(node)
            return np.shape(longer) == result.shape
        is_value = isinstance(result, str) or operations.kind_of(result) != "other"
        return is_value and is_single(result) and self._reads_frame(node) and not _is_count(node)

    def _note_crossing(self) -> None:
        if self.lesson is not None:
            self.lesson.may_cross_rows = True

    def _unknown(self, node: ast.expr, result: Any) -> Any:
        """Note a step that may read other rows. If their order matters, it stays within groups."""
        self._note_crossing()
        if self.lesson is None or not self.columns.by or not gaps.has_rows(result, self.n):
            return result
        if not self._reads_rows(node):
            return result
        whole = gaps.as_matrix(self._in_row_order(result))
        if not follows_order(whole, lambda rows: self.on(rows).value(node)):
            return result
        self.learnt[ast.unparse(node)] = {"by_group": True}
        return self._by_group(node)

    def _by_group(self, node: ast.expr) -> Any:
        assert self.codes is not None
        order, starts, stops = sort_rows(self.codes + 1, int(self.codes.max(initial=-1)) + 2)
        order = np.arange(self.n) if order is None else order
        runs = [
            order[start:stop] for start, stop in zip(starts, stops, strict=True) if stop > start
        ]
        parts = [self.on(rows, is_grouped=False).value(node) for rows in runs or [order]]
        return _joined(parts, np.argsort(order), self.index)

    # Attributes, items and calls

    def _attribute(self, node: ast.Attribute) -> Any:
        if isinstance(node.value, ast.Attribute) and node.value.attr in ACCESSORS:
            owner = self.value(node.value.value)
            result = getattr(getattr(owner, node.value.attr), node.attr)
            if not (gaps.has_rows(result, self.n) and gaps.has_rows(owner, self.n)):
                return result
            return gaps.mask(result, gaps.missing_rows(owner), self.index)
        result = getattr(self._namespace(node) or self._link(node.value), node.attr)
        return self._unknown(node, result) if _is_count(node) else result

    def _subscript(self, node: ast.Subscript) -> Any:
        is_lookup = self._reads_frame(node.slice) or any(
            name in self.columns for name in self.expression.names(node.slice)
        )
        owner = self._table(node.value) if is_lookup else self._link(node.value)
        result = owner[self.value(node.slice)]
        if is_lookup and type(result) is pd.Series and not self._reads_frame(node.value):
            # Its index is that of the table.
            result = result.set_axis(self.index) if len(result) == self.n else result.to_numpy()
        return self._unknown(node, result)

    def _by_python(self, node: ast.expr) -> Any:
        """A lambda, a comprehension or the like."""
        code, given = compile(ast.Expression(node), "the formula", "eval"), {}
        for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
            own = self.expression.name_of(name)
            if self._column_named(own) is not None or own in self.context or own in FUNCTIONS:
                given[name.id] = self.variable(own)
        result = eval(code, dict(given))
        if isinstance(node, ast.ListComp) and len(result) == self.n and self._reads_frame(node):
            found = gaps.gaps_among(given.values(), self.n)
            return self._unknown(
                node, gaps.mask(typed("a list", result, self.index), found, self.index)
            )
        return self._unknown(node, result) if self._reads_frame(node) else result

    def _call(self, node: ast.Call) -> Any:
        function, arguments = self._callee(node.func)
        is_category = function is FUNCTIONS["C"]
        has_options = is_category or known_name(function) in LOOKUPS or transforms.learns(function)
        is_built_in = isinstance(function, np.ufunc) or transforms.is_among(
            function, FUNCTIONS.values()
        )
        for each in node.args:
            if isinstance(each, ast.Starred):
                arguments.extend(self.value(each.value))
            elif not (arguments or has_options or is_built_in) and len(node.args) == 1:
                arguments.append(self._link(each))
            elif not arguments:
                reader = dataclasses.replace(self, as_labels=True) if is_category else self
                arguments.append(reader.value(each))
            else:
                arguments.append(self._option(each) if has_options else self.value(each))
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._option(keyword.value) if has_options else self.value(keyword.value)
            keywords |= value if keyword.arg is None else {keyword.arg: value}

        if (
            self.lesson is not None
            and (width := transforms.width(function, arguments[1:], keywords)) > 1
        ):
            self.lesson.widths[self.expression.text_of(node)] = width
            self.lesson.limit.check(self.lesson.widths)
        if function is FUNCTIONS["Q"]:
            return self.variable(*arguments)
        if arguments and transforms.is_among(function, (FUNCTIONS["C"], FUNCTIONS["I"])):
            data = (
                np.array(arguments[0], object) if isinstance(arguments[0], list) else arguments[0]
            )
            return function(self.column(data), *arguments[1:], **keywords)
        if function is FUNCTIONS["lag"]:
            return self._lag(*arguments, **keywords)
        if arguments and transforms.learns(function):
            return self._transform(node, function, arguments, keywords)
        if isinstance(function, np.ufunc) or function is np.where:
            arguments = [self.column(argument) for argument in arguments]
        return self._plain_call(node, PlainCall(function, arguments, keywords, self.as_labels))

    def _option(self, node: ast.expr) -> Any:
        """An argument after the data. A class of contrasts such as `Sum` comes before a column."""
        is_built_in = isinstance(node, ast.Name) and node.id in FUNCTIONS
        return (is_built_in and self._tool(node, inspect.isclass)) or self._table(node)

    def _callee(self, node: ast.expr) -> tuple[Any, list[Any]]:
        """The function, and the column whose method it is, if any."""
        if not isinstance(node, ast.Attribute) or self._namespace(node):
            tool = self._tool(node, callable)
            return self.value(node) if tool is None else tool, []
        path, base = node.attr, node.value
        if isinstance(base, ast.Attribute) and base.attr in ACCESSORS:
            path, base = f"{base.attr}.{path}", base.value
        if isinstance(owner := self._link(base), pd.Series):
            is_ordered = path in ORDERED and owner.index.equals(self.index)
            return Method(path, self.codes if is_ordered else None), [owner]
        if type(owner) is np.ndarray and gaps.has_rows(owner, self.n):
            return Method(path), [owner]
        return operator.attrgetter(path)(owner), []

    def _lag(self, data: Any, offset: int = 1, *, k: int | None = None) -> Any:
        """formulaic's `lag`, which calls its second argument by both names, within each group."""
        self._note_crossing()
        rows, offset = pd.Series(np.arange(self.n)), offset if k is None else k
        earlier = (rows if self.codes is None else rows.groupby(self.codes)).shift(offset)
        source = earlier.fillna(0).to_numpy(int)
        moved = _joined([self.column(data)], source, self.index)
        return gaps.mask(moved, earlier.isna().to_numpy(), self.index)

    def _transform(
        self, node: ast.Call, function: Any, arguments: list[Any], keywords: dict[str, Any]
    ) -> Any:
        data = self.column(arguments[0])
        if not transforms.is_among(function, transforms.LOCATING):
            data = PlainCall(function, [], {}, self.as_labels).prepared(data)
            scope = collections.ChainMap(self.columns, self.context, FUNCTIONS)  # type: ignore[arg-type]
            keywords = keywords | {"_context": scope}
        transform, key = Transform(function, data, arguments[1:], keywords), ast.unparse(node)
        if self.lesson is not None and key not in self.learnt:
            self.learnt[key] = transform.learn()
            if self.lesson.is_windowed and transform.depends_on_rows(self.learnt[key]):
                self.lesson.learner = self.expression.text_of(node)
        if key not in self.learnt:
            raise ValueError(f"the fit did not keep what {key} learnt; fit again")
        return transform.apply(copy.deepcopy(self.learnt[key]), self.index)

    def _plain_call(self, node: ast.Call, call: PlainCall) -> Any:
        result = call()
        if not gaps.has_rows(result, self.n):
            return self._unknown(node, result) if self._reads_frame(node) else result
        method = call.function if isinstance(call.function, Method) else None
        is_link = method is not None or any(map(self._is_reordered, call.arguments))
        if not (is_link and self._is_reordered(result)):
            result = self._in_row_order(result)
        index = result.index if self._is_reordered(result) else self.index
        if type(result) is pd.Series and result.index.equals(index) and not call.sets_unit(result):
            result = typed("the result", result, index)
        result = gaps.mask(result, call.gaps(result, self.n), index)
        looks_up_rows = call.name in LOOKUPS and any(map(self._reads_frame, node.args))
        if call.is_rowwise and not looks_up_rows:
            return result
        if method and call.name in ORDERED and (method.codes is not None or not self.columns.by):
            self._note_crossing()
            return result
        return self._unknown(node, result)


def _is_count(node: ast.expr) -> bool:
    """The number of rows is that of the frame in hand, as in `np.arange(len(x))`."""
    match node:
        case ast.Call(func=ast.Name("len")) | ast.Attribute(attr="size" | "shape" | "ndim"):
            return True
        case ast.Subscript():
            return _is_count(node.value)
    return False


def _joined(parts: list[Any], positions: np.ndarray, index: Any) -> Any:
    """The rows at `positions` among those of all the `parts`, one after another."""
    metadata, parts = gaps.unwrapped(parts[0])[1], [gaps.unwrapped(part)[0] for part in parts]
    if isinstance(parts[0], dict):
        values = {key: _joined([part[key] for part in parts], positions, index) for key in parts[0]}
    elif isinstance(parts[0], pd.Series | pd.DataFrame):
        values = pd.concat(parts).iloc[positions].set_axis(index)
    else:
        values = np.concatenate(parts)[positions]
    return values if metadata is None else FactorValues(values, metadata)
