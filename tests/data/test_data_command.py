"""`stagerun data` shows what the same arguments would train on."""

import pytest
import tiny
from ranks import train

from stagerun.cli.main import main as stagerun
from stagerun.storage.retries import Denied
from stagerun.store.folder import RunFolder


@pytest.mark.slow
def test_it_takes_the_keys_that_a_stored_run_keeps(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "p", "completion": "usual", "other": "kept"}]
    data, new = (str(tiny.save_rows(tmp_path / name, rows)) for name in ("a.jsonl", "b.jsonl"))
    train(
        1, llama, data, tmp_path / "runs/train", data__completion="other", data__micro_tokens=48
    ).succeeded()

    def shown(*words):
        stagerun(["data", "--model", str(llama), *words])
        return capsys.readouterr().out

    resumed = shown("--data", data)
    assert "⟦kept</s>⟧" in resumed and "of 48 tokens" in resumed and "Chosen for" not in resumed
    assert "⟦usual</s>⟧" in shown("--data", data, "data.completion=")
    # The default folder's run is no reason to read other data in its way.
    assert "⟦usual</s>⟧" in shown("--data", new)
    assert "⟦kept</s>⟧" in shown("--data", new, "--out", "runs/train")


def test_a_run_folder_in_a_bucket_out_of_reach_is_no_obstacle(llama, data, monkeypatch, capsys):
    def denied(_):
        raise Denied("Cannot read the bucket.")

    monkeypatch.setattr(RunFolder, "earlier_run", denied)
    stagerun(["data", "--model", str(llama), "--data", str(data), "--out", "s3://elsewhere/run"])
    assert "⟦" in capsys.readouterr().out
