"""mistral-common changes which tokenizer transformers picks, so it is installed apart from the venv."""

import base64
import json
import os

import pytest
import shell
import tiny

MISTRAL_COMMON = shell.ROOT / ".clusters/mistral-common"
ENCODE = """
import sys, feeding, transformers
model, data = sys.argv[1:]
print(type(transformers.AutoTokenizer.from_pretrained(model)).__name__)
[sample] = feeding.samples(feeding.feed(model, data))
print(sample.tokens.tolist()[1:-1])
"""


@pytest.mark.slow
def test_a_mistral_model_gets_the_same_tokenizer_with_mistral_common(tmp_path):
    assert MISTRAL_COMMON.is_dir(), "Run `make test-tools` first."
    folder = tiny.save_model(tmp_path / "model", "mistral", vocab_size=300, bos_token_id=1, eos_token_id=2)
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    config = {"pattern": r"\s+|\S+", "num_vocab_tokens": 256, "default_vocab_size": 286}
    config |= {"default_num_special_tokens": 30, "version": "v3"}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": "ab c"}])
    environment = os.environ | {"PYTHONPATH": f"{MISTRAL_COMMON}:{shell.ROOT}/tests/support"}
    lines = shell.run("python", "-c", ENCODE, folder, data, env=environment).splitlines()
    assert "MistralCommonBackend" in lines
    assert str(tiny.tokenizer().encode("ab c", add_special_tokens=False)) in lines
