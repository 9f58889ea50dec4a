"""Draws the README's chart: make -s bench | python scripts/chart.py > docs/speed.svg."""

import re
import sys
from collections.abc import Iterator
from html import escape

#: How a row of the benchmark's table starts, and what to call its work and its first peer.
BARS = [
    ("`get`, 10,000", "open 10,000 tensors", "PyTorch IPC"),
    ("`get`, 291", "open a 16 GB model", "PyTorch IPC"),
    ("frames, Python", "stream 1080p frames", "torch.multiprocessing.Queue"),
    ("`load`,", "load a checkpoint", "safetensors"),
    ("pool: allocate and free, one", "allocate and free", "cudaMallocAsync"),
    ("`put` and `refresh`", "update an engine's weights", "PyTorch IPC and a copy"),
    ("`all_reduce` of 4 KiB on cuda, 2 ranks, each", "all-reduce 4 KiB", "gloo"),
]
WIDTH, LEFT, LONGEST, ROW = 760, 200, 400, 30


def speed_ups(lines: list[str]) -> Iterator[tuple[float, str, str]]:
    for start, work, peer in BARS:
        rows = "\n".join(line for line in lines if line.startswith(f"| {start}"))
        if found := re.search(r": ([\d.]+)x", rows):
            yield float(found[1]), work, peer
        else:
            print(f"no bar for {work!r}: the input lacks its row", file=sys.stderr)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def main() -> None:
    lines = sys.stdin.read().splitlines()
    bars = sorted(speed_ups(lines), reverse=True)
    if not bars:
        sys.exit("it takes the output of `make bench` on a GPU")
    gpu = next(line for line in lines if ", driver " in line).partition(",")[0]
    unit, height = LONGEST / bars[0][0], ROW * (len(bars) + 2)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"')
    print(' font-family="sans-serif" font-size="13" fill="#222">')
    print('<rect width="100%" height="100%" fill="white"/>')
    print(text(LEFT, 24, f"Times as fast as the peer, on an {gpu}", 'font-weight="bold"'))
    for number, (times, work, peer) in enumerate(bars):
        top, length = ROW * (number + 1.5), times * unit
        print(text(LEFT - 10, top + 15, work, 'text-anchor="end"'))
        print(f'<rect x="{LEFT}" y="{top:.0f}" width="{length:.0f}" height="20" fill="#2a6fbb"/>')
        print(text(LEFT + length + 8, top + 15, f"{times:.1f}x {peer}"))
    print("</svg>")


if __name__ == "__main__":
    main()
