"""What an export takes from its model's folder, and the tokenizer that it keeps."""

import json

import pytest
import tiny
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stagerun.models.weights.export.side_files import save_side_files
from stagerun.models.weights.source import ModelSource

NEEDED = ["LICENSE", "LICENSE-MODEL", "Notice.txt", "USE_POLICY.md", "tokenizer.model.v3", "merges.txt"]
PRIVATE = ["service-account.json", "notes.txt", "train.py", "license_keys.json", "LICENSE_KEY.txt", "x.model"]


def test_only_listed_files_and_the_code_that_they_name_are_copied(tmp_path):
    model, export = tiny.save_model(tmp_path / "model"), tmp_path / "export"
    processor = {"image_processor": {"auto_map": {"AutoImageProcessor": "images.Resizer"}}}
    processor["auto_map"] = {"AutoProcessor": "../outside.Own", "AutoModel": "org/other--train.Model"}
    code = {"images.py": "from .shapes import a\nfrom . import colours", "shapes.py": "from .images import b"}
    code |= {"colours.py": "import train", "processor_config.json": json.dumps(processor)}
    for name, text in (dict.fromkeys([*NEEDED, *PRIVATE, "../outside.py"], "") | code).items():
        (model / name).write_text(text)
    save_side_files(ModelSource(str(model)), export, generates=True)
    own = {"tokenizer.json", "tokenizer_config.json", "generation_config.json", "README.md"}
    assert {file.name for file in export.iterdir()} == {*own, *NEEDED, *code}


def large_tokenizer(start):
    """It splits words as the converter's default did. Only the count of its tokens matters."""
    letters = [
        start,
        "</s>",
        *sorted(pre_tokenizers.ByteLevel.alphabet()),
        *map("<{}>".format, range(100_000)),
    ]
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    words = pre_tokenizers.Split(
        Regex(r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s+|."), "isolated"
    )
    core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=start, eos_token="</s>")


def splitting(tokenizer):
    return tokenizer.backend_tokenizer.pre_tokenizer.__getstate__()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "version", "start", "is_fixed"),
    [
        ("mistral", "4.50.0.dev0", "<s>", True),
        ("mistral", "5.1.0", "<s>", False),
        ("mistral", "4.50.0", "<|begin_of_text|>", False),
        ("llama", "4.50.0", "<s>", False),
    ],
)
def test_only_mistrals_tokenizer_gets_transformers_fix_and_an_export_keeps_it(
    tmp_path, family, version, start, is_fixed
):
    model, export = tiny.save_model(tmp_path / "model", family), tmp_path / "export"
    (original := large_tokenizer(start)).save_pretrained(model)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"transformers_version": version}))
    wanted = splitting(AutoTokenizer.from_pretrained(model, fix_mistral_regex=is_fixed))
    assert (wanted != splitting(original)) == is_fixed
    source = ModelSource(str(model))
    assert splitting(source.tokenizer) == wanted
    export.mkdir()
    (export / "config.json").write_text(json.dumps(config))
    save_side_files(source, export, generates=True)
    assert splitting(AutoTokenizer.from_pretrained(export)) == wanted
