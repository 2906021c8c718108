"""Questions to SQuAD features, and a tiny BERT that learns to point at the answers."""

import torch
from common import made_up_records, parse_flags, run_job
from torch.utils.data import DataLoader
from torch_training import train
from transformers import BertConfig, BertForQuestionAnswering

import trainshards
from trainshards.loaders.pytorch import SquadDataset


def question(number: int, person: str, place: str) -> dict[str, object]:
    context = f"On day {number}, {person} walked to {place} and stayed."
    answers = {"text": [place], "answer_start": [context.index(place)]}
    return {
        "id": number,
        "question": f"Where did {person} go?",
        "context": context,
        "answers": answers,
    }


flags = parse_flags(__doc__, "bert_qa")
source = flags.input or made_up_records(flags.folder / "questions.jsonl", question)
output = run_job(
    "squad", flags.folder / "rows", input=source, tokenizer="google-bert/bert-base-uncased"
)

dataset = SquadDataset(output)
batches = DataLoader(dataset, batch_sampler=trainshards.TrainSampler(dataset, batch_size=16))

torch.manual_seed(0)
sizes = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
model = BertForQuestionAnswering(BertConfig(**sizes))
train(model, batches, lambda batch: model(**batch).loss, flags.steps)
