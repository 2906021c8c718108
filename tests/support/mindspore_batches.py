"""Runs in the MindSpore peer's process."""


def batches(path, batch_size, **options):
    from trainshards.loaders.mindspore import load

    dataset = load(path, batch_size, **options)
    found = list(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))
    assert dataset.get_dataset_size() == len(found)
    return [{name: array.tolist() for name, array in batch.items()} for batch in found]


def first_batch(path, batch_size, **options):
    """Gives it with the number of batches."""
    from trainshards.loaders.mindspore import load

    dataset = load(path, batch_size, **options)
    batch = next(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))
    return batch["input_ids"].tolist(), dataset.get_dataset_size()


def error_after_replacing(path, other):
    """Replaces an output by another after `load`, and gives the first batch's error."""
    import shutil

    from trainshards.loaders.mindspore import load

    dataset = load(path, 2)
    shutil.rmtree(path)
    shutil.copytree(other, path)
    try:
        next(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))
    except RuntimeError as error:
        return str(error)
    return "no error"
