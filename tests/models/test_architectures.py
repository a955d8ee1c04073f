"""Any architecture is right or refused. benchmarks/architectures.py tries them all."""

import contextlib
import json

import pytest
import tiny
import torch
from ranks import infer, metrics, train
from reference import Reference, assert_close, weights
from steps import LR, ONE_STEP, assert_reference_step
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from stagerun.common.errors import JobError
from stagerun.preflight.checks import check_job
from stagerun.spec.job import unflatten

DENSE = {"intermediate_size": 48, "num_key_value_heads": 2}
A_DOCUMENT_AT_A_TIME = {
    "bloom": {},
    "falcon": {"alibi": True, "multi_query": False},
    "rwkv": {},
}
PACKED = {
    "mamba": {"state_size": 4},
    "gptj": {"rotary_dim": 4},
    "mixtral": DENSE | {"num_local_experts": 4},
    "cohere": DENSE,
    "granite": DENSE | {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "phi": DENSE,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", A_DOCUMENT_AT_A_TIME | PACKED)
def test_the_self_check_finds_a_route_that_gives_the_reference_step(tmp_path, rows, data, out, family):
    model = tiny.save_model(tmp_path / "model", family, **(A_DOCUMENT_AT_A_TIME | PACKED)[family])
    output = train(2, model, data, out, **ONE_STEP).succeeded().output
    assert ("a document at a time" in output) == (family in A_DOCUMENT_AT_A_TIME)
    assert_reference_step(model, rows, out)


def test_without_the_self_check_replicas_give_the_reference_step(llama, rows, data, out):
    keys = ONE_STEP | {"model__self_check": False, "parallel__pp": 1}
    train(2, llama, data, out, **keys).succeeded()
    assert_reference_step(llama, rows, out)


def test_sharded_replicas_stay_in_step_a_document_at_a_time(tmp_path, rows, data, out):
    model = tiny.save_model(tmp_path / "model", "bloom")
    keys = {"parallel__pp": 2, "parallel__shard": True, "parallel__recompute": True, "data__eval_path": data}
    train(4, model, data, out, **ONE_STEP | keys).succeeded()
    assert_reference_step(model, rows, out)


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class Own(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        seen = {}
        self.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.update(first=output))
        self.model.layers[2].mlp.register_forward_hook(lambda _, __, output: output + seen.get("first", 0))
"""


def test_remote_code_needs_its_key_and_a_skip_between_stages_is_refused(tmp_path, rows, data, out):
    model = tiny.save_model(tmp_path / "model")
    (model / "own.py").write_text(OWN_CODE)
    config = json.loads((model / "config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    (model / "config.json").write_text(json.dumps(config))
    infer(2, model, data, out).refused("set model.remote_code=true")
    infer(2, model, data, out, model__remote_code=True).refused("cannot run in a pipeline", "parallel.pp=1")
    train(
        2, model, data, out, model__remote_code=True, parallel__pp=1, train__steps=1, train__lr=0
    ).succeeded()
    reference = Reference(tiny.save_model(tmp_path / "plain"))
    plain_loss = reference.loss(rows).item()
    reference.model = AutoModelForCausalLM.from_pretrained(out / "model", trust_remote_code=True)
    assert plain_loss != pytest.approx(metrics(out)[0]["loss"], rel=1e-5) == reference.loss(rows).item()


@pytest.mark.parametrize(
    ("ranks", "keys"),
    [
        (2, {"parallel__schedule": "zero_bubble_v"}),
        (4, {"parallel__pp": 2, "parallel__shard": True, "parallel__recompute": True}),
    ],
)
def test_the_router_loss_is_transformers_own_for_each_layer_and_document(
    tmp_path, rows, data, out, ranks, keys
):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=4)
    train(ranks, model, data, out, **ONE_STEP | keys, train__router_loss=0.5).succeeded()
    reference = Reference(model)
    documents = [torch.tensor([reference.encode(row, end=True)[0]]) for row in rows]
    balance = sum(
        tokens.numel() * load_balancing_loss_func((logits,), 4, 2) / 4
        for tokens in documents
        for logits in reference.model.model(tokens, output_router_logits=True).router_logits
    ) / sum(tokens.numel() for tokens in documents)
    (reference.loss(rows) + 0.5 * balance).backward()
    assert metrics(out)[0]["router_loss"] == pytest.approx(balance.item(), rel=1e-5)
    before, after = weights(model), weights(out / "model")
    gradients = {name: parameter.grad for name, parameter in reference.model.named_parameters()}
    assert_close({name: (before[name] - after[name]) / LR for name in before}, gradients)


def test_a_router_loss_without_routers_is_refused(llama, data, out):
    train(2, llama, data, out, train__router_loss=0.1).refused("names no routers")


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, 1, "with an encoder"),
        ({"model_type": "xlnet"}, 1, "does not predict the next token"),
        (
            {"model_type": "zamba2", "layers_block_type": ["hybrid"] * 3, "num_mem_blocks": 2},
            1,
            "share weights",
        ),
        ({"model_type": "hrm_text"}, 2, "Set parallel.pp=1"),
        ({"model_type": "hrm_text"}, 1, None),
        ({"model_type": "dory", "n_recurrent_loops": 1}, 2, None),
        ({"model_type": "mistral3", "text_config": {"num_hidden_layers": 2}}, 3, None),
    ],
)
def test_what_is_known_not_to_run_is_refused_from_its_config(tmp_path, data, config, ranks, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    job = unflatten({"model.name": str(tmp_path), "data.path": str(data), "out": str(tmp_path / "run")})
    with pytest.raises(JobError, match=message) if message else contextlib.nullcontext():
        check_job(job, "train", range(ranks, ranks + 1))
