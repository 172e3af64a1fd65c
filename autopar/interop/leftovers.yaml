# What an import makes of a setting that it does not read. Keys are globs, separated by spaces; a section's
# name stands for all that is in it. A setting that is not listed here gets a warning, unless it is off.
#
# usual:         settings that matter, each with the value that agrees with autopar. Any other value gets a warning.
# harmless:      logging, saving, evaluation, launching, where the data lies, and what the price already assumes.
#                Also settings of the pipeline, which stay unread only where they have no effect.
# speed:         settings that are known to leave the model alone, so that their warning can say so.
# even_when_off: where turning a setting off may remove a part of the model.
# other_models:  flags and programs that build a model with other parameters or other work. They are refused.
Megatron:
  even_when_off: "*"
  other_models:
    an encoder: >-
      --decoder-num-layers --decoder-seq-length --bert-* --retro-* pretrain_t5.py pretrain_bert.py pretrain_retro.py
      pretrain_ict.py
    a vision tower: --vision-* --img-h --img-w --patch-dim pretrain_vlm.py pretrain_vision*.py
    Mamba layers: >-
      --hybrid-*-pattern --hybrid-*-ratio --is-hybrid-model --mamba-state-dim --mamba-head-dim --mamba-num-*
      pretrain_mamba.py pretrain_hybrid.py
    linear attention: --full-attention-interval --linear-attention-* --linear-*-head* --experimental-attention-variant
    sparse or compressed attention: --enable-dsa-indexer --dsa-indexer-* --compress-ratios --kv-compress --o-lora-rank
    a window in some layers only: --window-attn-skip-freq --interleave-sliding-window
    a gate on its attention: --attention-output-gate
    another gated activation than SwiGLU: --geglu --quick-geglu --glu-activation
    norms after its blocks: --post-norm
    several residual streams: --enable-mhc* --hc-mult
    experts of another kind: >-
      --moe-shared-expert-gate --shared-expert-gate --moe-latent-size --num-zero-experts --n-hash-layers
    layers that differ from each other: --heterogeneous-layers-* --mtp-use-repeated-layer
    adapters or frozen layers: --lora-r --lora-target-modules --freeze-*
    settings from another file: --yaml-cfg --use-checkpoint-args
    layers from its own code: --spec --mtp-spec
  harmless: >-
    --save* --no-save-* --no-load-* --ckpt-* --no-ckpt-* --auto-detect-ckpt-format --dist-ckpt-* --async-save
    --log-* --no-log-* --logging-level --tensorboard-* --wandb-* --timing-log-* --moe-per-layer-logging --eval-*
    --exit-* --profile* --use-pytorch-profiler --record-memory-history --*straggler* --rerun-mode
    --no-check-for-nan-in-loss-and-grad --enable-experimental --init-model-with-meta-device
    --data-path --*-data-path --data-cache-path --data-impl --split --mock-data --num-workers --dataloader-type
    --no-mmap-bin-files --no-create-attention-mask-in-dataloader --num-dataset-builder-threads
    --tokenizer-* --vocab-file --merge-file --tiktoken-pattern
    --nnodes --nproc-per-node --node-rank --master-* --rdzv-* --standalone --distributed-* --max-restarts
    --container-* --no-container-* --mpi --disable-gloo-*
    --use-mcore-models --use-flash-attn --moe-grouped-gemm --attention-softmax-in-fp32 --no-position-embedding
    --no-masked-softmax-fusion --no-rope-fusion --no-gradient-accumulation-fusion --moe-router-dtype --manual-gc*
    --delay-wgrad-compute --cuda-graph-* --te-rng-tracker --overlap-cpu-optimizer-d2h-h2d
    --reuse-grad-buf-for-mxfp8-param-ag --moe-router-padding-for-*
    --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --gemm-gradient-accumulation-fusion
    --pipeline-model-parallel-layout --pp-partition-method --num-layer-list --num-*virtual-*
    --decoder-*-pipeline-num-layers --account-for-*-in-pipeline-split
    --handler-name --no-shared-storage --enable-hf2mg-convert --enable-mg2hf-convert --model-type-hf --hf-cfg-dir
  speed: >-
    --fine-grained-activation-offloading --offload-* --delay-offload-* --swap-* --recompute-* --reuse-fp32-param
    --distribute-saved-activations --empty-unused-memory-level --ddp-* --fsdp-* --use-nccl-ub --tp-comm-*
    --no-overlap-* --overlap-* --no-bias-*-fusion --moe-router-fusion --moe-*-overlap* --moe-*-num-sms
    --moe-permutation-async-comm --moe-permute-fusion* --moe-token-dispatcher-type --transformer-impl --deepspeed
    --use-ascend-* --coc-* --mla-fa-without-pad --mla-mm-split --mtp-mem-efficient-logits --loss-compute-mode
    --loss-chunk-size --microbatch-group-size-*
  usual:
    --transformer-impl: transformer_engine
    --lr-wsd-decay-style: linear
    --main-params-dtype: fp32
    --rotary-percent --mscale --rope-scaling-mscale --rotary-seq-len-interpolation-factor: 1
torchtitan:
  even_when_off: model_spec
  harmless: >-
    job metrics profiling profiler checkpoint validation validator comm dump_folder hf_assets_path dataloader tokenizer
    model.hf_assets_path model.tokenizer_path model.print_after_conversion training.dataset training.dataset_path
    training.gc_freq loss.loss_fn loss.global_vocab_size *.model_compile_enabled
    parallelism.pipeline_parallel_schedule parallelism.spmd_backend
    *.precompute_float8_dynamic_scale_for_fsdp *.model_spec.attn_backend model_spec.attn_backend model_spec.*max_seq_len
  usual:
    checkpoint.initial_load_path: ""
    training.mixed_precision_reduce: float32
    optimizer.implementation: fused
    compile.backend: inductor
HyperParallel:
  even_when_off: model
  harmless: >-
    checkpoint train.checkpoint debug train.debug wandb profiling train.profile train.logging train.eval
    train.wandb train.tensorboard train.memory_monitor dataset dataloader data
    codegen *.backend *.comm_backend *.init_device *.eval_* *.logging_steps *.gc_steps *.enable_full_determinism
    model.force_hf model.local_files_only model.validate_placement model.trust_remote_code model.tokenizer_path
    model.torch_dtype model.config._target_ model.config.local_files_only lr_scheduler._target_
    fsdp_config.mix_precision.cast_forward_inputs
  usual:
    checkpoint.restore_from train.checkpoint.load_path: ""
    "*.reset_position_ids *.reset_attention_mask *.eod_mask_loss *.repack_sequences": false
    "*.loss_aggregation": token_weighted
    fsdp_config.reshard_after_backward fsdp_config.requires_grad_sync: true
    fsdp_config.*_prefetch_depth: 1
    "*.reduce_dtype model_init_dtype": float32
MindFormers:
  even_when_off: "*.gated_linear_unit *.qk_layernorm *.multi_latent_attention *.use_rope *.use_gating_sigmoid"
  harmless: >-
    output_dir run_mode trainer callbacks metric processor profile* init_start_profile remote_save_url load_ckpt_format
    src_strategy_path_or_dir auto_trans_ckpt filepath_prefix autotune_per_step do_eval eval_* train_dataset*
    use_parallel use_legacy layer_decay lr_scale_factor runner_config.sink_* runner_wrapper.type runner_wrapper.scale_sense
    context.mode context.device_id context.max_call_depth context.save_graphs* context.mempool_block_size
    context.jit_config context.ascend_config context.memory_optimize_level
    parallel.parallel_mode parallel.full_batch parallel.search_mode parallel.strategy_ckpt* parallel.dataset_strategy
    parallel.enable_alltoall parallel.*.parallel_optimizer_threshold parallel_config.gradient_aggregation_group
    *_token_id *.auto_register *.model_config.batch_size *.use_cache *.input_sliced_sig *.qkv_concat
    *.repetition_penalty *.max_decode_length *.model_config.top_k *.top_p *.do_sample *.multiple_of
  usual:
    "*.reset_position_ids *.reset_attention_mask *.eod_mask_loss *.create_compressed_eod_mask": false
    "*.param_init_type *.params_dtype *.layernorm_compute_* *.softmax_compute_* *.rotary_dtype *.router_dense_type": float32
    "*.scaling_factor *.expert_model_parallel *.gradient_accumulation_steps": 1
    "*.hidden_act": swiglu
    "*.position_embedding_type": rope
    "*.initializer_range": 0.02
    lr_schedule.num_cycles: 0.5
axolotl:
  even_when_off: fsdp_config.*auto_wrap_policy
  harmless: >-
    output_dir dataset_prepared_path dataset_num_proc dataset_processes dataloader_* hub_* hf_use_auth_token
    push_dataset_to_hub wandb_* use_wandb mlflow_* use_mlflow comet_* use_comet swanlab_* use_swanlab trackio_*
    otel_* use_otel_metrics logging_steps debug strict local_rank ddp ddp_* save_* saves_per_epoch eval_*
    evals_per_epoch evaluation_strategy do_causal_lm_eval loss_watchdog_* auto_resume_from_checkpoints
    model_type type_of_model tokenizer_type tokenizer_use_fast tokenizer_legacy special_tokens.pad_token
    remove_unused_columns shuffle_merged_datasets gradient_checkpointing_kwargs low_cpu_mem_usage
    experimental_skip_move_to_device embeddings_skip_upcast flash_attention sdp_attention flex_attention
    xformers_attention flex_attn_compile_kwargs use_ray ray_* fsdp_version fsdp_config.*version
    fsdp_config.*state_dict_type fsdp_config.*cpu_ram_efficient_loading fsdp_config.*sync_module_states
    fsdp_config.*use_orig_params fsdp_config.*limit_all_gathers fsdp_config.*transformer_layer_cls_to_wrap
  speed: >-
    tf32 pad_to_sequence_len group_by_length lora_*_kernel liger_* tiled_mlp* chunked_cross_entropy* use_kernels
    use_scattermoe use_sonicmoe experts_implementation fused_attn_kernel flash_attn_* torch_compile_* fp8_*
    layer_offloading selective_checkpointing sample_packing_* fsdp_config.*prefetch fsdp_config.*pin_memory
  usual:
    fsdp_config.*auto_wrap_policy: TRANSFORMER_BASED_WRAP
    lr_scheduler_kwargs.power: 1
