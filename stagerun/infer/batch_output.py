"""batch_output.jsonl: the results of a batch file, in OpenAI's output format.

Its ids and times follow from the run, so a job that was stopped writes the same file as one that was not.
"""

import base64
import calendar
import datetime
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from stagerun.data.corpus import Corpus
from stagerun.data.read import batch_file, cells
from stagerun.data.read.batch_file import RowRequest
from stagerun.data.samples import SEPARATOR
from stagerun.generation.detokenizer import Detokenizer
from stagerun.storage.digests import short_hash
from stagerun.store.folder import RunFolder, read_lines
from stagerun.store.results.lines import Result, samples_of, write_lines

Json = dict[str, Any]
_UNKNOWN_CALLS = (
    "stagerun does not know how this model writes a tool call. Its text is in results.jsonl. "
    "Add a response_template to the model's tokenizer_config.json."
)


def write_batch_output(
    folder: RunFolder, corpus: Corpus, tokenizer: Any, model: str, began: datetime.date
) -> None:
    common, detokenizer = (model, calendar.timegm(began.timetuple())), Detokenizer(tokenizer)
    responses = (_Response(it, corpus, detokenizer, *common) for it in read_lines(folder.results))
    write_lines(folder.batch_output, (it.line() for it in responses))


class _Response:
    def __init__(
        self, result: Result, corpus: Corpus, detokenizer: Detokenizer, model: str, created: int
    ) -> None:
        self._result, self._detokenizer, self._model, self._created = result, detokenizer, model, created
        self._request: RowRequest = corpus.request(row := result["row"])
        self._body = cells.parsed({name.lower(): it for name, it in result["input"].items()}.get("body"))
        self._id = short_hash([self._request.id or row, self._body])[:24]
        self._samples = samples_of(result)
        pieces = corpus.fit.pieces(corpus[row])
        self._prompt_tokens = sum(int(np.count_nonzero(it.tokens != SEPARATOR)) for it in pieces)
        self._new_tokens = sum(it.get("tokens", 0) for it in self._samples)

    def line(self) -> Json:
        request, why = self._request, self._result.get("error")
        if not why and request.tools and any("message" not in it for it in self._samples):
            why = _UNKNOWN_CALLS
        error = why and {"code": "invalid_request_error", "message": why}
        if error:
            body: Json = {"error": error | {"type": error["code"], "param": None}}
        else:
            forms = {
                batch_file.CHAT: self._chat,
                batch_file.COMPLETIONS: self._completions,
                batch_file.RESPONSES: self._response,
                batch_file.EMBEDDINGS: self._embeddings,
            }
            body = forms[str(request.endpoint)]() | {"model": self._model}
        response = {"status_code": 400 if error else 200, "request_id": f"req_{self._id}", "body": body}
        return {"id": f"batch_req_{self._id}", "custom_id": request.id, "response": response, "error": error}

    def _chat(self) -> Json:
        choices = []
        for index, sample in enumerate(self._samples):
            text, reasoning, calls = self._parts(sample, index)
            message: Json = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            if reasoning:
                message["reasoning_content"] = reasoning
            if calls:
                message["tool_calls"] = [
                    {"id": it.pop("id"), "type": "function", "function": it} for it in calls
                ]
            logprobs = {"content": self._logprobs(sample), "refusal": None} if self._has_logprobs else None
            finish = "length" if _is_cut_off(sample) else "tool_calls" if calls else "stop"
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish}
            )
        return self._with_choices("chatcmpl", "chat.completion", choices)

    def _completions(self) -> Json:
        choices = []
        for index, sample in enumerate(self._samples):
            choice = {"index": index, "text": sample["generated"], "logprobs": None}
            if self._has_logprobs:
                entries = self._logprobs(sample)
                tokens = [it["token"] for it in entries]
                choice["logprobs"] = {
                    "tokens": tokens,
                    "token_logprobs": [it["logprob"] for it in entries],
                    "top_logprobs": [
                        {it["token"]: it["logprob"] for it in reversed(own["top_logprobs"])}
                        for own in entries
                    ],
                    "text_offset": [0, *itertools.accumulate(map(len, tokens))][:-1],
                }
            choices.append(choice | {"finish_reason": "length" if _is_cut_off(sample) else "stop"})
        return self._with_choices("cmpl", "text_completion", choices)

    def _with_choices(self, prefix: str, kind: str, choices: list[Json]) -> Json:
        usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._new_tokens}
        usage["total_tokens"] = sum(usage.values())
        return {
            "id": f"{prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "choices": choices,
            "usage": usage,
        }

    def _response(self) -> Json:
        sample, body = self._samples[0], self._body
        status = "incomplete" if _is_cut_off(sample) else "completed"
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sample["tokens"],
            "output_tokens_details": {
                "reasoning_tokens": self._detokenizer.count(self._parts(sample, 0)[1] or "")
            },
            "total_tokens": self._prompt_tokens + sample["tokens"],
        }
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if _is_cut_off(sample) else None,
            "instructions": body.get("instructions"),
            "output": list(self._output_items(sample, status)),
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "tool_choice": "none" if body.get("tool_choice") == "none" else "auto",
            "tools": [{"type": "function"} | it["function"] for it in self._request.tools or ()],
            "usage": usage,
        }

    def _output_items(self, sample: Json, status: str) -> Iterator[Json]:
        text, reasoning, calls = self._parts(sample, 0)
        if reasoning:
            content = [{"type": "reasoning_text", "text": reasoning}]
            yield {"id": f"rs_{self._id}", "type": "reasoning", "summary": [], "content": content}
        if text or not (calls or reasoning):
            part: Json = {"type": "output_text", "text": text, "annotations": []}
            part["logprobs"] = self._logprobs(sample) if self._has_logprobs else []
            yield {
                "id": f"msg_{self._id}",
                "type": "message",
                "role": "assistant",
                "status": status,
                "content": [part],
            }
        for call in calls:
            yield call | {"type": "function_call", "call_id": call["id"], "status": "completed"}

    def _embeddings(self) -> Json:
        vectors = self._result["embeddings"] if "embeddings" in self._result else [self._result["embedding"]]
        if self._body.get("encoding_format") == "base64":
            vectors = [base64.b64encode(np.array(it, "<f4").tobytes()).decode() for it in vectors]
        data = [{"object": "embedding", "index": index, "embedding": it} for index, it in enumerate(vectors)]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._prompt_tokens)
        return {"object": "list", "data": data, "usage": usage}

    def _parts(self, sample: Json, index: int) -> tuple[str, str | None, list[Json]]:
        """The text, the reasoning, and the calls."""
        message = sample.get("message")
        if not message or ("tool_calls" in message and not self._request.tools):
            message = {"content": sample["generated"]}
        functions = [it["function"] for it in message.get("tool_calls", ())]
        calls = [
            {
                "id": f"call_{short_hash([self._id, index, number])[:24]}",
                "name": it["name"],
                "arguments": json.dumps(it["arguments"], ensure_ascii=False),
            }
            for number, it in enumerate(
                functions[:1] if self._body.get("parallel_tool_calls") is False else functions
            )
        ]
        return message["content"], message.get("reasoning_content"), calls

    @property
    def _has_logprobs(self) -> bool:
        return "token_logprobs" in self._samples[0]

    def _logprobs(self, sample: Json) -> list[Json]:
        """Without the end token, which is not in the text either."""
        ids = sample["token_ids"][: -1 if sample["finish"] == "eos" else None]
        alternatives = sample.get("top_logprobs") or itertools.repeat(())
        return [
            self._entry(id, logprob) | {"top_logprobs": [self._entry(it["id"], it["logprob"]) for it in top]}
            for id, logprob, top in zip(ids, sample["token_logprobs"], alternatives, strict=False)
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        return {
            "token": self._detokenizer.token_text(token),
            "bytes": list(self._detokenizer.token_bytes(token)),
            "logprob": logprob,
        }


def _is_cut_off(sample: Json) -> bool:
    return sample["finish"] in ("length", "context")
