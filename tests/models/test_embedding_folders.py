"""A folder's vectors and classes are those that sentence-transformers and transformers' pipelines give."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import infer, read_lines, train
from reference import Reference
from safetensors.torch import save_file

from stagerun.common.errors import JobError
from stagerun.models.embedding.folder import read_folder
from stagerun.models.weights.opening import open_source
from stagerun.preflight.checks import check_job
from stagerun.runtime.backends.heads import Heads
from stagerun.spec.job import unflatten
from stagerun.storage.hub import Repo
from stagerun.telemetry.console import Console

TEXTS = ["Abc de", "A longer row of TEXT, which a short limit cuts", "h", "one more, of middling length"]
ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return tiny.save_rows(tmp_path_factory.mktemp("texts") / "rows.jsonl", [{"text": it} for it in TEXTS])


def embedded(model, texts, out, ranks=2, **keys):
    output = infer(ranks, model, texts, out, infer__task="embed", **keys).succeeded().output
    assert "is_decoder" not in output and "Warning" not in output and "differs" not in output, output
    return torch.tensor([result["embedding"] for result in read_lines(out / "results.jsonl")])


def assert_close(found, wanted):
    torch.testing.assert_close(found, torch.as_tensor(wanted), rtol=1e-4, atol=2e-5)


def put(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def old_layout(tmp_path_factory):
    """As releases before 5.4 wrote it."""
    folder, kinds = tiny.save_model(tmp_path_factory.mktemp("old")), ["Pooling", "Dense", "Normalize"]
    paths = {"Transformer": ""} | {kind: f"{number}_{kind}" for number, kind in enumerate(kinds, 1)}
    modules = [
        {"name": it, "path": path, "type": f"sentence_transformers.models.{it}"} for it, path in paths.items()
    ]
    put(folder / "modules.json", modules)
    put(folder / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": True})
    put(folder / "config_sentence_transformers.json", {"prompts": {"q": "q: "}, "default_prompt_name": "q"})
    put(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, "pooling_mode_lasttoken": True})
    put(folder / "2_Dense/config.json", {"in_features": 32, "out_features": 8, "bias": False})
    save_file({"linear.weight": torch.eye(32)[:8] / 3}, folder / "2_Dense/model.safetensors")
    return folder


def test_the_folder_decides_and_keys_win(old_layout, texts, tmp_path):
    reference = Reference(old_layout)

    def wanted(prompt, limit, pooling):
        # A token is a byte, and the first is the start token.
        vectors = [reference.embed((prompt + text.lower())[: limit - 1], pooling) for text in TEXTS]
        return (torch.stack(vectors)[:, :8] / 3).tanh()

    found = embedded(old_layout, texts, tmp_path / "usual")
    assert_close(found, torch.nn.functional.normalize(wanted("q: ", 24, "last")))
    keys = {"infer__pooling": "mean", "infer__normalize": False, "infer__prompt": "own: "}
    keys |= {"infer__max_seq_length": 30, "infer__dimensions": 5}
    assert_close(embedded(old_layout, texts, tmp_path / "own", **keys), wanted("own: ", 30, "mean")[:, :5])
    found = embedded(
        old_layout, texts, tmp_path / "bare", 1, infer__prompt_name="none", infer__normalize=False
    )
    assert_close(found, wanted("", 24, "last"))


@pytest.mark.parametrize("name", ["tokenizer_args", "processor_kwargs"])
def test_the_tokenizers_own_limit_wins(old_layout, tmp_path, name):
    folder = shutil.copytree(old_layout, tmp_path / "model")
    put(folder / "sentence_bert_config.json", {"max_seq_length": 24, name: {"model_max_length": 9}})
    assert read_folder(Repo(str(folder))).max_seq_length == 9


def job_on(folder, texts, **keys):
    keys |= {"model.name": str(folder), "data.path": str(texts), "out": str(folder / "run")}
    return unflatten({"infer.task": "embed"} | keys)


def digest(folder, texts, **keys):
    source = open_source(job := job_on(folder, texts, **keys))
    Heads(job, "infer", source, Console(speaks=False))
    return source.digest


def test_each_file_is_in_the_identity_of_a_job_that_embeds(old_layout, texts, tmp_path):
    folder = shutil.copytree(old_layout, tmp_path / "model")
    plain, digests = digest(folder, texts, **{"infer.task": "score"}), [digest(folder, texts)]
    save_file({"linear.weight": torch.eye(32)[:8]}, folder / "2_Dense/model.safetensors")
    for file in ("1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
        digests.append(digest(folder, texts))
        put(folder / file, {})
    digests.append(digest(folder, texts))
    assert len({plain, *digests}) == 6
    (folder / "modules.json").unlink()
    assert digest(folder, texts) == plain


CONFIGS = ["1_Pooling/config.json", "2_Dense/config.json", "3_Normalize/config.json", "modules.json"]
CONFIGS += ["sentence_bert_config.json", "config_sentence_transformers.json"]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sampled_from(CONFIGS),
    st.from_regex("x[a-z_]{1,9}", fullmatch=True),
    st.sampled_from([True, 0, "on", [1], {"a": 1}]),
)
def test_a_random_field_is_refused_before_the_queue(old_layout, texts, tmp_path_factory, file, name, value):
    folder = shutil.copytree(old_layout, tmp_path_factory.mktemp("field"), dirs_exist_ok=True)
    config = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (config[-1] if file == "modules.json" else config)[name] = value
    put(folder / file, config)
    with pytest.raises(JobError, match=f"{file} .* the field {name}"):
        check_job(job_on(folder, texts), "infer", range(1, 2))


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", 'Normalize"}', 'Router"}', "the module sentence_transformers.models.Router"),
        ("modules.json", "sentence_transformers.models.Dense", "own.Dense", "the module own.Dense"),
        ("modules.json", "2_Dense", "../2_Dense", "outside the model's folder"),
        ("2_Dense/config.json", "false", 'false, "activation_function": "os.abort"', "function os.abort"),
        ("2_Dense/config.json", "false", "true", "linear.bias"),
        (
            "1_Pooling/config.json",
            "true",
            'true, "pooling_mode_max_tokens": true',
            "takes 32 numbers, and gets 64",
        ),
        ("config_sentence_transformers.json", '"q"}', '"other"}', "no prompt named 'other'"),
    ],
)
def test_what_is_not_implemented_is_refused(old_layout, texts, tmp_path, file, old, new, message):
    path = shutil.copytree(old_layout, tmp_path / "model") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(JobError, match=message):
        digest(tmp_path / "model", texts)


def save_encoder(folder, family):
    torch.manual_seed(0)
    config = tiny.config(family, intermediate_size=48, pad_token_id=1, max_position_embeddings=64)
    config.embedding_size = 32
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(it, marks=slow) for it in ("xlm-roberta", "electra"))]
)
def test_an_encoder_embeds_as_the_pipeline_does_and_predicts_no_tokens(tmp_path, texts, family):
    model = save_encoder(tmp_path / "model", family)
    states = transformers.pipeline("feature-extraction", str(model), device="cpu")(TEXTS, return_tensors=True)
    assert_close(embedded(model, texts, tmp_path / "out"), torch.cat([it.mean(1) for it in states]))
    infer(1, model, texts, tmp_path / "scores").refused("is an encoder")


def peer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


@slow
@pytest.mark.parametrize("family", ["bert", "qwen3", "gemma3_text"])
def test_a_folder_that_sentence_transformers_saved(tmp_path, texts, family):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    changes = {"use_bidirectional_attention": True} if family == "gemma3_text" else {}
    base = tmp_path / "base"
    save_encoder(base, family) if family == "bert" else tiny.save_model(base, family, **changes)
    parts = [
        modules.Transformer(str(base), max_seq_length=30),
        modules.Pooling(32, ALL_MODES, include_prompt=family == "qwen3"),
        modules.Dense(6 * 32, 20, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(20),
        modules.Normalize(),
    ]
    prompts = {"query": "ask: ", "document": "a page: "}
    saved = SentenceTransformer(
        modules=parts, prompts=prompts, default_prompt_name="document", truncate_dim=12
    )
    saved.save(str(model := tmp_path / "model"), create_model_card=False)
    assert_close(embedded(model, texts, tmp_path / "pages"), peer(model).encode(TEXTS))
    found = embedded(model, texts, tmp_path / "queries", infer__prompt_name="query", infer__normalize=True)
    assert_close(found, peer(model).encode(TEXTS, prompt_name="query", normalize_embeddings=True))


@slow
def test_a_folder_whose_texts_go_through_its_chat_template(tmp_path, texts, out):
    from sentence_transformers import SentenceTransformer

    base, tokenizer = tiny.save_model(tmp_path / "base"), tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(base)
    saved = SentenceTransformer(str(base), prompts={"query": "ask"}, default_prompt_name="query")
    saved.save(str(model := tmp_path / "model"), create_model_card=False)
    assert_close(embedded(model, texts, out), peer(model).encode(TEXTS))


@slow
def test_an_export_keeps_the_modules(old_layout, texts, tmp_path, out):
    train(1, old_layout, texts, out, train__steps=1, train__microbatches=1).succeeded()
    for model in (old_layout, out / "model"):
        assert_close(embedded(model, texts, tmp_path / f"of-{model.name}"), peer(model).encode(TEXTS))


@slow
def test_a_published_model_from_the_hub(tmp_path, out):
    name, rows = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, "a long page " * 150]
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": text} for text in rows])
    assert_close(embedded(name, data, out), peer(name).encode(rows))


@pytest.mark.parametrize(
    ("problem", "field"),
    [
        ("multi_label_classification", "probs"),
        pytest.param("regression", "scores", marks=slow),
        pytest.param("single_label_classification", "probs", marks=slow),
    ],
)
def test_a_classifiers_problem_type_is_followed_as_by_the_pipeline(
    llama, texts, tmp_path, out, problem, field
):
    torch.manual_seed(0)
    keys = {"id2label": dict(enumerate("abc")), "problem_type": problem, "pad_token_id": 1}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(llama, **keys)
    model.score.weight.data *= 20
    model.save_pretrained(folder := tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    infer(2, folder, texts, out, infer__task="classify").succeeded()
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu", top_k=None)
    for result, theirs in zip(read_lines(out / "results.jsonl"), pipeline(TEXTS), strict=True):
        scores = dict(sorted((it["label"], it["score"]) for it in theirs))
        assert result[field] == pytest.approx(scores, abs=1e-5)
        predicted = {
            "multi_label_classification": [label for label, score in scores.items() if score > 0.5],
            "regression": pytest.approx(list(scores.values()), abs=1e-5),
        }
        assert result["predicted"] == predicted.get(problem, theirs[0]["label"])
