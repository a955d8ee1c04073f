"""The manual's commands, read from its pages and run in order, for two steps and on a tiny model.

The components build each job as `torchx run` would have them. Forked ranks then run it, whatever scheduler
the page names: `tests/clusters` has the schedulers.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import ranks
import shell
import transformers
from torchx.specs.builders import materialize_appdef

from stagerun import components
from stagerun.cli.main import main as stagerun
from stagerun.spec.job import KEYS
from stagerun.spec.other_tools import OUR_KEYS

PAGES = [shell.ROOT / "README.md", *sorted((shell.ROOT / "docs").rglob("*.md"))]
PROJECT = shell.ROOT / "docs/training/project.md"
IMAGES = shell.ROOT / "docs/images.md"
# These name the user's own files, images or jobs.
PLACEHOLDERS = re.compile(r"--help|REGISTRY|\$first|step-200")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(pages):
    for page in pages:
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if not PLACEHOLDERS.search(line) and not line.startswith("first="):
                yield shlex.split(line, comments=True)


def job_of(words):
    for place, word in enumerate(words):
        if found := re.search(r"(pipeline_|stagerun\.apps\.)(train|infer)$", word):
            app = materialize_appdef(getattr(components, f"pipeline_{found[2]}"), words[place + 1 :])
            return found[2], json.loads(shlex.split(app.roles[0].args[1].partition(" --resolved ")[2])[0])
    return None


@pytest.mark.slow
def test_the_commands_work(small_chat_model, tmp_path, monkeypatch):
    shutil.copytree(shell.ROOT / "apps", tmp_path / "apps")
    (tmp_path / "HuggingFaceTB").mkdir()
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"):
        (tmp_path / "HuggingFaceTB" / name).symlink_to(small_chat_model)
    monkeypatch.chdir(tmp_path)
    done = []
    for words in commands(page for page in PAGES if page not in (PROJECT, IMAGES)):
        if words[:1] == ["stagerun"]:
            stagerun(words[1:])
        elif words[:2] == ["python", "apps/arithmetic.py"]:
            subprocess.run([sys.executable, *words[1:]], check=True)
        elif (found := job_of(words)) and found not in done:
            done.append(found)
            kind, job = found[0], json.loads(json.dumps(found[1]))
            job["train"] |= {"steps": 2 + 2 * bool(job["profile"]["active"]), "indexer_warmup_steps": 0}
            job["infer"]["max_new_tokens"] = 3
            # A batch file chooses its own task.
            words = ["--given", ",".join(KEYS.keys() - {"infer.task"}), "--resolved", json.dumps(job)]
            ranks.on_ranks(2, ranks.app, kind, words, None).succeeded()
            assert (tmp_path / job["out"] / "report.html").exists()
    assert len(done) >= 12
    exec(blocks(shell.ROOT / "docs/extending/activations.md", "python")[0], {})
    exec(blocks(shell.ROOT / "docs/training/preferences.md", "python")[0], {})


@pytest.mark.slow
def test_the_project_page_works_on_the_real_model(tmp_path, monkeypatch):
    """Best-of-n needs a model that gets some answers right. Only the sizes are cut down."""
    shutil.copytree(shell.ROOT / "apps", tmp_path / "apps")
    monkeypatch.chdir(tmp_path)
    for words in commands([PROJECT]):
        if found := job_of(words):
            kind, job = found
            job["data"]["limit"] = 10
            job["train"] |= {"steps": 4 if job["out"].endswith("/sums") else 1, "eval_samples": 0}
            job["model"]["precision"] = "fp32"
            ranks.on_ranks(2, ranks.app, kind, ["--resolved", json.dumps(job)], None, timeout=400).succeeded()
        else:
            shell.run(*words, cwd=tmp_path)
    best, pairs = (ranks.read_lines(f"runs/sampled/{name}.jsonl") for name in ("best", "pairs"))
    assert len(best) >= 2 and all(it["input"]["number"] in it["completion"][0]["content"] for it in best)
    assert pairs and all((it["chosen_reward"], it["rejected_reward"]) == (1, 0) for it in pairs)
    first, second = (ranks.metrics(f"runs/{name}") for name in ("sums", "sums-best"))
    assert first[-1]["eval_loss"] < first[0]["eval_loss"] / 2 and second[0]["loss"] < first[1]["loss"] / 2
    before, after = (
        json.loads((tmp_path / f"runs/{it}/summary.json").read_text()) for it in ("before", "after")
    )
    assert after["reward"] > before["reward"]
    assert "What got better" in (tmp_path / "compared.html").read_text()
    assert (tmp_path / "sums-merged/config.json").exists()


@pytest.mark.slow
def test_the_page_on_images_works_on_the_real_model(tmp_path, monkeypatch):
    """On one picture for training and one held out, since the tower takes seconds for each."""
    shutil.copytree(shell.ROOT / "apps", tmp_path / "apps")
    monkeypatch.chdir(tmp_path)
    for words in commands([IMAGES]):
        if found := job_of(words):
            kind, job = found
            job["data"]["limit"], job["model"]["precision"], job["infer"]["max_new_tokens"] = 1, "fp32", 6
            ranks.on_ranks(1, ranks.app, kind, ["--resolved", json.dumps(job)], None, timeout=400).succeeded()
        else:
            subprocess.run([sys.executable, *words[1:]], check=True)
    [result] = ranks.read_lines("runs/codes/results.jsonl")
    processor = transformers.AutoProcessor.from_pretrained("runs/pictures/merged")
    model = transformers.AutoModelForImageTextToText.from_pretrained("runs/pictures/merged", dtype="float32")
    parts = [{"type": "image", "path": f"pictures/{result['input']['image']}"}]
    chat = [{"role": "user", "content": [*parts, {"type": "text", "text": result["input"]["prompt"]}]}]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    new = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    assert inputs.pixel_values.shape[1] == 1
    assert processor.decode(new, skip_special_tokens=True).strip() == result["generated"].strip()


def test_the_page_for_other_trainers_names_our_keys_and_the_errors_agree_with_it():
    page = (shell.ROOT / "docs/training/from-trl-and-axolotl.md").read_text()
    rows = [line.split("|")[1:4] for line in page.splitlines() if line.count("|") == 4 and "`" in line]
    assert len(rows) > 40
    for trl, axolotl, ours in rows:
        keys = re.findall(r"`([\w.]+)`", ours)
        assert keys and set(keys) <= KEYS.keys(), ours
        assert all(OUR_KEYS[it] in keys for it in re.findall(r"`(\w+)`", trl) if it in OUR_KEYS), trl
        assert all(
            OUR_KEYS[it] in keys for it in re.findall(r"`(\w+)`$", axolotl.strip()) if it in OUR_KEYS
        ), axolotl


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles], (
                    page,
                    anchor,
                )
