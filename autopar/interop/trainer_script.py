"""The source of an exported training script, which follows the settings that `to_trainer` writes."""

IMPORTS = """\
import math
import shutil
import zlib
from fnmatch import fnmatchcase
from pathlib import Path

import datasets
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
"""
MODEL = '''
if not hasattr(transformers.TrainingArguments, "activation_checkpointing"):  # As in Transformers 5.17.
    ARGUMENTS["gradient_checkpointing"] = ARGUMENTS.pop("activation_checkpointing")


def load_model(dtype, folder=WEIGHTS, revision=REVISION, **more):
    config = transformers.AutoConfig.for_model(**CONFIG) if CONFIG else None
    more |= {"dtype": dtype, "attn_implementation": ATTENTION, "trust_remote_code": False}
    if folder is None:
        return MODEL_CLASS.from_config(config, **more)
    return MODEL_CLASS.from_pretrained(folder, config=config, revision=revision, **more)


def matches(name, patterns):
    """Whether a glob selects the parameter or a module above it, by its name before peft wraps it."""
    name = name.replace("_orig_mod.", "").removeprefix("base_model.model.")
    name = name.replace(".modules_to_save.default", "")
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for glob in patterns)


def add_adapters(model):
    """Adds LoRA. Each A starts from the values that `autopar train` gives it."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    for name, weight in model.base_model.model.named_parameters():
        if name.endswith("lora_A.default.weight") and weight.numel():
            generator = torch.Generator().manual_seed(zlib.crc32(f"{ARGUMENTS['seed']} {name}".encode()))
            bound = weight.shape[1] ** -0.5
            weight.data.copy_(torch.empty(weight.shape).uniform_(-bound, bound, generator=generator))
    return model


def prepare_model():
    quantization = QUANTIZATION and {"quantization_config": transformers.BitsAndBytesConfig(**QUANTIZATION)}
    model = load_model(FROZEN_DTYPE if LORA else TRAINED_DTYPE, **(quantization or {}))
    if LORA:
        return add_adapters(model)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if matches(name, FREEZE):
            weight.requires_grad_(False)
            weight.data = weight.data.to(FROZEN_DTYPE)
    return model
'''
FILE_ROWS = '''

def load_rows(path):
    """The rows are tokenized, masked and in the order of the run."""
    return path and datasets.load_dataset("parquet", data_files=path, split="train")
'''
RANDOM_ROWS = '''

def load_rows(shape):
    """Random tokens, which are made when a row is read."""
    if shape is None:
        return None
    import numpy

    def tokens(batch):
        generators = (numpy.random.default_rng((ARGUMENTS["seed"], row)) for row in batch["row"])
        ids = [each.integers(shape["vocab_size"], size=shape["seq_len"]).tolist() for each in generators]
        return {"input_ids": ids, "labels": [[-100, *row[1:]] for row in ids]}

    return datasets.Dataset.from_dict({"row": numpy.arange(shape["rows"])}).with_transform(tokens)
'''
TRAINER = '''

def collate(rows):
    """Pads to the longest row. Transformers keeps packed documents apart only where there is no mask."""
    lengths = [len(row["input_ids"]) for row in rows]
    width = math.ceil(max(lengths) / PAD_MULTIPLE) * PAD_MULTIPLE

    def padded(key, filler):
        return torch.tensor([row[key] + [filler] * (width - len(row[key])) for row in rows])

    batch = {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}
    if "position_ids" in rows[0]:
        return batch | {"position_ids": padded("position_ids", 0)}
    if PAD_MULTIPLE > 1:  # Ulysses takes positions and no mask.
        return batch | {"position_ids": torch.arange(width).repeat(len(rows), 1)}
    return batch | {"attention_mask": (torch.arange(width) < torch.tensor(lengths)[:, None]).long()}


def rate_factor(step):
    """The share of the learning rate at a step, counted from 0."""
    if step < SCHEDULE["warmup_steps"]:
        return (step + 1) / SCHEDULE["warmup_steps"]
    start = SCHEDULE["decay_start"]
    done = min(max(step - start, 0) / max(ARGUMENTS["max_steps"] - start, 1), 1)
    left = (1 + math.cos(math.pi * done)) / 2 if SCHEDULE["is_cosine"] else 1 - done
    return SCHEDULE["last_share"] + (1 - SCHEDULE["last_share"]) * left


class Trainer(BASE_TRAINER):
    """Replaces Trainer's own rule for weight decay, and its warm-up, whose first step has a rate of 0."""

    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if not matches(name, NO_DECAY)]

    def create_scheduler(self, num_training_steps, optimizer=None):
        if self.lr_scheduler is None:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, rate_factor)
        return self.lr_scheduler
'''
ACTIVATION_OFFLOAD = """
    def training_step(self, *arguments, **keywords):
        if not hasattr(self, "offloading"):
            from trl.models import get_act_offloading_ctx_manager

            self.offloading = get_act_offloading_ctx_manager(model=self.model)
        with self.offloading:
            return super().training_step(*arguments, **keywords)
"""
TOKEN_WEIGHTS = '''
    def get_batch_samples(self, *arguments, **keywords):
        batches, items = super().get_batch_samples(*arguments, **keywords)
        self.usual_tokens = None
        if batches and items is None:
            own = sum((batch["labels"] != -100).sum() for batch in batches).to(self.args.device)
            self.usual_tokens = self.accelerator.gather(own[None]).float().mean() / len(batches)
        return batches, items

    def compute_loss(self, model, inputs, *arguments, **keywords):
        """Weighs a micro-batch by its learned tokens, where the model is not told those of the step."""
        tokens = (inputs["labels"] != -100).sum()
        loss = super().compute_loss(model, inputs, *arguments, **keywords)
        if not self.model.training or self.usual_tokens is None:
            return loss
        return loss * tokens / self.usual_tokens.clamp(min=1e-6)
'''
AXOLOTL_TRAINER = f'''\
"""axolotl gives each rank and micro-batch the same weight in the loss. This gives it to each token."""

from axolotl.core.trainers.base import AxolotlTrainer


class Trainer(AxolotlTrainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.model_accepts_loss_kwargs = False
{TOKEN_WEIGHTS}'''
ULYSSES = '''
    def learned_tokens(self, batches):
        """Counts them for each group of ranks that shares a sequence."""
        own = sum((batch["shift_labels"] != -100).sum() for batch in batches).to(self.args.device)
        return self.accelerator.gather(own[None]).view(-1, self.get_sp_size()).sum(dim=1)

    def get_batch_samples(self, *arguments, **keywords):
        batches, items = super().get_batch_samples(*arguments, **keywords)
        self.usual_tokens = batches and self.learned_tokens(batches).float().mean() / len(batches)
        return batches, items

    def compute_loss(self, model, inputs, *arguments, **keywords):
        """Under Ulysses, Trainer would weigh all micro-batches alike, however many tokens each has."""
        loss = super().compute_loss(model, inputs, *arguments, **keywords)
        if not self.model.training:
            return loss
        tokens = self.learned_tokens([inputs])[self.args.process_index // self.get_sp_size()]
        return loss * tokens / self.usual_tokens.clamp(min=1e-6)
'''
MAIN = '''

def load_tokenizer():
    if TOKENIZER is None:
        import tokenizers

        # TRL needs a tokenizer even where no text is read.
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(**TOKENIZER, trust_remote_code=False)
    tokenizer.chat_template = CHAT_TEMPLATE or tokenizer.chat_template
    return tokenizer


def save(trainer, folder):
    """Saves an adapter as it is. A whole model is read back on the CPU, to merge it and to set its dtype."""
    is_adapter = LORA and not MERGE
    trained = folder if is_adapter else folder.with_name("adapter" if LORA else "unconverted")
    trainer.save_model(str(trained))
    if not trainer.is_world_process_zero():
        return
    if not is_adapter:
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # ZeRO 3 would shard what is loaded.
        model = load_model(SAVE_DTYPE) if LORA else load_model(SAVE_DTYPE, trained, None)
        if LORA:
            import peft

            model = peft.PeftModel.from_pretrained(model, trained, torch_device="cpu").merge_and_unload()
        if STOP_IDS:
            own = model.generation_config.eos_token_id
            own = [own] if isinstance(own, int) else own or []
            model.generation_config.eos_token_id = list(dict.fromkeys([*own, *STOP_IDS]))
        model.save_pretrained(folder)
        if not LORA:
            shutil.rmtree(trained)
    if TOKENIZER:
        load_tokenizer().save_pretrained(folder)


def main():
    if TRAINING_ROWS is None:
        raise SystemExit("The job has no data. State data.path or data.synthetic, and export it again.")
    output = Path(ARGUMENTS["output_dir"])
    if (output / "model").exists():
        raise SystemExit(f"{output / 'model'} holds a trained model. Move it, or change output_dir.")
    arguments = ARGUMENTS_CLASS(**ARGUMENTS)  # Before the model is loaded, so that ZeRO 3 shards it.
    if arguments.world_size != DEVICES:
        raise SystemExit(f"The plan is for {DEVICES} ranks, and {arguments.world_size} were started.")
    transformers.set_seed(arguments.seed)
    trainer = Trainer(
        model=prepare_model(),
        args=arguments,
        data_collator=collate,
        train_dataset=load_rows(TRAINING_ROWS),
        eval_dataset=load_rows(VALIDATION_ROWS),
        processing_class=None if BASE_TRAINER is transformers.Trainer else load_tokenizer(),
    )
    for weight in trainer.model.parameters():
        if weight.requires_grad:  # peft and TRL choose the adapters' dtype by rules of their own.
            weight.data = weight.data.to(TRAINED_DTYPE)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if output.is_dir() else None)
    trainer.save_state()
    save(trainer, output / "model")


if __name__ == "__main__":
    main()
'''
