"""GRPO training for language models that write long answers. Start reading at train.py."""

from pathlib import Path

# A wheel has nanogrpo.train and nanogrpo.rollout inside the package. In a clone they lie beside it.
if not Path(__file__).with_name("train.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
