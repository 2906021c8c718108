"""Runs a chat template in Jinja's sandbox, with the names and filters that transformers gives it.

A template is code from elsewhere, so its work is limited too, by `budget.py`.
"""

import datetime
import functools
import json
from collections.abc import Callable, Mapping
from types import CodeType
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

from trainshards.core.errors import JobError
from trainshards.tasks.chat.rendering.budget import Budget, Metering

Render = Callable[..., Any]

_OF_A_DICT = frozenset(dir(dict))
OF_JINJA = ("_loop_vars", "_block_vars")  # what it adds to each call in a loop or a block
KNOWN_SAFE = {
    jinja2.runtime.LoopContext: {"first", "last", "index", "index0"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
    dict: {"get", "items"},
}
_WITH_METHODS = (str, bytes, int, list, tuple)
# These take no longer for a large value, and make none.
QUICK_FILTERS = {"attr", "count", "default", "first", "last", "length"}
QUICK_TESTS = {
    *("defined", "undefined", "none", "true", "false", "boolean", "integer", "float", "number"),
    *("string", "mapping", "iterable", "sequence", "callable"),
}


def compiled(
    source: str,
    variables: Mapping[str, Any],
    today: datetime.datetime,
    sandbox: Callable[[], "Sandbox"],
) -> Render:
    """Compiles a template into a function that renders it with further variables.

    The function also takes the number of conversations that share the budget. It may serve only one
    thread. Raises JobError if the source is not Jinja.
    """
    environment = sandbox()
    budget = environment.budget
    functions = {
        "raise_exception": _raise,
        "strftime_now": budget.metered("strftime_now", lambda format: today.strftime(format)),
        # Functions in place of the classes, whose attributes lead out of the sandbox.
        "dict": lambda *pairs, **items: dict(*pairs, **items),
        "namespace": _namespace,
    }
    template = jinja2.Template.from_code(environment, _code_of(source, sandbox), {})
    known = {**environment.globals, **functions, **variables}

    def render(own: dict[str, Any], conversations: int = 1) -> Any:
        budget.renew(conversations)
        # `Template.render` merges the globals in anew, which takes as long as a short template.
        context = template.new_context(known | own, shared=True)
        return environment.concat(template.root_render_func(context))

    return render


@functools.lru_cache(64)
def _code_of(source: str, sandbox: Callable[[], "Sandbox"]) -> CodeType:
    """Does the slow part of compiling, whose result serves every thread and all variables."""
    environment = sandbox()
    try:
        tree = environment.rewritten(environment.parse(source))
        tree.set_environment(environment)
        return environment.compile(tree)
    except jinja2.TemplateSyntaxError as error:
        raise JobError(
            f"The chat template is not valid Jinja. In line {error.lineno}: {error.message}"
        ) from None


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also charges calls and operators to the budget."""

    intercepted_binops = frozenset(("*", "**", "%", "//"))
    budget_class = Budget
    trim: Callable[..., Any] = staticmethod(do_trim)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        budget, trim = self.budget_class(), self.trim
        self.budget = budget
        self.filters["tojson"] = _to_json
        budget.meter(self.filters, but=QUICK_FILTERS)
        budget.meter(self.tests, but=QUICK_TESTS)
        # Most templates trim each message, so this one skips the general way.
        self.filters["trim"] = lambda text, chars=None: trim(budget.spend(text), chars)
        self.filters |= budget.filters
        del self.globals["lipsum"]  # its text is random, and of any length

    def rewritten(self, tree: nodes.Template) -> nodes.Template:
        """Makes a template's syntax tree charge for its work."""
        return Metering().visit(tree)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Charges for the operators whose result or time can be far beyond their operands'."""
        if operator == "%" and type(left) is int and left.bit_length() < 64:
            return left % right
        return self.budget.run(operator, self.binop_table[operator], [left, right], {})

    def call(self, context: Any, function: Any, /, *given: Any, **named: Any) -> Any:
        """Charges for a call. A macro and a loop charge for themselves."""
        plain = {key: value for key, value in named.items() if key not in OF_JINJA}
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
        if attribute in KNOWN_SAFE.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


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
