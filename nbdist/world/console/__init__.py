"""The user's side of a running request: output, prompts and the debugger."""
