"""What trainers import: `pytorch`, `lightning`, `mindspore` and `tensorflow`.

Each needs only its own framework. The other modules here are their shared parts.
"""
