# Which of nine speakers said a vowel: 12 channels, 7 to 29 steps (Kudo, Toyama and Shimbo; UEA archive).
# Get it with: python scripts/fetch_data.py japanese_vowels
data:
  type: ucr
  path: data/JapaneseVowels_TRAIN.ts
  test_path: data/JapaneseVowels_TEST.ts
  split: [0.8, 0.2]
task: {type: classification, pool: mean}
model:
  - {type: dropout, rate: 0.1, name: input_dropout}
  - {type: lstm, size: 64, bidirectional: true, name: encoder}
  - {type: dropout, rate: 0.3}
optimizer: {type: adamw, lr: 5e-3, schedule: cosine, clip_norm: 1.0}
train: {batch_size: 27, epochs: 80, eval_every: 40}
