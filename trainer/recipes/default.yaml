# The best samples per minute. Every option is at its default or derived; see docs/recipes.md.
