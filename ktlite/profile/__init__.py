"""The profile of routing and timing, which the reports show and the next start places experts from.

The scheduler only notes its steps (`recorder`). The front end adds them up (`ledger`), replays them (`what_if`) and
writes the file (`keeper`). A token's experts all but name it, so their sequence never leaves those two processes.
"""
