"""The first example of docs/loaders.md gives a transformers model's true loss."""

import pytest

from tests.support.inputs import codegeex_lmdb, token_rows
from tests.support.jobs import run
from tests.test_docs import ROOT, blocks_of


@pytest.mark.slow
def test_the_first_example_gives_the_loss_of_each_document_alone(tmp_path, monkeypatch):
    import torch

    (_, command), (_, program), *_ = blocks_of(ROOT / "docs/loaders.md")
    line = "codegeex --code_data code.lmdb --seq_length 127 --with_labels --output out/code"
    assert command == f"beam-jobs {line}\n"
    monkeypatch.chdir(tmp_path)
    documents = token_rows(8)  # one batch
    codegeex_lmdb("code.lmdb", documents)
    run("codegeex", input="code.lmdb", seq_length=127, with_labels=True, output="out/code")
    names = {}
    with torch.no_grad():
        exec(program, names)
        losses = [
            torch.nn.functional.cross_entropy(
                names["model"](ids[None]).logits[0, :-1], ids[1:], reduction="none"
            )
            for ids in map(torch.from_numpy, documents)
        ]
    assert names["loss"].item() == pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)
