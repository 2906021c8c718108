"""Imports Beam without its warning that BigQuery's client is missing, which no transform needs.

On a root logger without a handler, that warning would also configure the program's logging.
"""

import importlib
import logging

logging.getLogger().addHandler(_handler := logging.NullHandler())
try:
    importlib.import_module("apache_beam")
finally:
    logging.getLogger().removeHandler(_handler)
