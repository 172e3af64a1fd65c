from autopar.cli.options import AsJson, JobPath, Sets, print_json


def estimate(path: JobPath, sets: Sets = None, as_json: AsJson = False) -> None:
    """Price the job's plan: its step time and its peak memory."""
    import autopar
    from autopar.report.plans import show_estimate

    job = autopar.load_job(path, sets or ())
    found = autopar.estimate(job)
    if as_json:
        print_json(found.to_dict())
    else:
        show_estimate(job, found)
