recipe: default
data: /data/images.zip
held_out: 4
size: '8'
batch: 12
steps: 8
epochs:
minutes:
seed: 0
precision: fp32
init:
regularize: true
accumulate: 1
compile:
cuda_graphs: false
compress_gradients: false
deterministic: false
dataset:
  name:
  split:
  revision:
  folder:
  layout: auto
  table:
  image_column:
  label_column:
  labels: true
  channels: 3
  range:
  dtype:
  fit: crop
  resample: lanczos
  background: white
  flip: true
  balance: true
condition:
  image:
  upscale:
  inpaint: false
  columns: []
  text:
  encoder:
  attributes: {}
  token_width:
  pairing:
  channels:
  range:
  dtype:
model:
  kind: unet
  widths:
  - 32
  - 8
  depth: 1
  patch: 1
  attended: 1
  dropout: 0.2
  checkpointing: false
  target:
  options: {}
  autoencoder:
diffusion:
  process: wiener
  loss: l2
  noise_mean: -0.8
  noise_std: 1.4
  schedule: linear
  timesteps: 1000
  beta_first: 0.0001
  beta_last: 0.02
  prediction: noise
  label_dropout: 0.1
  augment: auto
optimizer:
  kind: muon
  lr: 0.0037
  beta1: 0.9
  beta2: 0.99
  weight_decay: 0.01
  clip: 1.0
  warmup: 0
  decay: 0.5
  ema_length: 0.05
sampling:
  sampler: dpmpp-2m-half
  steps: 4
  sigma_min: 0.1
  guidance: 1.5
  autoguidance: 2.4
  ema_length: 0.03
checkpoint:
  every: 4
  minutes: 5.0
  epochs: 0
  keep: 3
  milestones: 0
log:
  every: 3
  trackers: []
preview:
  every: 0
  count: 16
  final: 2
  trajectory: 1000
eval:
  every: 0
  count: 4
  quality:
  tune:
  - autoguidance
  - guidance
  - sigma_min
wandb:
  mode: disabled
  project:
  entity:
  upload_data: false
  artifact: false
# Not options: this shows which budget above you have edited.
planned:
  steps: 8
  epochs:
  minutes:
