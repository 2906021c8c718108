"""PyTorch data sets, which give an output's rows as dicts of tensors."""

import logging
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainshards.catalog.dataset import Dataset, Row, as_dataset
from trainshards.catalog.manifest import read_manifest
from trainshards.core.arrays import Ragged
from trainshards.core.errors import JobError, UsageError, require_at_least
from trainshards.core.permutation import rows_at
from trainshards.loaders.callers import callers
from trainshards.loaders.sequences import names_in_batches
from trainshards.storage.locations import PathLike, locate
from trainshards.tasks.finetune.features import PairLayout
from trainshards.tasks.squad.features import MINDSPORE_NAMES

_LOGGER = logging.getLogger(__name__)
_EMPTY_MASKS = (
    "Some rows of %s leave nothing to train on. "
    "The finetune job counts and rejects them, if it is given --max_seq_length."
)
_WITHOUT_TOKEN_TYPES = ("xlm", "roberta", "distilbert", "camembert")
_WITH_P_MASK = ("xlnet", "xlm")


def _tensor(value: Any) -> Any:
    """Converts a NumPy value, with integers as int64. Strings and bytes stay as they are."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    return torch.from_numpy(
        array.astype(np.int64, copy=False) if array.dtype.kind in "iu" else array
    )


class ShardDataset(data.Dataset):
    """A PyTorch data set over shards of any format.

    A row is a dict from each column's name to a tensor, with integers as int64. Strings and bytes
    stay as they are. A column `labels` that was stored shifted is named `targets`.

    As the `train_dataset` of transformers' Trainer, it replaces Trainer's shuffle with the order of
    `TrainSampler`, and keeps its place in Trainer's checkpoints. So a mixture keeps its schedule.

    Args:
        shards: A path as `trainshards.open` takes it, or a data set from `trainshards.open` or
            `trainshards.mix`.
        split: The split to read, if `shards` is the path of an output folder.

    Attributes:
        shards: The `trainshards.Dataset` that the rows are read from.
    """

    def __init__(self, shards: Dataset | PathLike, split: str = "train") -> None:
        self.shards = as_dataset(shards, split)
        self.is_shuffled = self.shards.is_shuffled  # which TrainSampler asks
        self._length = len(self.shards)

    @property
    def total_dataset_length(self) -> int:
        """The length by which accelerate trims the repeated rows off an evaluation's last batch.

        It is 0 in a single process, which turns the trimming off. There are no repeats then, and a
        collator that makes more rows than it was given would lose some.
        """
        accelerate = sys.modules.get("accelerate")
        return 0 if accelerate and accelerate.PartialState().num_processes == 1 else self._length

    def __len__(self) -> int:
        # Asking for the length is all that transformers' Trainer does before it picks a sampler.
        trainer = callers().get("Trainer")
        if getattr(trainer, "train_dataset", None) is self:
            from trainshards.loaders.pytorch.trainer import take_over_order

            take_over_order(trainer)
        return self._length

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """Reads a batch of rows at once. A DataLoader calls this in place of `__getitem__`."""
        if "transformers.trainer" in sys.modules:
            from trainshards.loaders.pytorch.trainer import check_wrapper

            check_wrapper(self)
        every = range(self._length)
        rows = self._rows([every[operator.index(index)] for index in indices])
        names = names_in_batches(self.shards)
        return [{names.get(n, n): _tensor(value) for n, value in row.items()} for row in rows]

    def _rows(self, indices: list[int]) -> list[Row]:
        return self.shards.rows(indices)


class SquadDataset(ShardDataset):
    """A PyTorch data set of the `squad` job's rows, as the arguments of a transformers model.

    A row has `input_ids`, `attention_mask`, and the other inputs that the type of model takes. Rows
    that were made for training also have `start_positions` and `end_positions`.

    Args:
        shards: The job's output folder, or a data set from `trainshards.open`.
        split: The split to read. The default is "dev" if the output has it, and else "train".
        model_type: The type of model, such as "bert" or "xlnet". "xlm", "roberta", "distilbert" and
            "camembert" get no `token_type_ids`. "xlnet" and "xlm" also get `cls_index` and
            `p_mask`. The default is the type that the job recorded.
        is_language_sensitive: Whether "xlnet" and "xlm" also get `langs`, which has `lang_id` for
            each token.
        lang_id: The id of the language. The default is the one that the job recorded, or else 0.
        version_2_with_negative: Whether some questions have no answer, as in SQuAD 2.0. If so,
            "xlnet" and "xlm" also get `is_impossible`. The default is what the job recorded.
        limit_length: Gives only this many rows, from the start. The default is all of them.
    """

    def __init__(
        self,
        shards: Dataset | PathLike,
        split: str | None = None,
        *,
        model_type: str | None = None,
        is_language_sensitive: bool = False,
        lang_id: int | None = None,
        version_2_with_negative: bool | None = None,
        limit_length: int | None = None,
    ) -> None:
        require_at_least(1, limit_length=limit_length)
        if split is None and not isinstance(shards, Dataset):
            manifest = read_manifest(locate(shards))
            split = "dev" if manifest and "dev" in manifest["splits"] else None
        super().__init__(shards, split or "train")
        if "p_mask" not in self.shards.columns:
            raise JobError(f"{self.shards.path} is not the output of the squad job.")
        settings = self.shards.settings
        model_type = (model_type or settings.get("model_type", "")).lower()
        if version_2_with_negative is None:
            version_2_with_negative = settings.get("version_2_with_negative")
        self._names = ["input_ids", "attention_mask"]
        if model_type not in _WITHOUT_TOKEN_TYPES:
            self._names.append("token_type_ids")
        self._lang_id = None
        if model_type in _WITH_P_MASK:
            self._names += ["cls_index", "p_mask"]
            if version_2_with_negative:
                self._names.append("is_impossible")
            if is_language_sensitive:
                self._lang_id = settings.get("lang_id", 0) if lang_id is None else lang_id
        if "char_starts" not in self.shards.columns:  # only rows for evaluation have that
            self._names += ["start_positions", "end_positions"]
        self._length = min(len(self.shards), limit_length or len(self.shards))

    def _rows(self, indices: list[int]) -> list[Row]:
        return list(map(self._inputs, self.shards.rows(indices)))

    def _inputs(self, row: Row) -> Row:
        """Picks the model's arguments from a row, which may have MindSpore's names for them."""
        inputs = {}
        for name in self._names:
            inputs[name] = np.squeeze(row[name if name in row else MINDSPORE_NAMES[name]])
            if name in ("p_mask", "is_impossible"):
                inputs[name] = inputs[name].astype(np.float32)
        if self._lang_id is not None:
            inputs["langs"] = np.full(len(row["input_ids"]), self._lang_id)
        return inputs


class FineTuneDataset(ShardDataset):
    """A PyTorch data set of the `finetune` job's pairs, which stands in for LoRA's `FT_Dataset`.

    A row has `input`, which is the context and then the completion, `target`, which is the next
    token at each position, and `mask`, which is 1 where the loss counts. For generation, `query` is
    the input without the completion, and `query_len` is its length. `id` is the pair's index.

    The data set's length is a whole number of batches. The rows that fill the last batch repeat
    earlier ones, and have `is_filler` set to true.

    The arguments from `max_seq_length` to `infix_cursor` lay out pairs that the job left unpadded.
    Leave them out if the job was given `--max_seq_length`, and so padded the rows itself.

    Args:
        shards: The job's output folder, LoRA's JSON Lines file of `context` and `completion` ids,
            or a data set from `trainshards.open`.
        batch_size: The length of the data set is rounded up to a multiple of this.
        max_seq_length: The length that each row is padded or cut to. Unpadded pairs need it.
        max_eval_length: The number of positions that `query` leaves free for generated tokens.
        joint_lm: Whether the loss counts on the context too, and not only on the completion.
        prefix_len: The number of virtual tokens before the context, as in prefix tuning.
        infix_len: The number of virtual tokens between the context and the completion.
        prefix_cursor: The id of the prefix's first virtual token. The others count up from it.
        infix_cursor: The id of the infix's first virtual token. The others count up from it.
        split: The split to read, if `shards` is the path of an output folder.
        seed: The seed that chooses the rows which fill the last batch.

    Attributes:
        num_examples: The number of rows, without those that fill the last batch.
        num_batches: The number of batches.
    """

    def __init__(
        self,
        shards: Dataset | PathLike,
        batch_size: int,
        max_seq_length: int | None = None,
        max_eval_length: int = 0,
        joint_lm: bool = False,
        prefix_len: int = 0,
        infix_len: int = 0,
        prefix_cursor: int = 1_000_000,
        infix_cursor: int = 2_000_000,
        *,
        split: str = "train",
        seed: int = 911,
    ) -> None:
        require_at_least(1, batch_size=batch_size, max_seq_length=max_seq_length)
        require_at_least(0, seed=seed)
        super().__init__(shards, split)
        layout = PairLayout(
            max_seq_length=max_seq_length or self.shards.settings.get("max_seq_length") or 2**62,
            max_eval_length=max_eval_length,
            joint_lm=joint_lm,
            prefix_len=prefix_len,
            infix_len=infix_len,
            prefix_cursor=prefix_cursor,
            infix_cursor=infix_cursor,
        )
        # Rows that the job has padded are refused if the arguments ask for another layout.
        usual = PairLayout(max_seq_length=layout.max_seq_length)
        is_asked_for = max_seq_length is not None or layout != usual
        self._layout = layout if max_seq_length else None
        self._has_warned = False
        columns, path = set(self.shards.columns), self.shards.path
        if columns >= {"query", "input", "target", "mask"}:
            made_with = {n: v for n, v in self.shards.settings.items() if n in vars(layout)}
            if is_asked_for and made_with and made_with != vars(layout):
                raise UsageError(f"{path} is padded already, with {made_with}")
            self._layout = None
        elif not columns >= {"context", "completion"}:
            raise JobError(f"{path} has no columns `context` and `completion`.")
        elif isinstance(self.shards[0]["context"], str):
            raise JobError(f"{path} holds text. The finetune job makes ids of it.")
        elif self._layout is None:
            raise UsageError(f"{path} is not padded, so it needs max_seq_length")
        self.batch_size, self.num_examples = batch_size, len(self.shards)
        self.num_batches = -(-self.num_examples // batch_size)
        self._fillers = rows_at(np.arange(-self.num_examples % batch_size), self.num_examples, seed)
        self._length = self.num_batches * batch_size

    def get_item_list(self, start: int, interval: int) -> list[Row]:
        """Gives a list of neighbouring rows, and never one of those that fill the last batch.

        Args:
            start: The index of the first row. One that is out of range stands for the nearest row.
            interval: The number of rows. The list is shorter if the data set ends sooner.
        """
        start = max(0, min(start, self.num_examples - 1))
        return self.__getitems__(range(start, min(start + interval, self.num_examples)))

    def _rows(self, indices: list[int]) -> list[Row]:
        count = self.num_examples
        ids = [index if index < count else self._fillers[index - count] for index in indices]
        rows = self.shards.rows(ids)
        if self._layout and rows:
            sides = (
                Ragged.from_rows([np.asarray(row[side], np.int64) for row in rows])
                for side in ("context", "completion")
            )
            arrays = self._layout.arrays(*sides)
            if not (self._has_warned or arrays["mask"].any(axis=1).all()):
                self._has_warned = True
                _LOGGER.warning(_EMPTY_MASKS, self.shards.path)
            rows = [
                {name: array[i].copy() for name, array in arrays.items()} for i in range(len(rows))
            ]
        return [
            row | {"id": np.int64(id), "is_filler": np.bool_(index >= count)}
            for row, id, index in zip(rows, ids, indices, strict=True)
        ]
