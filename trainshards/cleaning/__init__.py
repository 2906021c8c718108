"""The steps that drop records and say why: filters, decontamination and deduplication."""
