"""Turns the name of a tokenizer into its files, and the facts about it that jobs need.

The launcher does this once. It asks the cache, and then resolver.py, which runs transformers in a
process of its own. Workers get only the result, so they need neither transformers nor a network.
"""

import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainshards import storage
from trainshards.core.errors import JobError, UsageError
from trainshards.storage.decoding import zstd
from trainshards.storage.locations import Location, locate
from trainshards.tokenizer import cache
from trainshards.tokenizer.hub import name_and_revision

TOKENIZER_FOLDER = "tokenizer"
_TEMPLATES = "additional_chat_templates"
_WHAT_IT_TAKES = (
    "Give a hub name, a folder with a tokenizer's files, a tokenizer.json or a SentencePiece model."
)

_REVISION = b"revision: "

_waiting: list[tuple[str, subprocess.Popen[bytes]]] = []


@dataclass(repr=False)
class SavedTokenizer:
    """A tokenizer's files, compressed in memory, and the facts about it.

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
        """Reads a tokenizer's files, and adds a fingerprint to the facts if they have none."""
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
        """Gives the id for the first of the roles, such as "eos", that the tokenizer fills.

        If it fills none, this raises a JobError that ends with `remedy`.
        """
        for role in roles:
            if self.facts["ids"][role] is not None:
                return self.facts["ids"][role]
        raise JobError(f"The tokenizer has no {roles[0].upper()} token. {remedy}")

    def eod_id(self, given: int | None = None) -> int:
        """Gives the id that ends a document: the one given, or else the EOS or the SEP."""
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
        """Within the block, it pickles without its files, and workers read them from `folder`.

        That keeps megabytes out of the pipeline's graph. The files must have been saved there.
        """
        self._folder = folder
        try:
            yield
        finally:
            self._folder = None

    def text_of(self, name: str) -> str | None:
        """Gives the text of one of its files, or None if it has no such file."""
        return zstd.decompress(self._files[name]).decode() if name in self._files else None

    def with_files(self, texts: Mapping[str, str | None]) -> "SavedTokenizer":
        """Makes a copy in which these files are replaced, or removed where the text is None."""
        files = {name: content for name, content in self._files.items() if name not in texts}
        files |= {name: zstd.compress(text.encode()) for name, text in texts.items() if text}
        return SavedTokenizer(self.facts, files, commit=self.commit)

    def definition(self) -> str:
        """Gives the text of tokenizer.json."""
        return self.content_of("tokenizer.json").decode()

    def content_of(self, name: str) -> bytes:
        """Gives the bytes of one of its files. Unlike `text_of`, this also works in a worker."""
        if self._files or self._folder is None:
            return zstd.decompress(self._files[name])
        return (self._folder / name).read_bytes()


def require_known(tokenizer: SavedTokenizer | None, **ids: int | None) -> None:
    """Raises UsageError for an option whose id a model with this vocabulary could not look up."""
    size = tokenizer.facts["vocab_size"] if tokenizer else math.inf
    for name, id in ids.items():
        if id is not None and id >= size:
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
    """Loads a hub name, a folder, a tokenizer.json, a SentencePiece model or a vocab.txt.

    A hub name may end in `@` and a branch, a tag or a commit.

    Args:
        whitespace: Adds CodeGeeX's tokens for runs of spaces.
        markers: Special tokens to add, in this order, where they are missing.
        config: Also reads the model's config.json, if it has one.
        as_bert: Loads its vocab.txt as BERT's tokenizer, whatever the model is.
        fim: Finds its three tokens for filling in the middle, or adds them.
    """
    name = os.path.expanduser(name)
    if not os.path.exists(name):
        if "://" not in name and (name.startswith((".", "/")) or name.endswith(".json")):
            raise JobError(f"The tokenizer {name} does not exist.")
        if name.endswith("@"):  # as from a shell variable that is not set
            raise UsageError(f"The tokenizer {name} needs a branch, a tag or a commit after the @")
    options = {"whitespace": whitespace, "markers": markers, "config": config}
    options |= {"as_bert": as_bert, "fim": fim}
    with tempfile.TemporaryDirectory(prefix="beam-jobs-") as folder, _on_this_machine(name) as path:
        facts = _resolve(path, options, Path(folder))
        if "error" in facts:
            remedy = facts.get("remedy", _WHAT_IT_TAKES)
            raise JobError(f"Cannot load the tokenizer {name}: {facts['error']}\n{remedy}")
        commit = facts.pop("commit", None)
        return replace(SavedTokenizer.in_folder(Path(folder), facts), commit=commit)


@contextmanager
def _on_this_machine(name: str) -> Iterator[str]:
    """Yields a name that the resolver can load, which cannot reach an object store.

    From a store, it downloads the tokenizer's files, without the model that may lie beside them.
    """
    place = locate(name)
    if isinstance(place, Path):
        yield name
        return
    is_file = place.is_file()
    remote = place.parent if is_file else place
    with tempfile.TemporaryDirectory(prefix="beam-jobs-") as folder:
        for entry in remote.objects(shallow=True):
            if (is_file and entry.key == place.name) or cache.TOKENIZER_FILE.fullmatch(entry.key):
                Path(folder, entry.key).write_bytes((remote / entry.key).read_bytes())
        for entry in (remote / _TEMPLATES).objects(shallow=True):
            if entry.key.endswith(".jinja") and "/" not in entry.key:
                Path(folder, _TEMPLATES).mkdir(exist_ok=True)
                content = (remote / _TEMPLATES / entry.key).read_bytes()
                Path(folder, _TEMPLATES, entry.key).write_bytes(content)
        yield os.path.join(folder, place.name) if is_file else folder


def start_early(name: str) -> None:
    """Lets the resolver ask the hub, and import transformers, while this process imports Beam."""
    _waiting.append((name, _start(name)))


def is_started_early() -> bool:
    """Whether `start_early` has been called for a tokenizer that is yet to be loaded."""
    return bool(_waiting)


def _resolve(name: str, options: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Saves a tokenizer's files in `folder`, from the cache or else by way of the resolver.

    Returns its facts, or on a failure a dict with the key "error".
    """
    with ExitStack() as started:

        def resolver_for(name: str) -> subprocess.Popen[bytes]:
            """Takes the process that `start_early` started for this name, or starts one."""
            early, process = _waiting.pop() if _waiting else (name, _start(name))
            started.enter_context(process)
            started.callback(process.kill)
            return process if early == name else resolver_for(name)

        # Only the hub knows what a name stands for now, and the resolver asks it first of all.
        is_local = os.path.exists(name)
        resolver = resolver_for(name) if _waiting or not is_local else None
        if resolver and not is_local:
            assert resolver.stdout
            lines = (line for line in resolver.stdout if line.startswith(_REVISION))
            revision: str | None = next(lines, b"").removeprefix(_REVISION).decode().strip()
        else:
            revision = cache.local_revision(Path(name))
        entry = cache.entry_for(revision, options) if revision else None
        facts = cache.restore(entry, folder) if entry else None
        if facts is None:
            request = {"name": name, "folder": str(folder), **options}
            facts = _ask(resolver or resolver_for(name), request)
            if entry and "error" not in facts:
                cache.keep(entry, folder, facts)
        return facts


def _ask(resolver: subprocess.Popen[bytes], request: dict[str, Any]) -> dict[str, Any]:
    """Sends the resolver its request, and reads the answer from the last line that it prints."""
    assert resolver.stdin and resolver.stdout
    with suppress(BrokenPipeError):  # its output says why it ended
        resolver.stdin.write(json.dumps(request).encode() + b"\n")
    last_line = resolver.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
    status = resolver.wait()
    if status:
        return {"error": last_line or f"its loader ended with status {status}"}
    return dict(json.loads(last_line))


def _start(name: str) -> subprocess.Popen[bytes]:
    """Starts the resolver. It ends when its standard input closes, so it cannot outlive us."""
    # -P keeps this folder's module names from hiding installed ones.
    command = [sys.executable, "-P", str(Path(__file__).with_name("resolver.py"))]
    name, revision = name_and_revision(name)
    command += [name, revision] if revision else [name]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT)
