"""Child processes that do not outlive the sweep."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

_LAUNCHER = "SB3_EXT_LAUNCHER_PID"


def _kill_with_descendants(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Children:
    """Runs commands from any number of threads, until it is stopped."""

    def __init__(self) -> None:
        self.stopped = False
        self._lock = threading.Lock()
        self._started: list[subprocess.Popen] = []

    def run(self, command: list[str], variables: dict[str, str], **kwargs: Any) -> int | None:
        """The command's exit status, or None once stopped.

        :param variables: added to the environment
        """
        with self._lock:
            if self.stopped:
                return None
            process = subprocess.Popen(command, env=os.environ | variables | {_LAUNCHER: str(os.getpid())}, **kwargs)
            self._started.append(process)
        status = process.wait()
        return None if self.stopped else status

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
        for process in self._started:
            if process.poll() is None:
                _kill_with_descendants(process.pid)
                process.wait()


def exit_with_launcher() -> None:
    """For a child to call. A launcher that is killed, as Ray's workers are, has no chance to stop it."""
    if _LAUNCHER not in os.environ:
        return
    pid = int(os.environ.pop(_LAUNCHER))

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)
            while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        _kill_with_descendants(os.getpid())

    threading.Thread(target=watch, daemon=True).start()
