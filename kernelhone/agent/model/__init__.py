"""A language model as a proposer: its server, its prompts, its replies and their cost."""
