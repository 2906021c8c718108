# To make this output again: beam-jobs run recipe.yaml --output FOLDER
job: clean
format:
- parquet
input:
- /srv/first.parquet
digests:
  files:
    first.parquet:
      bytes: 1126
      crc32c: 1d5bc702
made_with:
  beam-jobs: 0.3.0
  apache-beam: 2.78.0
  numpy: 1.26.4
  pyarrow: 25.0.1
  transformers: 5.27.1
  tokenizers: 0.23.3
  sentencepiece: 0.2.2
  gigatoken: 0.10.0
  fastokens: 0.3.5
  jinja2: 3.1.6
