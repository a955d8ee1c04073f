"""lm-eval's model interface. It tokenizes as the model `hf` does, and sends token ids to jobs."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import jinja2
import torch
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length

from stagerun.api import Launcher
from stagerun.common.errors import JobError
from stagerun.data.read import batch_file
from stagerun.data.read.rows import Row
from stagerun.lm_eval.jobs import Jobs
from stagerun.models.weights.opening import open_source
from stagerun.spec.job import Data
from stagerun.spec.load import load_job
from stagerun.spec.origin import with_model_behind_checkpoint

_PRECISIONS = {"auto": "auto", "float32": "fp32", "fp32": "fp32", "bfloat16": "bf16", "bf16": "bf16"}
_NEW_TOKENS = 256
# What lm-eval gives every model. A job chooses its own batches.
_UNUSED = ("batch_size", "max_batch_size")
_SET_BY_TASKS = {"infer.temperature", "infer.max_new_tokens", "infer.stop"}
# What transformers samples with, unless the model or the task says otherwise.
_TOP_K = 50
_Pair = tuple[list[int], list[int]]


class StagerunLM(TemplateLM):
    """Any other argument is a key, a scheduler's option as cfg.NAME, or a flag such as j."""

    def __init__(
        self,
        pretrained: str,
        revision: str | None = None,
        dtype: str = "auto",
        trust_remote_code: bool = False,
        device: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        scheduler: str | None = None,
        out: str = "runs/lm_eval",
        **others: Any,
    ) -> None:
        super().__init__()
        if dtype not in _PRECISIONS:
            raise JobError(f"dtype={dtype} is none of {', '.join(_PRECISIONS)}.")
        if set_twice := _SET_BY_TASKS & others.keys():
            raise JobError(f"Each task has its own {min(set_twice)}. Change it with --gen_kwargs.")
        if not isinstance(think_end_token, str) and (enable_thinking or think_end_token is not None):
            raise JobError("Give think_end_token as the text that ends the reasoning, such as </think>.")
        keys: dict[str, Any] = {
            "model.name": pretrained,
            "model.revision": revision and str(revision),
            "model.precision": _PRECISIONS[dtype],
        }
        # lm-eval's own default is cuda:0, even on a machine that only submits jobs.
        keys |= {"model.remote_code": trust_remote_code or None, "device": "cpu" if device == "cpu" else None}
        cfg = {name.removeprefix("cfg."): it for name, it in others.items() if name.startswith("cfg.")}
        keys |= {name: it for name, it in others.items() if "." in name and not name.startswith("cfg.")}
        keys = {key: it for key, it in keys.items() if it is not None}
        flags = {name: it for name, it in others.items() if "." not in name and name not in _UNUSED}
        launcher = Launcher(scheduler, cfg, **flags)
        words = [f"{key}={it}" for key, it in keys.items() if key.startswith(("model.", "data."))]
        job = load_job("infer", words, needs_data=False)
        source = open_source(with_model_behind_checkpoint(job))
        self._jobs = Jobs(launcher, out, keys | {"model.name": job.model.name}, source.digest)
        self.tokenizer, self._name = source.tokenizer, pretrained
        if add_bos_token:
            self.tokenizer.add_bos_token = True
        self._top_k = getattr(source.generation_config, "top_k", None) or _TOP_K
        self.max_length = int(max_length or resolve_max_length(source.config, self.tokenizer))
        # The last token of a scored row is no input, but a model with learnt positions needs one for it here.
        self._scored_length = min(self.max_length, (source.max_positions or self.max_length + 1) - 1)
        self._adds_special_tokens, self._think_end_token = add_bos_token is not False, think_end_token
        self._template_arguments = {} if enable_thinking is None else {"enable_thinking": enable_thinking}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        render = functools.partial(
            self.tokenizer.apply_chat_template, tokenize=False, **ending, **self._template_arguments
        )
        try:
            return render(chat_history)
        except jinja2.TemplateError:
            logging.getLogger("lm_eval").warning("The chat template fails, so system messages are left out.")
            return render([it for it in chat_history if it["role"] != "system"])

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._adds_special_tokens and not string.startswith(self._prefix)
        return list(self._encoded(string, add_special_tokens))

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(it.args[0]) for it in requests]
        scores = iter(self._score([pair for own in windows for pair in own]))
        totals = [sum(next(scores)[0] for _ in own) for own in windows]
        return self._cached("loglikelihood_rolling", (it.args for it in requests), totals)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        bodies = [self._body(*it.args) for it in requests]
        # Neighbours share their prefixes.
        order = sorted(range(len(bodies)), key=lambda it: bodies[it]["prompt"])
        rows: list[Any] = [
            {"custom_id": str(it), "url": "/v1/completions", "body": bodies[it]} for it in order
        ]
        for row in rows:
            # One task's fault must show before the others' requests are computed.
            batch_file.request_in(
                Row(row, "lm-eval's requests", int(row["custom_id"]) + 1), [batch_file.COMPLETIONS]
            )
        keys: dict[str, Any] = {"infer.task": "generate", "infer.generation_config": True}
        if any(it["temperature"] for it in bodies):
            # lm-eval gives its --seed to torch.
            keys["infer.seed"] = torch.initial_seed() % 2**31
        results = dict(zip(order, self._jobs.run("generate", rows, keys), strict=True))
        for number, result in results.items():
            if result["finish"] in ("length", "context") and result["tokens"] < bodies[number]["max_tokens"]:
                raise JobError(f"max_length={self.max_length} is beyond the model's context. Lower it.")
        texts = [
            postprocess_generated_text(
                results[number]["generated"].removeprefix(self._dropped), body["stop"], self._think_end_token
            )
            for number, body in enumerate(bodies)
        ]
        return self._cached("generate_until", (it.args for it in requests), texts)

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[Any]:
        if self._template_arguments.get("enable_thinking"):
            raise JobError("enable_thinking=True works only for tasks that generate.")
        if empty := next((it for it in requests if not (it[1] and it[2])), None):
            raise JobError(f"The context or the continuation has no token of its own: {empty[0]!r:.300}")
        scores = self._score([(context, continuation) for _, context, continuation in requests])
        return self._cached("loglikelihood", (it[0] for it in requests), scores)

    def _score(self, pairs: list[_Pair]) -> list[tuple[float, bool]]:
        most = self._scored_length
        if longest := next((len(it) for _, it in pairs if len(it) > most), 0):
            raise JobError(f"A continuation has {longest:,} tokens, and the model can score {most:,}.")
        cut = [(tuple(context + scored)[-most - 1 :], len(scored)) for context, scored in pairs]
        distinct = sorted(set(cut))
        rows = [
            {"input_ids": ids, "labels": (-100,) * (len(ids) - count) + ids[-count:]}
            for ids, count in distinct
        ]
        keys: dict[str, Any] = {"infer.task": "score"}
        if any(len(ids) > most for ids, _ in distinct):
            # A row may have one token more than the context, since the last is only predicted.
            keys["data.micro_tokens"] = max(most + 1, Data().micro_tokens)
        results = dict(zip(distinct, self._jobs.run("score", rows, keys), strict=True))
        return [(results[it]["logprob"], results[it]["greedy"]) for it in cut]

    def _windows(self, text: str) -> list[_Pair]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self._scored_length, 1
        )
        return list(map(utils.make_disjoint_window, windows))

    def _body(self, context: str, given: dict[str, Any]) -> dict[str, Any]:
        """A setting that stagerun does not know stays in it, and is refused by its name."""
        settings = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        most, stop = settings.pop("max_gen_toks"), [it for it in settings.pop("until") if it]
        if most >= self.max_length:
            raise JobError(f"max_gen_toks={most} leaves no room for a prompt in {self.max_length} positions.")
        if not settings.pop("do_sample"):
            settings["temperature"] = 0.0
        else:
            settings.setdefault("top_k", self._top_k)
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        prompt = self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id]
        return {"temperature": 1.0} | settings | {"prompt": prompt, "max_tokens": most, "stop": stop}

    def _cached(self, method: str, arguments: Iterable[Any], answers: list[Any]) -> list[Any]:
        """For lm-eval's --use_cache."""
        for own, answer in zip(arguments, answers, strict=True):
            self.cache_hook.add_partial(method, own, answer)
        return answers

    @functools.cached_property
    def _prefix(self) -> str:
        return self.tokenizer.decode(self.prefix_token_id)

    @functools.cached_property
    def _dropped(self) -> str:
        """`hf` decodes the new tokens alone. SentencePiece then drops their leading space."""
        first, both = (self.tok_encode(it, False) for it in ("a", "a b"))
        return " " if self.tokenizer.decode(both[len(first) :]) == "b" else ""

    @functools.cached_property
    def _encoded(self) -> Any:
        """The choices of a question follow each other, and each has its context tokenized."""
        return functools.lru_cache(16)(
            lambda text, special: self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        )
