"""A sentence-transformers model in a bucket, whose modules are in subfolders."""

import s3
import tiny
import torch
from ranks import infer, read_lines, train


def test_its_modules_are_read_and_exported(url, tmp_path, out):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = modules.Transformer(str(tiny.save_model(tmp_path / "base", tie_word_embeddings=True)))
    peer = SentenceTransformer(modules=[base, modules.Pooling(32, "max"), modules.Dense(32, 8)], device="cpu")
    peer.save(str(tmp_path / "model"), create_model_card=False)
    texts, model = ["abc", "a longer text"], s3.upload(tmp_path / "model", f"{url}/model")
    data = tiny.save_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    train(1, model, data, f"{url}/run", train__steps=1, train__microbatches=1, train__lr=1e-9).succeeded()
    infer(2, f"{url}/run/model", data, out, infer__task="embed").succeeded()
    found = torch.tensor([result["embedding"] for result in read_lines(out / "results.jsonl")])
    torch.testing.assert_close(found, torch.tensor(peer.encode(texts)))
