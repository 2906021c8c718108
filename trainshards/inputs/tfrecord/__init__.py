"""TFRecord files from anywhere: plain or compressed, with a schema that the records show."""

from trainshards.inputs.tfrecord.source import TFRecordSource

__all__ = ["TFRecordSource"]
