"""Lightning's private names, stack frames and patches. Importing it imports no Lightning."""

#: Where `save_hyperparameters` keeps a module's arguments, and a deep copy of them.
SAVED_HYPERPARAMETERS = frozenset({"_hparams", "_hparams_initial"})
