"""Closes channel ends and groups when a multiprocessing worker ends, as a normal exit does.

A forked worker ends with `os._exit`, which its peers would take for a death.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Protocol

from . import _core
from ._errors import Error

_FORKING_MODULES = "multiprocessing.popen_fork", "multiprocessing.forkserver"
#: The ids of `sys.monitoring` that are not set aside for debuggers, profilers and the like.
_UNASSIGNED_TOOLS = 4, 3


class _Member(Protocol):
    def _close_at_exit(self, failed: bool) -> None: ...


def is_failure(error: object) -> bool:
    """Whether a `with` block that `error` ended has left its work unfinished."""
    is_orderly = isinstance(error, SystemExit) and not error.code
    return not (error is None or is_orderly or isinstance(error, GeneratorExit))


class _Members:
    def __init__(self) -> None:
        self._open: weakref.WeakValueDictionary[int, _Member] = weakref.WeakValueDictionary()
        self._armed_in: int | None = None
        self._follows_forks = False

    def add(self, member: _Member) -> None:
        self._open[id(member)] = member
        # Every worker has imported it, and no other process needs to.
        util = sys.modules.get("multiprocessing.util")
        if util is None or self._armed_in == os.getpid():
            return
        if not self._follows_forks:
            # A worker drops its finalizers as it starts, which is after it imports its main module.
            self._follows_forks = True
            util.register_after_fork(self, _Members._arm)
        self._arm()

    def note_crash(self) -> None:
        """An exception that ends the program is a failure of every sender that is still open."""
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            self._fail_senders()

    def _fail_senders(self) -> None:
        for reference in self._open.valuerefs():
            if isinstance(member := reference(), _core.Sender):
                member._note_failure()

    def _arm(self) -> None:
        self._armed_in = os.getpid()
        multiprocessing = sys.modules["multiprocessing"]
        if multiprocessing.parent_process() is not None:
            # The lowest priority runs last, and other finalizers may still send.
            multiprocessing.util.Finalize(None, self._on_exit, exitpriority=-sys.maxsize)
            _on_uncaught(multiprocessing.process.BaseProcess._bootstrap, self._fail_senders)

    def _on_exit(self) -> None:
        failed = not isinstance(sys.exc_info()[1], SystemExit | None)
        if not failed and not _was_forked():
            return  # Its exit is a normal one, whose handlers may still send.
        if _other_thread() is None:
            self._close_all(failed)
        else:
            # The worker waits for its threads only after its finalizers.
            threading.Thread(target=self._close_all, args=(failed,), daemon=False).start()

    def _close_all(self, failed: bool) -> None:
        while (thread := _other_thread()) is not None:
            thread.join()
        for reference in self._open.valuerefs():
            if (member := reference()) is not None:
                with contextlib.suppress(Error):  # A close that fails has told the peers.
                    member._close_at_exit(failed)


def _on_uncaught(bootstrap: FunctionType, callback: Callable[[], None]) -> None:
    """Calls back while a worker prints its exception, which still keeps the senders alive.

    From Python 3.12.4 on, the finalizers run only once that exception is gone.
    """
    if sys.version_info >= (3, 12):

        def on_call(code: CodeType, *_call: object) -> None:
            _, error, trace = sys.exc_info()
            if trace and trace.tb_frame.f_code is code and not isinstance(error, SystemExit):
                callback()

        for tool in _UNASSIGNED_TOOLS:
            with contextlib.suppress(ValueError):  # Another tool has it, or a parent that forked.
                sys.monitoring.use_tool_id(tool, __name__)
            if sys.monitoring.get_tool(tool) == __name__:
                sys.monitoring.register_callback(tool, sys.monitoring.events.CALL, on_call)
                sys.monitoring.set_local_events(
                    tool, bootstrap.__code__, sys.monitoring.events.CALL
                )
                return


def _was_forked() -> bool:
    """The start method cannot tell, since a worker may set another for workers of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in _FORKING_MODULES:
        frame = frame.f_back
    return frame is not None


def _other_thread() -> threading.Thread | None:
    """One that the process's exit waits for."""
    ours = threading.main_thread(), threading.current_thread()
    others = (it for it in threading.enumerate() if it not in ours)
    return next((it for it in others if not it.daemon and it.is_alive()), None)


_members = _Members()
close_at_worker_exit = _members.add
atexit.register(_members.note_crash)
