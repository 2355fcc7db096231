"""Each way of installing gives a package that imports beside the stock plugin."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.harness.flyte import ROOT

CHECK = """
import pathlib, flytekitplugins.kfpytorch as stock, flytekitplugins.torchelastic as ours
import flytekitplugins.torchelastic.checkpoint.legacy.handle, flytekitplugins.torchelastic.worker.main
assert issubclass(ours.Elastic, stock.Elastic) and pathlib.Path(ours.__file__).with_name("py.typed").exists()
print(ours.__file__)
"""


@pytest.mark.slow
def test_a_wheel_an_sdist_a_git_url_and_an_editable_install(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "flytekitplugins", source / "flytekitplugins", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run(git + arguments, cwd=source, check=True, capture_output=True)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True, capture_output=True
    )
    ways = [[*tmp_path.glob("*.whl")], [*tmp_path.glob("*.tar.gz")], [f"git+file://{source}"], ["-e", source]]
    for number, way in enumerate(ways):
        home = tmp_path / str(number)
        venv.create(home, symlinks=True)
        (packages,) = home.glob("lib/python*/site-packages")
        # The stock plugin is really installed there, as its namespace hook needs. The rest is only borrowed.
        borrowed = Path(sysconfig.get_path("purelib"))
        shutil.copytree(borrowed / "flytekitplugins" / "kfpytorch", packages / "flytekitplugins" / "kfpytorch")
        for hook in borrowed.glob("flytekitplugins_kfpytorch*.pth"):
            shutil.copy(hook, packages)
        (packages / "zz_borrowed.pth").write_text(str(borrowed))
        pip = [
            home / "bin" / "python",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-index",
            "--ignore-installed",
        ]
        subprocess.run(pip + way, check=True, capture_output=True)
        assert subprocess.check_output([home / "bin" / "python", "-c", CHECK], cwd=home, text=True).startswith(
            str(tmp_path)
        )
        assert (home / "bin" / "flyte-elastic").exists()
