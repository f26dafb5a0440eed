"""A real reverse proxy: nginx on loopback, with its default limits and buffering."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.server import wait_until

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /models/mine/ {{ proxy_pass {upstream}/; }}
        location /models/mine/v1/ {{
            if (-f "{folder}/502") {{ return 502; }}
            if (-f "{folder}/503") {{ return 503; }}
            proxy_pass {upstream}/v1/;
        }}
    }}
}}
"""


@contextmanager
def proxying(upstream, folder):
    """Yield the URL, with a path, of `upstream`. While `folder` has a file named 502 or 503, `/v1` gets that status."""
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not nginx:
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, upstream=upstream, folder=folder))
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)  # written once it listens
            assert process.poll() is None, "nginx did not start"
            yield f"http://127.0.0.1:{port}/models/mine"
        finally:
            process.terminate()
