"""Runs chat templates, which are programs that come with downloads.

Jinja's sandbox keeps them from objects and files, but not from looping for ever or from filling the memory. So they run
in a process of their own, whose time and memory the system limits. That process is `_chat_worker.py`.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

SECONDS = 5.0  # of CPU time, for one conversation
MEMORY_BYTES = 1_000_000_000


class TemplateError(Exception):
    pass


class ChatTemplate:
    def __init__(self, source: str, longest: int) -> None:
        """`longest` is the most characters that it may write."""
        self._source, self._longest = source, longest
        self._idle: list[_Worker] = []  # threads that render at the same time each get their own

    def render(self, variables: Mapping[str, Any]) -> str:
        return str(self._ask(variables)["text"])

    def variables(self) -> frozenset[str]:
        """The names that it reads."""
        return frozenset(self._ask(None)["names"])

    def _ask(self, variables: Mapping[str, Any] | None) -> Any:
        request = json.dumps((self._source, variables, SECONDS, self._longest), default=_plain).encode() + b"\n"
        worker = self._take_worker()
        answer = worker.ask(request)
        # Put back only after a whole answer, so that no later call reads the rest of an interrupted one.
        self._idle.append(worker)
        if "error" in answer:
            raise TemplateError(answer["error"])
        return answer

    def _take_worker(self) -> "_Worker":
        with suppress(IndexError):
            if (worker := self._idle.pop()).parent == os.getpid():
                return worker
        return _Worker()


def _plain(value: object) -> object:
    if not isinstance(value, Mapping):
        raise TemplateError(f"messages and variables must be plain data, not {type(value).__name__}")
    return dict(value)


class _Worker:
    def __init__(self) -> None:
        self.parent = os.getpid()
        script = Path(__file__).with_name("_chat_worker.py")
        words = [sys.executable, "-I", "-S", str(script), str(MEMORY_BYTES), *map(str, sys.path)]
        # In its own session, so that the Ctrl-C which cuts an answer short does not reach it.
        self._process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        weakref.finalize(self, _stop, self._process, self.parent)

    def ask(self, request: bytes) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        if line := self._process.stdout.readline():
            return json.loads(line)
        if self._process.wait() == -signal.SIGPROF:
            raise TemplateError(f"it was stopped at the limit of {SECONDS:g} seconds")
        raise TemplateError(f"its process ended with the status {self._process.returncode}")


def _stop(process: "subprocess.Popen[bytes]", parent: int) -> None:
    if os.getpid() == parent:
        process.kill()
        process.communicate()
