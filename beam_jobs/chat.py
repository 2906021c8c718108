"""Conversations and preference pairs to fine-tuning rows, with the answers alone trained."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import JobOptions, option, run
from beam_jobs.options import (
    TOKENIZER_HELP,
    BackendOption,
    ChatInputOptions,
    FileOptions,
    LengthOptions,
    MaskOptions,
    PaddingOptions,
    TemplateOptions,
    TokenOptions,
    input_option,
    output_option,
    values_of,
)
from trainshards.tasks.chat.kinds import Kind
from trainshards.tasks.chat.layout import ANY_TRAINER, TrainerLayout
from trainshards.trainers import CHAT_LAYOUTS

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(
    ChatInputOptions,
    TemplateOptions,
    MaskOptions,
    TokenOptions,
    LengthOptions,
    PaddingOptions,
    BackendOption,
    FileOptions,
    JobOptions,
):
    """Turns conversations and preference pairs into ids and labels, by a chat template."""

    examples = """\
  beam-jobs chat --input sharegpt.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct \\
      --max_length 4096 --fit pack --for mindspeed
  beam-jobs chat --input gsm8k.jsonl --tokenizer models/qwen3 --task rl --for trl \\
      --template_arguments '{"enable_thinking": false}'"""
    splits_tails = False

    input: Sequence[str] = input_option(
        "messages, ShareGPT, Alpaca, prompts with answers, labelled answers, or preference pairs"
    )
    output: str = output_option("out/chat")
    format: Sequence[str] = option(
        None,
        "the formats to write, separated by commas (default: the trainer's, or parquet)",
        metavar="NAME",
    )
    tokenizer: str = option(help=TOKENIZER_HELP, metavar="NAME", effect="none")
    chat_template: str | None = option(
        None,
        "a Jinja file with the chat template (default: the tokenizer's)",
        metavar="FILE",
        effect="none",
    )
    trainer: str | None = option(
        None,
        "write exactly what this trainer reads, and print its settings",
        choices=tuple(CHAT_LAYOUTS),
        alias="for",
    )
    fit: str | None = option(
        None,
        "how conversations become rows. none: one to a row; pack: whole conversations share a "
        "row; pad: rows of one length (default: what the trainer needs, or none)",
        choices=("none", "pack", "pad"),
    )

    def __post_init__(self) -> None:
        if self.wanted.kinds == (Kind.PROMPTS,) and not self.task:
            object.__setattr__(self, "task", "rl")
        super().__post_init__()

    @property
    def wanted(self) -> TrainerLayout:
        """How the trainer needs conversations laid out."""
        return CHAT_LAYOUTS.get(self.trainer or "", ANY_TRAINER)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `pad_id` if nothing is padded."""
        yield from super().unused()
        if not (self.pad_multiple or self.wanted.pads(self.fit)):
            yield "pad_id", "on rows that are not padded"


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """The split comes before the packing, so that a conversation falls wholly on one side."""
    from transforms import LayOutChat, ReadChats, SplitValidation, TokenizeChat, WriteToShards

    layout = LayOutChat(
        options.trainer,
        fit=options.fit,
        max_length=options.max_length,
        **values_of(options, PaddingOptions),
    )
    return (
        p
        | ReadChats(
            options.input,
            limit=options.limit,
            keep=options.keep,
            full_chunks=layout.packs,
            **values_of(options, ChatInputOptions),
            **values_of(options, FileOptions),
        )
        | SplitValidation(**options.splitting)
        | TokenizeChat(
            options.tokenizer,
            chat_template=options.chat_template,
            max_length=layout.room,
            too_long=options.too_long,
            backend=options.tokenizer_backend,
            **values_of(options, TemplateOptions),
            **values_of(options, MaskOptions),
            **values_of(options, TokenOptions),
        )
        | layout
        | WriteToShards(options.output, options.format or layout.format, **options.sharding)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the job as a command."""
    run(pipeline, arguments, options=Options)


if __name__ == "__main__":
    main()
