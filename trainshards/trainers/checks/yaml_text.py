"""Settings as lines of YAML, for the trainers that are configured with it."""

import json
from typing import Any


def as_yaml(config: dict[str, Any]) -> list[str]:
    """Each list takes one line, except for `data_path`, whose items are long."""
    lines = []
    for name, value in config.items():
        if isinstance(value, dict):
            lines += [f"{name}:", *(f"  {line}" for line in as_yaml(value))]
        elif name == "data_path" and isinstance(value, list):
            lines += [f"{name}:", *(f"  - {_yaml_value(item)}" for item in value)]
        else:
            lines.append(f"{name}: {value if isinstance(value, bool) else _yaml_value(value)}")
    return lines


def _yaml_value(value: Any) -> str:
    """JSON is YAML, but for some characters that YAML refuses or takes for the end of a line."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)
