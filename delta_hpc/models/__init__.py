"""The interface of a model, the models themselves, and what they are built from."""
