"""The code on a model card, which opens the export and prompts it as training did."""

from typing import Any

from stagerun.models import wrappers
from stagerun.models.weights.source import ModelSource

_QUESTION, _ANSWER = "What is 2 + 2?", "It is 4."
_ABOUT_A_PICTURE = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "What is this?"}]


def snippet(source: ModelSource, is_adapter: bool) -> str:
    """Users' text goes in through `repr`, so it stays a string, on one line."""
    lines = ["import transformers", "", 'folder = "."  # Or its name on the hub.']
    lines += _opening(source, is_adapter) + _prompting(source)
    if source.classifier:
        if len(labels := source.classifier.labels) > 1:
            lines.append(f"labels = {list(labels)!r}  # In the order of the logits.")
        lines.append("output = model(**inputs).logits[0].tolist()")
    else:
        lines.append("tokens = model.generate(**inputs, max_new_tokens=64)[0, inputs.input_ids.shape[1] :]")
        lines.append("output = tokenizer.decode(tokens)")
    return "\n".join([*(["import peft"] if is_adapter else []), *lines, "print(output)"])


def _opening(source: ModelSource, is_adapter: bool) -> list[str]:
    config, recorded = source.config, source.exported_format
    options = ", trust_remote_code=True" if type(config).__module__.startswith("transformers_modules") else ""
    lines = [f"tokenizer = transformers.AutoTokenizer.from_pretrained(folder{options})"]
    if source.processor:
        lines.append(f"processor = transformers.AutoProcessor.from_pretrained(folder{options})")
    kind = "ImageTextToText" if wrappers.has_class_of_its_own(config) else "CausalLM"
    opens = f"transformers.AutoModelFor{'SequenceClassification' if source.classifier else kind}"
    if not is_adapter:
        return [*lines, f"model = {opens}.from_pretrained(folder{options})"]
    if source.classifier:
        options += f", num_labels={len(source.classifier.labels)}"
    if recorded and recorded.quantize == "nf4":
        lines.append('nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")')
        options += ", quantization_config=nf4"
    lines.append("config = peft.PeftConfig.from_pretrained(folder)")
    lines.append(
        f"base = {opens}.from_pretrained(config.base_model_name_or_path, revision=config.revision{options})"
    )
    if size := source.config_changes.get("vocab_size"):
        lines.append(f"base.resize_token_embeddings({size})")
    if source.classifier:
        lines.append(f"base.config.get_text_config().pad_token_id = {source.classifier.pad_token}")
    else:
        # peft keeps the base's generation config, which may lack the token that ends a turn.
        lines.append("base.generation_config = transformers.GenerationConfig.from_pretrained(folder)")
    return [*lines, "model = peft.PeftModel.from_pretrained(base, folder)"]


def _prompting(source: ModelSource) -> list[str]:
    recorded, tokenizer = source.exported_format, source.tokenizer
    scores_answer = bool(recorded and recorded.head_input == "with_end_token")
    is_chat = source.processor or (recorded.chat if recorded else not source.classifier)
    if not (tokenizer.chat_template and is_chat):
        text = repr(f"{_QUESTION} {_ANSWER}" if scores_answer else _QUESTION)
        if scores_answer and tokenizer(_ANSWER).input_ids[-1] != tokenizer.eos_token_id:
            text += " + tokenizer.eos_token"
        return [f'inputs = tokenizer({text}, return_tensors="pt")']
    chat: list[dict[str, Any]] = [
        {"role": "user", "content": _ABOUT_A_PICTURE if source.processor else _QUESTION}
    ]
    chat += [{"role": "assistant", "content": _ANSWER}] if scores_answer else []
    options = "" if source.classifier else ", add_generation_prompt=True"
    # Usually the exported template has these as its own defaults.
    if recorded and source.exported_template == tokenizer.chat_template:
        chat[:0] = [{"role": "system", "content": recorded.system}] if recorded.system else []
        options += f", **{recorded.chat_template_kwargs!r}" if recorded.chat_template_kwargs else ""
    maker = "processor" if source.processor else "tokenizer"
    options += ", tokenize=True" if source.processor else ""
    return [
        f"chat = {chat!r}",
        f'inputs = {maker}.apply_chat_template(chat, return_dict=True, return_tensors="pt"{options})',
    ]
