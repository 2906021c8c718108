"""Packs the running code as a wheel, for workers that start from Beam's stock image."""

import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata, resources
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions
from wheel.wheelfile import WheelFile

from trainshards.core.errors import JobError
from trainshards.kernels import library
from trainshards.version import __version__

_PACKAGES = ("beam_jobs", "transforms", "trainshards")
# Only the launcher resolves a tokenizer, draws progress and packs this wheel.
_LAUNCHER_ONLY = ("transformers", "sentencepiece", "rich", "wheel")
# These decide the ids, so workers get the launcher's versions.
_PINNED = ("tokenizers", "fastokens", "gigatoken")
# The wheel installs anywhere. Beam gives the workers the launcher's Python, so the compiled loops
# suit them too. A worker on another kind of machine runs their source, and the job says so.
_PURE_PYTHON = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def delivery_arguments(options: PipelineOptions, scratch: Path) -> list[str]:
    """Builds the wheel in `scratch`, and gives the flag with which Beam sends it to the workers.

    It gives no flag if the user names an image, since that must hold the package already.
    """
    given = options.get_all_options(drop_default=True)
    if given.keys() & {"sdk_container_image", "environment_config", "environment_options"}:
        return []
    return [f"--extra_package={build_wheel(scratch)}"]


def build_wheel(folder: Path) -> Path:
    """Packs the installed modules, so it needs neither the source tree nor a network."""
    fields = ["Metadata-Version: 2.1", "Name: beam-jobs", f"Version: {__version__}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in _requirements()]
    path = folder / f"beam_jobs-{__version__}-py3-none-any.whl"
    with WheelFile(path, "w") as wheel:
        for package in _PACKAGES:
            root = Path(str(resources.files(package)))
            for file in sorted(root.rglob("*.py")):
                wheel.write(str(file), file.relative_to(root.parent).as_posix())
        for file in map(Path, library.compiled.files if library.compiled else ()):
            wheel.write(str(file), f"trainshards/kernels/{file.name}")
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", "\n".join([*fields, ""]))
        wheel.writestr(f"{wheel.dist_info_path}/WHEEL", _PURE_PYTHON)
    return path


def _requirements() -> Iterator[str]:
    """What a worker must install: the package's own requirements, less the launcher's."""
    try:
        requirements = metadata.requires("beam-jobs") or []
    except metadata.PackageNotFoundError:
        raise JobError("Workers get the installed package. Run `pip install .` first.") from None
    for requirement in requirements:
        name = re.split(r"[^\w-]", requirement)[0]
        if "extra ==" not in requirement and name not in _LAUNCHER_ONLY:
            yield f"{name}=={metadata.version(name)}" if name in _PINNED else requirement
    with suppress(metadata.PackageNotFoundError):
        yield f"boto3>={metadata.version('boto3').partition('.')[0]}"  # for s3://
    with suppress(metadata.PackageNotFoundError):
        yield f"fasttext-predict=={metadata.version('fasttext-predict')}"
