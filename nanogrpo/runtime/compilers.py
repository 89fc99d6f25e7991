"""The GPU's kernels are compiled when a job starts: what that needs of the machine, and where the results are kept."""

import os
import shutil
import stat
import sysconfig
import tempfile
from pathlib import Path

from nanogrpo.errors import UserError


def check_compiler() -> None:
    """Triton builds a launcher in C. vLLM cannot start without it."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise UserError(
            "vLLM compiles its kernels with Triton, which needs a C compiler. Install gcc, as with "
            "`apt install build-essential`, or name a compiler in CC."
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        raise UserError(
            f"vLLM compiles its kernels with Triton, which needs {header}. Install Python's headers, as with "
            f"`apt install python{sysconfig.get_python_version()}-dev`."
        )


def set_up_caches() -> None:
    """Call it before vLLM and flash-attn-4 are imported. A variable that the user has set stays."""
    folder = private_folder()
    settings = {
        # These default to the home folder. Where machines share that, their ranks get "Stale file handle".
        "TRITON_CACHE_DIR": folder / "triton",
        "FLASHINFER_WORKSPACE_BASE": folder / "flashinfer",
        "VLLM_CACHE_ROOT": folder / "vllm",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": folder / "flash-attn",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": 1,
        "HUMMING_DISABLE_PARALLEL_BUILD": 1,  # or importing vLLM starts two more processes
        "FLASHINFER_LOGGING_LEVEL": "ERROR",
        "TRITON_PRINT_AUTOTUNING": 0,  # or vLLM has it print a line for each configuration of fla's
    }
    for name, value in settings.items():
        os.environ.setdefault(name, str(value))
    # vLLM files compiled code by global rank, but the code names its GPU, which another --nproc_per_node changes.
    os.environ["VLLM_CACHE_ROOT"] += f"/gpu-{os.environ.get('LOCAL_RANK', 0)}"


def private_folder() -> Path:
    """On this machine's own disk. Machine code is loaded from it, so nobody else may write there."""
    folder = Path(tempfile.gettempdir(), f"nanogrpo-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise UserError(f"compiled kernels go to {folder}, but others can write there. Remove it, or set TMPDIR.")
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise UserError(f"compiled kernels go to {folder}, but its disk is mounted noexec. Set TMPDIR to another.")
    return folder
