"""A real kernel, driven as a front end drives it."""

import json
import os
import queue
import re
import sys
import time
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager

PATIENCE = 100


@dataclass
class Result:
    outputs: list = field(default_factory=list)  # iopub messages
    prompts: list = field(default_factory=list)
    reply: dict = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def error(self):
        return self.reply.get("ename")

    def contents(self, *kinds):
        return [message["content"] for message in self.outputs if message["msg_type"] in kinds]

    @property
    def printed(self):
        return "".join(content["text"] for content in self.contents("stream"))

    @property
    def displays(self):
        return [content["data"] for content in self.contents("display_data", "update_display_data", "execute_result")]

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.reply.get("traceback", [])))

    @property
    def text(self):
        """All that a user would read."""
        return "\n".join([self.printed, *(data.get("text/plain", "") for data in self.displays), self.traceback])


class Kernel:
    def __init__(self, cwd=None, env=None, python=sys.executable, load=True):
        self.manager = KernelManager(transport="tcp", ip="127.0.0.1")
        self.manager.kernel_spec.argv[0] = python
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        inherited["PATH"] = os.path.dirname(python) + os.pathsep + inherited["PATH"]
        self.manager.start_kernel(cwd=cwd and str(cwd), env={**inherited, **(env or {})})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        if load:
            self.ok("%load_ext nbdist")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code, answers=None, on=None, patience=PATIENCE):
        """`answers` are typed at prompts; a callable among them is called instead.

        `on` maps text to a callable that is called once, when the cell has printed that text.
        """
        result, answers, on = Result(), answers and list(answers), dict(on or {})
        started = time.monotonic()
        request = self.client.execute(code, allow_stdin=answers is not None, stop_on_error=False)
        try:
            self._follow(request, code, result, answers, on, started + patience)
        except BaseException:
            self.interrupt()  # or every later test on this kernel would wait behind the cell
            raise
        result.seconds = time.monotonic() - started
        result.reply = self._reply_to(request)
        return result

    def _follow(self, request, code, result, answers, on, deadline):
        while True:
            assert time.monotonic() < deadline, f"The cell did not end:\n{code}\n{result.printed}"
            try:
                message = self.client.get_iopub_msg(timeout=0.02)
            except queue.Empty:
                self._answer(result, answers)
                continue
            if message["parent_header"].get("msg_id") != request:
                continue
            if message["content"].get("execution_state") == "idle":
                break
            result.outputs.append(message)
            for text in [text for text in on if text in result.printed]:
                on.pop(text)()

    def _answer(self, result, answers):
        if answers is not None and self.client.stdin_channel.msg_ready():
            result.prompts.append(self.client.get_stdin_msg()["content"]["prompt"])
            assert answers, f"Unexpected prompt {result.prompts[-1]!r} after:\n{result.printed}"
            answer = answers.pop(0)
            answer() if callable(answer) else self.client.input(answer)

    def _reply_to(self, request):
        while (reply := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    def ok(self, code, **options):
        result = self.run(code, **options)
        assert result.ok, result.text
        return result

    def fails(self, code, **options):
        result = self.run(code, **options)
        assert not result.ok, result.text
        return result

    def value(self, expression):
        """A JSON value from the kernel's own namespace. Leaves the execution count alone."""
        wrapped = f"type('J', (), {{'__repr__': lambda _, v=({expression}): __import__('json').dumps(v)}})()"
        request = self.client.execute("", silent=True, user_expressions={"value": wrapped})
        answer = self._reply_to(request)["user_expressions"]["value"]
        assert answer["status"] == "ok", "\n".join(answer["traceback"])
        return json.loads(answer["data"]["text/plain"])

    def pull(self, expression):
        return self.value(f"get_ipython().run_line_magic('dist_pull', {expression!r})")

    def report(self):
        return self.value("__import__('nbdist').last_report().to_dict()")

    def complete(self, code):
        return self._reply_to(self.client.complete(code))["matches"]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def assert_healthy(self):
        """Nothing stale pairs with the next cell's collectives or transfers."""
        self.ok(HEALTH_CHECK)
        assert self.report()["findings"] == []


HEALTH_CHECK = """%%distributed
ones_ = torch.ones(1)
dist.all_reduce(ones_)
assert ones_.item() == world_size, ones_
token_ = torch.tensor([40.0 + rank])
if rank == 0:
    dist.recv(token_, src=1)
    assert token_.item() == 41, token_
elif rank == 1:
    dist.send(token_, dst=0)
"""
