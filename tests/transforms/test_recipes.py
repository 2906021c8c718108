"""What belongs to one recipe does not leak into other pipelines, and is checked early."""

import dataclasses
import inspect

import pytest

import transforms
from beam_jobs import options
from tests.support.inputs import write_jsonl
from tests.support.jobs import run_pipeline
from tests.support.tokenizers import BERT, GPT2
from trainshards.audit.verification import faults_of
from trainshards.catalog.outputs import Output
from trainshards.core.options import keyword_of
from trainshards.errors import UsageError
from trainshards.tasks.bert.options import BertOptions
from transforms import ReadDocuments, Tokenize, TokenizeDialog, WriteToParquet, load_tokenizer

pytestmark = pytest.mark.slow


def test_a_users_setting_may_have_the_name_of_one_of_finetunes(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "Hello"}])  # which is the id 15496
    sink = WriteToParquet(tmp_path / "out", settings={"prefix_len": None, "infix_cursor": "x"})
    (result,) = run_pipeline(lambda p: p | ReadDocuments(source) | Tokenize(GPT2) | sink)
    (fault,) = faults_of(Output(result.output, result.manifest), 100)
    assert "outside the vocabulary of 100" in fault


def test_a_tokenizer_without_the_dialog_markers_is_refused():
    with pytest.raises(UsageError, match="needs the tokenizer's name"):
        TokenizeDialog(load_tokenizer(BERT))


@pytest.mark.parametrize(
    ("transform", "declared_by"),
    [
        (transforms.Tokenize, options.BackendOption),
        (transforms.ReadChats, options.ChatInputOptions),
        (transforms.TokenizeChat, options.TemplateOptions),
        (transforms.TokenizeChat, options.MaskOptions),
        (transforms.TokenizeChat, options.LengthOptions),
        (transforms.LayOutChat, options.PaddingOptions),
        (transforms.ReadDialogs, options.FieldOptions),
        (transforms.TokenizeDialog, options.DialogOptions),
        (transforms.ReadPairs, options.PairOptions),
        (transforms.ConvertSquadFeatures, options.SquadOptions),
        (transforms.MakeBertFeatures, BertOptions),
    ],
)
def test_a_transform_takes_each_of_its_options_with_the_flags_default(transform, declared_by):
    """Arguments reach their options by name, so one that is spelled otherwise would be lost."""
    arguments = inspect.signature(transform).parameters
    for field in dataclasses.fields(declared_by):
        assert arguments[keyword_of(field)].default == field.default, field.name


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (transforms.ReadDocuments, "limt"),
        (transforms.ReadChats, "requires_kept"),
        (transforms.ReadFromLMDB, "encoding"),
        (transforms.ReadFromTFRecord, "encoding"),
    ],
)
def test_a_source_refuses_an_argument_that_it_does_not_take(source, name):
    with pytest.raises(TypeError, match=f"{source.__name__} got an unexpected .* '{name}'"):
        source("in", **{name: "gbk"})
