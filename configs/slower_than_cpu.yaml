# "Why is the GPU slower than the CPU?" A tiny model, sent to the device one update at a time.
# Try: rnnjax doctor configs/slower_than_cpu.yaml
data: {type: synthetic, kind: adding, window: 9, rows: 2000}
model:
  - {type: lstm, size: 10, layers: 2}
train: {batch_size: 1, steps: 20000}
execution: {steps_per_dispatch: 1}
