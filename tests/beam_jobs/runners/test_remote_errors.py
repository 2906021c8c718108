"""A portable runner gives a worker's error back as text, in which ours must be found."""

import traceback

import pytest

from beam_jobs.runners.portable import _OUR_ERROR
from trainshards.errors import DamagedFileError, JobError, UsageError
from trainshards.sink.staging.chunk_file import DamagedChunkError


@pytest.mark.parametrize("kind", [JobError, UsageError, DamagedFileError, DamagedChunkError])
def test_our_words_are_taken_from_the_traceback(kind):
    error = kind.__new__(kind, "The cause.\nThe remedy. [while running 'Write']")
    text = "Traceback ...\n" + "".join(traceback.format_exception_only(error))
    assert _OUR_ERROR.match(text)[1] == "The cause.\nThe remedy."


def test_another_error_keeps_its_traceback():
    assert not _OUR_ERROR.match("Traceback ...\nKeyError: 'a' [while running 'Write']")
