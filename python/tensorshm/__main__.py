"""Prints what a C or C++ program needs to build against this package's library."""

import argparse
import shlex
from pathlib import Path

from . import _core


def main() -> None:
    package = Path(_core.__file__).parent
    library = package / "lib"
    answers = {
        "--cflags": ("the compiler's flags", shlex.quote(f"-I{package / 'include'}")),
        "--libs": (
            "the linker's flags",
            shlex.join([f"-L{library}", f"-Wl,-rpath,{library}", "-ltensorshm"]),
        ),
        "--cmake-dir": ("the value for CMake's tensorshm_DIR", f"{library}/cmake/tensorshm"),
    }
    parser = argparse.ArgumentParser(
        prog="python -m tensorshm",
        description=__doc__,
        epilog="To look at a store or change it, run `tensorshm` itself.",
    )
    for option, (what, answer) in answers.items():
        parser.add_argument(option, dest="asked", action="append_const", const=answer, help=what)
    print(*parser.parse_args().asked or parser.error("give --cflags, --libs or --cmake-dir"))


if __name__ == "__main__":
    main()
