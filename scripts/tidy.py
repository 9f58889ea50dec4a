"""Runs clang-tidy on the project's own translation units: tidy.py BUILD_FOLDER JOBS."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OWN_FILES = f"^{ROOT}/(include|src|python|integrations|tests|examples|benchmarks|cmake)/"


def main(build: str, jobs: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    units = [c["file"] for c in commands if "nanobind-static" not in c["command"].split(" -o ")[1]]
    # Most of the time goes to headers, so the unity files of a target are checked as one.
    targets: dict[Path, list[str]] = {}
    for unit in units:
        if "/_deps/" not in unit:
            folder = Path(unit).parent
            targets.setdefault(folder if folder.name == "Unity" else Path(unit), []).append(unit)

    def check(parts: list[str]) -> bool:
        *others, unit = parts
        options = [f"--config-file={ROOT}/.clang-tidy", f"--header-filter={OWN_FILES}", "--quiet"]
        options.append("--extra-arg=-Wno-unknown-warning-option")
        # g++ 12's own stable_sort calls a deprecated function. The build reports any that we call.
        options.append("--extra-arg=-Wno-deprecated-declarations")
        options += [f"--extra-arg=-include{other}" for other in others]
        result = subprocess.run(
            ["clang-tidy", "-p", build, *options, unit], capture_output=True, text=True
        )
        if result.returncode != 0:
            print(result.stdout or result.stderr)
        return result.returncode == 0

    with ThreadPoolExecutor(int(jobs)) as pool:
        passed = list(pool.map(check, targets.values()))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} targets are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
