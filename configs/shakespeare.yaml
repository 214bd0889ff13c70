# A character language model of Tiny Shakespeare (compiled by Karpathy, MIT).
# Get it with: python scripts/fetch_data.py shakespeare
data: {type: text, path: data/shakespeare.txt, tokenizer: char, window: 64, split: [0.9, 0.1]}
task: {type: language_model}
model:
  - {type: embedding, size: 64}
  - {type: lstm, size: 256, layers: 2, dropout: 0.1, name: core}
  - {type: dropout, rate: 0.1}
optimizer: {type: adamw, lr: 1e-2, weight_decay: 0.1, schedule: cosine, warmup: 50, clip_norm: 1.0}
train: {batch_size: 32, steps: 3000, eval_every: 500}
