"""A data set on the hub gives one split of one configuration, or else the paths to choose from."""

import random
import shlex

import pytest
import yaml

from trainshards.catalog.search import find_input
from trainshards.errors import JobError
from trainshards.storage.listing import Globs, as_patterns

SET = "hf://datasets/me/set"
EXTRAS = [".gitattributes", "set.py", "dataset_infos.json", "dummy/1.0/dummy_data.zip"]


def card(**configs):
    listed = [{"config_name": name, "data_files": files} for name, files in configs.items()]
    return f"---\n{yaml.safe_dump({'configs': listed})}---\n# A data set\n"


def splits(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def push(hub, keys, readme="# A data set"):
    hub.page_size = 50
    hub.push("me/set", dict.fromkeys([*keys, *EXTRAS], "{}") | {"README.md": readme})


def found(*paths, **globs):
    listing = find_input(as_patterns(paths), (), lambda _: True, Globs(**globs))
    return sorted(file.location.key for file in listing.files)


def choices(*paths, **globs):
    """Pastes each choice that the error offers, and gives its files by its name."""
    with pytest.raises(JobError, match="several splits or configurations") as error:
        found(*paths, **globs)
    lines = str(error.value).splitlines()[1:-1]
    pairs = zip(lines[::2], lines[1::2], strict=True)
    return {name.strip().partition(":")[0]: found(*shlex.split(line)) for name, line in pairs}


@pytest.mark.parametrize(
    "expected",
    [
        {"split train": ["train.jsonl"], "split test": ["Test.jsonl"], "other files": ["all.csv"]},
        {"split train": ["trainset.csv"], "split dev": ["devset.csv"]},
        {"split train": ["TrainData.csv"], "split test": ["testdata.csv"]},
        {"split train": ["sumsTrain.csv"], "split test": ["sumsTestSet.csv"]},
        {"split train": ["train/a.md", "train/b/c.md"], "split dev": ["dev/a.md"]},
        {
            "en, split train": ["en/train/0000.parquet"],
            "de, split train": ["de/train/0000.parquet"],
        },
        {
            "en, split train": ["en/c4-train.00000.json.gz", "en/c4-train.00001.json.gz"],
            "en, split validation": ["en/c4-validation.00000.json.gz"],
        },
        {
            "data, split train_sft": ["data/train_sft-00000-of-00001.parquet"],
            "data, split extra": ["data/extra-00000-of-00001.parquet"],
        },
        {
            "split train": ["it's [1] train 1.txt", "it's [1] train 2.txt"],
            "split val": ["val $x.txt"],
        },
    ],
)
def test_without_configs_the_names_tell(hub, expected):
    push(hub, [key for keys in expected.values() for key in keys])
    assert choices(SET) == choices(f"{SET}/**", include=("*",)) == expected


@pytest.mark.parametrize(
    ("keys", "readme"),
    [
        (["a/contest.jsonl", "b/devices.jsonl", "latest.jsonl", "LATEST.csv", "Tester.csv"], ""),
        (["data/test-00000-of-00001.parquet"], card(default=splits(test="data/test-*"))),
        (["data/train-0.csv", "data/more.csv", "plot.png"], card(default="./data/*.csv")),
    ],
)
def test_one_split_needs_no_choice_and_the_rest_is_never_data(hub, keys, readme):
    push(hub, keys, readme)
    assert found(SET) == sorted(keys)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_the_card_tells_what_the_names_do_not(hub, saved):
    readme = card(main=splits(train=["p/a*", "q/*"], test="p/b*"), hard="r/*")
    push(hub, ["p/a1.csv", "p/a2.csv", "p/b.csv", "q/c.csv", "r/d.csv", "old/e.csv"], saved(readme))
    assert choices(SET) == {
        "main, split train": ["p/a1.csv", "p/a2.csv", "q/c.csv"],
        "main, split test": ["p/b.csv"],
        "hard, split train": ["r/d.csv"],
        "files not in the card, other files": ["old/e.csv"],
    }
    assert len(choices(f"{SET}/p")) == 2
    assert found(f"{SET}/p", exclude=("b*",)) == ["p/a1.csv", "p/a2.csv"]
    assert len(found(f"{SET}/p/a*", f"{SET}/p/b.csv")) == 3
    assert len(choices(f"{SET}/p/a*", f"{SET}/p")) == 2


def test_configurations_may_overlap(hub):
    keys = ["data/2023/a.parquet", "data/2024/a.parquet", "sample/10BT/a.parquet"]
    push(
        hub, keys, card(default="data/*/*", y23="data/2023/*", y24="data/2024/*", ten="sample/*/*")
    )
    assert found(f"{SET}/data") == choices(SET)["default, split train"] == keys[:2]
    assert len(choices(f"{SET}/**/*.parquet")) == 4


@pytest.mark.parametrize("name", ["test", "b"])
def test_a_configuration_of_all_files_hides_no_test_set(hub, name):
    other = {"other": splits(test="data/b.csv")} if name == "b" else {}
    push(hub, ["data/a.csv", f"data/{name}.csv"], card(all="data/*", **other))
    assert choices(f"{SET}/data")["all, split train"] == ["data/a.csv"]


@pytest.mark.parametrize("readme", ["", card(all="**/*.csv")])
@pytest.mark.parametrize("start", ["train_test_split/", "train_test_split_"])
def test_a_name_with_both_words_hides_no_test_set(hub, start, readme):
    push(hub, [f"{start}train.csv", f"{start}test.csv"], readme)
    assert sorted(choices(SET).values()) == [[f"{start}test.csv"], [f"{start}train.csv"]]


def test_a_glob_that_spells_out_the_split_takes_it_from_all_configurations(hub):
    keys = [f"{one}/{split}-0.csv" for one in ("de", "en") for split in ("train", "test")]
    own = {one: splits(train=f"{one}/train-*", test=f"{one}/test-*") for one in ("de", "en")}
    push(hub, keys, card(**own))
    assert found(f"{SET}/*/train-*") == keys[::2]
    assert len(choices(f"{SET}/*/t*")) == 4


@pytest.mark.parametrize(
    "header", ["configs: [", "configs: 3", "configs: [{data_files: [{a: b}]}]"]
)
def test_a_broken_card_is_not_passed_over(hub, header):
    push(hub, ["a.csv", "b.csv"], f"---\n{header}\n---\n")
    with pytest.raises(JobError, match="does not say which files are which split"):
        found(SET)
    assert found(f"{SET}/*.csv") == ["a.csv", "b.csv"]


def test_a_loading_script_alone_is_an_error(hub):
    push(hub, [])
    with pytest.raises(JobError, match=f"(?s)only a loading script.*{SET}@refs/convert/parquet"):
        found(SET)
    assert found(f"{SET}/*.py") == found(f"{SET}/set.py") == ["set.py"]


@pytest.mark.parametrize("seed", range(10))
def test_the_offered_paths_give_exactly_each_split(hub, seed):
    dice = random.Random(seed)
    parts = ["", "a/", "a/b/", "a1/"], ["a", "ab", "a 1", "a10", "b"], [".csv", ".csv.gz", ".json"]
    keys = sorted({"".join(map(dice.choice, parts)) for _ in range(20)})
    dice.shuffle(keys)
    own = {split: sorted(keys[n::3]) for n, split in enumerate(["train", "test", "other"])}
    push(hub, keys, card(main=splits(**own)))
    assert choices(SET) == {f"main, split {split}": keys for split, keys in own.items()}
