"""The command that each tool runs for a job. What it prepares once, such as an export, is not timed."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import agent
from huggingface_hub import snapshot_download

HERE = Path(__file__).resolve().parent
ROOT, BIN = HERE.parents[1], Path(sys.executable).parent
PEERS = ROOT / ".venv-openvino"
# What stagerun sets for itself. The peers get it too.
ALLOCATOR = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**62}", "THP_MEM_ALLOC_ENABLE=1"]
_TASKS = {"sft": "causal_lm", "sft_on_images": "causal_lm", "describe": "generate"}
_KEYS = {"new_tokens": "infer.max_new_tokens", "lora": "model.lora.rank", "pixels": "data.image_pixels"}


def stagerun(job, ranks=2, **keys):
    if job["task"] == "merge":
        return [BIN / "stagerun", "export", folder_of(job["model"]), job["out"], "--merge"]
    flags = ["--model", folder_of(job["model"]), "--data", job["data"]]
    if job["task"] == "data":
        return [BIN / "stagerun", "data", *flags, f"data.cache={job['out']}"]
    kind = "train" if job.get("trains") else "infer"
    keys |= {f"{kind}.task": _TASKS.get(job["task"], job["task"]), "model.precision": job["precision"]}
    keys |= {"train.epochs": job.get("epochs", 1)} if job.get("trains") else {}
    keys |= {key: job[name] for name, key in _KEYS.items() if name in job}
    keys |= {"distill.teacher": folder_of(job["teacher"])} if "teacher" in job else {}
    keys |= {"rl.tools": f"{HERE}/agent.py:stock", "rl.max_turns": 3} if "tools" in job else {}
    # Features of images that an earlier run left would not be timed.
    keys |= {"data.cache": f"{job['out']}-cache"} if "pixels" in job and job.get("trains") else {}
    words = [BIN / "torchx", "run", "-s", "local_durable", f"stagerun.components.pipeline_{kind}"]
    return [
        *words,
        "-j",
        f"1x{ranks}",
        *flags,
        "--out",
        job["out"],
        *(f"{key}={it}" for key, it in keys.items()),
    ]


def lm_eval(job, model="hf", batch=1, arguments=""):
    """It gets a local task, whose files lie beside the job's rows."""
    folder, rows = Path(job["data"]).parent, list(map(json.loads, Path(job["data"]).read_text().splitlines()))
    files = {"train": folder / "train.jsonl", "test": folder / "test.jsonl"}
    for split, file in files.items():
        file.write_text(
            "".join(json.dumps(it) + "\n" for it in rows if it["is_example"] == (split == "train"))
        )
    task = {
        "task": "own",
        "dataset_path": "json",
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": 5,
    }
    task["dataset_kwargs"] = {
        "data_files": {name: str(it) for name, it in files.items()},
        "cache_dir": str(folder),
    }
    task["doc_to_text"] = "Question: {{question}}\nAnswer:"
    (folder / "own.yaml").write_text(json.dumps(task | job["config"]))
    words = [
        "--model",
        model,
        "--model_args",
        f"pretrained={folder_of(job['model'])},dtype=float32{arguments}",
    ]
    words += ["--tasks", "own", "--include_path", folder, "--device", "cpu", "--batch_size", str(batch)]
    return ["env", *ALLOCATOR, BIN / "lm_eval", *words]


def trl(job, **settings):
    return _script("trl_peer.py", job | settings)


def transformers(job, **settings):
    return _script("transformers_peer.py", job | settings)


def openvino(job, weights="fp16", **settings):
    task = "feature-extraction" if job["task"] in ("embed", "classify") else "text-generation-with-past"
    model = job["model"].removesuffix("+classifier")
    if not (folder := PEERS / "models" / f"{Path(model).name}-{task}-{weights}").exists():
        flags = [
            f"--model={folder_of(model)}",
            f"--weight-format={weights}",
            f"--task={task}",
            "--library=transformers",
        ]
        _prepare(PEERS / "bin/optimum-cli", "export", "openvino", *flags, folder)
    return _in_peers_venv("openvino_peer.py", job | settings | {"model": str(folder), "weights": weights})


def llama_cpp(job, **settings):
    if not (file := PEERS / "models" / f"{Path(job['model']).name}-q8_0.gguf").exists():
        serving = ROOT / ".clusters/serving"
        words = ["env", f"PYTHONPATH={serving / 'transformers4'}", sys.executable]
        words += [serving / "converter/convert_hf_to_gguf.py", folder_of(job["model"])]
        file.parent.mkdir(exist_ok=True)
        _prepare(*words, "--outtype=q8_0", f"--outfile={file}")
    return _in_peers_venv("llama_cpp_peer.py", job | settings | {"model": str(file)})


@functools.cache
def folder_of(model):
    """Every tool gets a folder, so that none waits for the hub. NAME+KIND is a model made from NAME."""
    name, _, kind = model.partition("+")
    if not kind:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    if not (folder := PEERS / "models" / Path(model).name).exists():
        _make(folder_of(name), kind, folder)
    return str(folder)


def _make(base, kind, folder):
    import peft
    import transformers

    transformers.set_seed(0)
    if kind == "agent":
        return agent.save_model(base, folder)
    if kind == "experts":
        sizes = {"hidden_size": 576, "num_hidden_layers": 8, "vocab_size": 49152, "tie_word_embeddings": True}
        sizes |= {"num_attention_heads": 9, "num_key_value_heads": 3}
        sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**sizes))
    elif kind == "tiny":
        sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 48, "num_hidden_layers": 3}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(base, **sizes)
        )
    elif kind == "shallow":
        # Its pixels and features have the real sizes.
        config = transformers.AutoConfig.from_pretrained(base)
        config.text_config.update({"num_hidden_layers": 2, "intermediate_size": 64})
        config.vision_config.update(
            {"num_hidden_layers": 1, "hidden_size": 24, "num_attention_heads": 1, "intermediate_size": 24}
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
        transformers.AutoProcessor.from_pretrained(base).save_pretrained(folder)
    elif kind == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    else:
        config = peft.LoraConfig(
            r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)


def _script(name, job):
    job = {"ranks": 1} | job | {it: folder_of(job[it]) for it in ("model", "teacher") if it in job}
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={job['ranks']}"]
    threads = f"OMP_NUM_THREADS={max(1, os.cpu_count() // job['ranks'])}"
    python = [sys.executable, *(torchrun if job["ranks"] > 1 else [])]
    # With torchvision, the processor is faster.
    paths = [f"PYTHONPATH={ROOT / '.clusters/torchvision'}"] if "pixels" in job else []
    return [
        "env",
        *ALLOCATOR,
        *paths,
        threads,
        "GLOO_SOCKET_IFNAME=lo",
        *python,
        HERE / name,
        json.dumps(job),
    ]


def _in_peers_venv(name, job):
    return [PEERS / "bin/python", HERE / name, json.dumps(job)]


def _prepare(*words):
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        sys.exit(done.stdout + done.stderr)
