"""The pool processes, and the scheduler's handle on them."""
