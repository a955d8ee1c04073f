"""llama.cpp, built for this CPU, on a GGUF file that was made beforehand. It batches continuously."""

import llama_cpp as llama
import numpy as np
from peer import first_label, job, read_rows, scored, write_results

BATCH_TOKENS, IN_FLIGHT = 2048, 64
rows = read_rows()
longest = max(len(it["input_ids"]) for it in rows) + getattr(job, "new_tokens", 0)
model = llama.llama_model_load_from_file(job.model.encode(), llama.llama_model_default_params())
vocabulary = llama.llama_model_get_vocab(model)
settings = llama.llama_context_default_params()
settings.n_threads = settings.n_threads_batch = 2
settings.n_seq_max = IN_FLIGHT if job.task == "generate" else 1
settings.n_ctx, settings.n_batch, settings.kv_unified = (
    settings.n_seq_max * longest,
    BATCH_TOKENS,
    job.unified,
)
settings.flash_attn_type = int(job.flash)
context = llama.llama_init_from_model(model, settings)
memory, batch = llama.llama_get_memory(context), llama.llama_batch_init(BATCH_TOKENS, 0, 1)


def logits_of(entries):
    """Each entry is a sequence, a position, a token, and whether its logits are wanted."""
    batch.n_tokens = len(entries)
    for at, (sequence, position, token, is_wanted) in enumerate(entries):
        batch.token[at], batch.pos[at], batch.logits[at] = token, position, is_wanted
        batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
    assert not llama.llama_decode(context, batch)
    shape = sum(it[3] for it in entries), llama.llama_vocab_n_tokens(vocabulary)
    return np.ctypeslib.as_array(llama.llama_get_logits(context), shape)


def generate():
    waiting, running, free = [it["input_ids"] for it in reversed(rows)], {}, list(range(IN_FLIGHT))
    while waiting or running:
        entries = [(slot, start + len(new) - 1, new[-1], True) for slot, (start, new) in running.items()]
        while waiting and free and len(entries) + len(waiting[-1]) <= min(BATCH_TOKENS, settings.n_ctx):
            slot, prompt = free.pop(0), waiting.pop()
            running[slot] = len(prompt), []
            entries += [(slot, at, token, at == len(prompt) - 1) for at, token in enumerate(prompt)]
        # It batches only sequences whose numbers follow each other.
        entries.sort()
        for slot, token in zip(sorted(running), logits_of(entries).argmax(1).tolist(), strict=True):
            (new := running[slot][1]).append(token)
            if len(new) == job.new_tokens or token == llama.llama_vocab_eos(vocabulary):
                llama.llama_memory_seq_rm(memory, slot, -1, -1)
                del running[slot]
                free.append(slot)
                yield {"tokens": len(new)}


def score():
    for row in rows:
        llama.llama_memory_clear(memory, False)
        entries = [
            (0, at, token, at >= first_label(row) - 1) for at, token in enumerate(row["input_ids"][:-1])
        ]
        yield scored(logits_of(entries), row)


write_results(globals()[job.task]())
