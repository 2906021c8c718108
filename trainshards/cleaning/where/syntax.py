"""Parses a condition into a tree. It takes the forms of both SQL and Python, and runs no code."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from trainshards.core.display import one_line
from trainshards.core.errors import UsageError

_DEEPEST = 50
_TOKEN = re.compile(
    r"""(?P<step>(?<=[\w\])`])\.-?\w+)
    | (?P<number>[-+]?(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?!\w))
    | (?P<string>[rR]?(?:'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.|"")*"))
    | (?P<quoted>`[^`]+`)
    | (?P<name>\w+)
    | (?P<sign>[<>=!]=|<>|!~|\S)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_FUNCTIONS = {"len": "len", "length": "len", "lower": "lower", "upper": "upper"}
_METHODS = {"startswith": "starts", "endswith": "ends"}
_PATTERNS = {"like": "like", "ilike": "ilike", "~": "~", "!~": "~", "regexp": "~"}
_SIGNS = ("==", "=", "!=", "<>", "<", "<=", ">", ">=")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True, eq=False)
class Term:
    """One side of a comparison. `source` is how it was typed.

    Attributes:
        kind: "constant", "field", "text", "file", or one of the functions.
        value: The constant, the field's path, or the term that the function is applied to.
        is_quoted: Whether the field's name was in quotes, which vouches for its spelling.
    """

    kind: str
    source: str
    value: Any = None
    is_quoted: bool = False

    @property
    def innermost(self) -> "Term":
        """The term without the functions around it."""
        return self.value.innermost if isinstance(self.value, Term) else self


@dataclass(frozen=True, eq=False)
class Condition:
    """Either "and", "or" or "not" of its `parts`, or else a comparison of its `terms`."""

    operator: str
    source: str
    parts: tuple["Condition", ...] = ()
    terms: tuple[Term, ...] = ()

    def variables(self) -> Iterator[Term]:
        """Yields the terms in it that depend on the record."""
        yield from (term for term in self.terms if term.innermost.kind != "constant")
        for part in self.parts:
            yield from part.variables()

    def rules(self) -> list["Condition"]:
        """The smallest parts of which each must hold."""
        if self.operator != "and":
            return [self]
        return [rule for part in self.parts for rule in part.rules()]


def parse(text: str) -> Condition:
    """Raises UsageError, with the place, if the text is no condition."""
    parser = _Parser(text)
    condition = parser.either()
    if parser.next.kind != "end":
        parser.expected("a comparison such as >=, or the word and or or")
    return condition


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _Parser:
    """Descends recursively, with a method for each level of precedence."""

    def __init__(self, text: str) -> None:
        self._text, self._place, self._depth = text, 0, 0
        self._tokens = [_Token(str(m.lastgroup), m[0], m.start()) for m in _TOKEN.finditer(text)]
        self._tokens += [_Token("end", "", len(text))] * 2

    @property
    def next(self) -> _Token:
        return self._tokens[self._place]

    def either(self) -> Condition:
        return self._series(self._both, "or")

    def _both(self) -> Condition:
        return self._series(self._negation, "and")

    def _series(self, part: Callable[[], Condition], word: str) -> Condition:
        start, parts = self.next.start, [part()]
        while self._take(word):
            parts.append(part())
        return Condition(word, self._since(start), tuple(parts)) if parts[1:] else parts[0]

    def _negation(self) -> Condition:
        start = self.next.start
        if self._take("not"):
            return self._negated(self._nested(self._negation), start)
        if self._take("("):
            inner: Condition = self._nested(self.either)
            self._require(")")
            return inner
        return self._comparison()

    def _comparison(self) -> Condition:
        start, left = self.next.start, self._term()
        if self.next.text in _SIGNS:
            return self._chain(left, start)
        if self.next.kind == "step":  # which `_term` leaves only before a method's brackets
            operator = _METHODS[self._advance().text[1:].lower()]
            self._require("(")
            affix = self._string()
            self._require(")")
            return self._compared(operator, start, left, affix)
        if self._take("is"):
            is_negated, right = self._take("not"), self._constant()
            positive = self._compared("==", start, left, right)
            if type(right.value) is bool:  # in both languages, a null "is not true"
                is_null = self._compared("==", start, left, Term("constant", "null"))
                parts = (self._negated(is_null, start), positive)
                positive = Condition("and", positive.source, parts)
        else:
            is_negated = self._take("not") or ("!~" if self.next.text == "!~" else "")
            if self._take("in"):
                positive = self._membership(left, start)
            elif self._take("between"):
                positive = self._between(left, start)
            elif word := self._take(*_PATTERNS):
                positive = self._compared(_PATTERNS[word], start, left, self._string())
            elif self._take("contains"):
                positive = self._compared("contains", start, left, self._constant())
            elif is_negated:
                self.expected("in, like or between")
            elif left.kind != "field":
                self.expected("a comparison such as >=")
            else:
                positive = self._compared("==", start, left, Term("constant", "true", True))
        return self._negated(positive, start) if is_negated else positive

    def _chain(self, left: Term, start: int) -> Condition:
        """Parses `a < b`, and also `a < b < c`, which means `a < b and b < c`."""
        links = []
        while sign := self._take(*_SIGNS):
            right = self._term()
            source = f"{left.source} {sign} {right.source}"
            link = self._checked(sign if sign in _SIGNS[4:] else "==", source, left, right)
            links.append(Condition("not", source, (link,)) if sign in ("!=", "<>") else link)
            left = right
        return Condition("and", self._since(start), tuple(links)) if links[1:] else links[0]

    def _between(self, left: Term, start: int) -> Condition:
        low = self._term()
        self._require("and")
        links = [
            self._checked(sign, f"{left.source} {sign} {right.source}", left, right)
            for sign, right in ((">=", low), ("<=", self._term()))
        ]
        return Condition("and", self._since(start), tuple(links))

    def _membership(self, left: Term, start: int) -> Condition:
        """Parses what follows `in`: a list of constants, or a term that is to hold `left`."""
        if not (opening := self._take(*_BRACKETS)):
            if left.kind != "constant":
                self.expected("a list such as ('en', 'de')")
            return self._compared("contains", start, self._term(), left)
        items = [self._constant()]
        while self._take(",") and self.next.text != _BRACKETS[opening]:
            items.append(self._constant())
        self._require(_BRACKETS[opening])
        return self._compared("in", start, left, *items)

    def _compared(self, operator: str, start: int, *terms: Term) -> Condition:
        return self._checked(operator, self._since(start), *terms)

    def _checked(self, operator: str, source: str, *terms: Term) -> Condition:
        """Makes a comparison, unless it could never be right."""
        constants = [term.value for term in terms if term.kind == "constant"]
        if all(term.innermost.kind == "constant" for term in terms):
            self._refuse(f"{source} names no field. What stands in ' or \" is text")
        if operator not in ("==", "in") and any(c is None or type(c) is bool for c in constants):
            self._refuse(f"{source} needs a number or a text")
        if operator == "~":
            try:
                pc.match_substring_regex(pa.array([""]), terms[1].value)
            except pa.ArrowInvalid as error:
                self._refuse(f"{error}. Patterns are RE2's, without look-around or back-references")
        return Condition(operator, source, terms=terms)

    def _negated(self, condition: Condition, start: int) -> Condition:
        return Condition("not", self._since(start), (condition,))

    def _term(self) -> Term:
        start, term = self.next.start, self._atom()
        for _ in range(_DEEPEST):
            if self.next.kind == "step" and self._is_call():
                if self.next.text[1:].lower() in _METHODS:
                    return term
                function = self._function()
                self._require(")")
                term = Term(function, self._since(start), term)
            elif term.kind == "field" and (self.next.kind == "step" or self.next.text == "["):
                path = f"{term.value}.{self._step()}"
                term = Term("field", self._since(start), path, term.is_quoted)
            else:
                return term
        self._refuse(f"it is nested more than {_DEEPEST} deep")

    def _step(self) -> str:
        """Parses `.name`, `['name']` or `[0]`."""
        if not self._take("["):
            return self._advance().text[1:]
        key = self._constant()
        self._require("]")
        return str(key.value)

    def _atom(self) -> Term:
        kind, text, start = self.next
        if kind == "quoted":
            return Term("field", self._advance().text, text[1:-1], is_quoted=True)
        if kind != "name" or text.lower() in _CONSTANTS:
            return self._constant("a field, a number or a text in quotes")
        if not self._is_call():
            return Term("text" if text.lower() == "text" else "field", self._advance().text, text)
        if word := self._take("file", "field"):
            self._require("(")
            name = self._string().value if word == "field" else None
            self._require(")")
            return Term(word, self._since(start), name, is_quoted=True)
        function, inner = self._function(), self._nested(self._term)
        self._require(")")
        return Term(function, self._since(start), inner)

    def _function(self) -> str:
        """Parses a function's name and its opening bracket."""
        name = self._advance().text.removeprefix(".")
        if name.lower() not in _FUNCTIONS:
            self._refuse(f"there is no function {name}, only len, lower, upper, file and field")
        self._require("(")
        return _FUNCTIONS[name.lower()]

    def _constant(self, wanted: str = "a number, a text in quotes, true, false or null") -> Term:
        kind, text, _ = self.next
        value: Any
        if kind == "string":
            value = _unquoted(text)
        elif kind == "number":
            value = int(text) if re.fullmatch(r"[-+]?[\d_]{1,300}", text) else float(text)
        elif text.lower() in _CONSTANTS:
            value = _CONSTANTS[text.lower()]
        else:
            self.expected("the closing quote of the text" if text in ("'", '"') else wanted)
        if re.search("[\ud800-\udfff]", str(value)):
            self._refuse("a text in it is not valid Unicode")
        return Term("constant", self._advance().text, value)

    def _string(self) -> Term:
        if self.next.kind != "string":
            self.expected("a text in quotes")
        return self._constant()

    def _nested(self, part: Callable[[], Any]) -> Any:
        self._depth += 1
        if self._depth > _DEEPEST:
            self._refuse(f"it is nested more than {_DEEPEST} deep")
        found = part()
        self._depth -= 1
        return found

    def _is_call(self) -> bool:
        return self._tokens[self._place + 1].text == "("

    def _advance(self) -> _Token:
        self._place += 1
        return self._tokens[self._place - 1]

    def _take(self, *words: str) -> str:
        """Moves past the next token if it is one of these, and gives it in lower case."""
        return self._advance().text.lower() if self.next.text.lower() in words else ""

    def _require(self, word: str) -> None:
        if not self._take(word):
            self.expected(word)

    def _since(self, start: int) -> str:
        return self._text[start : self.next.start].strip()

    def expected(self, what: str) -> NoReturn:
        rest = self._text[self.next.start :]
        self._refuse(f"it needs {what} " + (f"at: {rest[:40]}" if rest else "at its end"))

    def _refuse(self, problem: str) -> NoReturn:
        raise UsageError(one_line(f"cannot read the condition {self._text[:200]!r}: {problem}"))


def _unquoted(token: str) -> str:
    """A string's text. An escape that means nothing here stays, since a pattern may want it."""
    if token[0] in "rR":
        return token[2:-1]

    def meant(escape: re.Match[str]) -> str:
        if escape[1]:
            return chr(int(escape[1], 16))
        return _ESCAPES.get(escape[2], escape[0]) if escape[2] else token[0]

    return re.sub(rf"\\u([0-9a-fA-F]{{4}})|\\(.)|{token[0] * 2}", meant, token[1:-1])
