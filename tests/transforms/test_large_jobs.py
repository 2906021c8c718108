"""A large job is cut, checked, added up and swept by the workers, and gives the same bytes."""

import pickle

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from beam_jobs.cli.progress import Tracker
from tests.support.inputs import codegeex_lmdb, token_rows, write_jsonl, write_lmdb
from tests.support.jobs import new_pipeline, run, run_pipeline
from tests.support.large_jobs import WAYS, treat_as_large
from tests.support.outputs import contents_of, manifest_of, rejects_of, rows_of
from tests.support.servers import upload
from trainshards import storage
from trainshards.errors import JobError
from trainshards.inputs import mixture
from trainshards.inputs.lmdb import source as lmdb_source
from trainshards.inputs.records import source as record_source
from trainshards.inputs.records.portion import RecordPortion
from trainshards.sink.provenance.identity import make_identity
from trainshards.sink.publishing.publish import finish_interrupted_publish
from trainshards.sink.target import Target
from trainshards.storage.locations import locate
from trainshards.storage.objects import ObjectPath
from trainshards.storage.s3 import S3
from transforms import (
    ChunksToDicts,
    DictsToChunks,
    ReadDocuments,
    ReadFromLMDB,
    WriteToParquet,
    two_pass,
)
from transforms.reading import Reading, StagedPickle, unpickled

each_way = pytest.mark.parametrize("way", WAYS)


class Watched(FnApiRunner):
    """Calls `look` with the graph, just before it runs."""

    def __init__(self, look):
        super().__init__()
        self._look = look

    def run_via_runner_api(self, graph, options):
        self._look(graph)
        return super().run_via_runner_api(graph, options)


def documents(path, count=300, bad=()):
    return write_jsonl(path, [{"text": n not in bad and f"text {n}"} for n in range(count)])


@each_way
@pytest.mark.parametrize("seed", [None, 3])
def test_several_sources_keep_their_order_and_their_rejects_lines(
    tmp_path, monkeypatch, many_portions, way, seed
):
    bad = [0, 70, 71, 190, 299]
    one, other = documents(tmp_path / "one", bad=bad), documents(tmp_path / "other", 120, [119])

    def write(output):
        def pipeline(p):
            read = [p | ReadDocuments(paths) for paths in (one, [other, one])] | beam.Flatten()
            read | WriteToParquet(output, num_shards=3, shuffle_seed=seed)

        run_pipeline(pipeline, max_reject_fraction=0.1)
        return contents_of(output)

    expected = write(tmp_path / "small")
    treat_as_large(monkeypatch, way)
    assert write(tmp_path / "large") == expected
    lines = [reject["position"] - 1 for reject in rejects_of(tmp_path / "large")]
    assert lines == [*bad, 119, *bad]


@each_way
def test_a_plain_pipeline_and_dicts(tmp_path, monkeypatch, many_portions, way):
    treat_as_large(monkeypatch, way)
    with new_pipeline() as p:
        read = p | ReadDocuments(documents(tmp_path / "in"))
        read | "Chunks" >> WriteToParquet(tmp_path / "chunks")
        read | ChunksToDicts() | DictsToChunks() | "Dicts" >> WriteToParquet(tmp_path / "dicts")
    texts = [f"text {n}" for n in range(300)]
    assert [row["text"] for row in rows_of(tmp_path / "chunks")] == texts
    assert sorted(row["text"] for row in rows_of(tmp_path / "dicts")) == sorted(texts)
    assert not list(tmp_path.glob("*/.beam-jobs"))


@pytest.mark.parametrize("kind", ["lmdb", "parquet", "limit"])
def test_the_launcher_reads_no_key_footer_or_record_of_a_store(
    tmp_path, monkeypatch, gcs, many_portions, kind
):
    rows, path = token_rows(200), tmp_path / "in" / kind
    path.parent.mkdir()
    if kind == "lmdb":
        codegeex_lmdb(path, rows)
    elif kind == "parquet":
        pq.write_table(pa.table({"text": list(map(str, rows))}), path, row_group_size=20)
    else:
        write_jsonl(path, [{"input_ids": ids.tolist()} for ids in rows])
    flags = {"format": "parquet"} | ({"limit": 150} if kind == "limit" else {})
    owner, name = {
        "lmdb": (lmdb_source, "local_database"),
        "parquet": (record_source, "open_parquet"),
        "limit": (RecordPortion, "read"),
    }[kind]
    events, read = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: events.append("read") or read(*given))
    runner, url = Watched(lambda _: events.append("submitted")), upload(path, f"{gcs}/{kind}")
    if kind == "parquet":  # which convert would take for a shard, and copy whole
        run_pipeline(lambda p: p | ReadDocuments(url) | WriteToParquet(tmp_path / "out"), runner)
    else:
        run("convert", runner, input=url, output=tmp_path / "out", **flags)
    assert events[:2] == ["submitted", "read"]
    assert len(rows_of(tmp_path / "out")) == flags.get("limit", 200)


def test_the_launcher_draws_no_row_of_a_mixture_in_a_store(tmp_path, monkeypatch, gcs):
    source = tmp_path / "source"
    run(
        "codegeex",
        input=codegeex_lmdb(tmp_path / "db", token_rows(50)),
        output=source,
        seq_length=7,
    )
    flags = {"weights": 1, "tokens": 300, "format": "parquet", "shuffle": True}
    run("mix", input=source, output=tmp_path / "local", **flags)
    events = []
    for name in ("draw", "deal_for"):
        read = getattr(mixture, name)
        monkeypatch.setattr(mixture, name, lambda *a, read=read: events.append("read") or read(*a))
    runner = Watched(lambda _: events.append("submitted"))
    run("mix", runner, input=upload(source, f"{gcs}/source"), output=tmp_path / "out", **flags)
    assert events[:2] == ["submitted", "read"]
    assert rows_of(tmp_path / "out") == rows_of(tmp_path / "local")


def test_finishing_a_first_publication_in_a_store_downloads_no_shard(tmp_path, monkeypatch, gcs):
    def stop_at_manifest(path, *others, **options):
        if path.name == "manifest.json":
            raise JobError("stopped")
        write(path, *others, **options)

    path, write = documents(tmp_path / "in"), storage.write_json
    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        patch.setattr(storage, "write_json", stop_at_manifest)
        run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(gcs))
    names, read = [], ObjectPath.read_bytes
    monkeypatch.setattr(
        ObjectPath, "read_bytes", lambda one, *span: names.append(one.name) or read(one, *span)
    )
    assert finish_interrupted_publish(locate(gcs))
    assert set(names) == {"publish.json", "manifest.json"}


def test_a_staged_plan_holds_no_credentials(tmp_path):
    path = ObjectPath(S3((("aws_secret_access_key", "MADE-UP-SECRET"),)), "bucket", "key")
    staged = StagedPickle.of([path, path / "more"], Target(tmp_path, (), make_identity("test", {})))
    (content,) = contents_of(tmp_path).values()
    assert b"bucket" in content and b"MADE-UP-SECRET" not in content
    assert unpickled(pickle.loads(pickle.dumps(staged))) == [path, path / "more"]


def test_the_workers_tell_what_they_found_in_the_keys(tmp_path, monkeypatch):
    paths = [write_lmdb(tmp_path / f"db{n}", {n + 5: ([1],), n + 6: ([2],)}) for n in range(6)]
    treat_as_large(monkeypatch, "cut by the workers")
    run_pipeline(lambda p: p | ReadFromLMDB(paths) | WriteToParquet(tmp_path / "out"))
    notices = [one for one in manifest_of(tmp_path / "out")["notices"] if "start at" in one]
    assert notices == [f"The keys of {path} start at {n + 5}." for n, path in enumerate(paths)]


def test_the_workers_try_a_sample_before_anything_is_staged(
    tmp_path, monkeypatch, many_portions, capsys
):
    treat_as_large(monkeypatch, "cut by the workers")
    monkeypatch.setattr("trainshards.inputs.read_task._FEWEST_RECORDS", 50)
    monkeypatch.setattr("trainshards.inputs.read_task._PORTIONS_TRIED", 2)
    path = write_jsonl(tmp_path / "in", [{"content": "a"}] * 5000)
    with pytest.raises(JobError, match="Hardly any record of a sample"):
        run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"))
    assert not list(tmp_path.glob("out/.beam-jobs/*/chunks"))
    run_pipeline(lambda p: p | ReadDocuments(documents(path)) | WriteToParquet(tmp_path / "out"))
    assert "unfinished work" not in capsys.readouterr().err


def test_the_graph_does_not_grow_with_the_input(tmp_path, monkeypatch):
    def size_for(files):
        (folder := tmp_path / f"in{files:04d}").mkdir()
        for number in range(files):
            documents(folder / f"{number:04d}.jsonl", 1)
        sizes = []

        def stop(graph):
            sizes.append(graph.ByteSize())
            raise JobError("measured")

        output = tmp_path / f"out{files:04d}"
        with pytest.raises(JobError, match="measured"):
            run_pipeline(
                lambda p: p | ReadDocuments(folder) | WriteToParquet(output), Watched(stop)
            )
        return sizes[0]

    monkeypatch.setattr(record_source, "portion_size", lambda _: 100)
    assert size_for(4500) < 1.02 * size_for(1100)


@each_way
@pytest.mark.parametrize("place", [0, 2, -1])
@pytest.mark.parametrize("copies", [0, 2])
def test_a_batch_that_is_lost_or_repeated_stops_the_job(
    tmp_path, monkeypatch, many_portions, way, place, copies
):
    def faulty(*arguments):
        sound = list(batches(*arguments))
        return [one for one in sound for _ in range(copies if one is sound[place] else 1)]

    batches, path = Reading.batches, documents(tmp_path / "in")
    treat_as_large(monkeypatch, way)
    monkeypatch.setattr(Reading, "batches", faulty)
    with pytest.raises(JobError, match="lost or repeated part of the input"):
        run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"))


def test_the_batches_of_many_files_are_staged_and_give_the_same_output(
    tmp_path, monkeypatch, many_portions
):
    for number in range(40):
        documents(tmp_path / f"in/{number}.jsonl", 5 + number)

    def write(output):
        staged = []
        runner = Watched(lambda _: staged.extend(output.glob(".beam-jobs/*/plans/*")))
        run_pipeline(lambda p: p | ReadDocuments(tmp_path / "in") | WriteToParquet(output), runner)
        return contents_of(output), len(staged)

    expected, staged_before = write(tmp_path / "few")
    monkeypatch.setattr("transforms.reading._MOST_FILES_IN_GRAPH", 10)
    found, staged = write(tmp_path / "many")
    assert found == expected
    assert staged_before == 0 and staged > 1


def test_a_staged_plan_that_was_replaced_is_not_unpickled(tmp_path, monkeypatch):
    def replace_plan(_):
        (plan,) = tmp_path.glob("out/.beam-jobs/*/plans/*")
        plan.write_bytes(pickle.dumps("another value"))

    treat_as_large(monkeypatch, WAYS[0])
    path, runner = documents(tmp_path / "in"), Watched(replace_plan)
    with pytest.raises(JobError, match="is not what this run wrote"):
        run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"), runner)


@pytest.mark.parametrize("link", ["run", "other/chunks", "other/merges/plan"])
def test_the_sweep_follows_no_link(tmp_path, monkeypatch, link):
    treat_as_large(monkeypatch, WAYS[0])
    (tmp_path / "mine/chunks/0").mkdir(parents=True)
    (tmp_path / "mine/chunks/0/thesis").write_text("mine")
    (place := tmp_path / "out/.beam-jobs" / link).parent.mkdir(parents=True)
    place.symlink_to(tmp_path / "mine")
    path = documents(tmp_path / "in")
    run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"))
    assert contents_of(tmp_path / "mine") == {"chunks/0/thesis": b"mine"}
    assert not (tmp_path / "out/.beam-jobs").exists()


def test_the_last_step_finds_no_chunk_left_to_remove(tmp_path, monkeypatch, many_portions):
    left, remove = [], two_pass.remove_staging

    def noting(output):
        left.append(list(output.glob(".beam-jobs/*/chunks/*")))
        remove(output)

    treat_as_large(monkeypatch, WAYS[0])
    monkeypatch.setattr(two_pass, "remove_staging", noting)
    path = documents(tmp_path / "in")
    run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"))
    assert left == [[]]


@each_way
def test_the_progress_of_reading_ends_at_the_whole(tmp_path, monkeypatch, many_portions, way):
    shares, update = [], Tracker.update

    def noting(tracker):
        reading = tracker.phase
        phase = update(tracker)
        shares.append((reading.done, reading.total))
        return phase

    treat_as_large(monkeypatch, way)
    monkeypatch.setattr(Tracker, "update", noting)
    path = documents(tmp_path / "in")
    run_pipeline(lambda p: p | ReadDocuments(path) | WriteToParquet(tmp_path / "out"))
    assert shares == [(pytest.approx(path.stat().st_size), path.stat().st_size)]
