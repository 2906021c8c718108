"""The dialog job's rows for PyTorch Lightning."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainshards.catalog.dataset import Dataset, as_dataset
from trainshards.core.errors import JobError
from trainshards.loaders.pytorch import ShardDataset, collator_for
from trainshards.loaders.samplers import EvalSampler, TrainSampler
from trainshards.ops.validation import VALIDATION
from trainshards.storage.locations import PathLike
from trainshards.tasks.dialog.options import LoadingOptions

try:
    from lightning.pytorch import LightningDataModule
except ImportError:
    from pytorch_lightning import LightningDataModule

__all__ = ["DialogDataModule"]


class DialogDataModule(LightningDataModule):
    """A Lightning data module for the output of the `dialog` job.

    It gives each rank its own rows, so the trainer needs `Trainer(use_distributed_sampler=False)`.
    Its place in the shuffled order is saved in the checkpoint, and a training can resume from there
    on any number of devices. If the global batch size changes on resuming, no row is skipped or
    repeated, but that epoch is longer or shorter, since Lightning counts it in steps. So limit the
    training by `max_steps`.

    Args:
        path: The job's output folder, or a data set from `trainshards.open` or `trainshards.mix`.
            Validation and prediction read the output's split "validation", which a mixture lacks.
        train_batchsize: The number of rows in one rank's training batch. The default is the value
            that the job recorded.
        valid_batchsize: The same for validation and prediction.
        dataloader_num_workers: The number of processes that read rows for each DataLoader. The
            default is the value that the job recorded.
        seed: The seed of the training order.

    Attributes:
        train_dataset: The `ShardDataset` of the training rows.
        test_dataset: The `ShardDataset` of the validation rows, or None if there are none.
        consumed_samples: The number of rows that all ranks together have trained on.
    """

    def __init__(
        self,
        path: Dataset | PathLike,
        *,
        train_batchsize: int | None = None,
        valid_batchsize: int | None = None,
        dataloader_num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        train = as_dataset(path, "train")
        has_validation = train.manifest and VALIDATION in train.manifest["splits"]
        self.train_dataset = ShardDataset(train)
        self.test_dataset = ShardDataset(train.path, VALIDATION) if has_validation else None
        self.collate_fn, self.seed, self.consumed_samples = collator_for(train), seed, 0
        self._resumed: dict[str, Any] | None = None
        recorded = vars(LoadingOptions()) | train.settings
        self.train_batchsize = train_batchsize or recorded["train_batchsize"]
        self.valid_batchsize = valid_batchsize or recorded["valid_batchsize"]
        workers = recorded["dataloader_num_workers"]
        self._workers = workers if dataloader_num_workers is None else dataloader_num_workers

    def train_dataloader(self) -> DataLoader:
        """Gives the training loader, each of whose epochs goes on from `consumed_samples`."""
        return self._loader(self.train_dataset, _Epochs(self._sampler))

    def val_dataloader(self) -> Any:
        """Gives the validation loader, or an empty list if the output has no such split."""
        return self.predict_dataloader() if self.test_dataset else []

    def predict_dataloader(self) -> DataLoader:
        """Gives a loader of the validation rows in order. Raises `JobError` if there are none."""
        if self.test_dataset is None:
            raise JobError(f"{self.train_dataset.shards.path} has no split {VALIDATION!r}.")
        sampler = EvalSampler(self.test_dataset, self.valid_batchsize, **self._ranks())
        return self._loader(self.test_dataset, sampler)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Adds a training step's rows to `consumed_samples`. Lightning calls it for each batch.

        The rows are counted here because a sampler runs ahead of the training.

        Args:
            batch: The batch, which is returned as it is.
            dataloader_idx: The number of the batch's loader, which is not used.
        """
        if self.trainer and self.trainer.training:
            self.consumed_samples += self.train_batchsize * self.trainer.world_size
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Gives the place in the order and a digest of the data, which Lightning saves."""
        order = self._sampler().state_dict()
        return {"consumed_samples": self.consumed_samples, "seed": self.seed, "order": order}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the place in the training order from a checkpoint.

        Args:
            state_dict: What `state_dict()` gave. Its seed replaces the constructor's.

        Raises:
            JobError: The data has changed other than by appending.
        """
        self.consumed_samples, self.seed = state_dict["consumed_samples"], state_dict["seed"]
        self._resumed = state_dict.get("order")
        self._sampler()  # which checks the data

    def _sampler(self) -> TrainSampler:
        """Makes a sampler that goes on from `consumed_samples`."""
        options = {"seed": self.seed, **self._ranks()}
        sampler = TrainSampler(self.train_dataset, self.train_batchsize, **options)
        if self._resumed:
            sampler.load_state_dict(self._resumed)
        # This moves it on, and keeps what the state says of an epoch that began with fewer rows.
        sampler.load_state_dict(sampler.state_dict(self.consumed_samples))
        return sampler

    def _ranks(self) -> dict[str, int]:
        if self.trainer is None:
            return {}
        return {"rank": self.trainer.global_rank, "world_size": self.trainer.world_size}

    def _loader(self, dataset: ShardDataset, sampler: Any) -> DataLoader:
        is_on_gpu = bool(self.trainer) and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=self.collate_fn,
            num_workers=self._workers,
            pin_memory=is_on_gpu,
        )


class _Epochs:
    """Starts each epoch after the rows that were trained on, even if the last was cut short."""

    def __init__(self, sampler: Callable[[], TrainSampler]) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler())

    def __iter__(self) -> Iterator[list[int]]:
        # Lightning expects `len` batches, and a resumed sampler's first loop has fewer.
        loops = itertools.repeat(self._sampler())
        yield from itertools.islice(itertools.chain.from_iterable(loops), len(self))
