"""A GPT-2 of one layer and one head in MindSpore. It runs in the MindSpore peer's process."""


def loss_on(path, weights):
    """The mean loss on all the rows, with the weights of transformers' model as NumPy arrays."""
    import mindspore as ms
    from mindspore import ops

    from trainshards.loaders.mindspore import load

    own = {name.removeprefix("transformer."): ms.Tensor(one) for name, one in weights.items()}

    def dense(states, name):
        return ops.matmul(states, own[f"{name}.weight"]) + own[f"{name}.bias"]

    def norm(states, name):
        centred = states - states.mean(-1, True)
        scaled = centred / ops.sqrt((centred**2).mean(-1, True) + 1e-5)
        return scaled * own[f"{name}.weight"] + own[f"{name}.bias"]

    total = count = 0
    for batch in load(path, 4, shuffle=False).create_dict_iterator(num_epochs=1):
        assert "labels" not in batch
        states = own["wte.weight"][batch["input_ids"]] + own["wpe.weight"][batch["position_ids"]]
        queries, keys, values = ops.chunk(dense(norm(states, "h.0.ln_1"), "h.0.attn.c_attn"), 3, -1)
        scores = queries @ keys.swapaxes(1, 2) / keys.shape[-1] ** 0.5
        scores = ops.masked_fill(scores, ~batch["attention_mask"], -1e9)
        states += dense(ops.softmax(scores) @ values, "h.0.attn.c_proj")
        states += dense(ops.relu(dense(norm(states, "h.0.ln_2"), "h.0.mlp.c_fc")), "h.0.mlp.c_proj")
        logits = norm(states, "ln_f").reshape(-1, states.shape[-1]) @ own["lm_head.weight"].T
        targets, mask = batch["targets"].reshape(-1), batch["loss_mask"].reshape(-1)
        losses = ops.cross_entropy(logits, targets.astype(ms.int32), reduction="none")
        total, count = total + float((losses * mask).sum()), count + float(mask.sum())
    return total / count
