import google_crc32c
import numpy as np
import pytest

from trainshards.formats.shard_files import ShardFolder


@pytest.mark.parametrize("seed", range(10))
def test_the_checksum_of_a_file_written_out_of_order_and_with_holes(tmp_path, seed):
    random, folder = np.random.default_rng(seed), ShardFolder(tmp_path)
    with folder.create("file") as file:
        for block in random.permutation(30)[:20].tolist():
            file.seek(block * 1000)
            file.write(random.bytes(500))
            file.write(random.bytes(random.choice([0, 7, 500])))
    assert folder.checksum("file") == google_crc32c.value((tmp_path / "file").read_bytes())
