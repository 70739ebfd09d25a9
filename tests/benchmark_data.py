"""File writers, an HTTP server and other helpers for the tests of the benchmark environments."""

import functools
import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import apply_actions

SAMPLES_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"
needs_samples = pytest.mark.skipif(not SAMPLES_DIRECTORY.is_dir(), reason="the benchmark samples are absent")


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_json_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_parquet(path, records):
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    return path


def collect_agent_inputs(env, task, actions):
    "Return every input of the agent and the gate in the episode of `actions` on `task`."
    states = [apply_actions(env, task, *actions[:length]) for length in range(len(actions) + 1)]
    inputs = [(state.observation, state.actions, state.forms, state.evidence, state.signals) for state in states]
    return env.instructions, env.demonstration, inputs


@contextmanager
def serve_directory(directory):
    """Serve `directory` on the loopback interface. Yield the base URL and the list of the paths served.

    The body of a file with `truncated` in its name ends early, and `/redirect/NAME` redirects to `/NAME`.
    """
    served_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/redirect/"):
                super().do_GET()
                return
            self.send_response(302)
            self.send_header("Location", self.path.removeprefix("/redirect"))
            self.send_header("Content-Type", "text/html")
            self.end_headers()

        def copyfile(self, source, destination):
            served_paths.append(self.path)
            destination.write(source.read(3 if "truncated" in self.path else -1))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", served_paths
        finally:
            server.shutdown()
