"""What every job shares: flags, runners, resuming, progress and the closing summary.

These modules import NumPy, Arrow and Beam late, so that `--help` and usage errors come at once.
"""
