"""The tokens between two sampled turns. They are the chat template's own text.

A template may rewrite earlier turns, such as by dropping their reasoning. So the real chat is never rendered
again. The new messages follow a stand-in for the last turn, and only what comes after that is taken.
"""

from dataclasses import replace

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import Chat, Message
from stagerun.data.chat.rendering import render
from stagerun.data.chat.template import TemplateRefusal
from stagerun.data.encode.encoder import Encoder
from stagerun.data.samples import common_length

_MARK = "EndOfTheStandIn"
_QUESTION = {"role": "user", "content": "Question"}
_CUT = " [cut off]"


def tokens_between(encoder: Encoder, chat: Chat, new: list[Message], end_token: int | None) -> list[int]:
    """Up to the next generation prompt. `end_token` is the one that the model sampled, if it did."""
    turns, calls = encoder.chats.turns, [it for it in new if it["role"] == "tool"]
    tail, is_escaped = _after_stand_in(encoder, chat, calls, new)
    closing = turns.terminators.search(tail)
    if closing and (calls or end_token is not None):
        tail = tail[closing.start() :]
    elif calls:
        tail = tail[common_length(tail, _after_stand_in(encoder, chat, calls, [])[0]) :]
    tokens = encoder.tokenizing.continuation(tail, is_escaped).tolist()
    if not closing or end_token is None:
        return tokens
    # gpt-oss samples another token than the one that its template gives an earlier turn.
    ends_reply = not calls and encoder.tokenizer.convert_ids_to_tokens(end_token) == turns.after_reply
    # Llama 3 ends a call with a token of its own, where its template ends it like a reply.
    ends_call = calls and closing[0] == turns.after_reply
    return tokens[1:] if tokens[0] == end_token or ends_reply or ends_call else tokens


def within_limit(encoder: Encoder, text: str, most: int) -> str:
    """A longer text keeps its start, and says that it was cut off."""
    if len(text.encode()) <= most or len((whole := encoder.tokenizing.one(text)).ids) <= most:
        return text
    kept = max(0, most - len(encoder.tokenizing.one(_CUT).ids))
    return (
        encoder.tokenizer.decode(whole.ids[:kept])
        if whole.offsets is None
        else text[: whole.offsets[kept, 0]]
    ) + _CUT


def _after_stand_in(
    encoder: Encoder, chat: Chat, calls: list[Message], new: list[Message]
) -> tuple[str, bool]:
    """With whether control tokens in the new messages are marked, to stay text."""
    stand_ins = [
        {
            "type": "function",
            "id": it["tool_call_id"],
            "function": {"name": it["name"], "arguments": {"a": _MARK}},
        }
        for it in calls
    ]
    # Some templates take only one call in a message.
    for own in (stand_ins, stand_ins[-1:]):
        turn: Message = {"role": "assistant", "content": "" if own else _MARK} | (
            {"tool_calls": own} if own else {}
        )
        short = replace(chat, messages=[_QUESTION, turn, *new], labelled=[], images=())
        escaped = encoder.chats.escaped(short, [])
        try:
            text = render(encoder.chats.template, escaped or short, prompt=bool(new)).text
        except TemplateRefusal as error:
            why = str(error)
            continue
        if len(parts := text.split(_MARK, max(1, len(own)))) > max(1, len(own)):
            return parts[-1], bool(escaped)
        why = "it leaves out the assistant's turn"
    raise JobError(f"The chat template cannot write an episode's next turn: {why}. Set data.chat_template.")
