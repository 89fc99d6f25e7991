"""What a GPU machine must have before a job starts, and where compiled kernels go. .ci/rehearse shows the rest."""

import os
import tempfile
from unittest.mock import patch

import pytest

from launch import ROOT
from nanogrpo.errors import UserError
from nanogrpo.runtime import compilers


def test_a_missing_compiler_or_header_is_refused_with_its_remedy(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compilers.sysconfig, "get_path", lambda *_: tmp_path)
    with pytest.raises(UserError, match="Install gcc"):
        compilers.check_compiler()
    (tmp_path / "clang").touch(0o755)
    with pytest.raises(UserError, match=r"Python.h.*python3.\d+-dev"):
        compilers.check_compiler()
    (tmp_path / "Python.h").touch()
    compilers.check_compiler()
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UserError, match="C compiler"):
        compilers.check_compiler()


def test_caches_are_local_and_private_and_vllms_is_one_for_each_gpu(monkeypatch, tmp_path):
    def set_up(**variables):
        with patch.dict(os.environ, variables, clear=True):
            compilers.set_up_caches()
            return dict(os.environ)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first, second = set_up(LOCAL_RANK="0"), set_up(LOCAL_RANK="4", VLLM_CACHE_ROOT="/mine", TRITON_CACHE_DIR="/mine")
    [folder] = tmp_path.iterdir()
    names = "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"
    assert folder.stat().st_mode & 0o777 == 0o700 and all(first[name].startswith(str(folder)) for name in names)
    assert (second["VLLM_CACHE_ROOT"], second["TRITON_CACHE_DIR"]) == ("/mine/gpu-4", "/mine")
    folder.chmod(0o777)
    with pytest.raises(UserError, match="others can write"):
        set_up()
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(UserError, match="others can write"):
        set_up()


def test_slurms_warning_leaves_the_ranks_time_to_save():
    from torch.distributed.run import get_args_parser

    script = (ROOT / "examples/slurm.sh").read_text()
    warning = int(script.partition("TERM@")[2].split()[0])
    option = ["--shutdown-timeout", script.partition("--shutdown-timeout")[2].split()[0]]
    assert 366e9 / 0.5e9 < get_args_parser().parse_args([*option, "train.py"]).shutdown_timeout < warning
