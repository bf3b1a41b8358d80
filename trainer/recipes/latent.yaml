# The default recipe on the latents of an autoencoder, which have an eighth of the side.
size: 256
model: {autoencoder: stabilityai/sd-vae-ft-mse}
preview: {count: 8, final: 16}
sampling: {sampler: dpmpp-2m-half, autoguidance: 2.4, steps: 14}
eval: {tune: [autoguidance, guidance, sigma_min, ema_length]}
