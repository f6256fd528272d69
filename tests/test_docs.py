"""The docs' examples run as they stand."""

import re
import subprocess
import sys

import pytest

from support import ROOT

EXAMPLES = {
    f"{page.stem} {number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    launcher = torchrun if "init_process_group" in EXAMPLES[name] else []
    result = subprocess.run([sys.executable, *launcher, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
