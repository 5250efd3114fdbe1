"""The examples and the code in the manual run, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from helpers import TESTS, case, needs, python_environment, run_script

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Some recipes need libraries that CI lacks, so interop/test_recipes.py runs them one by one.
RUN_AS_A_WHOLE = [page for page in PAGES if page.name != "recipes.md"]


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def swings_up(out):
    planner, random_agent, cosine = numbers(out)
    return planner > 3 * random_agent and cosine > 0.9


def solves_both_tasks(out):
    rows, _, cartpole, acrobot = (numbers(line.replace("-v1", "")) for line in out.splitlines())
    return rows[0] != rows[1] and cartpole[1] > 100 and acrobot[1] > -200


EXAMPLES = {
    "collector_ppo": (lambda out: numbers(out)[0] >= 150, ["torch"]),
    "go_explore": (lambda out: numbers(out)[:2] == [100, 100], ["ale_py"]),
    "multi_agent_ppo": (
        lambda out: numbers(out)[0] > numbers(out)[1] + 3,
        ["mpe2", "stable_baselines3"],
    ),
    "multi_task": (solves_both_tasks, []),
    "native_agent": (lambda out: numbers(out) == [0.59, 0.59], []),
    "plan_mpc": (swings_up, ["dm_control"]),
    "pool_collector": (lambda out: numbers(out) == [5000, 16], []),
    "retro_processes": (lambda out: "(4, 224, 320, 3)" in out, ["stable_retro"]),
    "sb3_ppo": (lambda out: numbers(out)[0] >= 400, ["stable_baselines3"]),
    "text_agents": (lambda out: numbers(out) == [31, 1], []),
    "vizdoom_depth": (lambda out: "(2, 4, 240, 320)" in out, ["vizdoom"]),
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "name",
    [
        case(path.stem, modules=EXAMPLES[path.stem][1])
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
@pytest.mark.slow
def test_example(name):
    out = subprocess.check_output([sys.executable, ROOT / "examples" / f"{name}.py"], text=True)
    assert EXAMPLES[name][0](out), out


def read(page):
    return page.read_text(encoding="utf-8")


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.DOTALL))


@needs("stable_baselines3", "imageio", "gym3", "mpe2", "stable_retro", "ale_py", "cv2")
@pytest.mark.parametrize("page", list(filter(code_of, RUN_AS_A_WHOLE)), ids=lambda page: page.name)
def test_code_in_the_manual(page):
    assert "Traceback" not in run_script(with_checks(code_of(page)))[1]


CHECK = """
def check_printed(expected, *values):
    printed = " ".join(map(str, values))
    assert printed == expected, f"{printed} is not {expected}"
"""


def with_checks(code):
    """The comment after a `print` must be what it prints."""

    def check(match):
        return f"check_printed({match[2]!r}, {match[1]})"

    return CHECK + re.sub(r"print\((.*)\)  # (.*)", check, code)


def test_a_wrong_comment_fails():
    exec(with_checks("print(1 + 1, [3])  # 2 [3]"), {})
    with pytest.raises(AssertionError, match="2 is not 3"):
        exec(with_checks("print(1 + 1)  # 3"), {})


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them: lower case, no punctuation, hyphens for spaces, repeats numbered."""
    anchors = set()
    for heading in re.findall(r"^#{1,6} +(.*?) *$", prose_of(page), re.MULTILINE):
        text = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading)
        anchor = slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        anchors.add(anchor)
    return anchors


def test_anchors_follow_githubs_rules(tmp_path):
    page = tmp_path / "page.md"
    lines = "# Ctrl-C, `a_b()` & [Café](x.md)", "```sh", "# a comment", "```", "## Use", "### Use"
    page.write_text("\n".join(lines), encoding="utf-8")
    assert anchors_of(page) == {"ctrl-c-a_b--café", "use", "use-1"}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors_of(target)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@needs("stable_baselines3", "envpool")
def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks", "lockstep", "--only", "v1 x 8", "--rounds", "1"]
    out = subprocess.check_output(command, env=python_environment(), text=True)
    assert re.search(r"\| CartPole-v1 x 8 \| [\d,]+( \| \d+\.\d\d){5} \|", out)
