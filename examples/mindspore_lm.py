"""Source code to packed MindRecord rows, and a tiny MindSpore language model on them."""

import itertools

import mindspore as ms
from common import parse_flags, report, run_job, some_source_code
from mindspore import nn, ops

import trainshards
from trainshards.loaders.mindspore import load

WIDTH, CONTEXT = 64, 64


class OneLayer(nn.Cell):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.attend, self.norm = nn.Dense(WIDTH, 3 * WIDTH), nn.LayerNorm((WIDTH,))
        self.predict = nn.Dense(WIDTH, vocab_size)

    def construct(self, batch: dict[str, ms.Tensor]) -> ms.Tensor:
        states = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        queries, keys, values = ops.chunk(self.attend(states), 3, -1)
        scores = ops.masked_fill(
            queries @ keys.swapaxes(1, 2) / WIDTH**0.5, ~batch["attention_mask"], -1e9
        )
        states = self.norm(states + ops.softmax(scores) @ values)
        targets = batch["targets"].reshape(-1).astype(ms.int32)
        mask = batch["loss_mask"].reshape(-1)
        losses = ops.cross_entropy(
            self.predict(states.reshape(-1, WIDTH)), targets, reduction="none"
        )
        return (losses * mask).sum() / mask.sum()


flags = parse_flags(__doc__, "mindspore_lm")
source = flags.input or some_source_code()
output = run_job("codegeex", flags.folder / "rows", input=source, seq_length=CONTEXT, fit="pack")

# MindSpore takes an Ascend card or a GPU by itself, where its build has one.
print(f"Training on {ms.get_context('device_target')}.")
ms.set_seed(0)
shards = trainshards.open(output)
model = OneLayer(shards.manifest["tokenizer"]["vocab_size"])
optimizer = nn.Adam(model.trainable_params(), 1e-2)
loss_and_gradients = ms.value_and_grad(model, None, optimizer.parameters)


def step(batch: dict[str, ms.Tensor]) -> float:
    loss, gradients = loss_and_gradients(batch)
    optimizer(gradients)
    return float(loss)


batches = load(shards, batch_size=4, epochs=1 + 4 * flags.steps // len(shards))
report(map(step, itertools.islice(batches.create_dict_iterator(num_epochs=1), flags.steps)))
