# The default recipe on the latents of an autoencoder, which have an eighth of the side.
size: 256
model: {autoencoder: stabilityai/sd-vae-ft-mse}
preview: {count: 8, final: 16}
sampling: {autoguidance: 1.9, steps: 15}
