# "Why is my GPU at 25%?" A deep stack, a small batch, and a validation every other update.
# Try: rnnjax doctor configs/idle_gpu.yaml
data: {type: synthetic, kind: adding, window: 60, rows: 2000}
model:
  - {type: lstm, size: 180, layers: 6}
train: {batch_size: 32, steps: 200, eval_every: 2}
