"""Exports in transformers 4.57 and in llama.cpp, which `make test-tools` installs."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import shell
import tiny
import torch
from huggingface_hub import hf_hub_download
from ranks import train
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

pytestmark = pytest.mark.slow

TOOLS = shell.ROOT / ".clusters/serving"
QUESTION = [{"role": "user", "content": "Where is <city>?"}]
REPLY = "<city> is in France."
TEXT = "<|im_start|>user\nIs<city> or <|map|> there?<|im_end|>\n"
IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers as t
assert t.__version__.startswith("4.57."), t.__version__
text, chat, file, *folders = sys.argv[1:]
found = {}
for folder in folders:
    tokenizer = t.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(json.loads(chat)) + tokenizer(text).input_ids
    found[folder] = {"ids": ids, "pad": tokenizer.pad_token_id}
    if not folder.endswith("adapter/model"):
        kind = getattr(t, t.AutoConfig.from_pretrained(folder).architectures[0])
        found[folder]["logits"] = kind.from_pretrained(folder)(torch.tensor([ids])).logits.detach()
torch.save(found, file)
"""


def run(*words):
    assert TOOLS.is_dir(), "Run `make test-tools` first."
    environment = os.environ | {"PYTHONPATH": str(TOOLS / "transformers4")}
    done = subprocess.run(
        list(map(str, words)), env=environment, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert not done.returncode, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


def to_gguf(folder, file):
    run(sys.executable, TOOLS / "converter/convert_hf_to_gguf.py", folder, "--outtype=f32", "--outfile", file)
    return file


def llama_tokens(gguf, text):
    words = ["-m", gguf, "--ids", "--no-escape", "--log-disable", "-p", text]
    return json.loads(run(TOOLS / "llama.cpp/bin/llama-tokenize", *words))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """SmolLM2's own files, as transformers 4 wrote them, around small random weights."""
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    tiny.save_model(folder, vocab_size=49152, tie_word_embeddings=True, head_dim=32, **sizes)
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        shutil.copyfile(
            hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", f"{name}.json"), folder / f"{name}.json"
        )
    config = json.loads((folder / "config.json").read_text())
    assert config["rope_theta"] == 100_000
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


@pytest.fixture(scope="module")
def runs(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    chats = [{"messages": [*QUESTION, {"role": "assistant", "content": REPLY}]}]
    chats = tiny.save_rows(folder / "chats.jsonl", chats)
    keys = {"model__new_tokens": "<city>", "model__new_special_tokens": "<|map|>", "train__microbatches": 1}
    keys |= {"data__system": "Be 'brief'.", "data__micro_tokens": 64, "train__lr": 1e-2}
    train(1, base, chats, folder / "full", train__steps=40, **keys).succeeded()
    lora = {"model__lora__rank": 4, "model__lora__merge": True, "train__steps": 2}
    train(1, base, chats, folder / "adapter", **keys, **lora).succeeded()
    labelled = tiny.save_rows(folder / "labels.jsonl", [{"text": it, "label": it} for it in "abc"])
    train(1, base, labelled, folder / "classifier", train__task="classify", train__steps=1).succeeded()
    return folder


def test_transformers_4_gives_the_same_tokens_and_logits(runs, tmp_path):
    folders = [runs / it for it in ("full/model", "adapter/model", "adapter/merged", "classifier/model")]
    run(sys.executable, "-c", IN_TRANSFORMERS_4, TEXT, json.dumps(QUESTION), tmp_path / "found.pt", *folders)
    found = torch.load(tmp_path / "found.pt")
    for folder in folders:
        old, tokenizer = found[str(folder)], AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template(QUESTION).input_ids + tokenizer(TEXT).input_ids
        assert (old["ids"], old["pad"]) == (ids, tokenizer.pad_token_id)
        is_classifier = folder.parent.name == "classifier"
        assert is_classifier or ({49152, 49153} <= set(ids) and "Be 'brief'." in tokenizer.decode(ids))
        if folder != runs / "adapter/model":
            kind = AutoModelForSequenceClassification if is_classifier else AutoModelForCausalLM
            logits = kind.from_pretrained(folder)(torch.tensor([ids])).logits
            torch.testing.assert_close(old["logits"], logits, atol=1e-5, rtol=1e-5)


def test_llama_cpp_gives_the_same_tokens_and_the_same_greedy_reply(runs, tmp_path):
    folder = runs / "full/model"
    gguf, tokenizer = to_gguf(folder, tmp_path / "model.gguf"), AutoTokenizer.from_pretrained(folder)
    assert llama_tokens(gguf, TEXT) == tokenizer(TEXT).input_ids
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=20)[0]
    assert tokenizer.decode(tokens[prompt.input_ids.shape[1] :]) == f"{REPLY}<|im_end|>"
    # It gets the question alone, so the system message must come from the template in the file.
    words = ["-m", gguf, "--jinja", "--single-turn", "-p", QUESTION[0]["content"], "--special"]
    words += ["--temp", 0, "-n", 20, "-c", 128, "-t", 1, "--no-warmup"]
    assert run(TOOLS / "llama.cpp/bin/llama-completion", *words).startswith(tokenizer.decode(tokens))


def test_the_manuals_code_gets_the_trained_reply(runs, capsys):
    page = (shell.ROOT / "docs/training/serving.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(
        code.replace("runs/served/merged", str(runs / "full/model")).replace(
            "What is 2 + 2?", "Where is <city>?"
        ),
        {},
    )
    assert capsys.readouterr().out.endswith(f"{REPLY}<|im_end|>\n")


MAKES_A_SENTENCEPIECE_MODEL = """
import sys, sentencepiece, transformers
folder = sys.argv[1]
texts = iter(["a bad cab had a big bed"] * 9)
sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=texts, model_prefix=folder + "/tokenizer", vocab_size=275,
    model_type="bpe", byte_fallback=True, add_dummy_prefix=False, user_defined_symbols=["<turn>"],
)
tokenizer = transformers.LlamaTokenizerFast(folder + "/tokenizer.model", legacy=False, add_prefix_space=False)
tokenizer.add_tokens(["<turn>"], special_tokens=True)
tokenizer.save_pretrained(folder)
"""


def test_llama_cpp_finds_added_tokens_beside_a_sentencepiece_model(tmp_path, data, out):
    model = tiny.save_model(tmp_path / "model", vocab_size=275, bos_token_id=1, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).unlink()
    run(sys.executable, "-c", MAKES_A_SENTENCEPIECE_MODEL, model)
    # transformers 5 saves it so.
    config = json.loads((model / "tokenizer_config.json").read_text())
    del config["added_tokens_decoder"]
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    train(1, model, data, out, train__steps=1, model__new_tokens="<city>").succeeded()
    text = "<turn>a bad<city>cab"
    wanted = AutoTokenizer.from_pretrained(out / "model")(text).input_ids
    assert {3, 275} <= set(wanted)
    assert llama_tokens(to_gguf(out / "model", tmp_path / "model.gguf"), text) == wanted
