"""The sandbox and the budget with which a template runs once for many conversations.

`many.py` describes how. Together, the conversations may do only the work of one.
"""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import jinja2.nativetypes
from jinja2 import nodes
from jinja2.filters import do_trim
from jinja2.visitor import NodeTransformer

from trainshards.tasks.chat.rendering.budget import GROWING, Budget, applied
from trainshards.tasks.chat.rendering.many import Many, each, joined, lifted, refuse
from trainshards.tasks.chat.rendering.sandbox import (
    KNOWN_SAFE,
    OF_JINJA,
    QUICK_FILTERS,
    QUICK_TESTS,
    Sandbox,
)

# These ignore the case of each item that is a `str`, which they would not know a `Many` for.
_ORDERING_FILTERS = ("dictsort", "groupby", "max", "min", "sort")


class _BudgetForMany(Budget):
    """The work that the conversations of a `Many` may still do, on average."""

    def _scan(self, value: Any) -> Any:
        return self.spend(value) if type(value) is Many else super()._scan(value)

    def run(
        self, name: str, function: Callable[..., Any], given: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Calls the function for each conversation. One that may grow is checked for each."""
        run = super().run
        if name not in GROWING or Many not in map(type, [*given, *named.values()]):
            return run(name, lifted(function), given, named)
        self._left *= self._shares  # since each conversation is charged for itself here
        try:
            return lifted(lambda *own, **more: run(name, function, own, more))(*given, **named)
        finally:
            self._left //= self._shares


class SandboxForMany(Sandbox):
    """The sandbox for variables that may hold a `Many` for any text. The result may be one too."""

    # Jinja's usual code makes a string of whatever is written.
    code_generator_class = jinja2.nativetypes.NativeCodeGenerator
    concat = staticmethod(joined)
    budget_class = _BudgetForMany
    trim = staticmethod(lifted(do_trim))

    def __init__(self) -> None:
        super().__init__()
        # The other filters and tests go through the budget, which lifts them.
        tables: list[tuple[dict[str, Any], set[str]]]
        tables = [(self.filters, QUICK_FILTERS), (self.tests, QUICK_TESTS)]
        for table, names in tables:
            table |= {name: lifted(table[name]) for name in names}
        self.filters |= dict.fromkeys(_ORDERING_FILTERS, refuse)
        join = lambda parts: joined(each(str, part) for part in parts)  # noqa: E731
        self.filters["(join)"] = self.budget.metered("(join)", join)

    def rewritten(self, tree: nodes.Template) -> nodes.Template:
        """Also makes the template keep a `Many` in what it writes."""
        return _Joining().visit(super().rewritten(tree))

    def call(self, context: Any, function: Any, /, *given: Any, **named: Any) -> Any:
        """Calls a method of a `Many` as that of `str`, with each text as the first argument."""
        if type(function) is MethodType and type(function.__self__) is Many:
            plain = {key: value for key, value in named.items() if key not in OF_JINJA}
            values = [function.__self__, *given]
            return self.budget.run(function.__name__, function.__func__, values, plain)
        return super().call(context, function, *given, **named)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Gives a `Many` of texts the usual methods of a text, and no other attribute."""
        if type(obj) is not Many:
            return super().getattr(obj, attribute)
        if type(obj.values[0]) is not str or attribute not in KNOWN_SAFE[str]:
            raise NotImplementedError
        return MethodType(getattr(str, attribute), obj)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Looks up an item for each conversation."""
        return each(super().getitem, obj, argument)


class _Joining(NodeTransformer):
    """Makes a template's syntax tree write and join its values in a way that keeps a `Many`."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        """Changes a node and those below it. Raises NotImplementedError for `autoescape`."""
        self.generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [applied("(join)", nodes.List(node.nodes))]
            case nodes.Concat():
                return applied("(join)", nodes.List(node.nodes))
            case nodes.EvalContextModifier():
                raise NotImplementedError
        return node
