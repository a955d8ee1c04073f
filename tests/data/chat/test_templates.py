"""A chat has the tokens of apply_chat_template, and only the assistant's have labels."""

import json

import pytest
import styles
from hypothesis import given, settings
from hypothesis import strategies as st
from styles import CHATML, call, encode, reply, tokenizer, user
from transformers import ByT5Tokenizer

from stagerun.common.errors import JobError

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
WORDS = ["Yes", " ", "no.", "\n", "assistant", "user:", "é谢", "4", '"', "<b>", "<|end|>", "</think>", "tide"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=4).map(lambda words: "Ax " + "".join(words) + " z")


@st.composite
def chats(draw):
    messages = [{"role": "system", "content": draw(TEXTS)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(user(draw(TEXTS)))
        for _ in range(draw(st.integers(0, 2))):
            arguments = st.dictionaries(st.sampled_from("ab"), TEXTS | st.integers(0, 9))
            calls = draw(st.lists(arguments.map(call), min_size=1, max_size=2))
            messages.append(reply(draw(st.just("") | TEXTS), tool_calls=calls))
            messages.append({"role": "tool", "content": draw(TEXTS)})
        content = draw(TEXTS | st.just("") | TEXTS.map("<think>Hm.</think> {} \n".format))
        thinks = content and draw(st.booleans())
        messages.append(reply(content, thinking="So.") if thinks else reply(content))
    return messages


@pytest.mark.parametrize("style", styles.STYLES)
@settings(max_examples=40)
@given(chats())
def test_tokens_and_labels_are_those_of_transformers(style, messages):
    template = styles.STYLES[style]
    theirs = tokenizer(template).apply_chat_template(messages, TOOLS, return_assistant_tokens_mask=True)
    row = {"messages": messages, "tools": TOOLS}
    keys = {"control_tokens": "parse", "ignore": "*"}
    scored = encode(row, template, training=False, **keys)
    assert scored.ids == theirs["input_ids"]
    assert scored.labelled == list(map(bool, theirs["assistant_masks"]))
    added = {"ends_no_turn": "<|user|>", "no_control_tokens": "</s>"}.get(style, "")
    trained = encode(row, template, **keys)
    assert trained.text == scored.text + added
    assert trained.labelled == scored.labelled + [True] * bool(added)


def test_a_last_call_ends_in_the_token_that_opens_its_answer():
    row = {"messages": [user("Tide?"), reply("", tool_calls=[call({})])]}
    assert encode(row, styles.ENDS_NO_TURN).replies == ["[tide {}]<|tool|>"]


def test_an_answer_stored_in_the_assistants_own_message_has_no_labels():
    template = CHATML.replace("{{ m.content }}{% for c", "{% for c").replace(
        "]{% endfor %}",
        "]{% endfor %}{% if m.tool_calls %}<|tool|>{% endif %}"
        "{% for r in m.tool_responses %}{{ r.response | tojson }}{% endfor %}{{ m.content }}",
    )
    template = template.replace(
        "{{ m.content }}<|end|>{% endg",
        "{{ m.content }}{{ '' if m.tool_calls and not m.content else '<|end|>' }}{% endg",
    )
    message = reply("Two.", tool_calls=[call({})], tool_responses=[{"name": "tide", "response": {"m": 2}}])
    assert encode({"messages": [user("Tide?"), message]}, template).replies == [
        "[tide {}]<|tool|>",
        "Two.<|end|>",
    ]


def with_content(expression):
    return CHATML.replace("{{ m.content }}", expression)


def with_arguments(expression):
    return CHATML.replace("{{ c.function.arguments | tojson }}", expression)


PARTS = [{"type": "text", "text": "One "}, {"type": "text", "text": "two"}]
BOTH_FORMS = "{{ m.content if m.content is string else m.content | map(attribute='text') | join('|') }}"
SPACED = '{"a":   1}'


@pytest.mark.parametrize(
    ("template", "last"),
    [
        (with_content(BOTH_FORMS), reply(PARTS)),
        (with_content("{{ m.content | tojson }}"), reply({"a": None})),
        (with_arguments("{{ '' + c.function.arguments }}"), reply("", tool_calls=[call(SPACED)])),
        (with_arguments("{{ c.function.arguments }}"), reply(None, tool_calls=[call("not JSON")])),
        (CHATML.replace("c.function.", "c."), reply("", tool_calls=[{"name": "f", "arguments": {}}])),
        (with_content("{{ m.Mood }}{{ m.content }}"), reply("Hi", Mood="glad")),
    ],
)
def test_what_the_template_takes_is_not_reshaped(template, last):
    messages = [
        user("Tide?"),
        {"role": "function", "content": "2"},
        {"role": "critic", "content": "No"},
        last,
    ]
    ours = encode({"messages": messages}, template)
    assert ours.ids == tokenizer(template).apply_chat_template(messages)["input_ids"]
    assert len(ours.replies) == 1 and "cannot take" not in ours.warnings
    assert "a role other than" in ours.warnings


@pytest.mark.parametrize(
    ("template", "last", "labelled"),
    [
        (CHATML, reply(PARTS), "One two"),
        (CHATML, reply([{"type": "text", "value": "Paris."}]), "Paris."),
        (with_content("{{ m.content if m.content is string }}"), reply(PARTS), "One two"),
        (with_content("{% for p in m.content %}{{ p.text }}{% endfor %}"), reply("Hi"), "Hi"),
        (with_content("{{ '' + m.content }}"), reply(None, tool_calls=[call({})]), "[tide {}]"),
        (with_content("{{ '' + m.content }}"), reply(42), "42"),
        (CHATML, reply("", tool_calls=[call(SPACED)]), '[tide {"a": 1}]'),
        (with_arguments("{{ '' + c.function.arguments }}"), reply("", tool_calls=[call({})]), "[tide {}]"),
        (CHATML, reply("", tool_calls=[{"name": "f", "arguments": {}}]), "[f {}]"),
    ],
)
def test_what_the_template_would_garble_or_refuse_is_reshaped_with_a_warning(template, last, labelled):
    ours = encode({"messages": [user("Tide?"), last]}, template)
    assert ours.replies == [f"{labelled}<|end|>"]
    assert "in 1 row (rows, line 1), the chat template cannot take the chat as it is" in ours.warnings


SHAREGPT = [{"from": "human", "value": "Tide?"}, {"from": "gpt", "value": "Two."}]


def test_sharegpt_tools_get_the_envelope_that_its_calls_get():
    row = {"conversations": SHAREGPT, "tools": json.dumps([{"name": "tide"}])}
    assert encode(row).text.startswith(json.dumps(TOOLS))


def test_a_template_for_sharegpts_own_fields_gets_them():
    template = CHATML.replace("m.role == 'assistant'", "m['from'] == 'gpt'")
    template = template.replace("m.role", "m['from']").replace("m.content", "m.value")
    ours = encode({"conversations": SHAREGPT}, template)
    assert ours.ids == tokenizer(template).apply_chat_template(SHAREGPT)["input_ids"]
    assert ours.replies == ["Two.<|end|>"]


THOUGHT = reply("<think>Six sevens.</think>42")


@pytest.mark.parametrize(
    ("template", "messages", "warning", "replies"),
    [
        (styles.DROPS_ALL_REASONING, [THOUGHT], "reasoning of the last reply", ["42"]),
        (CHATML, [reply("42", reasoning_content="42")], "reasoning of the last reply", ["42"]),
        (styles.DROPS_EARLIER_REASONING, [THOUGHT, user("?")], "reasoning of an earlier reply", ["42"]),
        (CHATML.replace("m.tool_calls", "[]"), [reply("", tool_calls=[call({})])], "drops a tool call", []),
        (
            CHATML.replace("messages %}", "messages[-2:] %}"),
            [reply("a"), user("?"), reply("b")],
            "text of user messages",
            ["b"],
        ),
        (CHATML.replace("messages %}", "messages[1:] %}"), [reply("a")], "text of user messages", ["a"]),
        (CHATML.replace("if tools", "if false"), [reply("a")], "drops the tools", ["a"]),
        (CHATML, [reply("a", weight=0.5)], "weight other than 0 or 1", ["a"]),
        (CHATML, [user([{"type": "image"}, *PARTS]), reply("a")], "holds an image", ["a"]),
        (CHATML, [{"role": "assistant", "text": "a"}], "belongs in 'content'", []),
    ],
)
def test_nothing_vanishes_unsaid(template, messages, warning, replies):
    row = {"messages": [user("Why?"), *messages], "tools": TOOLS}
    if "earlier" in warning:
        assert warning in encode(row, template).warnings
    else:
        with pytest.raises(JobError, match=warning):
            encode(row, template)
    ours = encode(row, template, ignore="*")
    assert ours.replies == [f"{text}<|end|>" for text in replies]


@pytest.mark.parametrize("style", styles.STYLES)
def test_a_plain_chat_gets_no_warning(style):
    assert not encode({"messages": [user("Why?"), reply("So.")]}, styles.STYLES[style]).warnings


@pytest.mark.parametrize("template", [styles.CHANNELS, styles.NO_CONTROL_TOKENS])
def test_an_earlier_reply_that_cannot_end_in_a_stop_token_gets_a_warning(template):
    messages = [user("Why?"), reply("So.")] * 2
    assert "no token on which generation can stop" in encode({"messages": messages}, template).warnings


def test_control_tokens_in_a_chat_are_counted_or_kept_as_text():
    messages = [user("Say <|end|>"), reply("It is <|end|>, so."), user("And?"), reply("<|open|>")]
    assert "data.control_tokens=text" in encode({"messages": messages}).warnings
    ours = encode({"messages": messages}, control_tokens="text")
    assert (
        ours.ids == tokenizer(CHATML).apply_chat_template(messages, sanitize_control_tokens=True)["input_ids"]
    )
    assert ours.ids.count(tokenizer().convert_tokens_to_ids("<|end|>")) == len(messages)
    assert (ours.replies, ours.warnings) == (["It is <|end|>, so.<|end|>", "<|open|><|end|>"], "")


def test_a_tokenizer_that_asks_for_plain_control_tokens_gets_them():
    asking = tokenizer.__wrapped__(CHATML)
    asking.sanitize_control_tokens = True
    messages = [user("Say <|end|>"), reply("<|end|>")]
    ours = encode({"messages": messages}, using=asking)
    assert ours.ids == asking.apply_chat_template(messages)["input_ids"] != encode({"messages": messages}).ids


def test_a_tokenizer_without_offsets_labels_the_same_text():
    slow = ByT5Tokenizer(extra_ids=0, chat_template=CHATML)
    slow.add_tokens(styles.CONTROL, special_tokens=True)
    messages = [user("Why?"), reply("Só."), user("And?"), reply("No.")]
    ours = encode({"messages": messages}, using=slow)
    assert ours.ids == slow.apply_chat_template(messages)["input_ids"]
    assert ours.replies == ["Só.<|end|>", "No.<|end|>"]
