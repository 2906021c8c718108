"""A portable runner gives a worker's error back as text, in which ours must be found."""

import traceback

import apache_beam as beam
import pytest

from tests.support.jobs import run_pipeline
from trainshards.errors import DamagedFileError, JobError, UsageError
from trainshards.sink.staging.chunk_file import DamagedChunkError


class FailingRunner(beam.runners.PipelineRunner):
    """Fails as a job server does, with the text of a worker's traceback."""

    text = ""

    def run_pipeline(self, pipeline, options):
        raise RuntimeError(f"Traceback ...\n{self.text}")


def fail_with(text, monkeypatch):
    monkeypatch.setattr(FailingRunner, "text", text)
    flags = {"environment_type": "EXTERNAL", "environment_config": "unused"}
    run_pipeline(lambda p: p | beam.Create([1]), f"{__name__}.FailingRunner", flags)


@pytest.mark.parametrize("kind", [JobError, UsageError, DamagedFileError, DamagedChunkError])
def test_our_words_are_taken_from_the_traceback(kind, monkeypatch):
    error = kind.__new__(kind, "The cause.\nThe remedy. [while running 'Write']")
    with pytest.raises(JobError, match=r"^The cause\.\nThe remedy\.$"):
        fail_with("".join(traceback.format_exception_only(error)), monkeypatch)


def test_another_error_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match=r"^Traceback \.\.\.\nKeyError"):
        fail_with("KeyError: 'a' [while running 'Write']", monkeypatch)
