"""The options of the chat recipe."""

import datetime
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainshards.core.errors import UsageError
from trainshards.core.options import Options, option
from trainshards.tasks.chat import synonyms

DROPPABLE = ("reasoning", "system", "tools", "text")
_SET_BY_THE_JOB = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True, kw_only=True)
class FieldOptions(Options):
    """What to do with the fields of a conversation that the job does not know."""

    map_fields: Sequence[str] = option(
        (),
        "read fields under the names that the job knows, as in passage=context,message.learn=loss",
        metavar="OLD=NEW",
    )
    ignore_fields: Sequence[str] = option(
        (), "the fields to leave out, although they could change what is trained", metavar="A,B"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("map_fields", "ignore_fields"):
            if isinstance(value := getattr(self, name), str | Mapping):
                raise UsageError(f"{name} must be a list of strings, got {value!r}")
            object.__setattr__(self, name, tuple(value))


@dataclass(frozen=True, kw_only=True)
class ChatShapeOptions(FieldOptions):
    """Where a record has its conversation, and what it is for."""

    task: str | None = option(
        None,
        "what the rows are for. sft: the good answers alone; kto: answers with their labels; rl: "
        "prompts with a reference answer (default: what each record's fields show, except kto)",
        choices=("sft", "kto", "rl"),
    )
    prompt_field: str | None = option(
        None,
        "the field that holds the prompt, or a path such as turns.0.text (default: recognized)",
        metavar="NAME",
    )
    completion_field: str | None = option(None, "the field that holds the answer", metavar="NAME")
    chosen_field: str | None = option(None, "the field of a pair's better answer", metavar="NAME")
    rejected_field: str | None = option(None, "the field of a pair's worse answer", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.completion_field and (self.chosen_field or self.rejected_field):
            raise UsageError("`completion_field` excludes `chosen_field` and `rejected_field`")
        self.renames  # noqa: B018 - computing them checks `map_fields`

    @functools.cached_property
    def named_fields(self) -> dict[str, tuple[str, str]]:
        """Maps each `*_field` option that is set to its path, and to the field's usual name."""
        options = {f"{new}_field": new for new in ("prompt", "completion", "chosen", "rejected")}
        return {n: (getattr(self, n), new) for n, new in options.items() if getattr(self, n)}

    @functools.cached_property
    def renames(self) -> dict[str, str]:
        """Maps each path that the user has named, in lower case, to the name to read it under."""
        pairs = list(self.named_fields.values())
        for entry in self.map_fields:
            path, _, new = (side.strip() for side in entry.rpartition("="))
            level = path.partition(".")[0].casefold()
            inner = {"message": synonyms.OF_A_MESSAGE, "part": synonyms.OF_A_PART}
            known = inner.get(level if "." in path else "", synonyms.OF_A_RECORD)
            if not path or new not in known:
                raise UsageError(
                    f"`map_fields` takes OLD=NEW, got {entry!r}. NEW is one of: {', '.join(known)}"
                )
            pairs.append((path, new))
        renames = {path.casefold(): new for path, new in pairs}
        if len(renames) < len(pairs):
            raise UsageError("two flags, or two entries of `map_fields`, name the same field")
        return renames


@dataclass(frozen=True, kw_only=True)
class ChatInputOptions(ChatShapeOptions):
    """Where a record has its conversation, what it is for, and what is added to it."""

    system: str | None = option(
        None, "the system message for conversations that have none", metavar="TEXT"
    )
    data_source: str | None = option(
        None,
        "for RL, the name by which the trainer chooses a reward (default: the record's)",
        metavar="NAME",
    )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `data_source` for the tasks that read no prompts for RL."""
        yield from super().unused()
        if self.task in ("sft", "kto"):
            yield "data_source", "without `task=rl`"


@dataclass(frozen=True, kw_only=True)
class TemplateOptions(Options):
    """What the template is given beside a conversation."""

    template_arguments: str = option(
        "{}", """variables for the template, such as '{"enable_thinking": false}'""", metavar="JSON"
    )
    date: str = option(
        "2026-01-01",
        "the date that the template takes for today, so that runs repeat",
        metavar="DATE",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if taken := [name for name in _SET_BY_THE_JOB if name in self.variables]:
            raise UsageError(f"`template_arguments` cannot set {taken[0]}, which each record does")
        try:
            datetime.date.fromisoformat(self.date)
        except ValueError:
            raise UsageError(f"`date` must be like 2026-01-31, got {self.date!r}") from None

    @property
    def variables(self) -> dict[str, Any]:
        """Parses `template_arguments`. Raises UsageError unless it is a JSON object."""
        try:
            parsed = json.loads(self.template_arguments)
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            raise UsageError(
                "`template_arguments` must be a JSON object, such as "
                f"""'{{"enable_thinking": false}}', got {self.template_arguments!r}"""
            )
        return parsed


@dataclass(frozen=True, kw_only=True)
class MaskOptions(Options):
    """Which tokens are trained, and what the template may leave out."""

    train_on: str = option(
        "assistant",
        "the tokens to train on. assistant: every answer; last: the last answer; all: every token",
        choices=("assistant", "last", "all"),
    )
    append_stop_token: bool = option(
        True,
        "end a row with a stop token, where the template writes none after an answer; =false "
        "leaves it without one (default: on)",
    )
    inline_reasoning: bool = option(
        False, "write an answer's reasoning into its text, for a template that has no place for it"
    )
    allow_dropping: Sequence[str] = option(
        (),
        f"what the template may leave out of a conversation, of: {', '.join(DROPPABLE)}",
        metavar="A,B",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.allow_dropping, str) or set(self.allow_dropping) - set(DROPPABLE):
            raise UsageError(
                f"`allow_dropping` takes some of {', '.join(DROPPABLE)}, got {self.allow_dropping}"
            )
        object.__setattr__(self, "allow_dropping", tuple(sorted(set(self.allow_dropping))))

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the newer options while they are off, so older outputs keep their fingerprint."""
        yield from super().unused()
        names = ("inline_reasoning", "allow_dropping")
        yield from ((name, "while it is off") for name in names if not getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class LengthOptions(Options):
    """How long a conversation may be."""

    max_length: int | None = option(
        None, "the most tokens in a row (default: no limit)", at_least=2, at_most=2**24
    )
    too_long: str = option(
        "reject",
        "what to do with a conversation above --max_length. reject: leave it out and list it; "
        "cut: keep its start; drop_turns: leave whole turns out",
        choices=("reject", "cut", "drop_turns"),
    )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `too_long` if there is no limit."""
        yield from super().unused()
        if not self.max_length:
            yield "too_long", "without `max_length`"


@dataclass(frozen=True, kw_only=True)
class PaddingOptions(Options):
    """How conversations are padded."""

    pad_id: int | None = option(
        None,
        "the id that pads conversations (default: the tokenizer's pad, or its EOS)",
        metavar="ID",
        at_least=0,
    )
    pad_multiple: int | None = option(
        None,
        "pad each conversation of a pack to a multiple of N tokens, for context parallelism",
        at_least=1,
        at_most=2**16,
    )
