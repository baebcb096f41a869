"""SeaweedFS as a real S3 server, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

WEED = os.environ.get("OTX_WEED") or shutil.which("weed")
KEY, SECRET = "test-access-key", "test-secret-0123456789"
_SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self, folder):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2 * len(_SERVICES))]
            ports = [each.getsockname()[1] for each in sockets]
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{service}.port{kind}" for kind in ("", ".grpc") for service in _SERVICES]
        self.folder, self.process = folder, None
        self.command = [
            WEED,
            "server",
            "-s3",
            f"-dir={folder}",
            "-s3.config=s3.json",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
        ]
        self.command += [
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=16",
            "-volume.max=50",
        ]
        self.command += [
            "-volume.minFreeSpace=0",
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[3]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        """Returns once the bucket `runs` can be written. The environment must be set."""
        import s3fs

        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        files = s3fs.S3FileSystem(skip_instance_cache=True, config_kwargs={"retries": {"max_attempts": 1}})
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(Exception):
                files.makedirs("runs", exist_ok=True)
                files.pipe_file("runs/ready", os.urandom(2048))
                return
            time.sleep(0.2)
        raise AssertionError((self.folder / "log").read_text()[-3000:])

    def stop(self):
        self.process.kill()
        self.process.wait()
