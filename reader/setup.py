"""The package `trainshards` alone, for a trainer's environment. ../setup.py builds everything."""

import runpy

from setuptools import find_packages, setup

KERNELS = "../trainshards/kernels"

setup(
    name="trainshards",
    version=runpy.run_path("../trainshards/version.py")["__version__"],
    description="Reads the training shards of beam-jobs, with loaders for training frameworks",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages("..", include=["trainshards", "trainshards.*"]),
    package_dir={"trainshards": "../trainshards"},
    package_data={"trainshards": ["py.typed"]},
    ext_modules=runpy.run_path(f"{KERNELS}/build.py")["extensions"](KERNELS),
    # No upper bounds, so that a trainer's own pins decide.
    install_requires=[
        'backports.zstd>=1; python_version<"3.14"',
        "cython>=3.1",  # kernels/loops.py imports it where it could not be compiled
        "filelock>=3.12",
        "google-crc32c>=1.7",
        "lmdb>=3",
        "msgpack>=1",
        "numpy>=1.24",
        "orjson>=3.10",
        "protobuf>=4.22",
        "pyarrow>=20",
    ],
    extras_require={
        "gcp": ["google-cloud-storage>=2.18", "tenacity>=9"],
        "aws": ["boto3>=1.36", "tenacity>=9"],
        "hub": ["fsspec>=2023.12", "httpx2", "huggingface_hub>=2.4,<3", "pyyaml>=6", "tenacity>=9"],
        "mindspore": ["mindspore>=2.7,<2.10"],
        "tensorflow": ["tensorflow>=2.16"],
        "torch": ["torch>=2.1"],
        "lightning": ["lightning>=2.2"],
    },
)
