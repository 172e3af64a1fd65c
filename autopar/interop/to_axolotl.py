"""An axolotl config, whose dataset is the job's tokenized rows."""

import shlex
from typing import Any

from autopar.config.files import dump_yaml, write_atomically
from autopar.config.job import RANDOM_WEIGHTS
from autopar.interop import trainer_settings as settings
from autopar.interop.decay import spared_by_trainer
from autopar.interop.fields import stated
from autopar.interop.from_axolotl import TRAINER_MODULE
from autopar.interop.from_axolotl_layout import LIGER_LAYERS, LIGER_PLUGIN
from autopar.interop.rows import written_rows
from autopar.interop.run_settings import output_folder, weights_of
from autopar.interop.target import Export
from autopar.interop.trainer_script import AXOLOTL_TRAINER
from autopar.models.source import TYPE_PREFIX, presets
from autopar.options.execution import offloads_parameters
from autopar.plan.engines.transformers import has_liger
from autopar.plan.optimizers import WSD_DECAY_SHARE

VERSION = "axolotl 0.19"
ENGINE = "transformers"
OTHER_ENGINES: tuple[str, ...] = ("deepspeed",)
IMPLIED: dict[str, Any] = {}
OPTIONS: tuple[str, ...] = settings.OPTIONS
TAKES_ROWS = True
WRITES_LAUNCH = True
SEARCH_SETTING = "engine=transformers"
_PURE_BF16 = "training.dtypes='{master_weights: none, gradients: bf16, optimizer_states: bf16}'"


def check(export: Export) -> None:
    job, plan, refuse_if = export.job, export.plan, export.refuse_if
    settings.check(export)
    _check_model(export)
    refuse_if(plan.cp_size > 1, "Ulysses: its context parallelism is a ring", "accelerator.cp_size=1")
    refuse_if(
        settings.loss_kernel(export) == "chunked" and not has_liger(export.workload),
        "a chunked loss for a family that Liger lacks",
        "training.loss_kernel=plain",
    )
    refuse_if(
        job.data.packing,
        "data.packing: it would pack other batches. The export for trl keeps the job's",
        "data.packing=false",
    )
    refuse_if(export.warmup_steps == 1, "one warm-up step, which it makes two", "optimizer.warmup_steps=2")
    trained = settings.trained_names(export)
    refuse_if(
        job.optimizer.weight_decay
        and export.undecayed & trained != spared_by_trainer(export.workload.graph) & trained,
        "this optimizer.no_decay: it always spares norms and biases, and nothing else",
        "optimizer.no_decay='[norm,bias]'",
    )


def _check_model(export: Export) -> None:
    job, refuse_if = export.job, export.refuse_if
    training, name = job.training, str(job.model.pretrained_model_name_or_path)
    is_16_bit = training.precision != "fp32"
    refuse_if(
        job.model.config_overrides,
        "model.config_overrides: put them in the config.json of the model's folder",
        "model.config_overrides=null",
    )
    refuse_if(
        is_16_bit
        and export.plan.master_weights == "fp32"
        and not (training.lora or settings.is_deepspeed(export)),
        "fp32 master weights without DeepSpeed: it trains the weights in 16 bits, as it loads them",
        f"engine=deepspeed, or --set {_PURE_BF16}",
    )
    refuse_if(
        is_16_bit and training.dtypes.frozen_weights == "fp32",
        "frozen weights in fp32",
        "training.dtypes.frozen_weights=auto",
    )
    refuse_if(training.freeze and not training.lora, "training.freeze", "training.freeze=[]")
    refuse_if(
        training.lora and training.lora.merge,
        "training.lora.merge: run `axolotl merge-lora` after the training",
        "training.lora.merge=false",
    )
    refuse_if(
        training.lora and (training.lora.alpha or 0) % 1,
        "a LoRA alpha with a fraction",
        "training.lora.alpha=N",
    )
    refuse_if(training.save_dtype != "auto", "training.save_dtype", "training.save_dtype=auto")
    if not job.model.weights and (name.lower() in presets() or name.startswith(TYPE_PREFIX)):
        export.notes.append(f"only autopar knows the model {name!r}; put a folder or hub id in base_model")


def write(export: Export) -> str:
    job, plan, training = export.job, export.plan, export.job.training
    tree = {
        **_model(export),
        **_data(export),
        "output_dir": str(output_folder(job, "axolotl")),
        "seed": training.seed,
        "max_steps": training.steps,
        "micro_batch_size": plan.micro_batch_size,
        "gradient_accumulation_steps": settings.accumulation_steps(export),
        **_optimizer(export),
        **_execution(export),
        **_sharding(export),
        **stated(
            save_strategy=None if training.checkpoint_every else "no",
            save_steps=training.checkpoint_every or None,
            save_total_limit=training.checkpoints_kept,
            auto_resume_from_checkpoints=True,
            logging_steps=1,
            use_tensorboard=training.tensorboard,
            ddp_timeout=export.start_timeout_s,
        ),
    }
    command = _command(export) if "trainer_cls" in tree else "axolotl train FILE"
    return export.header(VERSION, f"Run on {job.cluster.devices} devices: {command}") + dump_yaml(tree)


def _command(export: Export) -> str:
    """The trainer's class lies beside the rows. Without the path, axolotl stops and names the class."""
    folder = str(output_folder(export.job, "rows"))
    # The command stands in a comment, which a line break in the path would end.
    return f"PYTHONPATH={shlex.quote(folder) if folder.isprintable() else ascii(folder)} axolotl train FILE"


def _model(export: Export) -> dict[str, Any]:
    model, training = export.job.model, export.job.training
    name, lora, frozen = model.pretrained_model_name_or_path, training.lora, training.dtypes.frozen_weights
    weights = weights_of(export.job)
    tree = stated(
        base_model=weights.name if weights else name,
        base_model_config=name if weights and model.weights and name not in presets() else None,
        revision_of_model=None if model.weights else model.revision,
        reinit_weights=model.weights == RANDOM_WEIGHTS or None,
        tokenizer_config=export.job.data.tokenizer,
        attn_implementation=model.attn_implementation,
        bf16=training.precision == "bf16",
        fp16=training.precision == "fp16",
    )
    if not lora:
        return tree
    saved, are_tied = settings.saved_modules(export)
    return tree | stated(
        adapter="qlora" if frozen == "nf4" else "lora",
        load_in_4bit=frozen == "nf4",
        gptq=frozen == "int4" or None,
        lora_r=lora.rank,
        lora_alpha=int(lora.alpha or 2 * lora.rank),
        lora_dropout=lora.dropout,
        lora_target_modules=settings.lora_targets(export),
        lora_modules_to_save=saved or None,
        peft_ensure_weight_tying=are_tied or None,
        peft_use_rslora=lora.use_rslora,
        peft_autocast_adapter_dtype=export.plan.master_weights == "fp32",
        # Otherwise it keeps a quantized model's embeddings in fp32.
        embeddings_skip_upcast=frozen == "nf4" or None,
        # It may turn these on by itself, and they are not priced.
        **dict.fromkeys(("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"), False),
    )


def _data(export: Export) -> dict[str, Any]:
    job, training = export.job, export.job.training
    tree: dict[str, Any] = {"sequence_len": training.seq_len, "sample_packing": False}
    if job.data.synthetic:
        length, vocab_size = training.steps * training.global_batch_size, export.workload.graph.vocab_size
        random = {"path": "synthetic", "type": "_synthetic", "length": length, "min_input_id": 0}
        return tree | {"datasets": [random | {"max_input_id": vocab_size}]}
    if not (rows := written_rows(export)):
        export.notes.append("the job has no data; axolotl needs `datasets` before it will train")
        return tree
    if export.plan.micro_batch_size < training.global_batch_size:
        write_atomically(rows.training.with_name(f"{TRAINER_MODULE}.py"), AXOLOTL_TRAINER)
        tree["trainer_cls"] = f"{TRAINER_MODULE}.Trainer"
        export.notes.append(f"start it with {_command(export)}, so that each learned token weighs the same")
    tree |= stated(
        datasets=[{"path": str(rows.training), "ds_type": "parquet", "type": None}],
        # These two keep the rows in the order of the file.
        shuffle_merged_datasets=False,
        curriculum_sampling=True,
        chat_template=rows.chat_template and "jinja",
        chat_template_jinja=rows.chat_template,
    )
    if rows.validation:
        held_out = {"path": str(rows.validation), "ds_type": "parquet", "type": None, "split": "train"}
        tree |= {"test_datasets": [held_out], "eval_steps": training.validate_every or training.steps}
    return tree


def _optimizer(export: Export) -> dict[str, Any]:
    optimizer, training = export.job.optimizer, export.job.training
    schedule, schedule_settings = _schedule(export)
    adam = {"adam_beta1": optimizer.betas[0], "adam_beta2": optimizer.betas[1], "adam_epsilon": optimizer.eps}
    return stated(
        optimizer=settings.optimizer_name(export),
        optim_args={"momentum": optimizer.momentum or 0.0} if optimizer.name == "sgd" else None,
        learning_rate=optimizer.lr,
        **(adam if optimizer.name == "adamw" else {}),
        weight_decay=optimizer.weight_decay,
        max_grad_norm=training.max_grad_norm or 0.0,
        warmup_steps=export.warmup_steps,
        lr_scheduler=schedule,
        lr_scheduler_kwargs=schedule_settings,
    )


def _schedule(export: Export) -> tuple[str, dict[str, Any] | None]:
    """The name of Transformers' scheduler, and its settings."""
    optimizer, steps = export.job.optimizer, export.job.training.steps
    if optimizer.schedule == "constant" or optimizer.min_lr == optimizer.lr:
        return "constant_with_warmup", None
    if optimizer.schedule == "wsd":
        return "warmup_stable_decay", {
            "num_decay_steps": min(round(steps * WSD_DECAY_SHARE), steps - export.warmup_steps),
            "decay_type": "linear",
            "min_lr_ratio": optimizer.min_lr / optimizer.lr,
        }
    if not optimizer.min_lr:
        return optimizer.schedule, None
    if optimizer.schedule == "cosine":
        return "cosine_with_min_lr", {"min_lr": optimizer.min_lr}
    return "polynomial", {"lr_end": optimizer.min_lr, "power": 1.0}


def _execution(export: Export) -> dict[str, Any]:
    plan, loss = export.plan, settings.loss_kernel(export)
    liger = dict.fromkeys(LIGER_LAYERS, plan.kernels == "liger") | {
        "liger_cross_entropy": loss == "fused",
        "liger_fused_linear_cross_entropy": loss == "chunked",
    }
    return {
        "gradient_checkpointing": plan.recompute[0] == "full",
        "activation_offloading": bool(plan.activation_offload),
        "torch_compile": bool(plan.compile),
        **({"plugins": [LIGER_PLUGIN]} | liger if any(liger.values()) else {}),
    }


def _sharding(export: Export) -> dict[str, Any]:
    plan = export.plan
    if settings.is_deepspeed(export):
        return {"deepspeed": settings.deepspeed_config(export)}
    if not settings.is_fsdp(export):
        return {}
    copies = plan.dp_size // plan.dp_shard_size
    return {
        "accelerator_config": settings.reducing_each_batch(),
        "fsdp_version": 2,
        "fsdp_config": {
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "reshard_after_forward": plan.zero_stage == 3,
            "offload_params": bool(offloads_parameters(plan.offload)),
            "state_dict_type": "FULL_STATE_DICT",
        },
        **({"dp_replicate_size": copies, "dp_shard_size": plan.dp_shard_size} if copies > 1 else {}),
    }
