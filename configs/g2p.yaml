# From spelling to phonemes, on CMUdict (Carnegie Mellon University, BSD style) without stress marks.
# Get it with: python scripts/fetch_data.py g2p
# A word's variants share a split, and any of them is a right answer. `sequence_error` is the word error.
data:
  type: pairs
  path: data/cmudict.tsv
  source: spelling
  target: phonemes
  tokenizer: char
  target_tokenizer: word
  split: [0.87, 0.03, 0.1]
task:
  type: seq2seq
  attention: dot
  beam: 3
  decoder:
    - {type: gru, size: 192}
    - {type: gru, size: 192}
model:
  - {type: embedding, size: 64}
  - {type: lstm, size: 128, layers: 2, bidirectional: true, dropout: 0.1, name: encoder}
optimizer: {type: adamw, lr: 4e-3, weight_decay: 0.05, schedule: cosine, warmup: 100, clip_norm: 1.0}
train: {batch_size: 128, epochs: 4}
