"""The plain run that every layout must equal: the whole model, in one process, a row at a time, in fp32."""

import torch
import transformers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)


def own_class(config):
    """For a wrapper, the whole wrapper. Gemma 3n's would need torchvision, so there it is the text model."""
    if config.model_type == "gemma3n":
        return transformers.Gemma3nForCausalLM
    return (
        AutoModelForImageTextToText
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        else AutoModelForCausalLM
    )


def load(folder, **options):
    model, report = own_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model


def weights(folder):
    return {name: parameter.detach() for name, parameter in load(folder).named_parameters()}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance=1e-4):
    """A tensor whose true value is zero, such as a key bias's gradient, is judged by the others' scale."""
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() < tolerance * max(tensor.norm(), floor), name


class Reference:
    def __init__(self, folder):
        self.model = load(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(self, row, end):
        """The tokens, and the index of the first that has a label."""
        tail = [self.tokenizer.eos_token_id] if end else []
        if "text" in row:
            return self.tokenizer(row["text"]).input_ids + tail, 1
        prompt = self.tokenizer(row["prompt"]).input_ids
        completion = self.tokenizer(row["completion"], add_special_tokens=False).input_ids
        return prompt + completion + tail, max(1, len(prompt))

    def logprobs(self, row, end=False):
        tokens, first = self.encode(row, end)
        tokens = torch.tensor(tokens)
        logits = self.model(tokens[None], use_cache=False).logits[0]
        return logits[first - 1 : -1].log_softmax(-1).gather(1, tokens[first:, None])[:, 0]

    def loss(self, rows):
        return -torch.cat([self.logprobs(row, end=True) for row in rows]).mean()

    def gradients(self, rows):
        self.model.zero_grad()
        loss = self.loss(rows)
        loss.backward()
        return loss.item(), {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            for name, parameter in self.model.named_parameters()
        }

    @torch.no_grad()
    def generate(self, tokens, most):
        """The reply, and why it ended."""
        end = self.tokenizer.eos_token_id
        tokens = torch.tensor([tokens])
        whole = self.model.generate(tokens, max_new_tokens=most, do_sample=False, pad_token_id=end)
        new = whole[0, tokens.shape[1] :].tolist()
        return (
            self.tokenizer.decode(new, skip_special_tokens=True),
            "eos" if new[-1] == end else "length",
            len(new),
        )

    @torch.no_grad()
    def reply_logprobs(self, prompt, reply):
        logits = self.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(reply)), reply].tolist()

    @torch.no_grad()
    def embed(self, text, pooling):
        hidden = self.model.base_model(torch.tensor([self.tokenizer(text).input_ids])).last_hidden_state[0]
        return {"mean": hidden.mean(0), "first": hidden[0], "last": hidden[-1]}[pooling]

    @torch.no_grad()
    def outputs(self, tokens, names):
        found = {}
        hooks = [
            self.model.get_submodule(name).register_forward_hook(
                lambda _, __, output, name=name: found.update(
                    {name: output[0] if isinstance(output, tuple) else output}
                )
            )
            for name in names
        ]
        self.model(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return {name: output[0] for name, output in found.items()}
