"""Records to the same records, without those that the cleaning flags drop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import option, run
from beam_jobs.cleaning_options import CleaningOptions
from beam_jobs.options import (
    ChatShapeOptions,
    FileOptions,
    TextOptions,
    input_option,
    output_option,
)
from trainshards.errors import UsageError

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class Options(CleaningOptions, ChatShapeOptions, TextOptions, FileOptions):
    """Filters, decontaminates and deduplicates records, and writes the others with all fields."""

    examples = """\
  beam-jobs clean --input web/ --quality gopher --dedup near
  beam-jobs clean --input sharegpt.json --conversations --decontaminate gsm8k_test.jsonl"""
    splits_tails = False
    writes_added_fields = True

    input: Sequence[str] = input_option("text, JSON, CSV, Parquet or Arrow, plain or compressed")
    output: str = output_option("out/clean")
    format: Sequence[str] = option(
        ("jsonl",),
        "jsonl, which holds any record, or parquet, which keeps the types of Parquet or Arrow",
        metavar="NAME",
    )
    conversations: bool = option(
        False, "the records are conversations, in any shape that chat reads, and not documents"
    )
    task: str | None = option(
        None,
        "how to read conversations, as for chat: with rl they are prompts, which need no answer",
        choices=("sft", "kto", "rl"),
    )
    ignore_fields: Sequence[str] = option(
        (), "fields that are no part of the conversation; they are still written", metavar="A,B"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if list(self.format) not in (["jsonl"], ["parquet"]):
            raise UsageError("`format` must be either jsonl or parquet")
        for name, value in self.keywords_of(ChatShapeOptions).items():
            if value and not self.conversations:
                raise UsageError(f"`{name}` needs `conversations`")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `keep`, and for conversations the options of documents."""
        yield from super().unused()
        yield "keep", "here, since every field is written"
        if self.conversations:
            yield from ((name, "with `conversations`") for name in self.keywords_of(TextOptions))


def pipeline(p: "beam.Pipeline", options: Options) -> "beam.PCollection":
    """The steps judge each record's text, and the sink gets the record itself."""
    from transforms import ReadRecords, SelectColumns, SplitValidation, WriteToShards

    reading = options.reading | options.keywords_of(ChatShapeOptions)
    reading |= {"keep": (), "keep_types": "parquet" in options.format}
    records = p | ReadRecords(options.input, conversations=options.conversations, **reading)
    return (
        options.cleaned(records)
        | SplitValidation(**options.splitting)
        | SelectColumns("record")
        | WriteToShards(options.output, options.format, **options.sharding)
    )


if __name__ == "__main__":
    run(pipeline, options=Options)
