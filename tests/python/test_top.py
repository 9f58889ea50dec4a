"""`tensorshm top`."""

import os
import re
import signal
import threading

import pytest

import tensorshm
from support.peers import eventually
from support.system import cli, daemon_pid, stopped_server
from support.terminal import Terminal, display_width

MIB = 1 << 20
RESTORED = "\x1b[?7h\x1b[?25h\x1b[?1049l"


def sections(text):
    """Each table's rows as lists of cells, by its first title."""
    tables = [
        [re.split("  +", line) for line in part.splitlines()] for part in text.split("\n\n")[1:]
    ]
    return {table[0][0]: table[1:] for table in tables}


def test_off_a_terminal_it_prints_one_plain_frame(store):
    store.put("small", b"1", device="cpu")
    store.put("weights", bytes(2 * MIB), device="cpu")
    held = store.get("weights")
    store.put("weights", bytes(3 * MIB), device="cpu")
    text = cli(store.directory, "top").stdout
    tables = sections(text)
    assert "\x1b" not in text and list(tables) == ["DEVICE", "ENTRY", "OLD VERSION OF"]
    assert tables["DEVICE"][0][:5] == ["cpu", "3.0 MiB", "2.0 MiB", "0 B", "5.0 MiB"]
    assert re.search(r"\[#+!+ *\]", text)
    assert [row[:2] for row in tables["ENTRY"]] == [["weights", "2"], ["small", "1"]]
    ((*old, holder),) = tables["OLD VERSION OF"]
    assert old == ["weights", "1", "1", "2.0 MiB", "cpu"] and holder.startswith(f"{os.getpid()} (")
    held.close()
    assert "OLD VERSION OF" not in sections(cli(store.directory, "top").stdout)


def test_off_a_terminal_it_fails_without_a_daemon_and_starts_none(directory):
    assert "no daemon" in cli(directory, "top", status=1).stderr
    assert daemon_pid(directory) is None


def test_only_a_busy_channel_has_a_rate(store):
    done = threading.Event()

    def stream():
        while not done.wait(0.001):
            busy.send(bytes(1024))
            rx.recv().close()

    busy, idle = (store.sender(name, device="cpu", capacity=MIB) for name in ("busy", "idle"))
    rx = store.receiver("busy")
    idle.send(b"1")
    thread = threading.Thread(target=stream)
    thread.start()
    try:
        # On a loaded machine, the sender may get no turn during one look.
        looks = (sections(cli(store.directory, "top").stdout)["CHANNEL"] for _ in range(100))
        first, second = next(rows for rows in looks if rows[0][1] != "0")
    finally:
        done.set()
        thread.join()
    assert first[0] == "busy" and first[2] != "0 B"
    assert second[:4] == ["idle", "0", "0 B", "1 of 32"]


def test_a_frame_fits_each_size_that_the_window_takes(store):
    for number in range(30):
        store.put(f"{'模型' * 20}/\u202e/{number}", bytes(number + 1), device="cpu")
    _held = store.get(store.list()[0].name)
    store.remove(_held.name)
    with Terminal("top", "--dir", store.directory, columns=200, rows=50) as terminal:
        assert sum("/\\u202e/" in line for line in terminal.frame_with("PINNED BY")) == 30
        for columns, rows in [(80, 24), (41, 16), (33, 7), (9, 5), (2, 2), (1, 1)]:
            terminal.resize(columns, rows)
            lines = terminal.frame_with("")
            assert max(map(display_width, lines)) <= columns
            if rows >= 16:
                text = "\n".join(lines)
                shown = len(re.findall(r"\.\.\..*/\d+ ", text)) - 1
                assert f"and {29 - shown} more" in text and "/29 " in text
                assert re.search(r"cpu .*\[#! +\]", text) and "PINNED BY" in text
        assert "\u202e" not in terminal.output()


@pytest.mark.parametrize(
    ("end", "status"), [("q", 0), ("\x03", 0), (signal.SIGTERM, -15), (signal.SIGHUP, -1)]
)
def test_it_leaves_the_terminal_as_it_was(directory, end, status):
    with Terminal("top", "--dir", directory) as terminal:
        terminal.frame_with("waiting for a daemon")
        assert terminal.modes() != terminal.modes_before
        terminal.type(end) if isinstance(end, str) else terminal.process.send_signal(end)
        assert terminal.process.wait(60) == status
        assert eventually(lambda: terminal.output().endswith(RESTORED))
        assert terminal.modes() == terminal.modes_before


def test_ctrl_z_gives_the_terminal_back_until_it_goes_on(directory):
    with Terminal("top", "--dir", directory) as terminal:
        terminal.frame_with("waiting for a daemon")
        terminal.type("\x1a")  # With no shell to resume it, the kernel lets it go on at once.
        assert eventually(lambda: RESTORED + "\x1b[?1049h" in terminal.output())
        terminal.type("q")
        assert terminal.process.wait(60) == 0 and terminal.modes() == terminal.modes_before


def test_ctrl_c_works_while_the_daemon_does_not_answer(store):
    with stopped_server(store.directory), Terminal("top", "--dir", store.directory) as terminal:
        assert terminal.output(60).startswith("\x1b[?1049h")
        terminal.type("\x03")
        assert terminal.process.wait(60) == 0
        assert eventually(lambda: terminal.output().endswith(RESTORED))


def test_it_picks_up_a_daemon_that_starts_later(directory):
    with Terminal("top", "--dir", directory, NO_COLOR="1") as terminal:
        terminal.frame_with("waiting for a daemon")
        with tensorshm.connect(directory) as store:
            store.put("late", b"1", device="cpu")
        terminal.frame_with("late")
        assert not re.search(r"\x1b\[\d+m", terminal.output())
