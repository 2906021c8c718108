"""What an output was made from: its fingerprint, and its lists of input files."""
