"""What each of the runtime's session options and config keys means for a rewritten model.

A test fails when the installed runtime has one that is not listed here. A name that ends in a dot or an
underscore stands for all that begin with it.
"""

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVE_FORMAT = "session.save_model_format"

# They name the file's own nodes, so the model stays as it is.
STOP_REWRITING = (
    "session.layer_assignment_settings",
    "session.name_based_layer_assignment",
    "session.node_partition_config_file",
)

# Tuning has the runtime optimize the model once beforehand, under a copy of the options. With these, that
# would write files twice, or give a graph that is not the one which runs.
STOP_TUNING = (
    "ep.context_enable",
    "optimization.disable_specified_optimizers",
    "optimization.minimal_build_optimizations",
    "session.collect_node_memory_stats_to_file",
    "session.compile_only",
    "session.debug_layout_transformation",
    "session.disable_model_compile",
    "session.load_model_format",
    "session.optimized_model_external_initializers_file_name",
    "session.save_external_prepacked_constant_initializers",
    SAVE_FORMAT,
)

# The session reads these itself: they choose the weights, the providers, the optimizers or a file to save.
READ = (
    DATA_FOLDER,
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_initializer",
    "add_provider",
    "add_provider_for_devices",
    "enable_profiling",
    "graph_optimization_level",
    "has_providers",
    "optimized_model_filepath",
    "set_provider_selection_policy",
    "set_provider_selection_policy_delegate",
)

# These act on the rewritten model as they would on the original.
PASSED_ON = {
    "threads": """
        execution_mode execution_order inter_op_num_threads intra_op_num_threads use_per_session_threads
        session.dynamic_block_base session.force_spinning_stop session.inter_op. session.intra_op.
        session.intra_op_thread_affinities session.prepack.enable_parallel""",
    "memory and loading": """
        enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse set_load_cancellation_flag memory.
        session.disable_prepacking session.external_data_loader. session.max_shape_override
        session.optimized_model_external_initializers_min_size_in_bytes session.strict_workspace_verification
        session.use_device_allocator_for_initializers session.use_env_allocators
        session.use_external_initializer_file_buffers_directly session.use_memory_mapped_ort_model
        session.use_ort_model_bytes_directly session.use_ort_model_bytes_for_initializers""",
    "logs": """
        log_severity_level log_verbosity_level logid profile_file_prefix
        session.record_ep_graph_assignment_info""",
    "checks on the model": """
        session.allow_released_opsets_only session.function_expansion_ session.strict_shape_type_inference""",
    "optimizers, which get the same settings while tuning": """
        add_free_dimension_override_by_denotation add_free_dimension_override_by_name
        optimization.constant_folding_max_output_size_in_bytes optimization.enable_cast_chain_elimination
        optimization.enable_gelu_approximation optimization.enable_memory_probe_recompute_config
        optimization.memory_optimizer_config session.disable_aot_function_inlining
        session.enable_saved_runtime_optimizations session.graph_optimizations_loop_level""",
    "quantization": """
        session.disable_double_qdq_remover session.disable_qdq_constant_folding session.disable_quant_qdq
        session.enable_dq_matmulnbits_fusion session.enable_quant_qdq_cleanup session.qdq_matmulnbits_
        session.qdqisint8allowed session.x64quantprecision""",
    "the runtime's own kernels": """
        use_deterministic_compute mlas. session.enable_moe_expert_ session.gqa_value_layout
        session.kernel_dispatch_policy session.moe. session.moe_expert_ session.set_denormal_as_zero""",
    "other providers and libraries": """
        clear_ep_context_data_read_func register_custom_ops_library set_ep_context_data_read_func ep.
        session.disable_cpu_ep_fallback session.fail_on_suboptimal_compiled_model
        session.resource_cuda_partitioning_settings""",
    "the config entries themselves": "add_session_config_entry get_session_config_entry",
    "names of options in model packages, which do nothing as config entries": """
        session.enable_cpu_mem_arena session.enable_mem_pattern session.enable_profiling session.log_
        session.execution_mode session.graph_optimization_level session.inter_op_num_threads
        session.intra_op_num_threads
        session.optimized_model_filepath session.use_deterministic_compute session.use_per_session_threads""",
}
