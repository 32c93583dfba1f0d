"""Running operators on tensors without data, as capture, the passes and the back ends all do."""
