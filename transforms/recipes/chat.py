"""Conversations and preference pairs, for fine-tuning a chat model."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainshards.audit.trainers import CHAT_TRAINERS
from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.records import RecordSource
from trainshards.ops.options import BackendOption
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.chat.features import ChatEncoding
from trainshards.tasks.chat.layout import ANY_TRAINER, ChatLayout
from trainshards.tasks.chat.options import LengthOptions, MaskOptions, TemplateOptions
from trainshards.tasks.chat.parser import ChatParser
from trainshards.tasks.chat.report import report_on, require_system
from trainshards.tasks.chat.template import ChatTemplate, with_template
from trainshards.tasks.chat.vocabulary import added_tokens, pad_id_for
from trainshards.tokenizer.saved import SavedTokenizer, require_known
from transforms.base import Read, Step, StepNode, sources_of
from transforms.steps import resolved


class ReadChats(Read):
    """Reads OpenAI messages, ShareGPT, Alpaca, prompts with completions, and preference pairs.

    A row has three columns of JSON text, in OpenAI's form: `messages`, `tools`, and the `rejected`
    answer of a pair whose chosen one ends `messages`. The last two may be empty.

    Args:
        paths: Files, folders or globs.
        prompt_field: The field that holds the prompt. By default, a record's fields tell its shape.
        completion_field: The field that holds the answer.
        system: The system message for conversations that have none.
        limit: Read only this many records.
        full_chunks: Keeps chunks large even for a small input, so that packing leaves fewer gaps.
        split: The split of the output that the rows go to.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        system: str | None = None,
        limit: int | None = None,
        full_chunks: bool = False,
        split: str | None = None,
    ) -> None:
        parser = ChatParser(
            prompt_field=prompt_field, completion_field=completion_field, system=system
        )
        self.system = system
        super().__init__(
            RecordSource(paths, parser, "none", full_chunks=full_chunks, limit=limit), split
        )


class TokenizeChat(Step):
    """Gives `input_ids` as `apply_chat_template` does, and unshifted `labels` for the answers.

    A pair gives those two after `chosen_` and after `rejected_`. Where the template rewrites
    earlier turns, a conversation gives several rows.

    Args:
        tokenizer: A hub name, a folder, a tokenizer.json, or what `load_tokenizer` gave.
        chat_template: A Jinja file to use in place of the tokenizer's template.
        template_arguments: Further variables for the template, as a dict or as JSON.
        date: What the template gets for today's date.
        train_on: "assistant", "last" or "all".
        append_stop_token: Ends a row with one, where the template writes none after an answer.
        max_length: The most tokens in a row.
        too_long: "reject", "cut" or "drop_turns".
        backend: As for Tokenize.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        chat_template: PathLike | None = None,
        template_arguments: Mapping[str, Any] | str = TemplateOptions.template_arguments,
        date: str = TemplateOptions.date,
        train_on: str = MaskOptions.train_on,
        append_stop_token: bool = False,
        max_length: int | None = None,
        too_long: str = LengthOptions.too_long,
        backend: str = BackendOption.tokenizer_backend,
    ) -> None:
        BackendOption(tokenizer_backend=backend)
        if not isinstance(template_arguments, str):
            template_arguments = json.dumps(dict(template_arguments))
        options = TemplateOptions(template_arguments=template_arguments, date=date)
        masks = MaskOptions(train_on=train_on, append_stop_token=append_stop_token)
        limits = LengthOptions(max_length=max_length, too_long=too_long)
        self.tokenizer = resolved(tokenizer)
        if chat_template is not None:
            self.tokenizer = with_template(self.tokenizer, chat_template)
        template = ChatTemplate.of(self.tokenizer, options)
        self.notices = report_on(template, added_tokens(self.tokenizer))
        self.recorded = {"date": date, "max_length": max_length, "train_on": train_on}
        super().__init__(ChatEncoding(self.tokenizer, template, masks, limits, backend))

    def work_at(self, node: StepNode) -> ChatEncoding:
        """Raises UsageError if a source adds a system message that the template refuses."""
        if any(getattr(source.transform, "system", None) for source in sources_of(node)):
            require_system(self.work.template, added_tokens(self.work.tokenizer))
        return self.work


class LayOutChat(Step):
    """Packs or pads what TokenizeChat gives, and makes the columns that a trainer reads.

    A sink after it names and sizes its files as that trainer needs.

    Args:
        trainer: "trl", "megatron_bridge", "mindspeed", "mindformers" or "mindformers_legacy".
        fit: "none", "pack" or "pad". By default, what is usual for the trainer.
        max_length: The trainer's sequence length.
        pad_id: By default, the tokenizer's.

    Attributes:
        format: The name of the format that the trainer reads.
        room: The `max_length` for TokenizeChat, since a trainer may keep a place free.
        packs: Whether it packs.
    """

    def __init__(
        self,
        trainer: str | None = None,
        *,
        fit: str | None = None,
        max_length: int | None = None,
        pad_id: int | None = None,
    ) -> None:
        require_at_least(2, max_length=max_length)
        require_at_least(0, pad_id=pad_id)
        if trainer is not None and trainer not in CHAT_TRAINERS:
            raise UsageError(f"trainer must be one of {tuple(CHAT_TRAINERS)}, got {trainer!r}")
        profile = CHAT_TRAINERS[trainer].profile if trainer else ANY_TRAINER
        layout = ChatLayout(trainer, profile, fit or profile.fits[0], max_length, pad_id)
        self.format, self.room, self.packs = profile.format.name, layout.room, layout.fit == "pack"
        self.needs_format = profile.format if trainer else None
        self.recorded = {"trainer": trainer, "fit": layout.fit}
        self.recorded |= {"max_length": max_length} if max_length else {}
        super().__init__(layout)

    def work_at(self, node: StepNode) -> ChatLayout:
        """Takes the pad id from the tokenizer above, and checks one that was given."""
        layout: ChatLayout = self.work
        above = (one.transform for branch in node.feeders for one in branch.nodes)
        encoding = next((step.work for step in above if isinstance(step, TokenizeChat)), None)
        if not layout.pads:
            return replace(layout, pad_id=None)
        if encoding is None:
            if layout.pad_id is None:
                raise UsageError("LayOutChat needs `pad_id`, since no TokenizeChat comes before it")
            return layout
        require_known(encoding.tokenizer, pad_id=layout.pad_id)
        must_be_spare = layout.profile.masks_by_pad_id
        pad_id = pad_id_for(encoding.tokenizer, encoding.template, layout.pad_id, must_be_spare)
        return replace(layout, pad_id=pad_id)
