"""Tokenizers: the launcher loads one and saves it, and each worker encodes with the saved files.

Loading starts in `saved`, and encoding in `encoder`.
"""
