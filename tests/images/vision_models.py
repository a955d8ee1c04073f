"""Tiny vision-language models with their real processors, and pictures and chats for them, made from seeds.

Building a model needs torchvision, which `make test-images` puts on the path."""

import copy
import json
import random
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

# MARK stands for what the family's processor expands into an image's tokens.
_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ '<turn>' + message.role[0] + ':' }}"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}"
    "{{ eos_token + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>a:' }}{% endif %}"
)
_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"patch_size": 4}
# The window is shorter than an image.
_ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN_VISION |= {"out_hidden_size": 32}
# With the usual base, the second and third axes would hardly turn over so few positions.
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}


def _tokenizer(end, special=(), starts=True, **named):
    """One token a byte. Like the real ones, it adds a start token that the chat template has too."""
    letters = ["<pad>", "<s>", end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*letters[:3], "<turn>", *special, *named.values()])
    if starts:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>" if starts else None,
        eos_token=end,
        pad_token="<pad>",
        unk_token=None,
        extra_special_tokens=named,
    )


def _config(model_type, tokenizer, text, vision, tied=False, **settings):
    text = _TEXT | text | {"vocab_size": len(tokenizer), "tie_word_embeddings": tied}
    text |= {f"{it}_token_id": getattr(tokenizer, f"{it}_token_id") for it in ("bos", "eos", "pad")}
    parts = copy.deepcopy({"text_config": text, "vision_config": vision})
    return transformers.AutoConfig.for_model(model_type, tie_word_embeddings=tied, **parts, **settings)


def _template(mark):
    return _TEMPLATE.replace("MARK", mark)


def _smolvlm():
    """Four tokens a tile, and three or five tiles."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = _tokenizer(
        "<end_of_utterance>", ["<fake_token_around_image>", "<image>", "<global-img>", *tiles]
    )
    images = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=_template("<image>")
    )
    text, vision = {"model_type": "llama"}, _VISION | {"image_size": 16}
    settings = {"image_token_id": processor.image_token_id, "scale_factor": 2, "pad_token_id": 0}
    return _config("idefics3", tokenizer, text, vision, **settings), processor


def _qwen(model_type, processor_class, video_class, text, vision):
    """A token for each 8 by 8 pixels, and at most 24."""
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    marks |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer = _tokenizer("<|im_end|>", marks.values(), starts=False)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 24 * 64}}
    processor = processor_class(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        video_class(**sizes),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    text = {"rope_parameters": _QWEN_ROPE} | text
    return _config(model_type, tokenizer, text, _QWEN_VISION | vision, **ids), processor


def _qwen2_5_vl():
    vision = {"window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen(
        "qwen2_5_vl", transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, {}, vision
    )


def _qwen3_vl():
    """The tower's features are added after each of the first three layers too."""
    vision = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2], "num_position_embeddings": 16}
    return _qwen("qwen3_vl", transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, {}, vision)


def _qwen3_5():
    text = {"layer_types": ["linear_attention", "full_attention"] * 2}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"head_dim": 16, "rope_parameters": _QWEN_ROPE | {"partial_rotary_factor": 0.5}}
    vision = {"num_position_embeddings": 16}
    return _qwen("qwen3_5", transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, text, vision)


def _gemma3():
    """Sixteen tokens an image."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    marks |= {"image_token": "<image_soft_token>"}
    tokenizer = _tokenizer("<end_of_turn>", **marks)
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(
        images, tokenizer, chat_template=_template("<start_of_image>"), image_seq_length=16
    )
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    text = _ALTERNATING | {"query_pre_attn_scalar": 8}
    vision = _VISION | {"image_size": 32, "vision_use_head": False}
    return _config("gemma3", tokenizer, text, vision, tied=True, mm_tokens_per_image=16, **ids), processor


def _gemma4():
    """Up to 70 tokens an image, which is the least that its processor allows."""
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    marks |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = _tokenizer("<turn|>", ["<|video|>"], **marks)
    sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**sizes),
        tokenizer,
        transformers.Gemma4VideoProcessor(**sizes),
        chat_template=_template("<|image|>"),
        image_seq_length=70,
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    ids |= {"eoa_token_index": ids.pop("eoa_token_id"), "video_token_id": processor.video_token_id}
    text = _ALTERNATING | {"use_bidirectional_attention": "vision", "global_head_dim": 16}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
    vision = _VISION | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 64}
    return _config("gemma4", tokenizer, text, vision, tied=True, **ids), processor


def _mistral3():
    """A token for each 8 by 8 pixels, and one that ends each row of them."""
    tokenizer = _tokenizer("</s>", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    images = transformers.PixtralImageProcessor(size={"longest_edge": 40}, patch_size=4)
    processor = transformers.PixtralProcessor(
        images, tokenizer, patch_size=4, spatial_merge_size=2, chat_template=_template("[IMG]")
    )
    text = {"model_type": "mistral", "sliding_window": None}
    vision = _VISION | {"model_type": "pixtral", "image_size": 40}
    return _config("mistral3", tokenizer, text, vision, image_token_index=processor.image_token_id), processor


_BUILDERS = {
    "smolvlm": _smolvlm,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}
FAMILIES = tuple(_BUILDERS)


def build(name, folder):
    config, processor = _BUILDERS[name]()
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        # Large enough that a reply depends on all of its prompt, and on its pictures.
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
        # A trained model does not write an image's placeholder.
        model.get_output_embeddings().weight[config.image_token_id] = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


SIZES = [(32, 32), (48, 20), (18, 41), (32, 32), (90, 70), (25, 16)]


def picture(seed, size=None):
    """Overlapping shapes, so that no two patches are alike. Seeds that follow each other differ in size."""
    draw = random.Random(seed)
    width, height = size or SIZES[seed % len(SIZES)]
    image = Image.frombytes("RGB", (width, height), draw.randbytes(3 * width * height))
    canvas = ImageDraw.Draw(image)
    for shape in (canvas.rectangle, canvas.ellipse) * 2:
        left, top = draw.randrange(-4, width // 2), draw.randrange(-4, height // 2)
        shape((left, top, left + 2 * width // 3, top + 2 * height // 3), fill=tuple(draw.randbytes(3)))
    return image


def message(role, *parts):
    """A number stands for an image."""
    content = [{"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in parts]
    return {"role": role, "content": content}


# The user's parts and the assistant's reply, in turn. Pictures 0 and 3 have one size, so the tokens of
# the first two chats are the same. The fourth has the first one's picture.
_CHATS = [
    [(0, "What is it?"), "A box."],
    [(3, "What is it?"), "A box."],
    [("Say a word.",), "Pipeline."],
    [("Name the colour of ", 0, " please."), "Teal"],
    [(1, " or ", 2, "?"), "The first one."],
    [("Look: ", 4), "Seen.", (5, "And this?"), "Smaller."],
    [("Hi",), "Hello.", ("Bye",), "So long."],
    [(2, 1, "Alike?"), "No."],
]


def chats(replies=True):
    """Rows with no, one and several images. Without `replies`, each ends with the user's last message."""
    rows = []
    for turns in _CHATS:
        messages = [message("assistant", it) if isinstance(it, str) else message("user", *it) for it in turns]
        images = [f"pictures/{it}.png" for parts in turns[::2] for it in parts if isinstance(it, int)]
        rows.append({"messages": messages if replies else messages[:-1], "images": images})
    return rows


def save_chats(path, rows=None):
    """Writes the rows, by default those of `chats`, and draws the pictures beside them."""
    path = Path(path)
    (path.parent / "pictures").mkdir(parents=True, exist_ok=True)
    for seed in range(len(SIZES)):
        picture(seed).save(path.parent / f"pictures/{seed}.png")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows or chats()))
    return path
