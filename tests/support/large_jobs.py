"""Has a small job take the ways of a large one."""

WAYS = ("cut by the launcher", "cut by the workers")


def treat_as_large(monkeypatch, way, chunks_per_group=2):
    assert way in WAYS
    if way == "cut by the workers":
        monkeypatch.setattr("trainshards.inputs.plan._QUICK_BYTES", -1)
    monkeypatch.setattr("trainshards.inputs.read_task._MOST_SAMPLED", 4)
    monkeypatch.setattr("transforms.reading._MOST_BYTES_IN_GRAPH", 0)
    monkeypatch.setattr("transforms.reading._MOST_BATCHES", 5)
    monkeypatch.setattr("transforms.sink_node._CHUNKS_PER_GROUP", chunks_per_group)
    monkeypatch.setattr("transforms.sink_node._MOST_CHUNKS_FOR_ONE_WORKER", 0)
