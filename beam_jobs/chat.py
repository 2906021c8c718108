"""Conversations and preference pairs to fine-tuning rows, with the answers alone trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import option, run
from beam_jobs.cleaning_options import CleaningOptions
from beam_jobs.options import (
    ChatInputOptions,
    ChatTokenOptions,
    FileOptions,
    PaddingOptions,
    input_option,
    output_option,
)
from beam_jobs.trainer_options import ChatLayoutOptions

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(CleaningOptions, ChatInputOptions, ChatTokenOptions, FileOptions, ChatLayoutOptions):
    """Turns conversations and preference pairs into ids and labels, by a chat template."""

    examples = """\
  beam-jobs chat --input sharegpt.json --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct \\
      --max_length 4096 --fit pack --for mindspeed
  beam-jobs chat --input gsm8k.jsonl --tokenizer models/qwen3 --task rl --for trl \\
      --template_arguments '{"enable_thinking": false}'"""

    input: Sequence[str] = input_option(
        "messages, ShareGPT, Alpaca, prompts with answers, labelled answers, or preference pairs"
    )
    output: str = output_option("out/chat")
    format: Sequence[str] = option(
        None,
        "the formats to write, separated by commas (default: the trainer's, or parquet)",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        if self.takes_only_prompts and not self.task:
            object.__setattr__(self, "task", "rl")
        super().__post_init__()


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """Reads, tokenizes and lays out conversations.

    The split comes before the packing, so that a conversation falls wholly on one side.
    """
    from transforms import LayOutChat, ReadChats, SplitValidation, TokenizeChat, WriteToShards

    padding = options.keywords_of(PaddingOptions)
    layout = LayOutChat(options.trainer, fit=options.fit, max_length=options.max_length, **padding)
    reading = options.reading | options.keywords_of(ChatInputOptions)
    tokenizing = options.keywords_of(ChatTokenOptions)
    tokenizing["max_length"] = layout.room  # which is less if the trainer keeps a position free
    return (
        options.cleaned(p | ReadChats(options.input, full_chunks=layout.packs, **reading))
        | SplitValidation(**options.splitting)
        | TokenizeChat(**tokenizing)
        | layout
        | WriteToShards(options.output, options.format or layout.format, **options.sharding)
    )


if __name__ == "__main__":
    run(pipeline, options=Options)
