"""Conversations and preference pairs, for fine-tuning a chat model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from trainshards.catalog.manifest import CONVERSATIONS, shared_settings
from trainshards.catalog.records import RecordsFile
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.core.options import options_from
from trainshards.inputs.records import RecordSource
from trainshards.ops.options import BackendOption
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.chat.laying_out import ChatLayout
from trainshards.tasks.chat.layout import ANY_TRAINER
from trainshards.tasks.chat.options import LengthOptions, MaskOptions, TemplateOptions
from trainshards.tasks.chat.reading.parser import ChatParser
from trainshards.tasks.chat.rendering.preflight import (
    report_on,
    require_system,
    unwritten_pad_id,
    with_markers,
)
from trainshards.tasks.chat.rendering.template import ChatTemplate, added_tokens, with_template
from trainshards.tasks.chat.tokenizing.features import ChatEncoding
from trainshards.tokenizer.saved import SavedTokenizer, require_known
from trainshards.tokenizer.special_tokens import with_tokens_in_text
from trainshards.trainers import CHAT_LAYOUTS
from transforms import upstream
from transforms.base import PlannedStep, Read, StepTransform, TextSourceArguments
from transforms.steps import resolved


class ReadChats(Read):
    """Reads conversations and preference pairs for `TokenizeChat`.

    A record may hold OpenAI messages, ShareGPT or Alpaca fields, a prompt with its completion, or a
    chosen and a rejected answer. Its fields show which.

    Each row has three columns of JSON text in OpenAI's form: `messages`, `tools` and `rejected`. In
    a preference pair, `messages` ends with the chosen answer and `rejected` holds the other, or the
    whole other side if they differ in several steps. `tools` and `rejected` are empty strings where
    they do not apply. For KTO, the rows also have `kto_label`. Prompts for RL have
    `reference_answer` and `data_source`.

    The job fails on a field that is not used and could change what is trained. A record whose
    answer is labelled as bad is filtered, unless the task is "kto".

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        task: "sft" reads only good answers, "kto" answers with their labels, and "rl" prompts with
            a reference answer. By default, a record's fields show whether it is a conversation, a
            pair or such a prompt.
        prompt_field: The field that holds the prompt, if it has no usual name. It may be a path,
            such as `turns.0.text`.
        completion_field: The field that holds the answer, if it has no usual name.
        chosen_field: The field that holds the better answer of a pair, if it has no usual name.
        rejected_field: The field that holds the worse answer of a pair, if it has no usual name.
        map_fields: Entries such as "passage=context" or "message.learn=loss", which have a field
            read under a name that the source knows.
        ignore_fields: The fields to leave out, even if they could change what is trained.
        data_source: For RL, the name by which the trainer chooses a reward.
        system: A system message to add to each conversation that has none.
        full_chunks: Keep chunks large even if the input is then too small to occupy every worker.
            Set it before packing, which works within a chunk and so leaves fewer gaps.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    groups_records = True

    def __init__(
        self,
        paths: Paths,
        *,
        task: str | None = None,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        chosen_field: str | None = None,
        rejected_field: str | None = None,
        map_fields: Sequence[str] = (),
        ignore_fields: Sequence[str] = (),
        data_source: str | None = None,
        system: str | None = None,
        full_chunks: bool = False,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        parser = options_from(ChatParser, locals())
        self.system = system
        source = RecordSource(paths, parser, documents="none", full_chunks=full_chunks)
        super().__init__(source, reading)


class TokenizeChat(StepTransform):
    """Renders conversations with the model's chat template, and tokenizes them for training.

    It takes the rows of `ReadChats`. It gives `input_ids`, as transformers' `apply_chat_template`
    does, and `labels`, which are not shifted and are -100 on the tokens that are not trained. A
    preference pair gives `chosen_input_ids`, `chosen_labels`, `rejected_input_ids` and
    `rejected_labels` instead, and a labelled answer `kto_input_ids`, `kto_labels` and `label`. A
    prompt for RL is only checked, and gives `prompt`, `answer` and `prompt_length`.

    If the template rewrites earlier turns, as by dropping their reasoning, a conversation gives
    several rows, so that each answer is trained after the text that the model will see in use.

    Args:
        tokenizer: A name on the Hugging Face hub, a folder, a `tokenizer.json`, or the result of
            `load_tokenizer`.
        chat_template: The path of a Jinja file to use in place of the tokenizer's template.
        template_arguments: Further variables for the template, as a dict or as JSON text, such as
            `{"enable_thinking": False}`.
        date: The date that the template gets for today, as YYYY-MM-DD. It is fixed so that runs
            give the same rows.
        train_on: "assistant" trains every assistant turn, "last" only the last one, and "all" every
            token.
        append_stop_token: End each row with a stop token, if the template writes none after an
            answer.
        inline_reasoning: Write an answer's reasoning into its text, between `<think>` tags.
        allow_dropping: What the template may leave out, of "reasoning", "system", "tools" and
            "text". The job fails on any other such loss.
        special_tokens: The special tokens that become tokens where a message spells them.
        add_tokens: `True` adds those of them that the tokenizer lacks, and the template's markers,
            and makes its end mark the EOS. `False` accepts an end mark that is no token.
        max_length: The most tokens in a row. By default, there is no limit.
        too_long: What happens to a longer conversation. "reject" rejects it, "cut" keeps its first
            `max_length` tokens, and "drop_turns" leaves out whole turns until it fits.
        backend: The library that tokenizes: "gigatoken", "fastokens" or "tokenizers". "auto" takes
            the fastest one that gives the same ids as `tokenizers`.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        chat_template: PathLike | None = None,
        template_arguments: Mapping[str, Any] | str = TemplateOptions.template_arguments,
        date: str = TemplateOptions.date,
        train_on: str = MaskOptions.train_on,
        append_stop_token: bool = MaskOptions.append_stop_token,
        inline_reasoning: bool = False,
        allow_dropping: Sequence[str] = (),
        special_tokens: Sequence[str] = (),
        add_tokens: bool | None = None,
        max_length: int | None = None,
        too_long: str = LengthOptions.too_long,
        backend: str = BackendOption.tokenizer_backend,
    ) -> None:
        options_from(BackendOption, locals())  # raises for an unknown name
        if not isinstance(template_arguments, str):
            template_arguments = json.dumps(dict(template_arguments))
        options = options_from(TemplateOptions, locals())
        masks, limits = options_from(MaskOptions, locals()), options_from(LengthOptions, locals())
        loaded = resolved(tokenizer)
        if chat_template is not None:
            loaded = with_template(loaded, chat_template)
        loaded = with_markers(loaded, ChatTemplate.of(loaded, options), add_tokens)
        self.tokenizer = with_tokens_in_text(loaded, special_tokens, bool(add_tokens))
        # Adding tokens may have changed the EOS, which the template reads.
        template = ChatTemplate.of(self.tokenizer, options)
        self.notices = report_on(template, added_tokens(self.tokenizer), masks)
        self.recorded = {"date": date, "max_length": max_length, "train_on": train_on}
        self.recorded |= {"sequences": CONVERSATIONS, "template_arguments": template_arguments}
        self.also_writes = [RecordsFile()]
        super().__init__(ChatEncoding(self.tokenizer, template, masks, limits, backend))

    def work_at(self, node: PlannedStep) -> ChatEncoding:
        """Gives the work, after checking that the template takes any system message from above."""
        if any(getattr(source.transform, "system", None) for source in node.sources):
            require_system(self.work.template, added_tokens(self.work.tokenizer))
        return self.work


class LayOutChat(StepTransform):
    """Packs or pads conversations, and makes the columns that a trainer reads.

    It takes the rows of `TokenizeChat`, or stored ones from `ReadShards` or `ReadMixture`. A sink
    after it names and sizes its files as that trainer needs. A row that is too long is rejected,
    so pass this step's `room` to `TokenizeChat` as `max_length`.

    Args:
        trainer: A name that `chat --for` takes, such as "trl". With `None`, the columns stay
            `input_ids` and `labels`; packing adds `seq_lengths`, and padding adds `attention_mask`.
        fit: "none" leaves a row for each conversation, "pack" puts several into a row, and "pad"
            pads each row. The default is what is usual for the trainer, and "none" without one.
        max_length: The trainer's sequence length. Packing and padding need it.
        pad_id: The id to pad with. By default, it is chosen from the tokenizer.
        pad_multiple: Pad each sequence of a pack, so that the model sees a multiple of this many
            tokens of it. Context parallelism needs that.

    Attributes:
        format: The name of the format that the trainer reads, to pass to `WriteToShards`.
        room: The most tokens that a conversation may have. It is below `max_length` for a trainer
            that keeps a position free.
        packs: Whether the step packs. If so, give `ReadChats` `full_chunks=True`.
    """

    def __init__(
        self,
        trainer: str | None = None,
        *,
        fit: str | None = None,
        max_length: int | None = None,
        pad_id: int | None = None,
        pad_multiple: int | None = None,
    ) -> None:
        require_at_least(2, max_length=max_length)
        require_at_least(1, pad_multiple=pad_multiple)
        require_at_least(0, pad_id=pad_id)
        if trainer is not None and trainer not in CHAT_LAYOUTS:
            raise UsageError(f"trainer must be one of {tuple(CHAT_LAYOUTS)}, got {trainer!r}")
        spec = CHAT_LAYOUTS[trainer] if trainer else ANY_TRAINER
        fit = fit or spec.fits[0]
        layout = ChatLayout(trainer, spec, fit, max_length, pad_id, pad_multiple, CHAT_LAYOUTS)
        self.format, self.room, self.packs = spec.format.name, layout.room, fit == "pack"
        self.needs_format = spec.format if trainer else None
        self.recorded = {"sequences": CONVERSATIONS, "trainer": trainer, "fit": fit}
        self.recorded |= {"pad_multiple": pad_multiple} if pad_multiple else {}
        self.recorded |= {"max_length": max_length} if max_length else {}
        super().__init__(layout)

    def work_at(self, node: PlannedStep) -> ChatLayout:
        """Finds from the steps above whether the rows are stored ones, and which id pads them."""
        above = (one.transform for one in node.above)
        encoding = next((step.work for step in above if isinstance(step, TokenizeChat)), None)
        origins = [settings for _, settings in upstream.origins_above(node)]
        layout: ChatLayout = replace(self.work, is_stored=encoding is None)
        if any(settings.get("pad_multiple") for settings in origins):
            raise JobError(
                "The input's sequences are padded within their packs, so they cannot be laid out "
                "anew.\nStart from an output that was made without `pad_multiple`."
            )
        if not layout.pads:
            return replace(layout, pad_id=None)
        tokenizer = next(filter(None, upstream.makers_of("input_ids", node)), None)
        if tokenizer is None:
            if layout.pad_id is None:
                raise UsageError("LayOutChat needs `pad_id`, since the rows come with no tokenizer")
            return layout
        require_known(tokenizer, pad_id=layout.pad_id)
        if layout.pad_id is None and layout.spec.unseen_ids:
            # Megatron-Bridge tells a sequence's padding by the EOS.
            return replace(layout, pad_id=tokenizer.id_of("eos", remedy="Set `pad_id`."))
        if layout.spec.masks_by_pad_id:
            template = encoding.template if encoding else _stored_template(tokenizer, origins)
            return replace(layout, pad_id=unwritten_pad_id(tokenizer, layout.pad_id, template))
        if layout.pad_id is None:
            return replace(layout, pad_id=tokenizer.id_of("pad", "eos", remedy="Set `pad_id`."))
        return layout


def _stored_template(tokenizer: SavedTokenizer, origins: list[dict[str, Any]]) -> ChatTemplate:
    """Gives the template that rendered stored rows, from their tokenizer and their settings."""
    variables = shared_settings(origins or [{}]).get("template_arguments") or "{}"
    return ChatTemplate.of(tokenizer, TemplateOptions(template_arguments=variables))
