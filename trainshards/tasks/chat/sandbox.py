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

from trainshards.core.errors import JobError

Render = Callable[[dict[str, Any]], str]

_OF_A_DICT = frozenset(dir(dict))
_OF_A_LOOP = frozenset(("first", "last", "index", "index0"))


def compiled(source: str, variables: Mapping[str, Any], today: datetime.datetime) -> Render:
    """The result takes further variables. Raises JobError if the source is not Jinja."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {
        "raise_exception": _raise,
        "strftime_now": lambda format: today.strftime(format),
        # Functions in place of the classes, whose attributes lead out of the sandbox.
        "dict": lambda *pairs, **items: dict(*pairs, **items),
        "namespace": _namespace,
    }
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise JobError(
            f"The chat template is not valid Jinja. In line {error.lineno}: {error.message}"
        ) from None
    known, template.globals = {**environment.globals, **functions, **variables}, {}

    def render(own: dict[str, Any]) -> str:
        # `Template.render` merges the globals in anew, which takes as long as a short template.
        return "".join(template.root_render_func(template.new_context(known | own, shared=True)))

    return render


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Gives what the sandbox would for `message.role` and `loop.last`, only sooner."""
        kind = type(obj)
        if kind is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is jinja2.runtime.LoopContext and attribute in _OF_A_LOOP:
            return getattr(obj, attribute)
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
