"""Runs a chat template in Jinja's sandbox, with the names and filters that transformers gives it.

A template is code from elsewhere, so its work is limited too. Work is counted in characters. A
value is charged whenever it is written, joined, compared or passed on, so no value is larger than
the budget. The few operations whose result can be many times their input are checked before they
run. No clock is read, so the outcome is the same on every machine.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import GeneratorType, MethodType
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nativetypes
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes
from jinja2.filters import do_trim
from jinja2.visitor import NodeTransformer

from trainshards.core.errors import JobError
from trainshards.tasks.chat.rendering.many import Many, each, joined, lifted

Render = Callable[..., Any]

_OF_A_DICT = frozenset(dir(dict))
_OF_JINJA = ("_loop_vars", "_block_vars")  # what it adds to each call in a loop or a block
_KNOWN_SAFE = {
    jinja2.runtime.LoopContext: {"first", "last", "index", "index0"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
    dict: {"get", "items"},
}
_WITH_METHODS = (str, bytes, int, list, tuple)
# These take no longer for a large value, and make none.
_QUICK_FILTERS = {"attr", "count", "default", "first", "last", "length"}
_QUICK_TESTS = {
    *("defined", "undefined", "none", "true", "false", "boolean", "integer", "float", "number"),
    *("string", "mapping", "iterable", "sequence", "callable"),
}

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
_GROWING = _FORMATS | _WIDEN_ONCE | _WIDEN_ALL_OVER | {"*", "**", "join", "replace", "round", "sum"}


def compiled(
    source: str, variables: Mapping[str, Any], today: datetime.datetime, for_many: bool = False
) -> Render:
    """Compiles a template into a function that renders it with further variables.

    With `for_many`, those may hold a `Many` for any text, and the result may be one. The function
    then also takes the number of conversations, which together may do only the work of one.

    The function may serve only one thread. Raises JobError if the source is not Jinja.
    """
    environment = (_SandboxForMany if for_many else _Sandbox)(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    budget = environment.budget = _BudgetForMany() if for_many else _Budget()
    environment.filters["tojson"] = _to_json
    budget.meter(environment.filters, but=_QUICK_FILTERS)
    budget.meter(environment.tests, but=_QUICK_TESTS)
    # Most templates trim each message, so this one skips the general way.
    trim = lifted(do_trim) if for_many else do_trim
    environment.filters["trim"] = lambda text, chars=None: trim(budget.spend(text), chars)
    environment.filters |= budget.filters
    del environment.globals["lipsum"]  # its text is random, and of any length
    functions = {
        "raise_exception": _raise,
        "strftime_now": budget.metered("strftime_now", lambda format: today.strftime(format)),
        # Functions in place of the classes, whose attributes lead out of the sandbox.
        "dict": lambda *pairs, **items: dict(*pairs, **items),
        "namespace": _namespace,
    }
    try:
        tree = _Metering().visit(environment.parse(source))
        if for_many:
            tree = _Joining().visit(tree)
        template = environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise JobError(
            f"The chat template is not valid Jinja. In line {error.lineno}: {error.message}"
        ) from None
    known, template.globals = {**environment.globals, **functions, **variables}, {}

    def render(own: dict[str, Any], conversations: int = 1) -> Any:
        budget.renew(conversations)
        # `Template.render` merges the globals in anew, which takes as long as a short template.
        context = template.new_context(known | own, shared=True)
        return environment.concat(template.root_render_func(context))

    return render


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also charges calls and operators to the budget."""

    budget: "_Budget"
    intercepted_binops = frozenset(("*", "**", "%", "//"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Charges for the operators whose result or time can be far beyond their operands'."""
        if operator == "%" and type(left) is int and left.bit_length() < 64:
            return left % right
        return self.budget.run(operator, self.binop_table[operator], [left, right], {})

    def call(self, context: Any, function: Any, /, *given: Any, **named: Any) -> Any:
        """Charges for a call. A macro and a loop charge for themselves."""
        plain = {key: value for key, value in named.items() if key not in _OF_JINJA}
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        owner = getattr(method, "__self__", None)
        if isinstance(owner, _WITH_METHODS):
            call = lambda _, *rest, **more: function(*rest, **more)  # noqa: E731
            return self.budget.run(method.__name__, call, [owner, *given], plain)
        if type(owner) is dict:
            return self.budget.spend(function(*given, **plain))
        return self.budget.spend(super().call(context, function, *given, **named))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up an attribute, with a fast path for `message.role`, `loop.last` and such."""
        kind = type(obj)
        if kind is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _KNOWN_SAFE.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


class _SandboxForMany(_Sandbox):
    """The sandbox for variables that may hold a `Many`."""

    # Jinja's usual code makes a string of whatever is written.
    code_generator_class = jinja2.nativetypes.NativeCodeGenerator
    concat = staticmethod(joined)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # The other filters and tests go through the budget, which lifts them.
        tables: list[tuple[dict[str, Any], set[str]]]
        tables = [(self.filters, _QUICK_FILTERS), (self.tests, _QUICK_TESTS)]
        for table, names in tables:
            table |= {name: lifted(table[name]) for name in names}
        self.filters["(join)"] = lambda parts: joined(each(str, part) for part in parts)

    def call(self, context: Any, function: Any, /, *given: Any, **named: Any) -> Any:
        """Calls a method of a `Many` as that of `str`, with each text as the first argument."""
        if type(function) is MethodType and type(function.__self__) is Many:
            plain = {key: value for key, value in named.items() if key not in _OF_JINJA}
            values = [function.__self__, *given]
            return self.budget.run(function.__name__, function.__func__, values, plain)
        return super().call(context, function, *given, **named)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Gives a `Many` of texts the usual methods of a text, and no other attribute."""
        if type(obj) is not Many:
            return super().getattr(obj, attribute)
        if type(obj.values[0]) is not str or attribute not in _KNOWN_SAFE[str]:
            raise NotImplementedError
        return MethodType(getattr(str, attribute), obj)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Looks up an item for each conversation."""
        return each(super().getitem, obj, argument)


class _Generation(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks an answer for transformers and changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(jinja2.utils.Namespace):
    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):  # Python itself would take it for one of its hooks
            raise jinja2.exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds may have grown since it was charged for


def _namespace(*pairs: Any, **items: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **items).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The filter `tojson` as transformers has it. Jinja's own escapes for HTML, and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class TooMuchWorkError(Exception):
    """A rendering has used up its steps."""


class _Budget:
    """The work that one rendering may still do. Each thread needs its own."""

    def __init__(self) -> None:
        # With nothing to spend, Jinja cannot fold a charge into a constant while it compiles.
        self._left, self._shares = -1, 1

    def renew(self, shares: int) -> None:
        """Refills the budget at the start of a rendering, with one of so many equal shares."""
        self._left, self._shares = MOST_STEPS * STEP_CHARACTERS // shares, shares

    @property
    def filters(self) -> dict[str, Callable[[Any], Any]]:
        """The filters that `_Metering` puts into a template, under names that none can write."""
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
        if name in _GROWING:
            given = [list(one) if isinstance(one, GeneratorType) else one for one in given]
        values = [*given, *named.values()] if named else given
        for value in values:
            self.spend(value)
        if name in _GROWING and values and _growth(name, values[0], values[1:]) > self._left:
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


class _BudgetForMany(_Budget):
    """The work that the conversations of a `Many` may still do, on average."""

    def _scan(self, value: Any) -> Any:
        return self.spend(value) if type(value) is Many else super()._scan(value)

    def run(
        self, name: str, function: Callable[..., Any], given: Sequence[Any], named: dict[str, Any]
    ) -> Any:
        """Calls the function for each conversation. One that may grow is checked for each."""
        run = super().run
        if name not in _GROWING or Many not in map(type, [*given, *named.values()]):
            return run(name, lifted(function), given, named)
        self._left *= self._shares  # since each conversation is charged for itself here
        try:
            return lifted(lambda *own, **more: run(name, function, own, more))(*given, **named)
        finally:
            self._left //= self._shares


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


class _Metering(NodeTransformer):
    """Makes a template's syntax tree charge for what is not a call, a filter or a test."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        """Adds the charges to a node and to those below it, in place."""
        self.generic_visit(node)
        match node:
            case nodes.For() | nodes.Macro() | nodes.CallBlock() | nodes.Block():
                texts = [one.data for one in node.find_all(nodes.TemplateData)]
                texts += [str(one.value) for one in node.find_all(nodes.Const)]
                step = _applied("(step)", nodes.Const(STEP_CHARACTERS + sum(map(len, texts))))
                node.body.insert(0, nodes.ExprStmt(step))
                if isinstance(node, nodes.For) and node.test:
                    turn = _applied("(step)", nodes.Const(STEP_CHARACTERS))
                    node.test = nodes.And(turn, node.test)
            case nodes.Output() | nodes.Concat():
                node.nodes = list(map(_charged, node.nodes))
            case nodes.Add():
                node.left, node.right = _charged(node.left), _charged(node.right)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                if any(node.find_all(nodes.Name)):
                    return _applied("(spend)", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _applied("(scan)", node)
            case nodes.Compare():
                for operand in node.ops:
                    is_search = operand.op in ("in", "notin")
                    operand.expr = _charged(operand.expr, "(scan)" if is_search else "(spend)")
        return node


class _Joining(NodeTransformer):
    """Makes a template's syntax tree write and join its values in a way that keeps a `Many`."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        """Changes a node and those below it. Raises NotImplementedError for `autoescape`."""
        self.generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [_applied("(join)", nodes.List(node.nodes))]
            case nodes.Concat():
                return _applied("(join)", nodes.List(node.nodes))
            case nodes.EvalContextModifier():
                raise NotImplementedError
        return node


def _charged(node: Any, charge: str = "(spend)") -> Any:
    """Wraps a node in a charge, unless it is a literal or its parts are charged already."""
    is_paid = isinstance(node, nodes.Literal | nodes.Add | nodes.Concat | nodes.Compare)
    return node if is_paid else _applied(charge, node)


def _applied(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
