"""The private names of other libraries that stagerun uses. After an upgrade, these say which moved."""

import ast
import pkgutil

import pytest
import shell
import tiny
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

NAMES = [
    "torch._convert_weight_to_int4pack_for_cpu",
    "torch._dynamo.config.recompile_limit",
    "torch._dynamo.config.suppress_errors",
    "torch._dynamo.maybe_mark_dynamic",
    "torch._foreach_mul_",
    "torch._foreach_norm",
    "torch._int_mm",
    "torch._functorch.config.donated_buffer",
    "torch._inductor.config.cpp_cache_precompile_headers",
    "torch._inductor.runtime.cache_dir_utils:default_cache_dir",
    "torch:Tensor._make_wrapper_subclass",
    "torch._weight_int4pack_mm_for_cpu",
    "torch.cpu._is_amx_tile_supported",
    "torch.cpu._is_avx512_bf16_supported",
    "torch.cpu._is_vnni_supported",
    "torch.cuda.memory._cuda_endAllocateToPool",
    "torch.distributed.checkpoint.filesystem:_StorageInfo",
    "torch.distributed.checkpoint.metadata:_MEM_FORMAT_ENCODING",
    "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler._popen",
    "torch.distributed.elastic.rendezvous.dynamic_rendezvous:DynamicRendezvousHandler._create_tcp_store_server",
    "torch.distributed.launcher.api:LocalElasticAgent._monitor_workers",
    "torch.distributed.launcher.api:LocalElasticAgent._restart_workers",
    "torch.distributed.launcher.api:LocalElasticAgent._shutdown",
    "torch.distributed.launcher.api:LocalElasticAgent._start_workers",
    "torch.distributed.pipelining:PipelineStage._get_init_p2p_neighbors_ops",
    "torch.distributed.pipelining.schedules:_Action",
    "torch.distributed.pipelining.schedules:_PipelineScheduleRuntime._prepare_schedule_with_comms",
    "torch:Tensor._indices",
    "torch:Tensor._values",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch:ops.aten._efficient_attention_forward",
    "torch:ops.aten._flash_attention_backward",
    "torch:ops.aten._flash_attention_forward",
    "torch:ops.aten._softmax_backward_data",
    "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "torch:ops.mkldnn._linear_pointwise",
    "torch:ops.mkldnn._reorder_linear_weight",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map_only",
    "torchx.components.dist:_TORCH_DEBUG_FLAGS",
    "torchx.schedulers.api:Scheduler._cancel_existing",
    "torchx.schedulers.api:Scheduler._delete_existing",
    "torchx.schedulers.api:Scheduler._run_opts",
    "torchx.schedulers.api:Scheduler._submit_dryrun",
    "torchx.schedulers.api:Scheduler._validate",
    "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedConfig._experts_implementation",
    "transformers:PreTrainedModel._auto_class",
    "transformers:PreTrainedModel._can_record_outputs",
    "transformers:PreTrainedModel._from_config",
    "transformers:PreTrainedModel._get_dtype_plan",
    "transformers:PreTrainedModel._init_weights",
    "transformers:PreTrainedModel._keys_to_ignore_on_load_unexpected",
    "transformers:PreTrainedModel._supports_sdpa",
    "transformers:PreTrainedTokenizerBase._get_control_tokens",
]
# Each has a test of its own below.
ON_INSTANCES = {"_from_model_config", "_is_hf_initialized", "_name_or_path"}
# tests/models runs models that need these.
ON_INSTANCES |= {"_apply_post_expert_norm", "_weight_conversions"}
# tests/launch/test_head_start.py has torchrun close these.
ON_INSTANCES |= {"_stdout", "_stderr"}
OF_PYTHON = {"_asdict", "_current_frames", "_exit", "_fields", "_make", "_replace"}


@pytest.mark.parametrize("name", NAMES)
def test_it_is_still_there(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{name} has moved. Search stagerun/ for its last part, and use what replaces it.")


def test_transformers_initialization_passes_over_a_marked_tensor():
    model = AutoModelForCausalLM.from_config(tiny.config("llama"))
    head = model.lm_head
    head.weight.data.fill_(7)
    head.weight._is_hf_initialized = True
    model._init_weights(head)
    assert torch.all(head.weight == 7), "models/cut/skeleton.py relies on _is_hf_initialized."


def test_the_configs_still_keep_their_private_notes():
    config = tiny.config("llama")
    assert "_name_or_path" in config.to_dict(), "models/weights/configs.py leaves it out of the digest."
    assert GenerationConfig.from_model_config(config)._from_model_config, "side_files.py clears it."


def test_the_list_above_is_complete():
    used, ours = set(), set()
    for file in (shell.ROOT / "stagerun").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (ours if on_self else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used.update(node.module.split("."), (alias.name for alias in node.names))
    private = {name for name in used - ours if name.startswith("_") and not name.startswith("__")}
    listed = {part for name in NAMES for part in name.replace(":", ".").split(".")}
    assert private - listed - ON_INSTANCES - OF_PYTHON == set()
