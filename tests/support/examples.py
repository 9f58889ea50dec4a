"""Each example, with its arguments and words that it must print. They use a GPU if there is one."""

import re
import subprocess
import sys

from .system import BUILD, ROOT

EXAMPLES = {
    "kv_cache": ([], ["all 8 blocks are intact"]),
    "kv_fences": ([], ["with 0 mistakes"]),
    "video": ([BUILD / "examples/cpp/camera"], ["and skipped", "got all 300 frames"]),
    "rl_loop": ([], ["engine 0: 20 updates", "engine 1: 20 updates"]),
    "standby": ([], ["the same answer"]),
    "many_models": ([], ["6 models gave 60 right answers"]),
    "checkpoint": ([], ["after step 15", "read the file", "the same bit for bit"]),
    "loader": ([], ["trained on 200 batches", "to 0.00"]),
}


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def check_example(name):
    arguments, wanted = EXAMPLES[name]
    command = [sys.executable, ROOT / f"examples/python/{name}.py", *arguments]
    printed = subprocess.check_output(command, text=True)
    assert all(words in printed for words in wanted), printed
    return printed
