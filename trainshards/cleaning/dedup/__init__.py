"""Deduplication, which needs to see all records before it can drop one.

A first pass over the input stages a small key for each record (`keys.py`), and marks those that a
later step will lose (`trial.py`). The keys are divided into segments (`plan.py`), and compared in
stages that workers share (`comparing.py`), which hand their results on as files (`exchange.py`).
That ends with a verdict for each chunk (`concluding.py`), which the job's own pass applies as a
filter (`step.py`). The output keeps the keys of its records (`stored.py`).
"""
