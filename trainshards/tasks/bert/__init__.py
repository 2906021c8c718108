"""BERT's pre-training rows, by the rules of its create_pretraining_data.py."""
