"""mlflow's own servers, and a mock of one, on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from mlflow.exceptions import HTTP_STATUS_TO_ERROR_CODE

_OPENER_WITHOUT_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def start_mlflow_server(working_directory, *arguments):
    """Start `mlflow ...` on a free port, and yield a function that waits until it is ready and returns its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log_file = working_directory / f"{port}.log"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # mlflow runs uvicorn from PATH
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # several more processes, which tracking does not need
    }
    command = [sys.executable, "-m", "mlflow", *arguments, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with log_file.open("w") as output:
        process = subprocess.Popen(
            command, cwd=working_directory, env=environment, stdout=output, stderr=output, start_new_session=True
        )

    def wait_for_url():
        for _ in range(1500):
            with suppress(OSError), _OPENER_WITHOUT_PROXY.open(f"http://127.0.0.1:{port}/health", timeout=5):
                return f"http://127.0.0.1:{port}"
            assert process.poll() is None, log_file.read_text()
            time.sleep(0.2)
        raise TimeoutError(log_file.read_text())

    try:
        yield wait_for_url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def start_failing_server(status):
    """Yield the URL of a server that responds to every request with this HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"error_code": HTTP_STATUS_TO_ERROR_CODE[status], "message": "Try again later."}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def post_request(url, body):
    """Return the response's records, parsed as strict JSON."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    request = urllib.request.Request(f"{url}/invocations", json.dumps(body, default=str).encode())
    request.add_header("Content-Type", "application/json")
    with _OPENER_WITHOUT_PROXY.open(request, timeout=120) as response:
        return json.loads(response.read(), parse_constant=reject_constant)["predictions"]
