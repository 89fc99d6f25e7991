"""The model that a run starts from: the one that transformers would load from that folder or name, or none."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast
from transformers.dynamic_module_utils import get_relative_import_files

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.families import (
    FAMILIES,
    WITH_VISION,
    import_qwen3_5_without_fla,
    linear_layers,
    parameter_shapes,
    unsupported_options,
)

CONFIG_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Only these are passed on with a trained model. A local folder may also hold its owner's notes and keys.
MODELS_OWN_FILES = """
    config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tekken.json chat_template.jinja chat_template.json *.model *.tiktoken
    preprocessor_config.json video_preprocessor_config.json processor_config.json untrained.bin float32.bin
""".split()
UNTRAINED_FILE = "untrained.bin"  # in a checkpoint. It is safetensors, under a name that a resume passes over.
FLOAT32_FILE = "float32.bin"  # likewise: the vectors that a model in 16 bits keeps in fp32, as they were at the start
UNTRAINED_PARTS = ("model.visual.", "mtp.")
BESIDE_VISION = "model.language_model."  # where such a folder has the text model's "model."
# Without one of these, a model that has it would silently be another.
DECISIVE_FILES = ["tokenizer_config.json", "chat_template.jinja", "generation_config.json", "adapter_config.json"]
COMMITS: dict[str, str] = {}  # by hub name, the one commit that this run reads, whatever is pushed meanwhile
STAND_INS: dict[str, Path] = {}  # for a model's folder that has gone, a checkpoint of the run that it started
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
CHOOSE_ANOTHER = f"Choose another model, of the families {', '.join(FAMILIES)}."
ROUND_TRIP_TEXT = "A baker's 12 loaves, or so.\n\nHow many?"


def model_folder(model: str, patterns: list[str]) -> Path:
    """The folder that holds the model's files, after fetching those that match if it is on the hub."""
    if os.path.isdir(model) or model in STAND_INS:
        return STAND_INS.get(model, Path(model))
    if model.startswith((".", "/", "~")) or os.path.exists(model):
        raise UserError(f"--model {model} is not a folder. Give a folder with config.json, or a hub name.")
    try:
        if model not in COMMITS:  # this call has a time-out, after which it turns to the cache
            COMMITS[model] = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent.name
        return _snapshot(model, COMMITS[model], tuple(patterns))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"--model {model} is not a folder, and the hub did not give it ({type(error).__name__}: {cause}). "
            "Check the name, and log in with `hf auth login` if it is gated."
        ) from error


@cache
def _snapshot(model: str, commit: str, patterns: tuple[str, ...]) -> Path:
    options: dict[str, Any] = {"revision": commit, "ignore_patterns": ["*/*"]}
    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=list(patterns), **options))
    except LocalEntryNotFoundError:  # offline; transformers fills a cache only with the files that it needs
        decisive = list(huggingface_hub.utils.filter_repo_objects(DECISIVE_FILES, allow_patterns=list(patterns)))
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=decisive, local_files_only=True, **options))


def is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").exists()


def read_architecture(config: Config) -> PreTrainedConfig:
    """transformers' view of config.json. Refuses what the trainer would compute wrongly."""
    folder = model_folder(config.model, ["config.json", "adapter_config.json"])
    if (folder / "adapter_config.json").exists() and not is_checkpoint(folder):
        raise UserError(
            f"{config.model} holds an adapter, which transformers would apply. Name the model/ beside it, or load its "
            "base in float32, call peft's merge_and_unload() and save the result to a new folder."
        )
    if is_checkpoint(folder) and _read_json(folder / "checkpoint.json").get("lora"):
        raise UserError(
            f"{config.model} is a LoRA checkpoint, which holds only adapters. Merge them into their base with "
            f"`python -m nanogrpo.export {config.model} FOLDER`, and name that folder."
        )
    path = folder / "config.json"
    try:
        family = json.loads(path.read_bytes()).get("model_type")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"cannot read {path} ({error}). --model needs a model in transformers' format.") from error
    if not isinstance(family, str) or family not in CONFIG_MAPPING:
        raise UserError(f"{config.model} has the architecture {family!r}, which transformers lacks. {CHOOSE_ANOTHER}")
    try:
        model = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"transformers refuses {path}: {' '.join(str(error).split())[:200]}") from error
    if family in WITH_VISION:
        model.text_config.quantization_config = getattr(model, "quantization_config", None)
        model = model.text_config
    named = f"{config.model} has the architecture {model.model_type!r}"
    if model.model_type not in FAMILIES:
        raise UserError(
            f"{named}. {CHOOSE_ANOTHER} Or add it to FAMILIES in nanogrpo/families.py, and check it with: "
            f"python -m nanogrpo.runtime.compare {config.model}"
        )
    model.return_dict = True
    model.head_dim = getattr(model, "head_dim", None) or model.hidden_size // model.num_attention_heads
    length = config.max_prompt_tokens + config.longest_response
    has_own_code = config.trust_remote_code and "AutoModelForCausalLM" in getattr(model, "auto_map", {})
    if feature := "model code of its own" if has_own_code else next(unsupported_options(model, length), None):
        raise UserError(f"{named}, and the trainer has nothing for {feature}. {CHOOSE_ANOTHER}")
    if any(linear_layers(model)):
        import_qwen3_5_without_fla()
    if length > model.max_position_embeddings and not config.replay:
        raise UserError(
            f"--max-prompt-tokens and --max-new-tokens add up to {length:,} tokens, but the context of {config.model} "
            f"is {model.max_position_embeddings:,}. Lower them to add up to that or less."
        )
    return model


def weight_files(model: str) -> list[Path]:
    """Chosen as transformers chooses: a file that config.json names, then a single file, then an index."""
    folder = model_folder(model, CONFIG_FILES)
    if is_checkpoint(folder):
        names = [name for name in _read_json(folder / "checkpoint.json")["checksums"] if name.endswith(".safetensors")]
    else:
        named = _read_json(folder / "config.json").get("transformers_weights")
        model_folder(model, [named or "model.safetensors"])
        has_index = (folder / "model.safetensors.index.json").exists() and not (folder / "model.safetensors").exists()
        names = [named or ("model.safetensors.index.json" if has_index else "model.safetensors")]
        if names[0].endswith(".json"):
            names = sorted(set(_read_json(folder / names[0])["weight_map"].values()))
            model_folder(model, names)
    for name in names:
        if not (folder / name).is_file():
            raise UserError(
                f"{model} has no {name}. Weights must be safetensors: convert them, or download them again."
            )
    return [folder / name for name in sorted(names)]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path} ({error}). Download it again.") from error


class StoredBlock(NamedTuple):
    """A block of a parameter, as a file holds it."""

    file: Any
    key: str
    start: list[int]
    shape: list[int]


def _extent(pieces: list[StoredBlock]) -> list[int]:
    ends = [[start + size for start, size in zip(piece.start, piece.shape)] for piece in pieces]
    return [max(column) for column in zip(*ends)]


class StoredWeights:
    """Parameters from their pieces on disk: whole tensors, single experts, or the shards of a checkpoint."""

    def __init__(self, files: list[Path]) -> None:
        self.folder = files[0].parent
        self.pieces: dict[str, list[StoredBlock]] = defaultdict(list)
        for path in files:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Download it again.") from error
            shards = json.loads((file.metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
            for key in file.keys():  # noqa: SIM118
                shape = file.get_slice(key).get_shape()
                name = key.replace(BESIDE_VISION, "model.")
                if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
                    name = f"{expert[1]}.{'down' if expert[3] == 'down' else 'gate_up'}_proj"
                    start = [int(expert[2]), shape[0] if expert[3] == "up" else 0, 0]
                    self.pieces[name].append(StoredBlock(file, key, start, [1, *shape]))
                elif shards:
                    self.pieces[key].append(StoredBlock(file, key, shards[key]["saved_offsets"], shape))
                else:
                    self.pieces[name] = [StoredBlock(file, key, [0] * len(shape), shape)]

    def find(self, name: str, shape: Sequence[int], tied: bool) -> list[StoredBlock]:
        """A tied matrix may be stored under either of its names."""
        pieces = self.pieces[name] or (self.pieces[HEAD] if tied and name == EMBEDDING else [])
        pieces = [piece for piece in pieces if math.prod(piece.shape)]
        if _extent(pieces) != list(shape) or sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
            raise UserError(f"{self.folder} has no {name} of shape {list(shape)}. Does its config.json match?")
        return pieces

    def tensor(self, name: str) -> torch.Tensor:
        """Whole, and in the dtype that it is stored in."""
        first, *others = pieces = self.pieces[name]
        stored = first.file.get_tensor(first.key)
        return self.fill(stored.new_empty(_extent(pieces)), [0] * len(first.shape), pieces) if others else stored

    def float32_vectors(self) -> list[str]:
        """The names of those that are stored in fp32, if any parameter is stored otherwise."""
        first_pieces = {name: pieces[0] for name, pieces in self.pieces.items() if name.startswith("model.layers.")}
        wide = {name: one for name, one in first_pieces.items() if one.file.get_slice(one.key).get_dtype() == "F32"}
        return [name for name, one in wide.items() if len(one.shape) == 1 and len(wide) < len(first_pieces)]

    def fill(self, block: torch.Tensor, start: Sequence[int], pieces: list[StoredBlock]) -> torch.Tensor:
        """Read only the part of a parameter that `block` covers."""
        for piece in pieces:
            low = [max(pair) for pair in zip(start, piece.start)]
            high = [min(a + m, b + n) for a, m, b, n in zip(start, block.shape, piece.start, piece.shape)]
            if all(first < last for first, last in zip(low, high)):
                in_block = [slice(first - a, last - a) for first, last, a in zip(low, high, start)]
                in_piece = [slice(first - b, last - b) for first, last, b in zip(low, high, piece.start)]
                stored = piece.file.get_slice(piece.key)
                block[tuple(in_block)].copy_(stored[tuple(in_piece[-len(stored.get_shape()) :])])
        return block

    def whole(self, architecture: PreTrainedConfig, **options: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter, as a weight sync would bring it. `options` are its device and dtype."""
        for name, shape in parameter_shapes(architecture).items():
            pieces = self.find(name, shape, architecture.tie_word_embeddings)
            yield name, self.fill(torch.empty(shape, **options), [0] * len(shape), pieces)


def check_weights(model: str, architecture: PreTrainedConfig) -> None:
    """Refuse files that lack a parameter, or from which transformers would build another model."""
    stored = StoredWeights(weight_files(model))
    shapes = parameter_shapes(architecture)
    for name, shape in shapes.items():
        stored.find(name, shape, architecture.tie_word_embeddings)
    if architecture.tie_word_embeddings and stored.pieces[HEAD] and stored.pieces[EMBEDDING]:
        head, embedding = (stored.tensor(name) for name in (HEAD, EMBEDDING))
        if not torch.equal(head, embedding):
            raise UserError(
                f"config.json of {model} ties the head to the embedding, but its files hold a different head, which "
                'transformers would use. In a copy of its folder, set "tie_word_embeddings" to false.'
            )


def read_config_files(model: str) -> dict[str, bytes]:
    """Config and tokenizer, byte for byte: saving them anew would rename keys that older readers need."""
    folder = model_folder(model, CONFIG_FILES)
    files = {path.name: path.read_bytes() for pattern in MODELS_OWN_FILES for path in folder.glob(pattern)}
    for name in {"config.json", "tokenizer_config.json"} & set(files):
        for module in re.findall(r'"(\w+)\.\w+"', json.dumps(json.loads(files[name]).get("auto_map"))):
            if (code := folder / f"{module}.py").exists():
                files |= {Path(one).name: Path(one).read_bytes() for one in [code, *get_relative_import_files(code)]}
    return files


def has_vision(config_files: dict[str, bytes]) -> bool:
    return json.loads(config_files["config.json"])["model_type"] in WITH_VISION


def config_files_to_save(config: Config, eos_ids: list[int]) -> dict[str, bytes]:
    """With these, a saved model is prompted and stops as it did in training."""
    files = read_config_files(config.model)
    stored = StoredWeights(weight_files(config.model))
    if has_vision(files) and UNTRAINED_FILE not in files:
        untrained = [name for name in stored.pieces if name.startswith(UNTRAINED_PARTS)]
        files[UNTRAINED_FILE] = save({name: stored.tensor(name) for name in untrained})
    if names := load(files[FLOAT32_FILE]) if FLOAT32_FILE in files else stored.float32_vectors():
        files[FLOAT32_FILE] = save({name: stored.tensor(name).float() for name in names})
    if template := read_chat_template(config):  # transformers prefers it to tokenizer_config.json's
        files["chat_template.jinja"] = template.encode()
    generation = json.loads(files.get("generation_config.json", b"{}"))
    if eos_ids and eos_ids != sorted(_as_list(generation.get("eos_token_id", []))):
        files["generation_config.json"] = json.dumps(generation | {"eos_token_id": eos_ids}, indent=2).encode()
    return files


def _as_list(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def read_chat_template(config: Config) -> str | None:
    """That of --chat-template."""
    if config.chat_template is None:
        return None
    try:
        template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read --chat-template {config.chat_template} ({error}). Name a UTF-8 file.") from error
    if "messages" not in template:
        raise UserError(f"--chat-template {config.chat_template} never uses `messages`. Name a Jinja chat template.")
    return template


def fingerprint(model: str) -> str:
    """Tells models apart wherever they lie, from both ends of each weight file."""
    digest = hashlib.sha256()
    for path in weight_files(model):
        with path.open("rb") as file:
            digest.update(file.read(2**20))
            file.seek(max(0, path.stat().st_size - 2**20))
            digest.update(file.read())
    return digest.hexdigest()


def load_tokenizer(config: Config) -> Any:
    tokenizer = _stored_tokenizer(config)
    tokenizer.chat_template = read_chat_template(config) or tokenizer.chat_template
    return tokenizer


def _stored_tokenizer(config: Config) -> Any:
    folder = model_folder(config.model, CONFIG_FILES)
    try:
        # Beside a tekken.json, transformers would take mistral-common's tokenizer, which has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=config.trust_remote_code, mistral_format=False
        )
    except Exception as error:
        raise UserError(
            f"cannot load the tokenizer of {config.model}: {error} If it has code of its own, pass --trust-remote-code."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one when files are missing
        raise UserError(f"{config.model} has no tokenizer. Put its tokenizer.json beside its config.json.")
    if not _survives_round_trip(tokenizer) and (folder / "tokenizer.json").exists():
        # transformers rebuilds a tokenizer by its class's name, and R1-Distill-Llama's name is that of another kind.
        as_stored = PreTrainedTokenizerFast.from_pretrained(folder)
        if _survives_round_trip(as_stored):
            as_stored.was_mislabelled = True
            return as_stored
    needs_text = not config.replay
    if needs_text and not _survives_round_trip(tokenizer) and "tokenizer" not in config.allow:
        raise UserError(
            f"the tokenizer of {config.model} turns {ROUND_TRIP_TEXT!r} into {_round_trip(tokenizer)!r}. "
            "Check its tokenizer.json. If that loss is meant, pass --allow tokenizer."
        )
    return tokenizer


def _round_trip(tokenizer: Any) -> str:
    tokens = tokenizer.encode(ROUND_TRIP_TEXT, add_special_tokens=False)
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _survives_round_trip(tokenizer: Any) -> bool:
    return _round_trip(tokenizer).lstrip() == ROUND_TRIP_TEXT  # SentencePiece puts a space in front


def eos_ids(model: str, tokenizer: Any) -> list[int]:
    """Every id that ends an answer. Tokenizer, config and generation config often name different ones."""
    ids = {tokenizer.eos_token_id}
    folder = model_folder(model, CONFIG_FILES)
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        for named in settings.get("eos_token_id"), (settings.get("text_config") or {}).get("eos_token_id"):
            ids.update(_as_list(named))
    return sorted(ids - {None})
