# The baseline of "Intro to Diffusion Model, Part 7" (DZ, 2023): DDPM with an L1 loss.
data: huggan/smithsonian_butterflies_subset
held_out: 0
size: 64
batch: 32
epochs: 1000
regularize: false
dataset: {fit: squash, resample: bilinear, labels: false}
model: {kind: blog}
diffusion: {process: ddpm, loss: l1}
optimizer: {kind: adamw, lr: 1.0e-4, beta2: 0.999, weight_decay: 0, clip: 0, warmup: 0, decay: 0}
sampling: {sampler: ddpm, steps: 1000}
checkpoint: {epochs: 1}
log: {every: 50}
preview: {every: 1000, count: 5, final: 16, trajectory: 300}
