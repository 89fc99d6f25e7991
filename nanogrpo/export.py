"""Turn a checkpoint into a model that transformers and vLLM load: python -m nanogrpo.export CHECKPOINT FOLDER"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
import tyro
from torch import Tensor

from nanogrpo.config import Config
from nanogrpo.errors import UserError, fail, quiet_libraries
from nanogrpo.families import Weights
from nanogrpo.output.outdir import read_manifest
from nanogrpo.policy import pretrained
from nanogrpo.policy.lora import Lora
from nanogrpo.runtime.checkpoint import verify
from nanogrpo.runtime.model_files import write_adapter, write_model


def export(
    checkpoint: Path,
    folder: Path,
    /,
    dtype: Literal["bfloat16", "float32"] = "bfloat16",
    model: str | None = None,
    adapter: bool = False,
) -> None:
    """Turn a checkpoint into a model folder, in one process and with no GPU.

    Args:
        checkpoint: A step's folder under checkpoints/.
        folder: A new folder for the model.
        dtype: Of the weights written.
        model: The base of a LoRA checkpoint, if it has moved.
        adapter: Write a LoRA checkpoint's adapters for peft, and no merged model.
    """
    if not (checkpoint / "checkpoint.json").exists():
        raise UserError(f"{checkpoint} is not a checkpoint. Name a step's folder under checkpoints/.")
    if folder.exists():
        raise UserError(f"{folder} exists. Name a new folder.")
    manifest = read_manifest(checkpoint)
    verify(checkpoint, manifest)
    reader = dcp.HuggingFaceStorageReader(str(checkpoint))
    metadata = reader.read_metadata()
    reader.read_metadata = lambda: metadata  # type: ignore[method-assign]  # or every load would open every file

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata) and not name.startswith("adam."):
                state = {name: torch.empty(stored.size)}
                dcp.load(state, storage_reader=reader, no_dist=True)
                yield name, state[name].to(getattr(torch, dtype))

    if not manifest.lora and (model or adapter):
        raise UserError(f"{checkpoint} is no LoRA checkpoint, so it has no base and no adapters. Leave that flag out.")
    if manifest.lora and adapter:
        write_adapter(dict(weights()), manifest.lora | ({"base": model, "commit": None} if model else {}), folder)
    else:
        whole = _merged(dict(weights()), manifest.lora, model, dtype) if manifest.lora else weights()
        write_model(whole, str(checkpoint), folder, dtype, {"step": manifest.step})


def _merged(adapters: dict[str, Tensor], described: dict[str, Any], moved_to: str | None, dtype: str) -> Weights:
    base = moved_to or described["base"]
    if described["commit"] and not moved_to:
        pretrained.COMMITS[base] = described["commit"]
    if pretrained.fingerprint(base) != described["fingerprint"]:
        raise UserError(f"{base} is not the model that these adapters were trained on. Name that one with --model.")
    architecture = pretrained.read_architecture(Config(model=base, max_prompt_tokens=1, max_new_tokens=1))
    stored = pretrained.StoredWeights(pretrained.weight_files(base))

    def with_adapters() -> Weights:
        for name, tensor in stored.whole(architecture, dtype=getattr(torch, dtype)):
            yield name, tensor
            own = (f"{name.removesuffix('.weight')}.lora_{letter}" for letter in "AB")
            yield from ((one, adapters[one]) for one in own if one in adapters)

    return Lora(described["rank"], described["alpha"]).merged(with_adapters())


if __name__ == "__main__":
    quiet_libraries()
    try:
        tyro.cli(export)
    except UserError as error:
        fail(str(error))
