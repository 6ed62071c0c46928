"""What the model is told: the prompt, instructions, skills, memory and compaction."""
