"""A model's chat template, with the settings that decide what it writes."""

import datetime
import functools
import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainshards.core.errors import BadRecordError, JobError
from trainshards.storage.locations import PathLike, locate
from trainshards.tasks.chat.conversation import Message, Tool
from trainshards.tasks.chat.options import TemplateOptions
from trainshards.tasks.chat.rendering.many import DivergedError, Many, stacked
from trainshards.tokenizer.saved import SavedTokenizer
from trainshards.tokenizer.special_tokens import part_of

TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
_LONGEST_MESSAGE = 200
# Beyond this, the conversation is more likely at fault than the template.
_MANY_MESSAGES, _MANY_CHARACTERS = 200, 1_000_000
_FEWEST_TOGETHER = 16  # fewer are rendered faster one by one
_MOST_TRIES = 5  # for a conversation on average, as each parting starts its group again

_added_tokens: dict[str, list[dict[str, Any]]] = {}  # by the tokenizer's fingerprint


class TemplateError(BadRecordError):
    """The template raised, or failed, on a conversation."""


@dataclass(frozen=True, kw_only=True)
class ChatTemplate(TemplateOptions):
    """A template's text, and every variable that it may read apart from the conversation.

    Attributes:
        tool_source: The template for conversations with tools, if the tokenizer has its own.
        special_tokens: The text of each token that it may name, such as `bos_token`.
        template_digest: A hash of the sources and those tokens, for the fingerprint.
    """

    source: str = field(compare=False, repr=False)
    tool_source: str | None = field(compare=False, repr=False)
    special_tokens: Mapping[str, str] = field(compare=False)
    template_digest: str

    @classmethod
    def of(cls, tokenizer: SavedTokenizer, options: TemplateOptions) -> "ChatTemplate":
        """Takes the template out of a tokenizer. Raises JobError if that has none."""
        source, tool_source = map(tokenizer.text_of, (TEMPLATE_FILE, TOOL_TEMPLATE_FILE))
        if not source:
            raise JobError(
                "The tokenizer has no chat template.\nTake that of the model's instruction-tuned "
                "version, or give `chat_template` a Jinja file."
            )
        config = json.loads(tokenizer.text_of("tokenizer_config.json") or "{}")
        tokens = {n: v for n, v in config.items() if n.endswith("_token") and isinstance(v, str)}
        digest = hashlib.sha256(json.dumps([source, tool_source, tokens], sort_keys=True).encode())
        return cls(
            template_arguments=json.dumps(options.variables, sort_keys=True),
            date=options.date,
            source=source,
            tool_source=tool_source,
            special_tokens=tokens,
            template_digest=digest.hexdigest()[:32],
        )

    def render(self, messages: Sequence[Message], tools: list[Tool], prompts: bool = False) -> str:
        """Renders a conversation. With `prompts`, the generation prompt follows it.

        It raises TemplateError if the template fails. A template that runs away on a short
        conversation raises JobError instead, since rejecting each record would take a second.
        """
        render = _compiled(self, bool(tools), threading.get_ident())
        own = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompts}
        try:
            return render(own)
        except Exception as error:
            raise _failure(error, own) from None

    def render_together(self, conversations: Sequence[Sequence[Message]]) -> dict[int, str]:
        """Renders conversations without tools, whose messages differ only in their texts.

        It maps an index to what `render` would give. It leaves out the conversations that are too
        few or that the template cannot take together, and so raises nothing.
        """
        found: dict[int, str] = {}
        groups, tries = [list(range(len(conversations)))], _MOST_TRIES * len(conversations)
        while groups and tries > 0:
            if len(group := groups.pop()) < _FEWEST_TOGETHER:
                continue
            tries -= len(group)
            turns = zip(*(conversations[index] for index in group), strict=True)
            own = {"messages": list(map(stacked, turns)), "tools": None}
            try:
                render = _compiled(self, False, threading.get_ident(), for_many=True)
                text = render(own | {"add_generation_prompt": False}, len(group))
            except DivergedError as error:
                by_key = defaultdict(list)
                for index, key in zip(group, error.keys, strict=True):
                    by_key[key].append(index)
                groups += by_key.values()
            except Exception:  # `render` tells for each of them whether it is a real failure
                continue
            else:
                texts = text.values if type(text) is Many else [text] * len(group)
                found.update(zip(group, texts, strict=True))
        return found


def _failure(error: Exception, variables: dict[str, Any]) -> Exception:
    """Decides whether an error in rendering rejects the record, or stops the job."""
    from trainshards.tasks.chat.rendering.budget import LIMIT, TooMuchWorkError

    if not isinstance(error, TooMuchWorkError):
        reason = str(error).partition("\n")[0][:_LONGEST_MESSAGE] or type(error).__name__
        return TemplateError(f"the chat template refuses it: {reason}")
    if len(variables["messages"]) > _MANY_MESSAGES or len(repr(variables)) > _MANY_CHARACTERS:
        return TemplateError(f"it is so long that the template passes {LIMIT}")
    return JobError(
        f"The chat template passes {LIMIT}.\nIt loops, or builds text, out of all "
        "proportion to the conversation. Mend it, or give `chat_template` another."
    )


def with_template(tokenizer: SavedTokenizer, path: PathLike) -> SavedTokenizer:
    """Gives a copy of the tokenizer with the template in this file, to be saved with the rows."""
    if not (file := locate(path)).is_file():
        raise JobError(
            f"`chat_template` must be a Jinja file, and there is no file {str(path)[:200]}."
        )
    try:
        source = file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise JobError(f"{file} is not UTF-8. Save the template as that.") from None
    if file.name.endswith(".json") or not source.strip():
        raise JobError(f"{file} must hold the Jinja text of a template, and nothing around it.")
    return tokenizer.with_files({TEMPLATE_FILE: source, TOOL_TEMPLATE_FILE: None})


@functools.lru_cache(256)
def _compiled(
    template: ChatTemplate, for_tools: bool, thread: int, for_many: bool = False
) -> Callable[..., Any]:
    """Compiles a template once for each thread, since it counts the steps of its rendering."""
    # Reading shards does not need Jinja.
    from trainshards.tasks.chat.rendering.many_sandbox import SandboxForMany
    from trainshards.tasks.chat.rendering.sandbox import Sandbox, compiled

    return compiled(
        (for_tools and template.tool_source) or template.source,
        {"documents": None, **template.special_tokens, **template.variables},
        datetime.datetime.fromisoformat(template.date),
        SandboxForMany if for_many else Sandbox,
    )


def added_tokens(tokenizer: SavedTokenizer, *, only_special: bool = False) -> dict[str, int]:
    """Maps each of the tokenizer's added tokens to its id."""
    if tokenizer.fingerprint not in _added_tokens:
        _added_tokens[tokenizer.fingerprint] = part_of(tokenizer.definition(), "added_tokens")
    tokens = _added_tokens[tokenizer.fingerprint]
    return {one["content"]: one["id"] for one in tokens if one["special"] or not only_special}
