"""The rules that settle whatever a request leaves open; see docs/recipes.md."""
