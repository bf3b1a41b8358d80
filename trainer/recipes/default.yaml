# The best samples per minute. All else is at its default or derived; see docs/recipes.md.
sampling: {autoguidance: 1.9, steps: 15}  # 24 network calls at most
