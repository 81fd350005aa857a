"""The strategies that draft with a model: a smaller language model, or an EAGLE-3 head. They need torch."""
