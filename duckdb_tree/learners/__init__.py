"""The learners, one for each kind of model. Interfaces find them in registry.py."""
