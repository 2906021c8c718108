"""The commands. `python -m beam_jobs.JOB` and `beam-jobs JOB` are the same."""
