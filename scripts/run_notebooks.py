"""Run tutorials on real kernels and print their output. With --save, also write it into them.

A cell tagged `raises-exception` must fail, and no other may. Its metadata may hold, under `nbdist`,
`answers` to type at its prompts and `interrupt_after`, a text upon which to press the stop button. A cell
with answers must pass; its tag is for runners that cannot type them.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import re
import site
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.manager import KernelManager

_PATIENCE = 900
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Run:
    def __init__(self, python: str, folder: str) -> None:
        self._manager = KernelManager()
        self._manager.kernel_spec.argv[0] = python
        self._manager.kernel_spec.argv.append("--IPKernelApp.log_level=ERROR")
        path = os.path.dirname(python) + os.pathsep + os.environ["PATH"]
        self._manager.start_kernel(cwd=folder, env={**os.environ, "PATH": path})
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_PATIENCE)

    def close(self) -> None:
        self._client.stop_channels()
        self._manager.shutdown_kernel()

    def execute(self, cell: Any) -> None:
        script = cell.metadata.get("nbdist", {})
        answers, interrupt_after = list(script.get("answers", [])), script.get("interrupt_after")
        request = self._client.execute(cell.source, allow_stdin=bool(answers), stop_on_error=False)
        cell.outputs, displays = [], {}
        for message in self._messages(request):
            kind, content = message["msg_type"], message["content"]
            if kind == "input_request":
                _print(cell, "stdout", f"{content['prompt']}{answers[0]}\n")
                self._client.input(answers.pop(0))
            elif kind == "execute_input":
                cell.execution_count = content["execution_count"]
            elif kind == "stream":
                _print(cell, content["name"], content["text"])
                if interrupt_after and interrupt_after in content["text"]:
                    interrupt_after = self._manager.interrupt_kernel()
            elif kind == "update_display_data":
                displays.get(content["transient"]["display_id"], {})["data"] = content["data"]
            elif kind in ("display_data", "execute_result", "error"):
                cell.outputs.append(nbformat.v4.output_from_msg(message))
                displays[content.get("transient", {}).get("display_id")] = cell.outputs[-1]
        # A widget's state is not saved, and its static form reads the same everywhere.
        for output in cell.outputs:
            output.get("data", {}).pop(_WIDGET, None)
        cell.outputs = [output for output in cell.outputs if "data" not in output or any(output["data"].values())]

    def _messages(self, request: str) -> Iterator[dict[str, Any]]:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            try:
                message = self._client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                if self._client.stdin_channel.msg_ready():
                    yield self._client.get_stdin_msg()
                continue
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message
        raise TimeoutError(f"A cell ran for more than {_PATIENCE} s.")


def _print(cell: Any, stream: str, text: str) -> None:
    if cell.outputs and cell.outputs[-1].get("name") == stream:
        cell.outputs[-1]["text"] += text
    else:
        cell.outputs.append(nbformat.v4.new_output("stream", name=stream, text=text))


def text_of(cell: Any) -> str:
    parts = (
        output.get("text") or "\n".join(output.get("traceback", [])) or output["data"].get("text/plain", "")
        for output in cell.outputs
    )
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(part.rstrip("\n") for part in parts))


def run(path: Path, python: str = sys.executable) -> Any:
    """The notebook with fresh outputs, and none of this machine's names in them."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Run(python, folder)) as kernel:
        for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
            kernel.execute(cell)
            print(f"\nIn [{cell.execution_count}]: " + cell.source.replace("\n", "\n        "))
            print(f"\n{text_of(cell)}" if cell.outputs else "", flush=True)
            failed = any(output.output_type == "error" for output in cell.outputs)
            answered = "answers" in cell.metadata.get("nbdist", {})
            if failed != ("raises-exception" in cell.metadata.get("tags", []) and not answered):
                raise SystemExit(f"{path.name}: cell {cell.execution_count} {'failed' if failed else 'should fail'}.")
    text = nbformat.writes(notebook)
    places = [*site.getsitepackages(), os.path.dirname(os.__file__), os.path.realpath(folder), folder, Path.home()]
    for place in places:
        text = text.replace(f"{place}/", "")
    return nbformat.reads(
        re.sub(rf"(?:(?<=on )|(?<=from )|(?<=>)){re.escape(socket.gethostname())}\b", "localhost", text), as_version=4
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    parser.add_argument("notebooks", nargs="+", type=Path)
    arguments = parser.parse_args()
    for path in arguments.notebooks:
        notebook = run(path)
        if arguments.save:
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
