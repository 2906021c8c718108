import pytest

from tests.support import servers


@pytest.fixture(scope="package")
def moto():
    import boto3

    port = servers.free_port()
    with servers.serving(port, "moto.server", "-H", servers.LOOPBACK, "-p", port):
        endpoint = f"http://{servers.LOOPBACK}:{port}"
        boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="bucket")
        yield endpoint
