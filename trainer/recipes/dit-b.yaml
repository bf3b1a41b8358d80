# DiT-B (Peebles and Xie 2023) under rectified flow. Add --model.autoencoder to train it on latents.
model: {kind: dit, widths: [768], depth: 12}
diffusion: {process: flow, noise_std: 1.0}
sampling: {sampler: dpmpp-2m}
