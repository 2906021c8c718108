"""BERT's pre-training data."""

from typing import Unpack

from trainshards.core.options import options_from
from trainshards.inputs.options import TextOptions
from trainshards.inputs.records import RecordSource
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.bert.corpus import SentenceParser, is_cased, with_bert_rules
from trainshards.tasks.bert.features import BertFeatures
from trainshards.tasks.bert.options import DEFAULT_SEED, BertOptions
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, StepTransform, TextSourceArguments
from transforms.steps import resolved


class ReadBertCorpus(Read):
    """Reads documents for `MakeBertFeatures`, as the column `text` with a sentence to a line.

    In a text file, blank lines separate the documents. In JSON, Parquet and the like, each record
    is a document. Chunks are large even for a small input, since `MakeBertFeatures` pairs sentences
    within a chunk.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        text_field: The field that holds the text, in records that have fields.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        text_field: str = TextOptions.text_field,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        parser = SentenceParser(text_field)
        source = RecordSource(paths, parser, documents="paragraphs", full_chunks=True)
        super().__init__(source, reading)


class MakeBertFeatures(StepTransform):
    """Turns documents into masked sentence pairs, as BERT's `create_pretraining_data.py` does.

    It takes the column `text`, in which each line is a sentence. It gives `input_ids`,
    `input_mask`, `segment_ids`, `masked_lm_positions`, `masked_lm_ids`, `masked_lm_weights` and
    `next_sentence_labels`, and drops other columns. Kept fields stay, with the values of the
    document that the first segment is from.

    A random second segment comes from another document of the same chunk, so put `SplitValidation`
    before this step.

    Args:
        tokenizer: A `vocab.txt`, or the hub name, folder or `tokenizer.json` of a BERT model.
        do_lower_case: Lower-case the text and strip its accents. By default, that is done unless
            the vocabulary has capitals.
        do_whole_word_mask: Predict either all pieces of a word or none of them.
        max_seq_length: The number of ids in a row, with the special tokens and the padding.
        max_predictions_per_seq: The most tokens to predict in a row. By default it is 20, or more
            if the share of a full row is more.
        dupe_factor: The number of passes over the text, each with different pairs and masks.
        masked_lm_prob: The share of a row's tokens to predict.
        short_seq_prob: The probability that a pass over a document aims at rows shorter than
            `max_seq_length`.
        seed: The seed of the pairs and the masks.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        do_lower_case: bool | None = BertOptions.do_lower_case,
        do_whole_word_mask: bool = BertOptions.do_whole_word_mask,
        max_seq_length: int = BertOptions.max_seq_length,
        max_predictions_per_seq: int | None = BertOptions.max_predictions_per_seq,
        dupe_factor: int = BertOptions.dupe_factor,
        masked_lm_prob: float = BertOptions.masked_lm_prob,
        short_seq_prob: float = BertOptions.short_seq_prob,
        seed: int = DEFAULT_SEED,
    ) -> None:
        loaded = resolved(tokenizer)
        if do_lower_case is None:
            do_lower_case = not is_cased(loaded)
        options = options_from(BertOptions, locals())
        self.tokenizer = with_bert_rules(loaded, do_lower_case)
        self.recorded = {
            "do_lower_case": do_lower_case,
            "max_predictions_per_seq": options.most_predictions,
        }
        settings = vars(options) | self.recorded
        super().__init__(BertFeatures(tokenizer=self.tokenizer, seed=seed, **settings))
