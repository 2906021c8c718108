"""A tokenizer as files, with the facts about it that jobs need."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainshards import storage
from trainshards.core.errors import JobError, UsageError
from trainshards.storage.compression import zstd
from trainshards.storage.locations import Location, locate
from trainshards.tokenizer import process
from trainshards.tokenizer.cache import TOKENIZER_FILE

TOKENIZER_FOLDER = "tokenizer"
_TEMPLATES = "additional_chat_templates"
_WHAT_IT_TAKES = (
    "Give a hub name, a folder with a tokenizer's files, a tokenizer.json or a SentencePiece model."
)


@dataclass(repr=False)
class SavedTokenizer:
    """A tokenizer that is resolved. It carries its files, compressed, so workers need no network.

    Attributes:
        facts: For the manifest: the fingerprint, the vocabulary's size and the special ids.
        commit: The commit on the hub that it was loaded from, if any. It is not among the facts,
            since a commit that leaves the tokenizer alone must leave outputs up to date.
    """

    facts: dict[str, Any]
    _files: dict[str, bytes]
    _folder: Location | None = None
    commit: str | None = field(default=None, compare=False)

    @classmethod
    def in_folder(cls, folder: Location, facts: dict[str, Any]) -> "SavedTokenizer":
        """Without a fingerprint among the facts, it gets one."""
        files = {path: (folder / path).read_bytes() for path in storage.files_under(folder)}
        if "tokenizer.json" not in files:
            raise JobError(f"{folder / 'tokenizer.json'} is missing.")
        digest = hashlib.sha256(files["tokenizer.json"] + json.dumps(facts).encode()).hexdigest()
        packed = {path: zstd.compress(content, 1) for path, content in files.items()}
        return cls({"fingerprint": digest[:32], **facts}, packed)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_files": {}} if self._folder else {})

    def __beam_jobs_digest__(self) -> str:
        return self.fingerprint

    @property
    def fingerprint(self) -> str:
        """A digest of tokenizer.json and the facts."""
        return self.facts["fingerprint"]

    def id_of(self, *roles: str, remedy: str) -> int:
        """The id for the first of the roles that the tokenizer fills."""
        for role in roles:
            if self.facts["ids"][role] is not None:
                return self.facts["ids"][role]
        raise JobError(f"The tokenizer has no {roles[0].upper()} token. {remedy}")

    def eod_id(self, given: int | None = None) -> int:
        """The id that ends a document: the one given, or else its EOS or SEP."""
        require_known(self, eod_id=given)
        return self.id_of("eos", "sep", remedy="Set `eod_id`.") if given is None else given

    def save(self, folder: Location, scratch: Location) -> None:
        """Writes each file atomically and durably, by way of the folder `scratch`."""
        for name, content in self._files.items():
            storage.write_atomically(
                folder / name, [zstd.decompress(content)], scratch=scratch, durable=True
            )

    @contextmanager
    def read_from(self, folder: Location) -> Iterator[None]:
        """Meanwhile it pickles without its files, which workers read from where it was saved."""
        self._folder = folder
        try:
            yield
        finally:
            self._folder = None

    def text_of(self, name: str) -> str | None:
        """The content of one of its files, or None if it has no such file."""
        return zstd.decompress(self._files[name]).decode() if name in self._files else None

    def with_files(self, texts: Mapping[str, str | None]) -> "SavedTokenizer":
        """A copy in which these files are replaced, or removed where the text is None."""
        files = {name: content for name, content in self._files.items() if name not in texts}
        files |= {name: zstd.compress(text.encode()) for name, text in texts.items() if text}
        return SavedTokenizer(self.facts, files, commit=self.commit)

    def definition(self) -> str:
        """The content of tokenizer.json."""
        return self.content_of("tokenizer.json").decode()

    def content_of(self, name: str) -> bytes:
        """One of its files, which a worker can read too."""
        if self._files or self._folder is None:
            return zstd.decompress(self._files[name])
        return (self._folder / name).read_bytes()


def require_known(tokenizer: SavedTokenizer | None, **ids: int | None) -> None:
    """Raises UsageError for an option whose id a model with this vocabulary could not look up."""
    for name, id in ids.items():
        if tokenizer and id is not None and id >= (size := tokenizer.facts["vocab_size"]):
            raise UsageError(
                f"`{name}` {id} is beyond the tokenizer's {size:,} ids. "
                f"Choose one below {size}, or add the token to the tokenizer first"
            )


def resolve_tokenizer(
    name: str | os.PathLike[str],
    *,
    whitespace: bool = False,
    markers: Sequence[str] = (),
    config: bool = False,
    as_bert: bool = False,
    fim: bool = False,
) -> SavedTokenizer:
    """Takes a hub name, a folder, a tokenizer.json, a SentencePiece model or a vocab.txt.

    A hub name may end in `@` and a branch, a tag or a commit.

    Args:
        whitespace: Adds CodeGeeX's tokens for runs of spaces.
        markers: Special tokens to add, in this order, where they are missing.
        config: Also reads the model's config.json, if it has one.
        as_bert: Takes it for BERT's, whatever the model is.
        fim: Finds its three tokens for filling in the middle, or adds them.
    """
    name = os.path.expanduser(name)
    if (
        not os.path.exists(name)
        and "://" not in name
        and (name.startswith((".", "/")) or name.endswith(".json"))
    ):
        raise JobError(f"The tokenizer {name} does not exist.")
    if name.endswith("@") and not os.path.exists(name):  # as from a shell variable that is not set
        raise UsageError(f"The tokenizer {name} needs a branch, a tag or a commit after the @")
    with (
        tempfile.TemporaryDirectory(prefix="beam-jobs-") as folder,
        _on_this_machine(name) as local_name,
    ):
        options = {"whitespace": whitespace, "markers": markers, "config": config}
        facts = process.resolve(
            local_name, options | {"as_bert": as_bert, "fim": fim}, Path(folder)
        )
        if "error" in facts:
            remedy = facts.get("remedy", _WHAT_IT_TAKES)
            raise JobError(f"Cannot load the tokenizer {name}: {facts['error']}\n{remedy}")
        commit = facts.pop("commit", None)
        return replace(SavedTokenizer.in_folder(Path(folder), facts), commit=commit)


@contextmanager
def _on_this_machine(name: str) -> Iterator[str]:
    """Downloads a tokenizer from an object store, without the model that may lie beside it."""
    if isinstance(place := locate(name), Path):
        yield name
        return
    is_file = place.is_file()
    remote = place.parent if is_file else place
    with tempfile.TemporaryDirectory(prefix="beam-jobs-") as folder:
        for entry in remote.objects(shallow=True):
            if (is_file and entry.key == place.name) or TOKENIZER_FILE.fullmatch(entry.key):
                Path(folder, entry.key).write_bytes((remote / entry.key).read_bytes())
        for entry in (remote / _TEMPLATES).objects(shallow=True):
            if entry.key.endswith(".jinja") and "/" not in entry.key:
                Path(folder, _TEMPLATES).mkdir(exist_ok=True)
                content = (remote / _TEMPLATES / entry.key).read_bytes()
                Path(folder, _TEMPLATES, entry.key).write_bytes(content)
        yield os.path.join(folder, place.name) if is_file else folder
