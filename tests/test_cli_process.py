"""What only a process of its own shows: imports, locales, pipes and the compilation cache."""

import os
import subprocess
import sys

import pytest

from jaxglm.cli import cache

pytestmark = pytest.mark.skipif(
    os.name != "posix", reason="owners, modes and locales as POSIX has them"
)


def jaxglm(folder, *arguments, stdout=subprocess.PIPE, **variables):
    inherited = {
        name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"
    }
    environment = inherited | {"JAXGLM_CACHE": str(folder / "cache")} | variables
    command = [sys.executable, "-m", "jaxglm", *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize("command", [[], ["fit"]])
def test_help_imports_no_library_for_tables_or_plots(tmp_path, command):
    ran = jaxglm(tmp_path, *command, "--help", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}
    assert ran.returncode == 0 and "Usage: jaxglm" in ran.stdout
    assert "typer" in imported and not imported & {"pandas", "duckdb", "scipy", "matplotlib"}


def test_an_ascii_locale_then_a_closed_pipe_with_the_cache_warm(tmp_path):
    (tmp_path / "data.csv").write_text(
        "y,town\n1,Bern\n3,Bern\n4,Zürich\n8,Zürich\n", encoding="utf-8"
    )
    fit = ("fit", "data.csv", "y ~ town")
    ran = jaxglm(
        tmp_path, *fit, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0", PYTHONIOENCODING=""
    )
    assert (ran.returncode, ran.stderr) == (0, "") and r"town[T.Z\xfcrich]" in ran.stdout
    entries = set((tmp_path / "cache/compiled").iterdir())

    reader, writer = os.pipe()
    os.close(reader)
    ran = jaxglm(tmp_path, *fit, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert entries and set((tmp_path / "cache/compiled").iterdir()) == entries


def test_the_cache_is_private_or_unused(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGLM_CACHE", str(tmp_path))
    folder = cache.private_folder()
    assert folder.stat().st_mode & 0o777 == 0o700
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
        assert cache.private_folder() is None
    folder.chmod(0o777)
    assert cache.private_folder() is None

    (tmp_path / "file").touch()
    for setting in ("off", str(tmp_path / "file")):
        monkeypatch.setenv("JAXGLM_CACHE", setting)
        assert cache.private_folder() is None
