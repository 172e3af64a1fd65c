from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Force, Sets, print_json


def inspect(
    model: Annotated[
        str, typer.Argument(help="A preset, hub id, folder, config file, registered name or job file.")
    ],
    graph_path: Annotated[
        Path | None,
        typer.Option(
            "--graph", metavar="FILE", help="Also write the model's graph, as .graphml, .svg or .html."
        ),
    ] = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's layers and the roles of its parameters."""
    from autopar.config.loading import load_job
    from autopar.data.patches import graph_for_data
    from autopar.graph.summary import summary_of
    from autopar.models.spec import is_installed_spec
    from autopar.plan.ways_out import with_ways_out
    from autopar.plan.workload import unsupported_of
    from autopar.report.graph_files import GraphFile
    from autopar.report.plans import show_model

    file = GraphFile(graph_path, force) if graph_path else None
    sets = sets or []
    if Path(model).suffix.lower() in (".yaml", ".yml"):
        job = load_job(model, sets)
    else:
        is_spec = is_installed_spec(model) or any(text.startswith("model.module=") for text in sets)
        # The graph is the same on any cluster and for any batch.
        rest = {"cluster": {"device": "h100"}, "training": {"seq_len": 4096, "global_batch_size": 1}}
        job = load_job(
            {"model": {"name" if is_spec else "pretrained_model_name_or_path": model}} | rest, sets
        )
    graph = graph_for_data(job)
    summary = summary_of(graph) | {"unsupported": with_ways_out(job, graph, unsupported_of(job, graph))}
    if file:
        file.write(graph)
        typer.echo(f"Wrote {graph_path}", err=True)
    (print_json if as_json else show_model)(summary)
