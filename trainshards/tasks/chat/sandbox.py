"""Jinja's sandbox, with the names and filters that transformers gives a chat template."""

import datetime
import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
from jinja2.filters import do_trim

from trainshards.core.errors import JobError
from trainshards.tasks.chat.budget import Budget, Metering

Render = Callable[[dict[str, Any]], str]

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


def compiled(source: str, variables: Mapping[str, Any], today: datetime.datetime) -> Render:
    """The result takes further variables, and serves one thread.

    Raises JobError if the source is not Jinja.
    """
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    budget = environment.budget = Budget()
    environment.filters["tojson"] = _to_json
    budget.meter(environment.filters, but=_QUICK_FILTERS)
    budget.meter(environment.tests, but=_QUICK_TESTS)
    # Most templates trim each message, so this one skips the general way.
    environment.filters["trim"] = lambda text, chars=None: do_trim(budget.spend(text), chars)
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
        tree = Metering().visit(environment.parse(source))
        template = environment.from_string(tree.set_environment(environment))
    except jinja2.TemplateSyntaxError as error:
        raise JobError(
            f"The chat template is not valid Jinja. In line {error.lineno}: {error.message}"
        ) from None
    known, template.globals = {**environment.globals, **functions, **variables}, {}

    def render(own: dict[str, Any]) -> str:
        budget.renew()
        # `Template.render` merges the globals in anew, which takes as long as a short template.
        return "".join(template.root_render_func(template.new_context(known | own, shared=True)))

    return render


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    budget: Budget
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
        """Gives what the sandbox would for `message.role` and `loop.last`, only sooner."""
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


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks an answer for transformers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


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
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
