"""What a model did, as a differentiable score of its weights. Each task has one file; nothing else knows tasks."""
