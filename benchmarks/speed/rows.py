"""The benchmark's data, made from GSM8K. Inference gets token ids, so that every tool has the same."""

import functools
import itertools
import json
import runpy
import tempfile
from pathlib import Path

import agent
from transformers import AutoTokenizer

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
SYSTEM_TOKENS, LONG_TOKENS = 400, 4000


class Rows:
    def __init__(self, gsm8k, first):
        """It takes the rows from number `first` on, so that a run can have some that no one has tuned on."""
        self.train, self.test = (
            list(map(json.loads, (gsm8k / f"{it}.jsonl").read_text().splitlines()))[first:]
            for it in ("train", "test")
        )
        self.tokenizer = AutoTokenizer.from_pretrained(SMALL)
        self._scratch = tempfile.TemporaryDirectory()

    def completions(self, count):
        return [{"prompt": f"{it['question']}\n", "completion": it["answer"]} for it in self.train[:count]]

    def with_system_message(self, count):
        """Each row has about 100 tokens of its own."""
        system = [{"role": "system", "content": self._text(self.test, SYSTEM_TOKENS)}]
        short = (it for it in self.train if 70 <= len(self._ids(it["question"] + it["answer"])) <= 115)
        return [
            {
                "prompt": system + _user(it["question"]),
                "completion": [{"role": "assistant", "content": it["answer"]}],
            }
            for it in itertools.islice(short, count)
        ]

    def long_texts(self, count, tokens=LONG_TOKENS):
        return [{"text": self._text(self.train[50 * it :], tokens)} for it in range(count)]

    def documents(self, count):
        return self.long_texts(count, LONG_TOKENS // 2)

    def orders(self, count):
        """Not from GSM8K. Each takes two calls of a tool, and then an answer."""
        return [{"prompt": agent.episode(100 + it)[:1]} for it in range(count)]

    def pairs(self, count):
        """A row's answer against the next row's."""
        return [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
            for row, other in itertools.pairwise(self.completions(count + 1))
        ]

    def rated(self, count):
        return [
            {
                "prompt": it["prompt"],
                "completion": it["chosen" if number % 2 else "rejected"],
                "label": bool(number % 2),
            }
            for number, it in enumerate(self.pairs(count))
        ]

    def classes(self, count):
        return [{"text": it["question"], "label": len(it["answer"]) % 3} for it in self.train[:count]]

    def pictures(self, count):
        """Those of the example, and not from GSM8K."""
        drawn = runpy.run_path(str(Path(__file__).resolve().parents[2] / "apps/pictures.py"))["drawn"]
        folder = Path(self._scratch.name)
        return [
            {
                "images": [str(folder / it["image"])],
                "prompt": _user(it["prompt"]),
                "completion": [{"role": "assistant", "content": it["completion"]}],
            }
            for it in drawn(folder, count, seed=count)
        ]

    def pictures_to_describe(self, count):
        return [
            {"images": it["images"], "prompt": _user("Describe the picture.")} for it in self.pictures(count)
        ]

    def solved(self, count):
        return [
            {"messages": [*_user(it["question"]), {"role": "assistant", "content": it["answer"]}]}
            for it in self.train[:count]
        ]

    def questions(self, count):
        return [{"prompt": _user(it["question"])} for it in self.train[:count]]

    def chats(self, count):
        return self._prompts(it["question"] for it in self.test[:count])

    def copies(self, count):
        texts = (self._text(self.test[5 * it :], 620) for it in range(count))
        return [{"input_ids": self._ids(f"Text:\n{it}\n\nThe same text again:\n{it[:30]}")} for it in texts]

    def five_shot(self, count):
        shots = "".join(f"Question: {it['question']}\nAnswer: {it['answer']}\n\n" for it in self.train[:5])
        return [
            {"input_ids": self._ids(f"{shots}Question: {it['question']}\nAnswer:")}
            for it in self.test[:count]
        ]

    def scored(self, count):
        found = [(self._ids(it["question"]), self._ids(it["answer"])) for it in self.test[:count]]
        return [{"input_ids": one + other, "labels": [-100] * len(one) + other} for one, other in found]

    def scored_long(self, count):
        found = (self._ids(it["text"]) for it in self.long_texts(count))
        return [{"input_ids": it, "labels": [-100, *it[1:]]} for it in found]

    def texts(self, count):
        return [{"input_ids": it["input_ids"]} for it in self.scored(count)]

    def problems(self, count):
        """For lm-eval. The first 50 are the examples that its prompts draw on."""
        rows = self.train[:50] + self.test[:count]
        numbers = [it["answer"].rpartition("#### ")[2] for it in rows]
        return [
            it
            | {
                "choices": sorted(numbers[n - 3 : n + 1] or numbers[:4]),
                "number": numbers[n],
                "is_example": n < 50,
            }
            for n, it in enumerate(rows)
        ]

    def many(self, count):
        rows = itertools.islice(itertools.cycle(self.train), count)
        return [
            {"messages": [*_user(f"{n}. {it['question']}"), {"role": "assistant", "content": it["answer"]}]}
            for n, it in enumerate(rows)
        ]

    def _prompts(self, questions):
        encode = functools.partial(self.tokenizer.apply_chat_template, add_generation_prompt=True)
        return [{"input_ids": encode(_user(it)).input_ids} for it in questions]

    def _text(self, rows, tokens):
        text = "\n\n".join(f"{it['question']}\n{it['answer']}" for it in rows[:50])
        return self.tokenizer.decode(self._ids(text)[:tokens])

    def _ids(self, text):
        return self.tokenizer(text, verbose=False).input_ids


def _user(text):
    return [{"role": "user", "content": text}]
