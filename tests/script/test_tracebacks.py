"""An error in the script's own code shows its file and its line."""

from helpers import needs, run_script

from script.notebook import notebook

BROKEN = """
import envs, gym3lite

class Broken(envs.Counter):
    def step(self, action):
        return [1 / 0 for _ in "x"]  # the culprit

with gym3lite.vectorize_gym(1, Broken) as env:
    env.act([0])
    env.observe()
"""


def test_a_traceback_shows_the_source_of_a_class_in_the_script():
    _, err = run_script(BROKEN, returncode=1)
    assert 'script.py", line 6, in step' in err
    assert "# the culprit" in err


@needs("ipykernel")
def test_a_traceback_shows_the_source_of_a_class_in_a_notebook_cell():
    with notebook() as run:
        shown = run(BROKEN)
    assert ", line 5, in step" in shown  # a cell loses its first, empty line
    assert "# the culprit" in shown
