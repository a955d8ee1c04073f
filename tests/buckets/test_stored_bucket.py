import json

import ranks
import s3
import shell
import torch

RUNS = shell.ROOT / "tests/stored/a3f584e"


def test_a_run_that_a_release_stopped_in_a_bucket_ends_as_it_would_have(url, out):
    s3.upload(RUNS / "dpo/bucket", url)
    keys = json.loads((RUNS / "dpo/job.json").read_text())["keys"]
    output = ranks.train(2, RUNS / "model", RUNS / "dpo/rows.jsonl", url, **keys).succeeded().output
    assert "Resuming after step 4" in output and "Computing the reference" not in output
    ours, theirs = (ranks.metrics(run) for run in (s3.download(url, out), RUNS / "dpo/finished"))
    torch.testing.assert_close([it["loss"] for it in ours], [it["loss"] for it in theirs], rtol=1e-4, atol=0)
