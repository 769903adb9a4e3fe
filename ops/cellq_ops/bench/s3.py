"""A real S3 server, SeaweedFS, which workers, Litestream and jobs all reach through the counting proxy."""

import secrets
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from cellq_core.errors import SetupError
from cellq_ops.bench.programs import HOST, free_port, is_listening, run_to_end, running
from cellq_ops.bench.proxy import Proxy, start_proxy

_BUCKET = "bench"
_REGION = "us-east-1"
# SeaweedFS also listens this far above each of its ports.
_TWIN_PORT = 10_000


@dataclass(frozen=True)
class S3:
    proxy: Proxy
    keys: dict[str, str]

    def new_cluster_env(self) -> dict[str, str]:
        """Leads a stack to a prefix of its own."""
        options = f"endpoint=http://{HOST}:{self.proxy.port}&region={_REGION}"
        return self.keys | {"CELLQ_BUCKET_URL": f"s3://{_BUCKET}/{secrets.token_hex(4)}?{options}"}


def _free_twin_port() -> int:
    while True:
        with suppress(OSError):
            # Below the range of outgoing connections, which could take a port before SeaweedFS does.
            return free_port(free_port(_TWIN_PORT * 2 + secrets.randbelow(_TWIN_PORT)) - _TWIN_PORT)


@asynccontextmanager
async def start_s3(folder: Path) -> AsyncIterator[S3]:
    if not (weed := shutil.which("weed")):
        raise SetupError("The bucket measures need SeaweedFS: put its `weed` on PATH.")
    key, secret = secrets.token_hex(8), secrets.token_hex(16)
    env = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
    ports = {name: _free_twin_port() for name in ("master", "volume", "filer", "s3")}
    home = folder / "seaweedfs"
    home.mkdir(0o700)
    command = [
        *(weed, "server", f"-dir={home}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"),
        *("-volume.minFreeSpace=100MiB", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}.port={port}" for name, port in ports.items()),
    ]
    store = S3Store(
        _BUCKET,
        endpoint=f"http://{HOST}:{ports['s3']}",
        region=_REGION,
        access_key_id=key,
        secret_access_key=secret,
        client_options={"allow_http": True},
    )

    def takes_writes() -> bool:
        with suppress(BaseError, FileNotFoundError):
            return bool(store.put("probe", bytes(4096)))
        return False

    async with AsyncExitStack() as started:
        for name, port in ports.items():
            # SeaweedFS makes these sockets whatever its folder, and leaves them behind.
            started.callback(Path(f"/tmp/seaweedfs-{name}-grpc-{port + _TWIN_PORT}.sock").unlink, True)
        server = await started.enter_async_context(running(command, home / "weed.log", env, signal.SIGKILL))
        await server.wait_until(lambda: is_listening(ports["s3"]))
        script = home / "script"
        script.write_text(f"s3.bucket.create -name {_BUCKET}\n")
        with script.open() as lines:
            shell = [weed, "shell", f"-master={HOST}:{ports['master']}"]
            await run_to_end(shell, home / "weed-shell.log", stdin=lines)
        await server.wait_until(takes_writes)
        async with start_proxy(ports["s3"]) as proxy:
            yield S3(proxy, env)
