"""Each row of the benchmark: a job, stagerun's keys for it, and its peers at their best settings."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from rows import LARGE, LONG_TOKENS, SMALL, VISION
from tools import HERE, llama_cpp, lm_eval, openvino, stagerun, transformers, trl


class Case(NamedTuple):
    title: str
    job: dict
    """Its `rows` are a method of `Rows`, and a count."""
    peers: dict
    ours: partial = partial(stagerun)


def _job(task, rows, count, model=SMALL, precision="fp32", **more):
    return {"task": task, "rows": (rows, count), "model": model, "precision": precision} | more


def _trl(batch, ranks=2, **settings):
    return {"TRL": partial(trl, batch=batch, ranks=ranks, **settings)}


# Elsewhere bf16 is emulated, and nobody would choose it.
HAS_BF16 = "bf16" in Path("/proc/cpuinfo").read_text()
_FASTEST = "bf16" if HAS_BF16 else "fp32"
_training = partial(_job, trains=True)
_packed = partial(_trl, 1, step=2, config={"packing": True, "max_length": 1024})
_PACKED = _packed()
_PLAIN = {"transformers": partial(transformers, batch=8)}
_OPENVINO = {"OpenVINO": openvino}
_GRPO = partial(stagerun, **{"rl.prompts": 4, "rl.samples": 8, "rl.rewards": f"{HERE}/reward.py:variety"})
_REPLICAS = {"Two replicas": partial(stagerun, **{"parallel.pp": 1})}
_INT8 = partial(stagerun, **{"model.quantize": "int8"})
_OPENVINO_INT8 = {"OpenVINO, int8": partial(openvino, weights="int8")}
_EIGHT_BITS = _OPENVINO_INT8 | {"llama.cpp, Q8_0": partial(llama_cpp, flash=True, unified=False)}
_CHATS = partial(_job, "generate", "chats", 160, new_tokens=128)
_FIVE_SHOT = partial(_job, "generate", "five_shot", 288, new_tokens=16)
_SCORING = partial(_job, "score", "scored", 224)
_COPIES = _job("generate", "copies", 4, new_tokens=600)
_LM_EVAL = partial(lm_eval, model="stagerun", arguments=",j=1x2,scheduler=local_durable")
_LAST_NUMBER = [
    {"function": "regex", "regex_pattern": r"(-?[\d,]+)", "group_select": -1},
    {"function": "take_first"},
]
_GSM8K = {
    "output_type": "generate_until",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["Question:"], "do_sample": False},
    "filter_list": [{"name": "last number", "filter": _LAST_NUMBER}],
    "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["(?s).*#### "]}],
}
_CHOICES = {
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": "{{choices.index(number)}}",
}

GROUPS = {
    "Small jobs and commands": {
        "tiny": Case(
            "Scoring 8 rows with a tiny model, one rank",
            _job("score", "scored", 8, f"{SMALL}+tiny"),
            _PLAIN,
            partial(stagerun, ranks=1),
        ),
        "tiny-2": Case("The same, two ranks", _job("score", "scored", 8, f"{SMALL}+tiny"), _PLAIN),
        "merge": Case(
            "Merging an adapter into the 360M model",
            _job("merge", "texts", 0, f"{LARGE}+adapter"),
            {"peft": transformers},
        ),
        "data": Case(
            "`stagerun data` on 30,000 chats", _job("data", "many", 30_000), {"datasets": transformers}
        ),
    },
    "Training": {
        "sft": Case("Full fine-tuning, 64 rows", _training("sft", "completions", 64), _PACKED),
        "sft-bf16": Case("The same in bf16", _training("sft", "completions", 64, precision="bf16"), _PACKED),
        "lora": Case("LoRA, 64 rows", _training("sft", "completions", 64, lora=16), _PACKED),
        "system": Case(
            "32 chats with a system message of 400 tokens",
            _training("sft", "with_system_message", 32),
            _trl(1),
        ),
        # For the next two, a second rank of TRL would not fit in 24 GB.
        "sft-large": Case(
            "The 360M model, 16 rows", _training("sft", "completions", 16, LARGE), _packed(ranks=1)
        ),
        "sft-long": Case(
            "2 rows of 4,000 tokens",
            _training("sft", "long_texts", 2),
            _trl(1, ranks=1, config={"max_length": LONG_TOKENS + 8}),
        ),
        "dpo": Case("DPO, 24 pairs", _training("dpo", "pairs", 24), _trl(1)),
        "orpo": Case("ORPO, 16 pairs", _training("orpo", "pairs", 16), _trl(1)),
        "kto": Case("KTO, 24 rows", _training("kto", "rated", 24), _trl(2)),
        "reward": Case("Reward model, 24 pairs", _training("reward", "pairs", 24), _trl(1)),
        "classifier": Case("Classifier, 128 rows", _training("classify", "classes", 128), _trl(4)),
        "distill": Case(
            "Distilling the 360M model, three epochs of 32 chats",
            _training("distill", "solved", 32, teacher=LARGE, epochs=3),
            _trl(1),
        ),
        "grpo": Case(
            "GRPO, 2 steps of 32 completions",
            _training("grpo", "questions", 8, new_tokens=96),
            _trl(8),
            _GRPO,
        ),
        "tools": Case(
            "GRPO with tools, a step of 32 episodes",
            _training("grpo", "orders", 4, f"{SMALL}+agent", new_tokens=192, tools=True),
            _trl(4),
            partial(_GRPO, **{"rl.rewards": f"{HERE}/reward.py:alternate"}),
        ),
    },
    "Expert and context parallelism": {
        "experts": Case(
            "`parallel.ep=2`, 64 rows",
            _training("sft", "completions", 64, f"{SMALL}+experts"),
            _REPLICAS,
            partial(stagerun, **{"parallel.ep": 2}),
        ),
        "context": Case(
            "`parallel.cp=2`, LoRA on 4 rows of 2,000 tokens",
            _training("sft", "documents", 4, lora=16),
            _REPLICAS,
            partial(stagerun, **{"parallel.cp": 2}),
        ),
    },
    "Inference": {
        "chats": Case("160 chats, up to 128 new tokens", _CHATS(), _OPENVINO),
        "chats-bf16": Case("The same in bf16", _CHATS(precision="bf16"), _OPENVINO),
        "chats-large": Case(
            "48 chats with the 360M model", _job("generate", "chats", 48, LARGE, new_tokens=128), _OPENVINO
        ),
        "five-shot": Case("288 five-shot prompts, 16 new tokens", _FIVE_SHOT(), _OPENVINO),
        "copies": Case(
            "4 rows that copy 600 tokens",
            _COPIES,
            {
                "OpenVINO": partial(openvino, lookup=True),
                "stagerun without speculation": partial(stagerun, **{"infer.speculate": False}),
            },
        ),
        "score": Case("Scoring 224 rows", _SCORING(), _OPENVINO),
        "score-bf16": Case("The same in bf16", _SCORING(precision="bf16"), _OPENVINO),
        "score-long": Case("Scoring 4 rows of 4,000 tokens", _job("score", "scored_long", 4), _OPENVINO),
        "embed": Case(
            "Embedding 224 rows",
            _job("embed", "texts", 224),
            _OPENVINO,
            partial(stagerun, **{"infer.pooling": "mean"}),
        ),
        "classify": Case(
            "Classifying 224 rows", _job("classify", "texts", 224, f"{SMALL}+classifier"), _OPENVINO
        ),
    },
    "Inference in 8 bits": {
        "chats-int8": Case("160 chats", _CHATS(precision=_FASTEST), _EIGHT_BITS, _INT8),
        "five-shot-int8": Case(
            "288 five-shot prompts", _FIVE_SHOT(precision=_FASTEST), _OPENVINO_INT8, _INT8
        ),
        "score-int8": Case("Scoring 224 rows", _SCORING(precision=_FASTEST), _EIGHT_BITS, _INT8),
    },
    "Images": {
        "images-lora": Case(
            "LoRA, two epochs of 32 pictures",
            _training("sft_on_images", "pictures", 32, VISION, lora=16, epochs=2, pixels=512**2),
            _trl(4),
        ),
        "images-generate": Case(
            "Describing 32 pictures, up to 64 new tokens",
            _job("describe", "pictures_to_describe", 32, VISION, new_tokens=64, pixels=512**2),
            {"transformers": partial(transformers, batch=32)},
        ),
    },
    "lm-evaluation-harness": {
        "lm-eval-gsm8k": Case(
            "Five-shot GSM8K, 32 problems",
            _job("lm_eval", "problems", 32, config=_GSM8K),
            {"`hf`": partial(lm_eval, batch=32)},
            _LM_EVAL,
        ),
        "lm-eval-choices": Case(
            "Five-shot multiple choice, 48 questions",
            _job("lm_eval", "problems", 48, config=_CHOICES),
            {"`hf`": partial(lm_eval, batch=4)},
            _LM_EVAL,
        ),
    },
}
