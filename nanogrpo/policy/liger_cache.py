"""A workaround for Liger: it compiles its Hopper head anew in every process, which would be half of a warm start."""

import hashlib
import os
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

MODULES = ("_fused_scaled_cross_entropy_forward_fragment_sm90", "_fused_scaled_cross_entropy_backward_fused_sm90")


class StoredKernels:
    """In place of such a module's dict of compiled kernels."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.loaded: dict[Any, Any] = {}

    def path(self, key: Any) -> Path:
        return self.folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.o"

    def get(self, key: Any) -> Any:
        from cutlass.cute.runtime import load_module

        if key not in self.loaded and self.path(key).exists():
            self.loaded[key] = load_module(str(self.path(key))).kernel
        return self.loaded.get(key)

    def __setitem__(self, key: Any, compiled: Any) -> None:
        self.loaded[key] = compiled
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.path(key).with_suffix(f".{os.getpid()}")
        partial.write_bytes(compiled.dump_to_object("kernel"))
        partial.replace(self.path(key))


@cache
def keep_compiled_head() -> None:
    """Beside flash-attn-4's kernels, if those are kept. The start-up trial checks what is loaded."""
    if root := os.environ.get("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"):
        versions = "-".join(metadata.version(name) for name in ("liger-kernel", "nvidia-cutlass-dsl"))
        for name in MODULES:
            module: Any = import_module(f"liger_kernel.ops.cutedsl.ops.{name}")
            module._compile_cache = StoredKernels(Path(root, f"liger-{versions}"))
