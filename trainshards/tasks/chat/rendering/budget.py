"""Limits the work of a chat template, which is code from elsewhere.

Work is counted in characters. A value is charged whenever it is written, joined, compared or passed
on, so no value is larger than the budget. The few operations whose result can be many times their
input are checked before they run. No clock is read, so the outcome is the same on every machine.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from types import GeneratorType
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from trainshards.tasks.chat.rendering.many import Many

MOST_STEPS, STEP_CHARACTERS = 1_000_000, 128
LIMIT = (
    f"the limit of {MOST_STEPS:,} steps for one conversation, where a step is a turn of a loop, a "
    f"call of a macro, or {STEP_CHARACTERS} characters of text"
)

_TEXTS, _SEQUENCES = (str, bytes), (str, bytes, list, tuple, range)
_FORMATS = frozenset(("%", "format", "format_map", "strftime_now"))
_FIELD = re.compile(r"%(?:\([^)]*\))?[-+ #_^\d.*]*|\{(?:[^{}]|\{[^{}]*\})*\}")
# These may write an argument, or as many characters as it says, once or for each character.
_WIDEN_ONCE = frozenset(("center", "ljust", "rjust", "zfill", "to_bytes", "batch"))
_WIDEN_ALL_OVER = frozenset(("expandtabs", "indent", "tojson", "translate", "urlize", "wordwrap"))
GROWING = _FORMATS | _WIDEN_ONCE | _WIDEN_ALL_OVER | {"*", "**", "join", "replace", "round", "sum"}


class TooMuchWorkError(Exception):
    """A rendering has used up its steps."""


class Budget:
    """The work that one rendering may still do. Each thread needs its own."""

    def __init__(self) -> None:
        # With nothing to spend, Jinja cannot fold a charge into a constant while it compiles.
        self._left, self._shares = -1, 1

    def renew(self, shares: int) -> None:
        """Refills the budget at the start of a rendering, with one of so many equal shares."""
        self._left, self._shares = MOST_STEPS * STEP_CHARACTERS // shares, shares

    @property
    def filters(self) -> dict[str, Callable[[Any], Any]]:
        """The filters that `Metering` puts into a template, under names that none can write."""
        return {"(spend)": self.spend, "(scan)": self._scan, "(step)": self._step}

    def spend(self, value: Any) -> Any:
        """Charges for a value and for all that it holds, and returns it."""
        self._left -= len(value) if type(value) is str else _size_of(value)
        if self._left < 0:
            raise TooMuchWorkError
        return value

    def _scan(self, value: Any) -> Any:
        """Charges for a pass over a text or a list that does not look into its items."""
        if isinstance(value, _SEQUENCES):
            self._step(len(value))
        return value

    def _step(self, characters: int) -> bool:
        self._left -= characters
        if self._left < 0:
            raise TooMuchWorkError
        return True

    def run(
        self, name: str, function: Callable[..., Any], given: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Calls `function` with `given` and `named`, and charges for them and for the result.

        Args:
            name: The name of the filter, the method or the operator.
            given: The value that is worked on, and then the other arguments.
        """
        if name in GROWING:
            given = [list(one) if isinstance(one, GeneratorType) else one for one in given]
        values = [*given, *named.values()] if named else given
        for value in values:
            self.spend(value)
        if name in GROWING and values and _growth(name, values[0], values[1:]) > self._left:
            raise TooMuchWorkError
        result = function(*given, **named)
        if isinstance(result, GeneratorType):
            return (self.spend(item) for item in result if self._step(STEP_CHARACTERS))
        return self.spend(result)

    def meter(self, functions: dict[str, Any], but: set[str]) -> None:
        """Replaces each function in a table of filters or tests with its `metered` form."""
        for name in functions.keys() - but:
            functions[name] = self.metered(name, functions[name])

    def metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a filter or a test, so that each call goes through `run`."""
        takes_context = hasattr(function, "jinja_pass_arg")

        @functools.wraps(function)
        def call(*given: Any, **named: Any) -> Any:
            if takes_context:
                return self.run(name, functools.partial(function, given[0]), given[1:], named)
            return self.run(name, function, given, named)

        return call


def _size_of(value: Any) -> int:
    """Estimates the characters that it takes to print a value. Each item of a list is a step."""
    if isinstance(value, _TEXTS):
        return len(value)
    if isinstance(value, int):
        return _cost_of_bits(value.bit_length())
    if isinstance(value, dict):
        return _size_of(value.keys()) + sum(map(_size_of, value.values()))
    if isinstance(value, Collection):
        return STEP_CHARACTERS * len(value) + sum(map(_size_of, value))
    if type(value) is Many:
        sizes = map(len if type(value.values[0]) is str else _size_of, value.values)
        return 1 + sum(sizes) // len(value.values)
    return 0


def _cost_of_bits(bits: int) -> int:
    """The charge for an integer, since multiplying and dividing take the square of its length."""
    return bits * bits // 64


def _growth(name: str, subject: Any, others: Sequence[Any]) -> int:
    """The most that an operation can add to the size of its input."""
    if name in _FORMATS:
        return _growth_of_format(subject, others)
    if name == "sum":  # of lists, which it copies again for each
        return _size_of(subject) * len(subject) // STEP_CHARACTERS
    if not others:
        return 0
    widest = max(abs(one) if isinstance(one, int) else _size_of(one) for one in others)
    if name == "*":
        repeated, times = (others[0], subject) if isinstance(subject, int) else (subject, others[0])
        return _size_of(repeated) * times if isinstance(times, int) else 0
    if name == "**":
        return _cost_of_bits(subject.bit_length() * widest) if isinstance(subject, int) else 0
    if name == "round":  # may raise 10 to that power
        return _cost_of_bits(4 * widest)
    if name == "join":  # the filter takes the separator second, and the method first
        return len(subject) * max(len(one) if isinstance(one, Collection) else 0 for one in others)
    if name == "replace":
        if isinstance(subject, str) and isinstance(others[0], str) and len(others) > 1:
            return subject.count(others[0]) * max(map(_size_of, others[1:]))
        return _size_of(subject) * widest
    return widest * (STEP_CHARACTERS if name in _WIDEN_ONCE else _size_of(subject))


def _growth_of_format(text: Any, arguments: Sequence[Any]) -> int:
    """The most that a format string can write, by the widths of its fields."""
    growth, size = 0, _size_of(arguments)
    for field in _FIELD.findall(str(text)):
        if "*" in field or "{" in field[1:]:  # the arguments give the width
            field = re.sub(r"\D", "", field + str(arguments))
        growth += size + sum(map(int, re.findall(r"\d{1,20}", field)))
        if growth > MOST_STEPS * STEP_CHARACTERS:
            break
    return growth


class Metering(NodeTransformer):
    """Makes a template's syntax tree charge for what is not a call, a filter or a test."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        """Adds the charges to a node and to those below it, in place."""
        self.generic_visit(node)
        match node:
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                texts = [one.data for one in node.find_all(nodes.TemplateData)]
                texts += [str(one.value) for one in node.find_all(nodes.Const)]
                step = applied("(step)", nodes.Const(STEP_CHARACTERS + sum(map(len, texts))))
                node.body.insert(0, nodes.ExprStmt(step))
                if isinstance(node, nodes.For) and node.test:
                    turn = applied("(step)", nodes.Const(STEP_CHARACTERS))
                    node.test = nodes.And(turn, node.test)
            case nodes.Output() | nodes.Concat():
                node.nodes = list(map(_charged, node.nodes))
            case nodes.Add():
                node.left, node.right = _charged(node.left), _charged(node.right)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                if any(node.find_all(nodes.Name)):
                    return applied("(spend)", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return applied("(scan)", node)
            case nodes.Compare():
                for operand in node.ops:
                    is_search = operand.op in ("in", "notin")
                    operand.expr = _charged(operand.expr, "(scan)" if is_search else "(spend)")
        return node


def _charged(node: Any, charge: str = "(spend)") -> Any:
    """Wraps a node in a charge, unless it is a literal or its parts are charged already."""
    is_paid = isinstance(node, nodes.Literal | nodes.Add | nodes.Concat | nodes.Compare)
    return node if is_paid else applied(charge, node)


def applied(name: str, node: nodes.Node) -> nodes.Filter:
    """Wraps a node in a call of the filter with this name."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
