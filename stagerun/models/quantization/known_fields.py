"""The fields of a quantization_config that are read, or that change nothing here. Any other is refused."""

_READ = """
    quant_method bits group_size format checkpoint_format version backend zero_point desc_act pack_dtype
    is_marlin_format weight_block_size expert_dtype load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit
    config_groups sparsity_config transform_config quant_algo moe_quant_algo quantized_layers
"""
# The stored tensors tell these too, and loading goes by the tensors.
_SHOWN_BY_TENSORS = """
    modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules llm_int8_skip_modules
    modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list lm_head dynamic
    extra_config sym fmt scale_fmt scale_dtype store_dtype data_type weight_per_tensor mxfp4_block_size
    moe_quant_format packing_format quantization_status bnb_4bit_quant_type bnb_4bit_use_double_quant
    bnb_4bit_quant_storage is_checkpoint_fp8_serialized
"""
# Activations, keys and values keep the job's precision.
_OF_ACTIVATIONS = """
    activation_scheme activation_scale_ub act_per_tensor act_bits act_group_size act_sym act_dynamic
    act_data_type kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
    kv_cache_deployment_supported bnb_4bit_compute_dtype llm_int8_threshold
"""
# How it was calibrated, and by what.
_HISTORY = """
    producer provider meta method autoround_version global_compression_ratio model_name_or_path
    model_file_base_name tokenizer dataset batch_size train_bs pad_token_id model_seqlen seqlen nsamples iters
    lr minmax_lr amp gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input use_quant_input damp_percent damp_auto_increment true_sequential static_groups
    act_group_aware hyb_act mse cache_block_outputs module_name_preceding_first_block pack_impl
"""
# Which kernels another library would run it with.
_KERNELS = """
    use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len
    modules_to_fuse dequantize run_compressed use_optimized_inference llm_int8_enable_fp32_cpu_offload
    llm_int8_has_fp16_weight
"""
FIELDS = frozenset((_READ + _SHOWN_BY_TENSORS + _OF_ACTIVATIONS + _HISTORY + _KERNELS).split())

GROUP_FIELDS = frozenset(("targets", "weights", "format", "input_activations", "output_activations"))
"""Of one of compressed-tensors' config_groups."""
WEIGHT_FIELDS = frozenset(
    ("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder")
) | {"scale_dtype", "zp_dtype", "observer", "observer_kwargs"}
"""Of such a group's weights."""
