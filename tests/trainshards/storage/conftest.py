import pytest

from tests.support import servers
from trainshards.storage.s3 import S3


@pytest.fixture(scope="package")
def moto():
    port = servers.free_port()
    with servers.serving(port, "moto.server", "-H", servers.LOOPBACK, "-p", port):
        endpoint = f"http://{servers.LOOPBACK}:{port}"
        S3((("endpoint_url", endpoint),))._client.create_bucket(Bucket="bucket")
        yield endpoint
