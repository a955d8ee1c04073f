"""A request to OpenAI's /v1/responses, in the form of one to /v1/chat/completions."""

from typing import Any

from stagerun.common.errors import JobError
from stagerun.data.chat.messages import wrapped
from stagerun.data.read.rows import Row


def as_chat_request(row: Row, body: dict[str, Any]) -> dict[str, Any]:
    """The messages, and the fields that go to the chat template."""
    given = body.get("input")
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    for item in given if isinstance(given, list) else [{"role": "user", "content": given}]:
        _add(row, item, messages)
    tools = body.get("tools") or []
    if not isinstance(tools, list) or not all(map(_is_function, tools)):
        raise JobError(
            f"{row.place}: only functions can be tools, each with a name. stagerun runs no tool itself."
        )
    found = {"messages": messages, "tools": list(map(wrapped, tools)) or None}
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.get("effort"):
        found["reasoning_effort"] = reasoning["effort"]
    return found


def _is_function(tool: Any) -> bool:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        return False
    function = tool.get("function", tool)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _add(row: Row, item: Any, messages: list[dict[str, Any]]) -> None:
    kind = item.get("type", "message") if isinstance(item, dict) else None
    # A turn of the assistant's is several items: its reasoning, its text, and each call.
    is_open = bool(messages) and messages[-1]["role"] == "assistant"
    if kind == "message":
        message = {"role": item.get("role"), "content": as_content(item.get("content"))}
        if is_open and message["role"] == "assistant" and not messages[-1]["content"]:
            message = messages.pop() | message
        messages.append(message)
    elif kind == "reasoning":
        thought = as_content(item.get("content") or "")
        messages += [{"role": "assistant", "content": "", "reasoning_content": thought}] if thought else []
    elif kind == "function_call":
        messages += [] if is_open else [{"role": "assistant", "content": ""}]
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        messages[-1].setdefault("tool_calls", []).append(wrapped(call))
    elif kind == "function_call_output":
        messages.append(
            {"role": "tool", "tool_call_id": item.get("call_id"), "content": as_content(item.get("output"))}
        )
    else:
        raise JobError(f"{row.place}: stagerun cannot read this item of the input: {item!r:.80}.")


def as_content(content: Any) -> Any:
    """Parts that are all text become one string, a line for each, as in vLLM."""
    if not isinstance(content, list):
        return content
    are_texts = [isinstance(it, dict) and isinstance(it.get("text"), str) for it in content]
    if all(are_texts):
        return "\n".join(it["text"] for it in content)
    return [it | {"type": "text"} if is_text else it for it, is_text in zip(content, are_texts, strict=True)]
