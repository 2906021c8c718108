"""The whole product's metadata. reader/ builds trainshards alone.

Tools are configured in pyproject.toml.
"""

import runpy

from setuptools import find_packages, setup

BEAM = "apache-beam{}>=2.75.0,<2.80"
KERNELS = "trainshards/kernels"

setup(
    name="beam-jobs",
    version=runpy.run_path("trainshards/version.py")["__version__"],
    description="Apache Beam jobs that turn text, code, chats, LMDB and TFRecord into shards",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["beam_jobs*", "transforms*", "trainshards*"]),
    package_data={"": ["py.typed"], "beam_jobs": ["sample.jsonl"]},
    ext_modules=runpy.run_path(f"{KERNELS}/build.py")["extensions"](KERNELS),
    install_requires=[
        # Some runners patch Beam, so it is held to the releases that `make quick-beams` tests.
        BEAM.format(""),
        "awkward>=2.6.3",  # gigatoken's batches
        'backports.zstd>=1; python_version<"3.14"',
        "cloudpickle>=3",
        "cython>=3.1",  # kernels/loops.py imports it where it could not be compiled
        "fastokens>=0.3.5",
        "filelock>=4.7",
        "fsspec>=2023.12",
        "gigatoken>=0.10,<0.11",  # backends.py calls its Rust module
        "httpx2",  # the errors of huggingface_hub's connections
        "huggingface_hub>=2.4,<3",
        "jinja2>=3.1.6",  # earlier ones have known ways out of the sandbox
        "orjson>=3.10",
        "sentencepiece<0.2.3",  # later ones need protobuf 7 to read a model, and Beam holds 6
        "tokenizers>=0.22,<1",
        "transformers>=5",
        "google-crc32c>=1.7",
        "lmdb>=3",
        "msgpack>=1",
        "numpy>=1.26",
        "protobuf>=4.22",
        "pyarrow>=20",
        "pyyaml>=6",
        "rich>=13",
        "tenacity>=9",
        "wheel>=0.48",
        "xxhash>=3",
    ],
    extras_require={
        "gcp": [BEAM.format("[gcp]")],
        "aws": [BEAM.format("[aws]")],
        "dask": [BEAM.format("[dask]")],
        "fasttext": ["fasttext-predict>=0.9.2.4"],
        "mindspore": ["mindspore>=2.7,<2.10"],
        "tensorflow": ["tensorflow>=2.16"],
        "torch": ["torch>=2.1"],
        "lightning": ["lightning>=2.2"],
    },
    entry_points={"console_scripts": ["beam-jobs = beam_jobs.__main__:main"]},
)
