# To make this output again: beam-jobs run recipe.yaml --output FOLDER
job: clean
conversations: true
dedup: near
input:
- /srv/chats.jsonl
digests:
  files:
    chats.jsonl:
      bytes: 487
      crc32c: ac13fac1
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
