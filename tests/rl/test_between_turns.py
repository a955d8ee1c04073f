"""What stands between two turns, against real chat templates. They come with TRL."""

import datetime
import re
from importlib.resources import files

import pytest
import tiny

from stagerun.data.chat.messages import Chat
from stagerun.data.encode.encoder import Encoder
from stagerun.episodes.between_turns import tokens_between
from stagerun.spec.job import Data

SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": SCHEMA}}]
ASKED = {"role": "user", "content": "When is high tide?"}
CALL = {"type": "function", "id": "call00000", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "call00000", "content": "At noon"}
# The tokens on which a call and a reply end.
FAMILIES = {
    "qwen2_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "glm4moe": ("<|observation|>", "<|user|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "gptoss": ("<|call|>", "<|return|>"),
    "gemma4": ("<|tool_response>", "<turn|>"),
    "mistral_medium_3_5": ("</s>", "</s>"),
}


@pytest.mark.parametrize("is_cut", [False, True])
@pytest.mark.parametrize("calls", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_the_end_of_the_whole_chat(family, calls, is_cut):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{family}.jinja").read_text()
    tags = re.findall(r"<\|\w+\|?>|<\w+\|>|\[[A-Z_/]{4,}\]", tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
    ends = tokenizer.convert_tokens_to_ids(list(FAMILIES[family]))
    encoder = Encoder(tokenizer, 999, None, frozenset(ends), datetime.date.today(), Data(), "prompt")
    turn = {"role": "assistant"} | ({"content": "", "tool_calls": [CALL]} if calls else {"content": "Noon."})
    new = RESULT if calls else {"role": "user", "content": "Thanks"}
    found = tokens_between(encoder, Chat([ASKED], [], TOOLS), [new], None if is_cut else ends[not calls])
    whole = tokenizer.apply_chat_template(
        [ASKED, turn, new], TOOLS, tokenize=False, add_generation_prompt=True
    )
    after = whole[whole.rindex("Hull" if calls else "Noon.") :]
    closing = "<|end|>" if family == "gptoss" and not calls else FAMILIES[family][not calls]
    expected = closing * is_cut + after.partition(closing)[2]
    assert tokenizer.decode(found) == expected and new["content"] in expected
    if family == "llama3_1" and calls and not is_cut:
        assert tokens_between(encoder, Chat([ASKED], [], TOOLS), [new], tokenizer.eos_token_id) == found
