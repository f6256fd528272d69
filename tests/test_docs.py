"""The docs' examples run as they stand, and their links lead somewhere."""

import multiprocessing.forkserver
import re
import shlex
import subprocess
import sys

import pytest

from gpu.lesson_runner import LESSONS, read_cells
from samegrad._runtime.wire import free_port
from support import ROOT, eventually, run_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem} {number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
    if not code.startswith("%")  # a notebook's cell
}


def prose(page):
    """A page's Markdown, without its code."""
    text = page.read_text()
    if page.suffix == ".ipynb":
        text = "\n\n".join(source for kind, source in read_cells(page) if kind == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    if page.suffix == ".ipynb":  # JupyterLab keeps a heading's capitals and punctuation
        return {heading.replace(" ", "-") for heading in headings}
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page, tracked):
    text = re.sub(r"`[^`]*`|\$[^$]*\$", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    for link in links:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if not re.match(r"\w+:", link) and (target not in tracked or (anchor and anchor not in anchors(target))):
            yield link


@pytest.fixture(scope="module")
def tracked():
    """A file that was never committed is missing for everyone else. An exported tree has only committed files."""
    if not (ROOT / ".git").exists():
        return {
            path
            for folder in ("", "docs", "examples", "notebooks", "notebooks/basics", "notebooks/practice")
            for path in (ROOT / folder).iterdir()
        }
    names = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {ROOT / name for name in names.split("\0")}


@pytest.mark.parametrize("page", [*PAGES, *LESSONS], ids=lambda page: page.name)
def test_every_relative_link_leads_to_a_tracked_file_and_a_heading(page, tracked):
    assert not list(broken_links(page, tracked))


def test_an_untracked_picture_and_a_missing_heading_are_broken_links(tmp_path):
    page = tmp_path.resolve() / "page.md"
    page.write_text("# A title\n![](here.png) [good](#a-title) [bad](page.md#other) [far](https://example.org/a.md)")
    page.with_name("here.png").touch()
    assert list(broken_links(page, {page})) == ["here.png", "page.md#other"]


@pytest.fixture(scope="module")
def warm():
    """Makes processes that have the large libraries loaded already, which is most of an example's time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama", "peft"])
    yield context
    multiprocessing.forkserver._forkserver._stop()


def run_warm(context, script, ranks):
    """The exit codes of a script's ranks, which get torchrun's variables. A rank that fails ends the rest."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    places = [meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] or [{}]
    processes = [context.Process(target=run_script, args=(script, place)) for place in places]
    try:
        for process in processes:
            process.start()
        eventually(lambda: None not in (codes := [each.exitcode for each in processes]) or any(codes), seconds=500)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(warm, name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name])
    codes = run_warm(warm, script, 2 if "init_process_group" in EXAMPLES[name] else 0)
    assert not any(codes), script.with_suffix(".log").read_text()


@pytest.mark.slow
def test_an_example_that_fails_on_one_rank_is_noticed(warm, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("import os, time\nassert os.environ['RANK'] == '0', 'the cause'\ntime.sleep(600)")
    assert run_warm(warm, script, 2)[1] == 1 and "the cause" in script.with_suffix(".log").read_text()


@pytest.mark.slow
def test_an_example_runs_and_exits_under_torchrun_itself(tmp_path):
    """A forked process skips the interpreter's shutdown, during which gloo's threads can abort a job."""
    (tmp_path / "example.py").write_text(EXAMPLES["pipelines 1"])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    result = subprocess.run([sys.executable, *torchrun, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_readme_shows_the_real_report():
    command, shown = re.search(r"```console\n\$ (.*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).groups()
    result = subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "line 24" in shown
    assert result.stdout.partition("Conditions:")[0] == shown.partition("Conditions:")[0]  # those depend on the machine
