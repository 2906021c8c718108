"""Extractive question answering."""

from typing import Unpack

from trainshards.core.options import options_from
from trainshards.inputs.records import RecordSource
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.squad.features import SquadFeatures
from trainshards.tasks.squad.options import SquadOptions
from trainshards.tasks.squad.parser import SquadParser
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, StepTransform, TextSourceArguments
from transforms.steps import resolved


class ReadSquad(Read):
    """Reads questions with their contexts and answers, for `ConvertSquadFeatures`.

    The input is the nested JSON of SQuAD 1.1 or 2.0, flat records as on the Hugging Face hub, or
    MRQA's files. Each question is a record, and gives one row.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        **reading: The arguments that the sources share. `limit` counts questions, and
            `trainshards.score_squad` looks for the `split` "dev".
    """

    groups_records = True

    def __init__(self, paths: Paths, **reading: Unpack[TextSourceArguments]) -> None:
        source = RecordSource(paths, SquadParser(), documents="none", records_per_chunk=8192)
        super().__init__(source, reading)


class ConvertSquadFeatures(StepTransform):
    """Turns each question into rows of one length, for extractive question answering.

    Each row holds the question and one window of its context, so a long context gives several rows.

    It takes the rows of `ReadSquad`, or any rows with the strings `id`, `question` and `context`.
    For training, those also need `answer_text` and `answer_start`, which is the answer's offset in
    characters, and they may have `is_impossible`.

    Args:
        tokenizer: The hub name, folder or `tokenizer.json` of an encoder model, such as BERT.
        mode: "train" gives the answer's `start_positions` and `end_positions`, and rejects a
            question whose answer is not at its offset. "dev" ignores the offsets, and adds the
            columns that `trainshards.score_squad` needs.
        max_seq_length: The number of ids in a row, with the special tokens and the padding.
        doc_stride: The number of tokens between the starts of two windows. Without `legacy`, it is
            lowered to the window's length where it would skip text.
        max_query_length: The most tokens of a question. A longer one is cut.
        legacy: Reproduce `squad_convert_examples_to_features` of transformers 4.57, with its
            faults. This works only with BERT's and RoBERTa's kinds of tokenizer.
        mindspore_names: Give the columns the names and shapes that MindSpore's BERT reads, such as
            `input_mask` and `segment_ids`.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        mode: str = SquadOptions.mode,
        max_seq_length: int = SquadOptions.max_seq_length,
        doc_stride: int = SquadOptions.doc_stride,
        max_query_length: int = SquadOptions.max_query_length,
        legacy: bool = False,
        mindspore_names: bool = False,
    ) -> None:
        options = options_from(SquadOptions, locals())
        self.tokenizer = resolved(tokenizer, config=True)
        facts = self.tokenizer.facts
        self.recorded = {"model_type": facts["model"].get("model_type", facts["kind"])}
        super().__init__(SquadFeatures(tokenizer=self.tokenizer, **vars(options)))
