from autopar.cli.options import AsJson, JobPath, Sets, print_json


def train(path: JobPath, sets: Sets = None, as_json: AsJson = False) -> None:
    """Train with the job's plan, or resume. Starts local ranks, unless it runs under torchrun."""
    import autopar

    job = autopar.load_job(path, sets or ())
    from autopar.training.launch import is_launched, launched_as
    from autopar.training.loop import train as run

    final = run(job)
    if is_launched() and launched_as()[0] != 0:
        return
    if as_json:
        print_json({"final": str(final)})
    else:
        print(f"The trained model is in {final}")
