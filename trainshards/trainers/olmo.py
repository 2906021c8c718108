"""OLMo-core, which cuts its own samples from text, and packs conversations itself.

It has two ways to find where a document ends. Its data set for text looks for the EOS id. So does
its packed data set, unless it is told to read the .csv.gz files. Conversations need those, since
a template may end every turn with the EOS, or none.
"""

from collections.abc import Sequence
from typing import NamedTuple

from trainshards import storage
from trainshards.catalog.manifest import ShardEntry
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.formats.olmo import Olmo, places, read_offsets, token_type
from trainshards.tasks.chat.layout import Arrays, Packs, TrainerLayout
from trainshards.trainers.base import Needs, Trainer
from trainshards.trainers.checks import sequences
from trainshards.trainers.checks.findings import TrainerCheck
from trainshards.trainers.checks.output import Files, Lists, Problems
from trainshards.trainers.checks.rows import TrainingRows

_TITLE = "OLMo-core"
_EXAMPLES_MICROBATCH = 16 * 1024  # in tokens; its global batch is 16 of these
_NAMES = ["input_ids", "labels"]


def _columns(packs: Packs) -> Arrays:
    return packs.as_they_are(sequences.ids_and_labels(packs))


LAYOUT = TrainerLayout(_TITLE, Olmo(), ("none",), _columns)


class _Shard(NamedTuple):
    """The paths of a shard's ids and mask, and the number and the type of the ids."""

    ids: str
    mask: str | None
    tokens: int
    dtype: str


def settings(output: Output) -> TrainerCheck:
    """Gives the Python lines for its example src/examples/llm/train.py."""
    return _settings(TrainingRows(output, _TITLE, "olmo"))


def check(output: Output) -> TrainerCheck:
    """Gives the settings, and checks the rows."""
    rows = TrainingRows(output, _TITLE, "olmo")
    found = _settings(rows)
    if _is_for_fine_tuning(rows):
        found.faults += rows.row_faults(_NAMES, _rules)
    elif found.joined and _keeps_apart(rows) and not rows.boundary_faults(1):
        # Other trainers are content with a BOS before each document.
        _, lasts = next(rows.first_and_last_ids())
        if (lasts != rows.eod_id).any():
            found.faults.append(
                f"{_TITLE} finds the end of a document by the id {rows.eod_id}, and some lack it. "
                "`convert --for olmo` ends each document."
            )
    return found


def _is_for_fine_tuning(rows: TrainingRows) -> bool:
    has_labels = rows.labels is not None and rows.pad is None
    return rows.is_chat or (has_labels and not rows.is_corpus)


def _keeps_apart(rows: TrainingRows) -> bool:
    """Whether documents are kept from attending to each other."""
    if _is_for_fine_tuning(rows):
        return True
    return rows.eod_id is not None and bool(rows.settings.get("eod_reset", True))


def _settings(rows: TrainingRows) -> TrainerCheck:
    is_packed = _is_for_fine_tuning(rows)  # by the trainer, since the job leaves that to it
    if is_packed:
        files, found = _conversation_files(rows), TrainerCheck()
    else:
        files, found = rows.as_running_text("olmo")
    train, validation = _shards(files, "train"), _shards(files, "validation")
    if len(dtypes := sorted({shard.dtype for shard in (*train, *validation)})) > 1:
        found.faults.append(
            f"{_TITLE} reads all files as one type, and these hold {' and '.join(dtypes)}. "
            "`convert --for olmo` writes them in one."
        )
    length = _packed_length(rows, found) if is_packed else _cut_length(rows, train, found)
    shared = [
        "tokenizer=tokenizer_config",
        f"dtype=data.NumpyDatasetDType.{dtypes[0]}",
        "sequence_length=train_module_config.max_sequence_length",
        f"work_dir={files.cache!r}",
    ]
    own = [_listed("paths", [shard.ids for shard in train])]
    if is_packed:
        own += [_listed("label_mask_paths", [s.mask for s in train]), "use_array_if_local=False"]
    own.append(f"generate_doc_lengths={_keeps_apart(rows)}")

    found.edits += [
        "Paste this into src/examples/llm/train.py, above `config = ExperimentConfig(`.",
        'Remove its callback "downstream_evaluator", which has the example\'s tokenizer.',
    ]
    found.settings += ["from olmo_core import data", *_tokenizer(rows, found), *_lengths(length)]
    config = "NumpyPackedFSLDatasetConfig" if is_packed else "NumpyFSLDatasetConfig"
    found.settings += _call(f"dataset_config = data.{config}", [*own, *shared])
    if _keeps_apart(rows):
        found.settings += [
            "from olmo_core.nn.attention import AttentionBackendName",
            "model_config.block.sequence_mixer.backend = AttentionBackendName.flash_2",
        ]
        found.notes.append("Keeping documents apart needs flash-attn. The default backend raises.")
    if validation and not is_packed:
        found.settings += _call(
            'trainer_config.callbacks["lm_evaluator"].eval_dataset = '
            "data.NumpyPaddedFSLDatasetConfig",
            [
                _listed("paths", [shard.ids for shard in validation]),
                f'metadata=[{{"label": "validation"}}] * {len(validation)}',
                *shared,
            ],
        )
    else:
        found.edits.append('Remove its callback "lm_evaluator", which reads the example\'s data.')
    if validation and is_packed:
        found.warnings.append(
            "The settings leave 'validation' out, since the trainer's evaluator applies the mask "
            "of labels one token late."
        )
    return found


def _conversation_files(rows: TrainingRows) -> Files:
    """Gives the shards. Raises JobError unless each row is one unpadded sequence with labels."""
    rows.require_columns(_NAMES)
    if rows.pad is not None or rows.settings.get("fit") not in (None, "none"):
        raise JobError(
            f"{_TITLE} takes each row for one conversation and packs them itself, and these rows "
            f"are packed or padded. {rows.remedy}"
        )
    rows.require_format("olmo", rows.remedy)
    return rows.files("olmo")


def _shards(files: Files, split: str) -> list[_Shard]:
    """Describes a split's shards, but for those without tokens, which the trainer cannot map."""

    def described(shard: ShardEntry) -> _Shard:
        entries = shard["files"]
        paths = [files.output.folder / entry["path"] for entry in entries]
        ids, bounds, mask = places(entry["path"] for entry in entries)
        with storage.open_binary(paths[bounds]) as file:
            tokens = int(read_offsets(file.read(), str(paths[bounds]))[-1])
        dtype = token_type(entries[ids]["bytes"], tokens, str(paths[ids]))
        return _Shard(str(paths[ids]), None if mask is None else str(paths[mask]), tokens, dtype)

    shards = storage.for_each(files.output.folder, described, files.shards(split))
    if split == "train" and not any(shard.tokens for shard in shards):
        raise JobError(f"{_TITLE} needs tokens, and the split 'train' has none.")
    return [shard for shard in shards if shard.tokens]


def _packed_length(rows: TrainingRows, found: TrainerCheck) -> int:
    """Gives a power of two that holds the longest row, which the trainer would else cut."""
    needed = rows.sequence_length
    length = 1 << max(1, (needed - 1).bit_length())
    if length != needed:
        found.notes.append(
            f"The trainer packs only to a power of two, so the length is {length:,}, "
            f"not {needed:,}."
        )
    return length


def _cut_length(rows: TrainingRows, shards: Sequence[_Shard], found: TrainerCheck) -> int | None:
    """Gives the length of the samples that the trainer cuts from text, if the job had one."""
    length = rows.seq_length
    if length and all(shard.tokens < length for shard in shards):
        found.faults.append(
            f"{_TITLE} cuts its samples from each shard alone, and none has {length:,} tokens."
        )
    found.notes.append("The trainer drops the end of each shard that does not fill a sample.")
    return length


def _tokenizer(rows: TrainingRows, found: TrainerCheck) -> list[str]:
    """Gives the lines that describe our tokenizer in place of the example's."""
    size, eod_id = (rows.manifest["tokenizer"] or {}).get("vocab_size"), rows.eod_id
    if not size:
        found.edits.append("Set its `tokenizer_config` to the tokenizer that made these ids.")
    lines = [f"tokenizer_config.vocab_size = {size}"] if size else []
    if eod_id is not None:
        pad_id = rows.special_ids.get("pad")
        lines += [
            f"tokenizer_config.eos_token_id = {eod_id}",
            f"tokenizer_config.pad_token_id = {eod_id if pad_id is None else pad_id}",
        ]
    elif size:  # the example's ids may lie beyond this vocabulary
        lines += ["tokenizer_config.eos_token_id = tokenizer_config.pad_token_id = 0"]
    # With a BOS, the trainer would take only an EOS and then a BOS for a boundary.
    lines.append("tokenizer_config.bos_token_id = None")
    if size:
        lines += [
            f"tokenizer_config.identifier = {str(rows.folder / 'tokenizer')!r}",
            "model_config.vocab_size = tokenizer_config.padded_vocab_size()",
        ]
    return lines


def _lengths(length: int | None) -> list[str]:
    """Gives the lines for the sequence length, and for batches of whole sequences in tokens."""
    if not length:
        return []
    lines = [f"train_module_config.max_sequence_length = {length}"]
    if _EXAMPLES_MICROBATCH % length:
        tokens = max(1, _EXAMPLES_MICROBATCH // length) * length
        lines += [
            f"train_module_config.rank_microbatch_size = {tokens}",
            f"data_loader_config.global_batch_size = 16 * {tokens}",
        ]
    return lines


def _listed(name: str, paths: Sequence[str | None]) -> str:
    """Writes a keyword argument whose value is a list, with a line for each path."""
    return "\n".join([f"{name}=[", *(f"        {path!r}," for path in paths), "    ]"])


def _call(start: str, arguments: Sequence[str]) -> list[str]:
    """Writes the lines of a call, with each argument on its own."""
    return "\n".join([f"{start}(", *(f"    {one}," for one in arguments), ")"]).split("\n")


def _rules(lists: Lists) -> Problems:
    yield from sequences.label_rules(lists)
    problem = "the first token is trained, and would be predicted from another conversation"
    yield problem, sequences.trains_first_token(lists)


TRAINER = Trainer(
    name="olmo",
    title=_TITLE,
    takes={"documents": Needs("olmo", "documents")},
    chats=LAYOUT,
    check=check,
    settings=settings,
)
