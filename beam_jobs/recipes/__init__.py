"""`beam-jobs run`, which turns a recipe into the jobs that it stands for, and runs them."""
