"""A local S3 server, and a proxy in front of it that drops connections."""

import logging
import secrets
import socket
import threading
from contextlib import contextmanager, suppress

import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer

HOST = "127.0.0.1"


def environment(port):
    """Return the variables with which S3 clients reach this port, and nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


class Proxy:
    """Forwards to a port. While `drops(chunk)` is true of a request's bytes, it hangs up."""

    def __init__(self, port):
        self._target, self._listener = port, socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.drops = lambda chunk: False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection((HOST, self._target))
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_request):
        with suppress(OSError):
            while (chunk := source.recv(2**16)) and not (is_request and self.drops(chunk)):
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


@contextmanager
def serving():
    """Yield the URL of an empty bucket, and the proxy through which `s3://` reaches it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(HOST, 0, verbose=False)
    server.start()
    proxy = Proxy(server.get_host_and_port()[1])
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment(proxy.port).items():
                patch.setenv(name, value)
            patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://{HOST}:{proxy.port}"})
            patch.setattr(s3fs.S3FileSystem, "retries", 1)  # So that treadle's own are tested.
            fsspec.filesystem("s3").mkdir(bucket := f"bucket-{secrets.token_hex(4)}")
            yield f"s3://{bucket}", proxy
    finally:
        proxy.close()
        server.stop()
