"""What the trainers' modules share.

A trainer's check looks at an output through `output.CheckedOutput`, or through `rows.TrainingRows`
if it must know what the rows hold. It reports in a `findings.TrainerCheck`. `sequences` has what
the fine-tuning trainers have in common, and `gpt_dataset` what Megatron's descendants have.
"""
