"""Fengshen's knowledge-grounded dialog model."""

from trainshards.core.errors import UsageError, require_at_least
from trainshards.inputs.records import RecordSource
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.dialog.features import MARKERS, DialogFeatures, default_eos_id
from trainshards.tasks.dialog.options import DialogOptions
from trainshards.tasks.dialog.parser import DialogParser
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, Step
from transforms.steps import resolved

_RECORDS_PER_CHUNK = 2**14


class ReadDialogs(Read):
    """Reads `context`, `knowledge` and `target`, or chat logs, for TokenizeDialog.

    Args:
        paths: Files, folders or globs.
        limit: Read only this many records.
        max_turns: How far a row of a chat log looks back. No more turns than tokens can be kept.
        split: The split of the output that the rows go to.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        limit: int | None = None,
        max_turns: int = 4096,
        split: str | None = None,
    ) -> None:
        require_at_least(1, max_turns=max_turns)
        parser = DialogParser(max_turns, split or "train")
        super().__init__(
            RecordSource(paths, parser, "none", _RECORDS_PER_CHUNK, limit=limit), split
        )


class TokenizeDialog(Step):
    """Turns `context`, `knowledge` and `target` into the four columns of Fengshen's dialog model.

    The markers that the tokenizer lacks are added, and a sink saves it with them.

    Args:
        tokenizer: A hub name, a folder or a tokenizer.json.
        max_seq_length: The most ids in `input_ids`. The context is cut from the left to fit.
        max_knowledge_length: The most of those that the knowledge takes, with its two markers.
        max_target_length: The most ids in `labels`, with the EOS.
        eos_token_id: By default the model's, or else the tokenizer's EOS or SEP.
        as_bert: Reads the tokenizer's vocab.txt as BERT's, whatever the model is.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        max_seq_length: int = DialogOptions.max_seq_length,
        max_knowledge_length: int = DialogOptions.max_knowledge_length,
        max_target_length: int = DialogOptions.max_target_length,
        eos_token_id: int | None = None,
        as_bert: bool = False,
    ) -> None:
        options = DialogOptions(
            max_seq_length=max_seq_length,
            max_knowledge_length=max_knowledge_length,
            max_target_length=max_target_length,
            eos_token_id=eos_token_id,
        )
        self.tokenizer = resolved(tokenizer, markers=MARKERS, config=True, as_bert=as_bert)
        eos_id = default_eos_id(self.tokenizer) if eos_token_id is None else eos_token_id
        if eos_id >= (size := self.tokenizer.facts["vocab_size"]):
            raise UsageError(f"eos_token_id {eos_id} is beyond the tokenizer's {size:,} ids")
        self.recorded = {"eos_token_id": eos_id}
        super().__init__(DialogFeatures(tokenizer=self.tokenizer, **vars(options) | self.recorded))
