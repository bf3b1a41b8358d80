# The best samples per minute. All else is at its default or derived; see docs/recipes.md.
sampling: {sampler: dpmpp-2m-half, autoguidance: 2.4, steps: 14}  # 24 network calls at most
eval: {tune: [autoguidance, guidance, sigma_min, ema_length]}
