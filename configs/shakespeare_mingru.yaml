# configs/shakespeare.yaml with minGRU. Its gates do not read the state, so it needs depth and an MLP in their place.
# Get the text (compiled by Karpathy, MIT) with: python scripts/fetch_data.py shakespeare
data: {type: text, path: data/shakespeare.txt, tokenizer: char, window: 64, split: [0.9, 0.1]}
task: {type: language_model}
model:
  - {type: embedding, size: 64}
  - {type: conv1d, size: 128, width: 4}
  - {type: mingru, size: 128, layers: 3, residual: true, name: core}
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.1, schedule: cosine, warmup: 50, clip_norm: 1.0}
train: {batch_size: 32, steps: 2500, eval_every: 500}
