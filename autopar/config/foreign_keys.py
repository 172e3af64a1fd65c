"""Keys that users bring from other trainers' configs, each with what to state instead."""

_BATCH = (
    "state the whole step's batch in training.global_batch_size (batch per device x devices x accumulation "
    "steps); the search chooses training.micro_batch_size, and accumulation follows from the two"
)
_QLORA = "state training.dtypes.frozen_weights: nf4, with training.lora"

# By our key, the names that Transformers, TRL, peft, axolotl, DeepSpeed, Megatron and torchtitan have for it.
_SAME_MEANING = {
    "model.pretrained_model_name_or_path": ("base_model", "model_name", "model_id"),
    "model.revision": ("model_revision", "revision_of_model"),
    "training.global_batch_size": ("train_batch_size", "batch_size"),
    "training.micro_batch_size": (
        *("per_device_train_batch_size", "train_micro_batch_size_per_gpu", "local_batch_size"),
    ),
    "training.seq_len": (
        *("max_length", "max_seq_length", "max_seq_len", "sequence_len", "seq_length", "cutoff_len"),
        "block_size",
    ),
    "training.steps": ("max_steps", "train_iters", "num_steps"),
    "training.epochs": ("num_train_epochs", "num_epochs"),
    "training.max_grad_norm": ("gradient_clipping", "clip_grad", "max_norm"),
    "training.checkpoint_every": ("save_steps", "save_interval"),
    "training.checkpoints_kept": ("save_total_limit",),
    "training.validate_every": ("eval_steps", "eval_interval"),
    "training.compile": ("torch_compile",),
    "training.lora": ("peft_config", "use_peft", "adapter"),
    "training.lora.rank": ("lora_r", "lora_rank"),
    "training.lora.alpha": ("lora_alpha",),
    "training.lora.dropout": ("lora_dropout",),
    "training.lora.target_modules": ("lora_target_modules", "lora_target"),
    "training.lora.modules_to_save": ("lora_modules_to_save",),
    "optimizer.name": ("optim",),
    "optimizer.lr": ("learning_rate",),
    "optimizer.schedule": ("lr_scheduler_type", "lr_scheduler", "lr_decay_style"),
    "optimizer.betas": ("adam_beta1", "adam_beta2"),
    "optimizer.eps": ("adam_epsilon", "adam_eps"),
    "data.dataset": ("dataset_name",),
    "data.packing": ("sample_packing",),
    "data.validation_fraction": ("val_set_size", "val_size"),
    "accelerator.tp_size": ("tensor_parallel_size", "tensor_model_parallel_size", "tensor_parallel_degree"),
    "accelerator.pp_size": ("pipeline_model_parallel_size", "pipeline_parallel_degree"),
    "accelerator.cp_size": ("context_parallel_size", "context_parallel_degree", "sequence_parallel_size"),
    "accelerator.ep_size": ("expert_model_parallel_size", "expert_parallel_degree"),
}
_OTHERWISE = {
    _BATCH: ("gradient_accumulation_steps", "grad_accum_steps", "accumulation_steps"),
    _QLORA: ("load_in_4bit", "quantization_bit", "bnb_4bit_quant_type", "quantization_config"),
    "state accelerator.recompute: full, or leave it to the search": (
        *("gradient_checkpointing", "activation_checkpointing", "activation_checkpoint"),
    ),
    "state training.precision, such as bf16": ("bf16", "fp16", "mixed_precision", "torch_dtype"),
    "state training.kernels: liger": ("use_liger_kernel", "use_liger"),
    "state accelerator.zero_stage, or leave it to the search": ("fsdp", "fsdp_config", "zero_optimization"),
    "state engine: deepspeed": ("deepspeed",),
}
_ADVICE = {name: f"autopar calls it {key}" for key, names in _SAME_MEANING.items() for name in names} | {
    name: advice for advice, names in _OTHERWISE.items() for name in names
}


def advice_for(name: str) -> str | None:
    return _ADVICE.get(name.lower().replace("-", "_"))
