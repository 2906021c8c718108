"""Reads a recipe's YAML, in which each value is parsed as its flag would parse it.

YAML's own typing is not used, since it takes `no` for false and `2e9` for text. Every key keeps its
line, for the errors.
"""

import argparse
import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from beam_jobs.invocation import PATH_METAVARS
from trainshards.core.errors import JobError, UsageError
from trainshards.storage.locations import Location, locate

Actions = Mapping[str, argparse.Action]

_SWITCHES = {"yes": "true", "on": "true", "no": "false", "off": "false"}
_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")


@dataclass
class Section:
    """The values of a source, an output or a whole job, by their options' names.

    Attributes:
        node: Where it begins in the file.
        keys: Where each value was given.
    """

    node: yaml.Node
    values: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, yaml.Node] = field(default_factory=dict)

    def over(self, other: "Section") -> "Section":
        """Adds the values of another section that this one neither sets nor sets to null."""
        values = {n: v for n, v in (other.values | self.values).items() if v is not None}
        return Section(self.node, values, other.keys | self.keys)


class RecipeFile:
    """A recipe's file. Raises UsageError for anything in it that is wrong, and gives its line.

    Attributes:
        root: The YAML node of the whole.
    """

    def __init__(self, path: str) -> None:
        self.name, self.location = path, locate(path)
        if not self.location.is_file():
            raise JobError(f"There is no recipe {path}.")
        try:
            root = yaml.compose(self.location.read_bytes(), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            is_glob = "alias" in f"{error.context} {error.problem}"
            problem = "quote a value that begins with *" if is_glob else error.problem
            raise UsageError(f"{path}, line {line}: this is not YAML: {problem}") from None
        except yaml.YAMLError:
            raise UsageError(f"{path} is not text in UTF-8") from None
        if root is None:
            raise UsageError(f"{path} is empty")
        self.root: yaml.Node = root

    def error(self, node: yaml.Node, problem: str) -> UsageError:
        """Makes the error for what is wrong at a node."""
        return UsageError(f"{self.name}, line {node.start_mark.line + 1}: {problem}")

    @contextmanager
    def blaming(self, section: Section, *others: Section) -> Iterator[None]:
        """Gives a UsageError the line of the first key that it names, or else the section's."""
        try:
            yield
        except UsageError as error:
            keys = {n: key for one in (*others, section) for n, key in one.keys.items()}
            named = (keys[word] for word in re.findall(r"\w+", str(error)) if word in keys)
            raise self.error(next(named, section.node), str(error)) from None

    def pairs(self, node: yaml.Node) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Gives the nodes of each key and its value in a mapping, by the key's text."""
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, "expected keys with values, as in `input: web.jsonl`")
        pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if (name := self.text(key)) in pairs:
                first = pairs[name][0].start_mark.line + 1
                raise self.error(key, f"`{name}` is given twice, first in line {first}")
            pairs[name] = key, value
        return pairs

    def items(self, node: yaml.Node) -> list[yaml.Node]:
        """Gives the items of a list. Anything else is a list of one."""
        return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]

    def text(self, node: yaml.Node) -> str:
        """Gives a single value as it is written."""
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, "expected a single value. Quote a text that begins with [ or {")
        if not (node.value or node.style):
            raise self.error(node, "the value is missing")
        return str(node.value)

    def unknown(self, key: yaml.Node, known: Collection[str], place: str) -> UsageError:
        """Makes the error for a key that has no meaning in its place, and suggests the nearest."""
        nearest = difflib.get_close_matches(key.value.lstrip("-"), known, n=1, cutoff=0.75)
        hint = f". Did you mean `{nearest[0]}`?" if nearest else ""
        return self.error(key, f"there is no key `{key.value}` {place}{hint}")

    def put(self, section: Section, key: yaml.Node, node: yaml.Node, flag: argparse.Action) -> None:
        """Parses a value into a section. `null` becomes None, which stands for the default."""
        if flag.dest in section.keys:
            raise self.error(
                key, f"`{key.value}` and `{section.keys[flag.dest].value}` are one key"
            )
        section.keys[flag.dest] = key
        if node.tag.endswith(":null") and node.value:
            section.values[flag.dest] = None
            return
        try:
            section.values[flag.dest] = self._parsed(node, flag)
        except argparse.ArgumentTypeError as error:
            raise self.error(node, f"`{key.value}`: {error}") from None

    def number(self, node: yaml.Node, kind: Callable[[str], Any] = float) -> Any:
        """Parses a number, which may be written as 2000000, 2_000_000 or 2e6."""
        text = self.text(node)
        if _NUMBER.fullmatch(text):
            exact = Decimal(text.replace("_", ""))
            try:
                return kind(str(int(exact) if exact == int(exact) else exact))
            except ValueError:
                raise self.error(node, f"expected a whole number, got {text!r}") from None
        raise self.error(node, f"expected a number, got {text!r}")

    def path(self, text: str) -> str:
        """Makes a path absolute. A relative one counts from the recipe's own folder."""
        if "://" in text:
            return text
        if not text or os.path.isabs(os.path.expanduser(text)):
            return str(locate(text))
        folder: Location = self.location.parent
        if isinstance(folder, Path):
            return str(locate(folder / text))
        return str(folder / os.path.normpath(text))

    def _parsed(self, node: yaml.Node, flag: argparse.Action) -> Any:
        kind: Any = flag.type or str
        if isinstance(node, yaml.MappingNode) and flag.metavar == "JSON":
            self.pairs(node)
            return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
        if isinstance(node, yaml.MappingNode) and flag.metavar == "OLD=NEW":
            return [f"{old}={self.text(new)}" for old, (_, new) in self.pairs(node).items()]
        if flag.nargs == "+" and not flag.type:  # paths or globs
            return [self._word(item, flag) for item in self.items(node)]
        if getattr(kind, "gives_a_list", False):
            words = (
                "-" if one.tag.endswith(":null") else self.text(one) for one in self.items(node)
            )
            try:
                return [value for word in words for value in kind(word)]
            except ValueError:
                raise self.error(node, f"`{flag.dest}` takes a list of numbers") from None
        if flag.const is True:
            return kind(_SWITCHES.get(self.text(node).lower(), self.text(node)))
        value = self._word(node, flag) if kind is str else self.number(node, kind)
        if flag.choices and value not in flag.choices:
            choices = ", ".join(map(str, flag.choices))
            raise argparse.ArgumentTypeError(
                f"there is no choice {value!r}. Choose from: {choices}"
            )
        return value

    def _word(self, node: yaml.Node, flag: argparse.Action) -> str:
        text = self.text(node)
        with self.blaming(Section(node)):
            if flag.metavar in PATH_METAVARS:
                return self.path(text)
            if flag.dest != "tokenizer" or "://" in text:
                return text
            # A folder beside the recipe comes first, as one in the working folder does for a flag.
            place = locate(self.path(text))
        is_path = text.startswith((".", "/", "~")) or text.endswith(
            ("/", ".json", ".model", ".txt")
        )
        if is_path or (isinstance(place, Path) and place.exists()):
            return str(place)
        if os.path.exists(text):
            raise self.error(node, f"{text} lies in the working folder, and not beside the recipe")
        return text
