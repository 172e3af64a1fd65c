"""A training script for Transformers' Trainer or TRL's SFTTrainer, on DDP, FSDP or DeepSpeed."""

import json
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

from autopar.interop import trainer_script as script
from autopar.interop import trainer_settings as settings
from autopar.interop.fields import stated
from autopar.interop.python_source import Code, call, literal
from autopar.interop.rows import written_rows
from autopar.interop.run_settings import UnreadableDataError, output_folder, tokenizer_of, weights_of
from autopar.interop.target import Export
from autopar.options.execution import offloads_parameters
from autopar.plan.engines.transformers import has_liger
from autopar.plan.optimizers import WSD_DECAY_SHARE

_DTYPES = {"fp32": Code("torch.float32"), "bf16": Code("torch.bfloat16"), "fp16": Code("torch.float16")}
_LIGER_LAYERS = ("rope", "rms_norm", "layer_norm", "swiglu", "geglu")


@dataclass
class Script:
    """An exporter. The three differ in the class that trains and in the engine that they take by default."""

    name: str
    VERSION: str
    ENGINE: str
    OTHER_ENGINES: tuple[str, ...]
    SEARCH_SETTING: str
    IMPLIED: dict[str, Any] = field(default_factory=dict)
    OPTIONS: tuple[str, ...] = settings.OPTIONS
    TAKES_ROWS: bool = True
    WRITES_LAUNCH: bool = True

    def check(self, export: Export) -> None:
        job, refuse_if = export.job, export.refuse_if
        settings.check(export)
        refuse_if(
            self.name == "trl" and settings.loss_kernel(export) != "chunked",
            f"training.loss_kernel {export.plan.loss_kernel}: TRL always computes the loss in chunks",
            "training.loss_kernel=chunked",
        )
        is_random = weights_of(job) is None
        refuse_if(
            is_random and job.training.lora and job.training.lora.merge,
            "merging an adapter into random weights, which cannot be read again",
            "training.lora.merge=false",
        )
        if is_random and job.training.dtypes.frozen_weights == "nf4":
            export.notes.append(
                "bitsandbytes quantizes weights as it loads them, and the job's model has none; "
                "name a folder or hub id in WEIGHTS"
            )

    def write(self, export: Export) -> str:
        # Liger has a chunked loss for some families, and TRL for all.
        is_chunked = settings.loss_kernel(export) == "chunked"
        uses_trl = self.name == "trl" or (is_chunked and not has_liger(export.workload))
        if uses_trl and self.name != "trl":
            export.notes.append("Liger has no chunked loss for this model, so the script needs TRL")
        arguments = _arguments(export, self.name, uses_trl) | _sharding(export)
        values = {
            "BASE_TRAINER": Code("trl.SFTTrainer" if uses_trl else "transformers.Trainer"),
            "ARGUMENTS_CLASS": Code("trl.SFTConfig" if uses_trl else "transformers.TrainingArguments"),
            "DEVICES": export.job.cluster.devices,
            "ARGUMENTS": arguments,
            **_model(export),
            **_optimizer(export),
            **_data(export),
        }
        imports = "import accelerate\n" * ("parallelism_config" in arguments) + "import trl\n" * uses_trl
        return "".join(
            [
                export.header(self.VERSION, *_how_to_run(export)),
                f"{script.IMPORTS}{imports}\n",
                *(f"{name} = {literal(value)}\n" for name, value in values.items()),
                script.MODEL,
                script.RANDOM_ROWS if export.job.data.synthetic else script.FILE_ROWS,
                script.TRAINER,
                script.ACTIVATION_OFFLOAD * bool(export.plan.activation_offload),
                script.ULYSSES if export.plan.cp_size > 1 else script.TOKEN_WEIGHTS,
                script.MAIN,
            ]
        )


ACCELERATE = Script(
    "accelerate", "accelerate 1.16, Transformers 5.27", "transformers", ("deepspeed",), "engine=transformers"
)
DEEPSPEED = Script("deepspeed", "DeepSpeed 0.20, Transformers 5.27", "deepspeed", (), "engine=deepspeed")
TRL = Script(
    "trl",
    "TRL 1.20",
    "transformers",
    ("deepspeed",),
    "engine=transformers --set training.loss_kernel=chunked",
    IMPLIED={"training.loss_kernel": "chunked"},
)


def _how_to_run(export: Export) -> list[str]:
    cluster = export.job.cluster
    if cluster.nodes > 1:
        place = f"--nnodes {cluster.nodes} --node-rank N --master-addr HOST"
        return [f"Run on each node: torchrun {place} --nproc-per-node {cluster.devices_per_node} FILE"]
    launch = f"accelerate launch {'--multi_gpu ' * (cluster.devices > 1)}--num_processes {cluster.devices}"
    others = "" if export.workload.hardware.architecture == "cpu" else f", or {launch} FILE"
    return [f"Run: torchrun --nproc-per-node {cluster.devices} FILE{others}"]


def _arguments(export: Export, name: str, uses_trl: bool) -> dict[str, Any]:
    job, plan = export.job, export.plan
    training, optimizer = job.training, job.optimizer
    # accelerate makes fp32 masters of FSDP's weights wherever mixed precision is on.
    is_mixed = plan.master_weights == "fp32"
    is_validated = job.data.has_validation and not job.data.synthetic
    liger = _liger(export, uses_trl)
    arguments = stated(
        output_dir=str(output_folder(job, name)),
        use_cpu=export.workload.hardware.architecture == "cpu" and not settings.is_deepspeed(export),
        seed=training.seed,
        max_steps=training.steps,
        per_device_train_batch_size=plan.micro_batch_size,
        per_device_eval_batch_size=plan.micro_batch_size,
        gradient_accumulation_steps=settings.accumulation_steps(export),
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        average_tokens_across_devices=True,
        bf16=is_mixed and training.precision == "bf16",
        fp16=is_mixed and training.precision == "fp16",
        activation_checkpointing=plan.recompute[0] == "full",
        torch_compile=bool(plan.compile),
        use_liger_kernel=any(liger.values()),
        liger_kernel_config=liger if any(liger.values()) else None,
        optim=settings.optimizer_name(export),
        optim_args=f"momentum={optimizer.momentum or 0.0}" if optimizer.name == "sgd" else None,
        learning_rate=optimizer.lr,
        adam_beta1=optimizer.betas[0],
        adam_beta2=optimizer.betas[1],
        adam_epsilon=optimizer.eps,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=training.max_grad_norm or 0.0,
        save_strategy="steps" if training.checkpoint_every else "no",
        save_steps=training.checkpoint_every or None,
        save_total_limit=training.checkpoints_kept,
        eval_strategy="steps" if is_validated else "no",
        eval_steps=(training.validate_every or training.steps) if is_validated else None,
        prediction_loss_only=True,
        label_names=["labels"],
        logging_steps=1,
        report_to="tensorboard" if training.tensorboard else "none",
        ddp_timeout=export.start_timeout_s,
        # A router may leave an expert without tokens, and text never reaches a vision tower.
        ddp_find_unused_parameters=bool(export.shape["num_experts"] or export.workload.graph.towers),
    )
    if uses_trl:
        arguments["dataset_kwargs"] = {"skip_prepare_dataset": True}
        # By default, TRL adds the balance loss even where the config turns it off.
        arguments["router_aux_loss_coef"] = export.balance_coefficient
    return arguments


def _liger(export: Export, uses_trl: bool) -> dict[str, bool]:
    loss = settings.loss_kernel(export)
    return dict.fromkeys(_LIGER_LAYERS, export.plan.kernels == "liger") | {
        "cross_entropy": loss == "fused",
        "fused_linear_cross_entropy": loss == "chunked" and not uses_trl,
    }


def _sharding(export: Export) -> dict[str, Any]:
    plan = export.plan
    if settings.is_deepspeed(export):
        arguments: dict[str, Any] = {"deepspeed": settings.deepspeed_config(export)}
        if plan.cp_size > 1:
            handler = call(
                "accelerate.utils.DeepSpeedSequenceParallelConfig",
                sp_seq_length_is_variable=True,
                sp_attn_implementation="sdpa",
            )
            arguments["parallelism_config"] = call(
                "accelerate.ParallelismConfig",
                dp_replicate_size=plan.dp_size,
                sp_size=plan.cp_size,
                sp_backend="deepspeed",
                sp_handler=handler,
            )
        return arguments
    if not settings.is_fsdp(export):
        return {}
    arguments = {
        "fsdp": True,
        "accelerator_config": settings.reducing_each_batch(),
        "fsdp_config": {
            "version": 2,
            "reshard_after_forward": plan.zero_stage == 3,
            "cpu_offload": bool(offloads_parameters(plan.offload)),
        },
    }
    if (copies := plan.dp_size // plan.dp_shard_size) > 1:
        arguments["parallelism_config"] = call(
            "accelerate.ParallelismConfig", dp_replicate_size=copies, dp_shard_size=plan.dp_shard_size
        )
    return arguments


def _model(export: Export) -> dict[str, Any]:
    job, model, training = export.job, export.job.model, export.job.training
    config, weights, lora = export.whole_config, weights_of(job), training.lora
    compute, frozen = _DTYPES[training.precision], training.dtypes.frozen_weights
    # DeepSpeed makes its own fp32 masters.
    has_masters = export.plan.master_weights == "fp32" and not settings.is_deepspeed(export)
    is_published = weights and not model.weights and not model.config_overrides
    base_dtype = str(config.dtype or "float32").removeprefix("torch.")
    saved, are_tied = settings.saved_modules(export)
    quantization = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": compute,
        "bnb_4bit_quant_storage": compute,  # FSDP shards only floating-point tensors.
    }
    return {
        "MODEL_CLASS": Code(f"transformers.{_auto_class(export)}"),
        "WEIGHTS": weights and weights.name,
        "REVISION": weights and weights.revision,
        "CONFIG": None if is_published else json.loads(json.dumps(config.to_diff_dict())),
        "ATTENTION": model.attn_implementation,
        "TRAINED_DTYPE": _DTYPES["fp32"] if has_masters else compute,
        "FROZEN_DTYPE": _DTYPES.get(frozen, compute),
        "SAVE_DTYPE": _DTYPES.get(training.save_dtype, base_dtype),
        "QUANTIZATION": quantization if frozen == "nf4" else None,
        "FREEZE": [] if lora else list(training.freeze),
        "LORA": lora
        and {
            "r": lora.rank,
            "lora_alpha": lora.alpha or 2 * lora.rank,
            "lora_dropout": lora.dropout,
            "use_rslora": lora.use_rslora,
            "target_modules": settings.lora_targets(export),
            "modules_to_save": saved or None,
            "ensure_weight_tying": are_tied,
        },
        "MERGE": bool(lora and lora.merge),
    }


def _auto_class(export: Export) -> str:
    """The first of Transformers' auto classes that builds the traced model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    is_causal = export.whole_config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return "AutoModelForCausalLM" if is_causal else "AutoModelForImageTextToText"


def _optimizer(export: Export) -> dict[str, Any]:
    optimizer, steps = export.job.optimizer, export.job.training.steps
    starts = {"constant": steps, "wsd": steps - round(steps * WSD_DECAY_SHARE)}
    return {
        "SCHEDULE": {
            "warmup_steps": export.warmup_steps,
            "decay_start": max(starts.get(optimizer.schedule, 0), export.warmup_steps),
            "is_cosine": optimizer.schedule == "cosine",
            "last_share": optimizer.min_lr / optimizer.lr if optimizer.lr else 0.0,
        },
        "NO_DECAY": _as_globs(export.undecayed, settings.trained_names(export)),
    }


def _as_globs(chosen: set[str], names: set[str]) -> list[str]:
    """Globs for the chosen ones among the names, with `*` for the layer's number where that is exact."""
    globs = sorted({re.sub(r"\.\d+\.", ".*.", name, count=1) for name in chosen & names})
    is_exact = not any(fnmatchcase(name, glob) for name in names - chosen for glob in globs)
    return globs if is_exact else sorted(chosen & names)


def _data(export: Export) -> dict[str, Any]:
    job, rows = export.job, written_rows(export)
    training: Any = rows and escape(str(rows.training))
    if job.data.synthetic:
        training = {
            "rows": job.training.steps * job.training.global_batch_size,
            "seq_len": job.training.seq_len,
            "vocab_size": export.workload.graph.vocab_size,
        }
    elif not rows:
        export.notes.append("the job has no data, so the script will stop; state data.path or data.synthetic")
    try:
        files = tokenizer_of(job)
        tokenizer = {"pretrained_model_name_or_path": files.name, "revision": files.revision}
    except UnreadableDataError:
        tokenizer = None
    return {
        "TRAINING_ROWS": training,
        "VALIDATION_ROWS": rows and rows.validation and escape(str(rows.validation)),
        "PAD_MULTIPLE": export.plan.cp_size,
        "TOKENIZER": tokenizer,
        "CHAT_TEMPLATE": rows and rows.chat_template,
        "STOP_IDS": list(rows.stop_ids) if rows else [],
    }
