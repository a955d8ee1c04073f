"""Rows with images, as people store them. The reference is SmolVLM's own processor, and no weight loads."""

import base64
import http.server
import io
import json
import shutil
import threading

import feeding
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Picture

from stagerun.cli.main import main as stagerun
from stagerun.common.errors import JobError
from stagerun.data.images import files
from stagerun.data.images.image import Image
from stagerun.data.samples import Sample, join, split
from stagerun.preflight.checks import check_job
from stagerun.spec.load import load_job

ONE_TILE = {"data__image_pixels": 512**2}
IMAGE, QUESTION = {"type": "image"}, {"type": "text", "text": "What is it?"}
REPLY = {"role": "assistant", "content": "A flag."}


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed, size=(40, 24)):
    return Picture.fromarray(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), np.uint8))


PNG, OTHER = encoded(noise(0)), encoded(noise(1))
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"


def chat(*parts):
    return [{"role": "user", "content": list(parts)}, REPLY]


@pytest.fixture(scope="module")
def model():
    return snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])


@pytest.fixture
def save(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.png").write_bytes(PNG)
    (tmp_path / "photos/b.png").write_bytes(OTHER)

    def save(*rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(it) + "\n" for it in rows))
        return tmp_path / name

    return save


def plain_tokens(model, messages, **options):
    processor = transformers.AutoProcessor.from_pretrained(model, **options)
    text = processor.apply_chat_template(messages)
    return processor(text=text, images=[[noise(0)] * text.count("<image>")]).input_ids[0]


@pytest.fixture(scope="module")
def expected(model):
    return plain_tokens(model, chat(IMAGE, QUESTION), size={"longest_edge": 512})


def test_each_way_to_store_an_image_gives_the_processors_tokens(model, save, expected, tmp_path):
    asked = {"role": "user", "content": QUESTION["text"]}
    sharegpt = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A flag."}]
    parts = [
        {"image": "photos/a.png"},
        IMAGE | {"path": str(tmp_path / "photos/a.png")},
        IMAGE | {"url": URL},
    ]
    parts += [IMAGE | {"base64": BASE64}, {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}]
    parts += [IMAGE | {"image": f"file://{tmp_path}/photos/a.png"}, IMAGE | {"source": {"data": BASE64}}]
    rows = [{"messages": chat(part, QUESTION)} for part in parts]
    rows += [
        {"messages": chat(IMAGE | {"text": None, "index": 0}, QUESTION), "images": ["photos/a.png"]},
        {"messages": [asked, REPLY], "Image": " photos/a.png"},
        {"messages": [asked | {"images": [BASE64]}, REPLY]},
        {"conversations": sharegpt, "images": '["photos/a.png"]'},
        {
            "prompt": QUESTION["text"],
            "completion": "A flag.",
            "image": {"bytes": None, "path": "photos/a.png"},
        },
    ]
    found = feeding.feed(model, save(*rows), **ONE_TILE).rows
    for row in range(len(rows)):
        assert found[row].tokens.tolist() == expected, rows[row]
        assert [(it.digest, it.length) for it in found[row].images] == [(files.digest_of(PNG), 64)]
    assert [it.strip() for it in feeding.labelled_runs(model, found[0])] == ["A flag.<end_of_utterance>"]


def test_tiles_and_several_images_with_default_keys(model, save, tmp_path):
    # The other tests share a source, which keeps their bound.
    model = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    messages = [*chat(QUESTION, IMAGE), *chat(IMAGE, QUESTION)]
    sample = feeding.feed(
        model, save({"messages": messages, "images": ["photos/b.png", "photos/a.png"]})
    ).rows[0]
    assert sample.tokens.tolist() == plain_tokens(model, messages)
    assert [it.digest for it in sample.images] == list(map(files.digest_of, (OTHER, PNG)))
    assert [it.strip() for it in feeding.labelled_runs(model, sample)] == ["A flag.<end_of_utterance>"] * 2


def test_parquet_bytes_stay_out_of_results_and_survive_a_streams_state(model, tmp_path, expected):
    row = {"prompt": QUESTION["text"], "completion": "A flag.", "image": {"bytes": PNG, "path": "gone.png"}}
    pq.write_table(pa.Table.from_pylist([row]), file := tmp_path / "rows.parquet")
    feed = feeding.feed(model, file, **ONE_TILE)
    assert feed.rows[0].tokens.tolist() == expected and bytes(feed.rows[0].images[0].source) == PNG
    assert next(feed.inputs())["image"]["bytes"] == f"<image {files.digest_of(PNG)[:16]}>"
    assert BASE64[:60] not in str(files.without_bytes({"a": [json.dumps({"url": URL}), BASE64]}))
    [streamed] = feeding.feed(model, file, data__streaming=True, train__steps=1, **ONE_TILE).rows.head
    assert Sample.from_json(json.loads(json.dumps(streamed.to_json()))).images[0].source == PNG


def test_a_folder_of_captions(model, save, expected, tmp_path):
    save({"file_name": "a.png", "text": "A flag."}, name="photos/metadata.jsonl")
    bare = feeding.feed(model, tmp_path / "photos", **ONE_TILE).rows[0]
    assert bare.tokens.tolist() == plain_tokens(model, chat(IMAGE), size={"longest_edge": 512})
    keys = {"data__prompt": QUESTION["text"], "data__completion": "text"}
    assert feeding.feed(model, tmp_path / "photos", **keys, **ONE_TILE).rows[0].tokens.tolist() == expected


def test_photos_are_turned_and_any_mode_becomes_rgb():
    upright, exif = noise(0), Picture.Exif()
    exif[0x0112] = 6
    assert files.decoded(encoded(upright.rotate(90, expand=True), exif=exif)).tobytes() == upright.tobytes()
    red, clear = Picture.new("RGB", (4, 4), "red"), Picture.new("RGBA", (4, 4), (0, 0, 0, 0))
    for content, colour in [
        (encoded(red.convert("CMYK"), "TIFF"), (255, 0, 0)),
        (encoded(red.convert("P")), (255, 0, 0)),
        (encoded(clear), (255, 255, 255)),
        (encoded(Picture.new("P", (4, 4)), transparency=0), (255, 255, 255)),
        (encoded(Picture.fromarray(np.full((4, 4), 128, np.uint16))), (128, 128, 128)),
    ]:
        assert files.decoded(content).getpixel((1, 1)) == colour
    with pytest.raises(JobError, match="more than 8 bits"):
        files.decoded(encoded(Picture.fromarray(np.full((4, 4), 4000, np.uint16))))


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (None, "is missing"),
        (PNG[:-400], "is damaged"),
        (b"<html>", "is no PNG"),
        ("huge", "over 120,000,000"),
    ],
    ids=["missing", "damaged", "no image", "huge"],
)
def test_a_bad_image_stops_training_and_fails_only_its_row_in_inference(model, save, tmp_path, content, why):
    if content:
        huge = content == "huge" and encoded(Picture.new("1", (11_000, 11_000)))
        (tmp_path / "bad.png").write_bytes(huge or content)
    data = save(*({"messages": chat(IMAGE, QUESTION), "image": it} for it in ("photos/a.png", "bad.png")))
    with pytest.raises(JobError, match=f"line 2: the image .*bad.png .*{why}"):
        feeding.feed(model, data, **ONE_TILE)
    rows = feeding.feed(model, data, "infer", **ONE_TILE).rows
    assert len(rows[0].images) == 1 and not len(rows[1]) and why in rows.why_left_out(1)
    (tmp_path / "bad.png").write_bytes(OTHER)
    assert len(feeding.feed(model, data, "infer", **ONE_TILE).rows[1].images) == 1


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ({"messages": chat(IMAGE, IMAGE), "images": ["photos/a.png"]}, "places for 2 .* has 1"),
        ({"messages": chat(IMAGE, QUESTION)}, "data.images"),
        ({"messages": chat(IMAGE | {"path": "photos/a.png", "max_pixels": 9})}, "'max_pixels'"),
        ({"messages": chat(IMAGE), "image": "http://127.0.0.1:1/a.png"}, "data.fetch_images"),
        ({"messages": chat(IMAGE), "image": "s3://other/a.png"}, "data.fetch_images"),
        ({"messages": chat(IMAGE), "image": "photos/c.png"}, "c.png is missing"),
        ({"messages": chat(IMAGE), "image": "x" * 300}, "is missing"),
        ({"messages": chat(QUESTION), "image_path": "photos/a.png"}, "data.ignore=image_path"),
        ({"messages": chat(IMAGE), "image": "photos/a.png", "image_2": URL}, "data.ignore=image_2"),
        ({"input_ids": [5, 6], "image": "photos/a.png"}, "seems to hold images"),
        ({"messages": chat({"type": "text", "text": "<image>\nWhat?"}), "images": [None]}, "no image for it"),
        ({"messages": chat({"type": "video", "path": "a.mp4"})}, "video"),
        ({"messages": chat(QUESTION), "audio": "a.wav"}, "no audio"),
    ],
)
def test_what_is_refused_before_the_queue(model, save, tmp_path, row, why):
    job = load_job(
        "train", ["model.init=random"], model=model, data=str(save(row)), out=str(tmp_path / "run")
    )
    with pytest.raises(JobError, match=f"line 1: .*{why}"):
        check_job(job, "train", range(1, 2))


def test_no_question_and_no_column_is_passed_over(model, save):
    def prompts(*rows, **keys):
        return feeding.feed(model, save(*rows), "infer", infer__task="generate", **keys, **ONE_TILE).rows

    picture = {"image": "photos/a.png"}
    bare, asked = (
        prompts(picture | {"id": 1}, picture | {"prompt": "Count the cats."})[row] for row in (0, 1)
    )
    assert len(bare.images) == 1 and len(asked) > len(bare)
    for row, keys, why in [
        (picture | {"question": "Cats?"}, {}, "data.prompt=question"),
        (picture | {"text": "A flag."}, {}, "caption"),
        ({"image": None}, {"data__prompt": "Describe the image."}, "the row has none"),
        (picture | {"prompt": "Cats?"}, {"data__images": "foto"}, "no column 'foto'"),
    ]:
        with pytest.raises(JobError, match=why):
            prompts(row, **keys)
    swapped = chat(IMAGE | {"index": 1}, IMAGE | {"index": 0})
    found = prompts({"messages": swapped, "l": "photos/a.png", "r": "photos/b.png"}, data__images="l,r")[0]
    assert [it.digest for it in found.images] == list(map(files.digest_of, (OTHER, PNG)))


def test_a_text_model_refuses_a_column_of_images(llama, save):
    data = save({"text": "A flag.", "photo": "photos/a.png"})
    with pytest.raises(SystemExit, match="reads only text"):
        stagerun(["data", "--model", str(llama), "--data", str(data), "data.images=photo"])


def test_a_web_address_is_fetched_if_a_key_allows_it(model, save, tmp_path):
    def serving(*args):
        return http.server.SimpleHTTPRequestHandler(*args, directory=tmp_path / "photos")

    with http.server.HTTPServer(("127.0.0.1", 0), serving) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        at = f"http://127.0.0.1:{server.server_port}"
        data = save(*({"messages": chat(IMAGE), "image": f"{at}/{it}.png"} for it in "ac"))
        rows = feeding.feed(model, data, "infer", data__fetch_images=True, **ONE_TILE).rows
        server.shutdown()
    assert bytes(rows[0].images[0].source) == PNG and "status 404" in rows.why_left_out(1)


def test_the_digest_follows_an_images_bytes_and_not_its_place(model, save, tmp_path, tmp_path_factory):
    data = save({"messages": chat(IMAGE), "image": "photos/a.png"})
    before = feeding.feed(model, data, **ONE_TILE).digests(True)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "set")
    (tmp_path / "photos/a.png").write_bytes(OTHER)
    after = feeding.feed(model, data, **ONE_TILE).digests(True)
    assert before["tokens"] != after["tokens"] and before["input"] != after["input"]
    assert feeding.feed(model, moved / data.name, **ONE_TILE).digests(True) == before


@pytest.mark.parametrize(("overlong", "kept"), [("truncate", [0]), ("split", [])])
def test_no_row_is_cut_inside_an_image(model, save, overlong, kept):
    long = {"type": "text", "text": "word " * 50}
    rows = [
        [chat(IMAGE, QUESTION)[0], REPLY | {"content": long["text"]}],
        chat(long, IMAGE),
        chat(QUESTION),
    ]
    data = save(
        *({"messages": it, "images": ["photos/a.png"][: number < 2]} for number, it in enumerate(rows))
    )
    found = feeding.feed(model, data, data__overlong=overlong, data__micro_tokens=96, **ONE_TILE).rows
    assert [row for row in (0, 1) for it in found.fit.pieces(found[row]) if it.images[0].length == 64] == kept


def test_the_data_command_shows_each_image(model, save, capsys):
    stagerun(
        ["data", "--model", model, "--data", str(save({"messages": chat(IMAGE), "image": "photos/a.png"}))]
    )
    shown = capsys.readouterr().out
    assert "a.png, 40 by 24 pixels" in shown and "<image>\u00d764" in shown


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("ab")), min_size=2, max_size=5))
def test_documents_share_an_image_only_if_its_bytes_are_equal(shapes):
    samples = []
    for start, digest in shapes:
        tokens = np.array([1] * start + [7, 7, 2, 3])
        samples.append(Sample(tokens, tokens == 3, 0, images=(Image(digest * 64, start, 2, (), 0, ""),)))
    pack = join(samples)
    assert [it.images for it in split(pack)] == [it.images for it in samples]
    for number, image in enumerate(pack.images):
        assert (pack.sources[image.start] != image.start) == (shapes[number] in shapes[:number])
