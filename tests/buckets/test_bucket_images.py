"""Images beside a data file in a bucket."""

import io
import json

import feeding
import s3
from huggingface_hub import snapshot_download
from PIL import Image


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_relative_path_starts_at_the_data_file_and_a_new_object_is_noticed(url):
    model = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])
    names = ("a.png", "../photos/b.png", f"{url}/photos/b.png", "gone.png")
    lines = [json.dumps({"image": it, "prompt": "What?", "completion": "A square."}) for it in names]
    s3.write(data := f"{url}/set/rows.jsonl", "\n".join(lines).encode())
    s3.write(f"{url}/photos/b.png", png("blue"))
    for colour in ("red", "green"):
        s3.write(f"{url}/set/a.png", png(colour))
        rows = feeding.feed(model, data, "infer", data__image_pixels=512**2).rows
        found = [bytes(rows[row].images[0].source) for row in range(3)]
        assert found == [png(colour), png("blue"), png("blue")] and "is missing" in rows.why_left_out(3)
