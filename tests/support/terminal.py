"""Runs the program on a pseudo-terminal, and reads the frames that it draws."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import unicodedata

from .system import PROGRAM

FRAME = re.compile(r"\x1b\[H(.*?)\x1b\[\?2026l", re.S)
WIPE = "\x1b[K"


def display_width(line):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


class Terminal:
    def __init__(self, *arguments, columns=120, rows=40, **env):
        self._ours, self._theirs = pty.openpty()
        self._received = b""
        self.resize(columns, rows)
        self.modes_before = self.modes()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", PROGRAM, *arguments],
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **env},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    def modes(self):
        return termios.tcgetattr(self._theirs)

    def resize(self, columns, rows):
        self._rows = rows
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def output(self, wait=0):
        """All that it has written so far."""
        while select.select([self._ours], [], [], wait)[0]:
            self._received += os.read(self._ours, 1 << 16)
            wait = 0
        return self._received.decode(errors="replace")

    def frame_with(self, text):
        """The lines of the last frame without colours, once it fills the screen and has `text`."""
        for _ in range(600):
            *_, frame = "", *FRAME.findall(self.output(0.1))
            lines = re.sub(r"\x1b\[\d+m|[\r\n]", "", frame).split(WIPE)[1:]
            if len(lines) == self._rows and any(text in line for line in lines):
                return lines
        raise AssertionError(f"no frame has {text!r}: {frame!r}")
