"""The model is the one that transformers would load, or it is refused."""

import http.server
import json
import os
import shutil
import threading
from hashlib import sha1

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import tiny
from launch import run
from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.policy import pretrained


def changed(models, folder, kind="qwen3-tied", weights=lambda stored: stored, **config):
    shutil.copytree(models / kind, folder, dirs_exist_ok=True)
    save_file(weights(load_file(models / kind / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def loaded(folder, **flags):
    architecture = pretrained.read_architecture(Config(model=str(folder), max_new_tokens=8, **flags))
    pretrained.check_weights(str(folder), architecture)
    return dict(pretrained.StoredWeights(pretrained.weight_files(str(folder))).whole(architecture))


def is_transformers_model(folder):
    ours, theirs = loaded(folder), dict(tiny.load_model(folder).named_parameters())
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_weights_are_read_as_transformers_reads_them(models, tmp_path):
    def head_only(stored):
        return {name.replace(pretrained.EMBEDDING, pretrained.HEAD): tensor for name, tensor in stored.items()}

    def both(stored):
        return stored | {pretrained.HEAD: stored[pretrained.EMBEDDING].clone()}

    assert is_transformers_model(models / "moe")
    assert is_transformers_model(changed(models, tmp_path / "a", weights=head_only))
    assert is_transformers_model(changed(models, tmp_path / "b", weights=both))
    tiny.make_model("qwen3-tied", seed=1).save_pretrained(tmp_path / "c", max_shard_size="100KB")
    assert is_transformers_model(tmp_path / "c")
    assert is_transformers_model(changed(models, tmp_path / "c"))  # a single file, beside an older index
    shutil.copy(tmp_path / "a/model.safetensors", tmp_path / "c/other.safetensors")
    assert is_transformers_model(changed(models, tmp_path / "c", transformers_weights="other.safetensors"))


def test_a_folder_from_which_transformers_would_build_another_model_is_refused(models, tmp_path):
    with pytest.raises(UserError, match="hold a different head"):
        loaded(changed(models, tmp_path / "a", "qwen3", tie_word_embeddings=True))
    with pytest.raises(UserError, match="no lm_head.weight"):
        loaded(changed(models, tmp_path / "b", tie_word_embeddings=False))
    with pytest.raises(UserError, match="model code of its own"):
        loaded(changed(models, tmp_path / "c", auto_map={"AutoModelForCausalLM": "own.Model"}), trust_remote_code=True)
    (changed(models, tmp_path / "d") / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="holds an adapter"):
        loaded(tmp_path / "d")


def test_a_tokenizer_under_the_wrong_label_keeps_its_spaces_and_a_lossy_one_is_refused(models, tmp_path):
    folder, text = changed(models, tmp_path, "llama-tied"), "Two  loaves,\nwith spaces ."
    right = AutoTokenizer.from_pretrained(folder).encode(text)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "LlamaTokenizerFast"}))
    assert AutoTokenizer.from_pretrained(folder).encode(text) != right
    assert pretrained.load_tokenizer(Config(model=str(folder))).encode(text) == right
    stored = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(stored | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UserError, match="turns .* into"):
        pretrained.load_tokenizer(Config(model=str(folder)))


def test_a_hub_model_stays_at_one_commit_and_works_offline_from_a_partial_cache(models, tmp_path):
    files = {path.name: path.read_bytes() for path in (models / "qwen3").iterdir()} | {"scores.json": b"{}"}
    commits = {"a" * 40: files, "b" * 40: files | {"generation_config.json": b'{"eos_token_id": 7}'}}

    class Hub(http.server.BaseHTTPRequestHandler):
        main = "a" * 40

        def do_GET(self):
            *_, revision, name = self.path.partition("?")[0].split("/")
            if revision == "push":
                Hub.main, body = "b" * 40, b""
            elif revision == "tree":
                sizes = commits[name].items()
                body = json.dumps([dict(type="file", path=n, size=len(c), oid=sha1(c).hexdigest()) for n, c in sizes])
                body = body.encode()
            else:
                revision = Hub.main if revision == "main" else revision
                body = commits.get(revision, {}).get(name)
            self.send_response(404 if body is None else 200)
            body = body or b""
            for header in ("X-Repo-Commit", revision), ("ETag", sha1(body).hexdigest()), ("Content-Length", len(body)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    script = """if True:
        import os, urllib.request, huggingface_hub
        from nanogrpo.policy import pretrained
        from nanogrpo.config import Config
        config = Config(model="me/tiny", max_new_tokens=8)
        pretrained.read_architecture(config)
        urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/push/b")
        tokenizer = pretrained.load_tokenizer(config)
        [file] = pretrained.weight_files(config.model)
        print("online", file.parent.name, pretrained.eos_ids(config.model, tokenizer))
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        for name in "scores.json", "generation_config.json":
            (file.parent / name).resolve().unlink(), (file.parent / name).unlink()
            pretrained.COMMITS.clear(), pretrained._snapshot.cache_clear()
            try:
                print("offline", pretrained.weight_files(config.model) == [file])
            except pretrained.UserError as error:
                print("refused", name in str(error))"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}"}
        output = run("-c", script, env=env)
        server.shutdown()
    assert f"online {'a' * 40} [256, 257]\noffline True\nrefused True" in output, output
