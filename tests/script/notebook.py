"""A real notebook kernel, on sockets that are files of the test's folder."""

import contextlib
from pathlib import Path

from helpers import python_environment


@contextlib.contextmanager
def notebook():
    """Yields a function that runs a cell, and returns what it shows."""
    from jupyter_client import KernelManager

    def run(cell):
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text", "") + content.get("evalue", ""))

        client.execute_interactive(cell, output_hook=show, timeout=100)
        return "".join(shown)

    manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
    manager.start_kernel(env=python_environment(PYTHONUNBUFFERED="", IPYTHONDIR=str(Path.cwd())))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
