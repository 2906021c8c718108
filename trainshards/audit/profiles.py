"""What each trainer takes of a job that writes for it. The command line reads this, so it is light.

How a trainer finds and reads those files is in its module under `trainers`.
"""

from typing import Literal, NamedTuple


class Needs(NamedTuple):
    """A trainer's format, and the rows of a language model that it takes.

    Attributes:
        rows: "documents" end with an EOD, and the trainer cuts its own samples from them, as it
            does from a "stream", which may do without. "fixed" rows have one id more than the
            context. "packed" rows have up to as many, no padding, and `seq_lengths`.
    """

    format: str
    rows: Literal["documents", "stream", "fixed", "packed"]
    reads_one_shard: bool = False

    @property
    def cuts_its_own_samples(self) -> bool:
        """If so, it needs no rows of one length."""
        return self.rows in ("documents", "stream")

    @property
    def unpacked_to(self) -> str | None:
        """What Unpack must make of rows that were fitted already, unless they will do."""
        return "documents" if self.cuts_its_own_samples else {"packed": "rows"}.get(self.rows)


# Those that `chat` lays conversations out for. How it does is in their modules under `trainers`.
FOR_CHATS = ("trl", "megatron_bridge", "mindspeed", "mindformers", "mindformers_legacy", "verl")

NEEDS = {
    "megatron": Needs("megatron", "documents"),
    "mindspeed": Needs("megatron", "documents"),
    "mindformers": Needs("megatron", "documents"),
    "mindformers_legacy": Needs("mindrecord", "fixed"),
    "pangu": Needs("mindrecord", "fixed"),
    "mindspore": Needs("mindrecord", "fixed"),
    "nanogpt": Needs("nanogpt", "stream"),
    "llmc": Needs("llmc", "stream"),
    "lora": Needs("bin", "stream", reads_one_shard=True),
    "transformers": Needs("arrow", "packed"),
    "trl": Needs("parquet", "packed"),
}
