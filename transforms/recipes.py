"""The transforms of the SQuAD and dialog jobs. The work is in trainshards.features."""

from trainshards.core.errors import UsageError, require_at_least
from trainshards.storage.locations import PathLike
from trainshards.tasks.dialog.features import MARKERS, DialogLimits, default_eos_id, tokenize_dialog
from trainshards.tasks.squad.features import SquadFeatures
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.step import Step, resolved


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
        mode: str = "train",
        max_seq_length: int = 128,
        doc_stride: int = 128,
        max_query_length: int = 64,
        legacy: bool = False,
        mindspore_names: bool = False,
    ) -> None:
        if mode not in ("train", "dev"):
            raise UsageError(f'mode must be "train" or "dev", got {mode!r}')
        self.tokenizer = resolved(tokenizer, config=True)
        limits = max_seq_length, doc_stride, max_query_length
        features = SquadFeatures(self.tokenizer, *limits, mode == "train", legacy, mindspore_names)
        features.check()
        super().__init__(features)


class TokenizeDialog(Step):
    """Turns `context`, `knowledge` and `target` into the four columns of Fengshen's dialog model.

    The markers that the tokenizer lacks are added, and a sink saves it with them.

    Args:
        tokenizer: A hub name, a folder or a tokenizer.json.
        max_seq_length: The most ids in `input_ids`. The context is cut from the left to fit.
        max_knowledge_length: The most of those that the knowledge takes, with its two markers.
        max_target_length: The most ids in `labels`, with the EOS.
        eos_token_id: By default the model's, or else the tokenizer's EOS or SEP.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        max_seq_length: int = 512,
        max_knowledge_length: int = 128,
        max_target_length: int = 128,
        eos_token_id: int | None = None,
    ) -> None:
        limits = DialogLimits(max_seq_length, max_knowledge_length, max_target_length)
        require_at_least(0, eos_token_id=eos_token_id)
        self.tokenizer = resolved(tokenizer, markers=MARKERS, config=True)
        eos_id = default_eos_id(self.tokenizer) if eos_token_id is None else eos_token_id
        if eos_id >= (size := self.tokenizer.facts["vocab_size"]):
            raise UsageError(f"eos_token_id {eos_id} is beyond the tokenizer's {size:,} ids")
        super().__init__(tokenize_dialog, tokenizer=self.tokenizer, limits=limits, eos_id=eos_id)
