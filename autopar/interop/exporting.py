"""Writing a job's plan for another trainer: exactly, or not at all."""

from contextlib import suppress
from dataclasses import dataclass

from autopar.config.choices import stated_choices
from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import price
from autopar.data.epochs import with_steps
from autopar.errors import InputError, suggest
from autopar.interop import to_axolotl, to_hyper_parallel, to_megatron, to_torchtitan, to_trainer
from autopar.interop.target import Export, Exporter
from autopar.options import option_named, registered_options
from autopar.plan.plan import Plan
from autopar.plan.resolving import broken_engine_rules, plan_of
from autopar.plan.rules import job_key
from autopar.plan.workload import workload_of

EXPORTERS: dict[str, Exporter] = {
    "torchtitan": to_torchtitan,
    "megatron": to_megatron,
    "hyper-parallel": to_hyper_parallel,
    "accelerate": to_trainer.ACCELERATE,
    "deepspeed": to_trainer.DEEPSPEED,
    "trl": to_trainer.TRL,
    "axolotl": to_axolotl,
}
_SYNONYMS = {"transformers": "accelerate"}  # Each engine's name is a target too.
# The options that every exporter writes, or refuses in its own `check`. They are listed, and not taken from
# the registry, so that a new option is refused until an exporter declares it.
_KNOWN_TO_ALL = (
    *("tp_size", "cp_size", "pp_size", "dp_size", "ep_size", "zero_stage", "dp_shard_size"),
    *("sequence_parallel", "cp_method", "loss_parallel", "micro_batch_size", "recompute"),
    *("pp_schedule", "pp_virtual_stages", "pp_split"),
)


@dataclass(frozen=True)
class Exported:
    version: str
    text: str
    notes: list[str]


def export_job(job: Job, target: str) -> Exported:
    name = target.strip().lower().replace("_", "-")
    name = _SYNONYMS.get(name, name)
    if name not in EXPORTERS:
        raise InputError(f"--to {target!r} is no target; {suggest(name, EXPORTERS)}")
    exporter = EXPORTERS[name]
    if job.model.name:
        raise InputError(
            f"model.name {job.model.name!r} is a ModelSpec, which only `autopar train` can build"
        )
    way_out = (
        "To search within its abilities, leave those keys out of the job and run `autopar search JOB` and "
        f"`autopar apply JOB -o PLAN.yaml` with --set {exporter.SEARCH_SETTING}"
    )
    has_epochs, job = bool(job.training.epochs), with_steps(job)
    engine = job.engine if job.engine in exporter.OTHER_ENGINES else exporter.ENGINE
    chosen = {option_named(name).key for name in stated_choices(job)}
    implied = {key: value for key, value in exporter.IMPLIED.items() if key not in chosen}
    try:
        workload = workload_of(with_values(job, {"engine": engine} | implied))
        export = Export(workload, plan_of(workload))
    except InputError as error:
        plan_of(workload_of(job))  # a fault of the job's own needs no word about the target
        raise InputError(f"{exporter.VERSION} cannot run this plan: {error}\n{way_out}") from None
    if job.engine != engine:
        export.notes.append(_engine_note(job, engine, export.plan))
    export.notes += [f"{exporter.VERSION} always runs with {key} {value}" for key, value in implied.items()]
    export.notes += _unplanned_notes(export, is_planned=bool(chosen))
    if not exporter.TAKES_ROWS:
        export.notes += _unwritten_notes(job, exporter)
        _check_fine_tuning(export, exporter, has_epochs)
    export.refusals += broken_engine_rules(workload, export.plan)
    _check_options(export, exporter)
    _check_optimizer(export)
    exporter.check(export)
    if export.refusals:
        listed = "".join(f"  - {refusal}\n" for refusal in export.refusals)
        raise InputError(f"the export for {exporter.VERSION} cannot express:\n{listed}{way_out}.")
    return Exported(exporter.VERSION, exporter.write(export), export.notes)


def _check_fine_tuning(export: Export, exporter: Exporter, has_epochs: bool) -> None:
    """Refuse fine-tuning settings where the trainer trains every weight, on data that it reads itself."""
    job, refuse_if = export.job, export.refuse_if
    refuse_if(job.training.lora, "training.lora", "training.lora=null")
    refuse_if(job.training.freeze, "training.freeze", "training.freeze=[]")
    if exporter.WRITES_LAUNCH:
        refuse_if(
            job.data.validation_fraction,
            "data.validation_fraction: put those rows in data.validation_path",
            "data.validation_fraction=null",
        )
        refuse_if(
            has_epochs and not job.data.packing,
            "training.epochs of unpacked rows: it fills each sequence, and so would make more passes",
            "data.packing=true",
        )


def _check_options(export: Export, exporter: Exporter) -> None:
    """Refuse an option that the exporter does not know. Without it, the run is not the one priced."""
    for option in registered_options():
        value, plain = getattr(export.plan, option.name), export.workload.engine.plain(option)
        if option.name not in (*_KNOWN_TO_ALL, *exporter.OPTIONS):
            export.refuse_if(
                value != plain, f"{option.key} {str(value).lower()}", f"{option.key}={str(plain).lower()}"
            )


def _check_optimizer(export: Export) -> None:
    steps = export.job.training.steps
    export.refuse_if(
        export.job.optimizer.name == "muon",
        "the optimizer muon: the trainer's Muon scales and orthogonalises the update in another way",
        "optimizer.name=adamw",
    )
    export.refuse_if(
        export.warmup_steps > steps,
        f"{export.warmup_steps:,} warm-up steps in a run of {steps:,}",
        f"optimizer.warmup_steps={steps // 10}",
    )


def _unwritten_notes(job: Job, exporter: Exporter) -> list[str]:
    """Names the stated settings for which the trainer's own ways of reading and saving have no place."""
    keys = [f"data.{key}" for key in job.data.model_dump(exclude_defaults=True)]
    if exporter.WRITES_LAUNCH:
        # Megatron always shuffles, lets packed documents see each other, and keeps every checkpoint.
        lacked = ("data.shuffle", "data.packing") if exporter is to_megatron else ()
        keys = [key for key in keys if key in ("data.chat_template", *lacked)]
        if exporter is to_megatron and "checkpoints_kept" in job.training.model_fields_set:
            keys.append("training.checkpoints_kept")
    keys += ["training.save_dtype"] * (job.training.save_dtype != "auto")
    if not keys:
        return []
    return [f"the export does not hold {', '.join(keys)}; state the same in the trainer's own settings"]


def _unplanned_notes(export: Export, is_planned: bool) -> list[str]:
    notes, found = [], price(export.workload, export.plan)
    if not is_planned:
        notes.append(
            f"the job states no plan, so this is the plain one ({export.plan.describe()}); for a search's "
            "winner, run `autopar apply JOB -o PLAN.yaml` and export PLAN.yaml"
        )
    if export.assumes_even_routing and not export.forces_balance:
        notes.append(
            "training.expert_imbalance 1 prices perfectly even routing, which real data does not give; "
            "the export forces it only with data.synthetic=true"
        )
    if not found.fits:
        notes.append(
            f"this plan does not fit: it needs {found.peak_memory_gib:.4g} of {found.usable_memory_gib:.1f} "
            "usable GiB; `autopar search JOB` finds those that do"
        )
    return notes


def _engine_note(job: Job, engine: str, plan: Plan) -> str:
    note = (
        f"the job was priced for engine {job.engine}, so its time and memory will differ; "
        f"check that it fits with `autopar estimate JOB --set engine={engine}`"
    )
    with suppress(InputError):  # the plan may be legal on the target alone
        own = vars(plan_of(workload_of(job)))
        for key, value in vars(plan).items():
            if value != own[key] and option_named(key).is_active_in(plan):
                note += f". {job_key(key)} is left free, which means {value} there, not {own[key]}"
    return note
