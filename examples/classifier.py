"""A step of your own: keeps the documents to which a small classifier gives one label.

hf download distilbert/distilbert-base-uncased-finetuned-sst-2-english --local-dir sentiment
python examples/classifier.py --input reviews.jsonl --model sentiment --label POSITIVE
"""

import os
from dataclasses import dataclass

import beam_jobs
from transforms import ApplyStep, ReadDocuments, Step, WriteToParquet


@dataclass(frozen=True)
class Options:
    """Keeps the documents to which the model in the folder `model` gives `label`."""

    input: str
    model: str
    label: str
    output: str = "out/classified"


class KeepLabel(Step):
    def __init__(self, folder: str, label: str):
        self.folder, self.label = folder, label
        self.files = [folder]  # compiled code opens the weights, which Python would not notice

    def setup(self):
        import transformers

        self.classify = transformers.pipeline("text-classification", self.folder)

    def process_table(self, table):
        results = self.classify(table["text"].to_pylist(), truncation=True)
        labels = [result["label"] for result in results]
        for label, path in zip(labels, self.source_files(table), strict=True):
            self.count(f"{label} in {os.path.basename(path)}")
        return table.filter([label == self.label for label in labels])


def pipeline(p, options: Options):
    return (
        p
        | ReadDocuments(options.input)
        | ApplyStep(KeepLabel(options.model, options.label))
        | WriteToParquet(options.output)
    )


if __name__ == "__main__":
    (manifest,) = beam_jobs.run(pipeline, options=Options)
    print(manifest["counts_by_step"]["KeepLabel"])
