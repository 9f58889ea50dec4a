import os
import sys
from pathlib import Path

from support.system import PROGRAM
from support.tutorial import check_tutorial


def test_the_tutorial_prints_what_its_page_shows(directory):
    folders = PROGRAM.parent, Path(sys.executable).parent
    check_tutorial(folders, {**os.environ, "TENSORSHM_DIR": str(directory)})
