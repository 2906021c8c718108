"""Whole records, for a pipeline that drops some of them and writes the others as they came."""

from collections.abc import Sequence
from typing import Unpack

from trainshards.core.options import options_from
from trainshards.inputs.options import TextOptions
from trainshards.inputs.records import RecordSource
from trainshards.storage.listing import Paths
from trainshards.tasks.records import WholeChats, WholeDocuments
from transforms.base import Read, TextSourceArguments


class ReadRecords(Read):
    """Reads documents or conversations for the cleaning steps, and keeps all their fields.

    Each row has the columns of `ReadDocuments` or of `ReadChats`, and the column `record`. That
    holds the whole record as a line of JSON, which for JSON Lines is the very line that was read.
    After `SelectColumns("record")`, the format "jsonl" writes those lines as they are.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        text_field: The field that holds a document's text.
        documents: What a document is, as for `ReadDocuments`.
        keep_types: Have `record` hold each row of Parquet or Arrow as it is, for the format
            "parquet" to write. The job then stops at any other kind of file.
        conversations: Read conversations, preference pairs and prompts instead of documents. None
            is left out for its label or for a field that `ReadChats` does not know.
        task: "rl" takes the records for prompts, which need no answer.
        prompt_field: As for `ReadChats`.
        completion_field: As for `ReadChats`.
        chosen_field: As for `ReadChats`.
        rejected_field: As for `ReadChats`.
        map_fields: As for `ReadChats`. The records keep their own names.
        ignore_fields: The fields that are no part of the conversation. The records keep them.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        text_field: str = TextOptions.text_field,
        documents: str = TextOptions.documents,
        keep_types: bool = False,
        conversations: bool = False,
        task: str | None = None,
        prompt_field: str | None = None,
        completion_field: str | None = None,
        chosen_field: str | None = None,
        rejected_field: str | None = None,
        map_fields: Sequence[str] = (),
        ignore_fields: Sequence[str] = (),
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        self.groups_records = conversations
        if conversations:
            parser = options_from(WholeChats, locals(), keeps_types=keep_types)
            source = RecordSource(paths, parser, documents="none")
        else:
            source = RecordSource(paths, WholeDocuments(text_field, keep_types), documents)
        super().__init__(source, reading)
