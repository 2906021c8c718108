"""Extractive question answering."""

from trainshards.inputs.records import RecordSource
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.squad.features import SquadFeatures
from trainshards.tasks.squad.options import SquadOptions
from trainshards.tasks.squad.parser import SquadParser
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, Step
from transforms.steps import resolved

_QUESTIONS_PER_CHUNK = 8192


class ReadSquad(Read):
    """Reads SQuAD 1.1 or 2.0 JSON, or its flat form, for ConvertSquadFeatures.

    Args:
        paths: Files, folders or globs.
        limit: Read only this many questions.
        split: The split of the output that the rows go to. Scoring looks for "dev".
    """

    def __init__(self, paths: Paths, *, limit: int | None = None, split: str | None = None) -> None:
        super().__init__(
            RecordSource(paths, SquadParser(), "none", _QUESTIONS_PER_CHUNK, limit=limit), split
        )


class ConvertSquadFeatures(Step):
    """Turns each question into windows over its context, with labels or what decoding needs.

    It takes the rows of ReadSquad, or dicts of `id`, `question` and `context`. For training, those
    also need `answer_text` and `answer_start`, and may have `is_impossible`.

    Args:
        tokenizer: A hub name, a folder or a tokenizer.json.
        mode: "train" or "dev".
        max_seq_length: The length of a row.
        doc_stride: The step between windows. It never exceeds the window.
        max_query_length: Questions are cut to this many tokens.
        legacy: Reproduces transformers 4.57, with its faults.
        mindspore_names: Gives the names and shapes that MindSpore's BERT reads.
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
        options = SquadOptions(
            mode=mode,
            max_seq_length=max_seq_length,
            doc_stride=doc_stride,
            max_query_length=max_query_length,
            legacy=legacy,
            mindspore_names=mindspore_names,
        )
        self.tokenizer = resolved(tokenizer, config=True)
        facts = self.tokenizer.facts
        self.recorded = {"model_type": facts["model"].get("model_type", facts["kind"])}
        super().__init__(SquadFeatures(tokenizer=self.tokenizer, **vars(options)))
        self.revision = int(self.work.corrects_offsets)
